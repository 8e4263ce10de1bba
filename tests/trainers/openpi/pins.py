"""Our side of the openpi adapter, with transforms of the test's own in place of openpi's."""

import itertools
import json
import sys

import jax
import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import SampleMapper, TrainerLoader, unpack
from ingest.trainers.openpi import adapter as openpi
from ingest.trainers.openpi.samples import AsLeRobot
from ingest.trainers.options import Options

TOP = "observation.images.top"


def any_pixels(item):
    image = np.asarray(item[TOP])
    image = (255 * image).round().astype(np.uint8) if image.dtype.kind == "f" else image
    return {
        "image": {"base": image.transpose(1, 2, 0)},
        "actions": item["action"],
        "row": item["index"],
    }


def floats_only(item):
    return {"image": 2 * np.asarray(item[TOP]) - 1}


if __name__ == "__main__":
    assert openpi.TESTED  # It can be imported where openpi is missing.
    options = Options(overrides=("loader.decode_workers=1", "loader.strict_batch_order=true"))
    mixture = {"datasets": [{"path": sys.argv[1]}], "where": "frame_index < 10"}
    base = settings.base_config(options, mixture, 8, 0)
    config = settings.with_streams(base, {TOP: None, "action": range(5)}, options)
    trials = [AsLeRobot(chain, [TOP], True) for chain in (any_pixels, floats_only)]
    for trial in trials:
        trial(ingest.dataset(config)[0])
    mapper = SampleMapper(AsLeRobot(any_pixels, [TOP], True), seed=0)
    with ingest.loader(config, format="numpy", map_sample=mapper) as loader:
        batches = [jax.device_put(b) for b in itertools.islice(TrainerLoader(loader, unpack), 10)]
        image, actions = batches[0]["image"]["base"], batches[0]["actions"]
        found = {
            "decoder": loader.stats.decoder,
            "image": [image.dtype.name, image.shape],
            "actions": [actions.dtype.name, actions.shape],
            "samples": len({row for batch in batches for row in batch["row"].tolist()}),
            "takes_bytes": [trial.takes_bytes[True,] for trial in trials],
        }
    print(json.dumps(found))
