"""The CPU time that the checks of numbers add to a block: python -m tests.bench.numbers DATASET"""

import dataclasses
import sys
import time

import numpy as np

import ingest
from ingest.samples.columns import concatenated
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.steps import NumberSteps
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from tests.support import config_for


def milliseconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return 1000 * (time.process_time() - start)


def measure(config):
    """Returns medians: the transforms alone, with checks, with checks of new episodes, a block."""
    pipeline, found = Pipeline(config, "train"), []
    catalog, transforms = pipeline.catalog, pipeline.transforms
    maker, steps = BlockMaker(catalog, transforms), NumberSteps(catalog, transforms)

    def unchecked(episode_slices):
        return transforms[0].apply(concatenated([part.values for part in episode_slices]))

    for number in range(25):
        chosen = np.random.default_rng(number).integers(pipeline.plan.frames // 2, size=128)
        samples = pipeline.plan.indexed(0, np.r_[2 * chosen, 2 * chosen + 1], 0)
        read = maker.reader.read(samples)
        times = [
            milliseconds(work, [dataclasses.replace(part, ids={}) for part in read])
            for work in (unchecked, steps.apply, NumberSteps(catalog, transforms).apply)
        ]
        whole = milliseconds(maker.make, samples, Report()) if number < 3 else np.nan
        found.append([*times, whole])
    return np.nanmedian(found, axis=0)


if __name__ == "__main__":
    kinds = ingest.describe(config_for(sys.argv[1]))["streams"]
    camera = next(name for name, kind in kinds.items() if kind == "rgb")
    print("Milliseconds for 256 samples: transforms, with checks, in new episodes, whole block")
    for delta, on_error in ((None, "fail"), ("state", "fail"), ("state", "skip")):
        streams = {
            camera: {"size": [224, 224]},
            "state": {"source": "observation.state"},
            "actions": {"source": "action", "horizon": 50, "delta": delta},
        }
        config = config_for(sys.argv[1], streams, f"mixture.on_error={on_error}")
        print(f"delta: {delta}, on_error: {on_error}:", *measure(config).round(2))
