"""Logs runs of a loop of the user's own, and compares what `show` rebuilds with what they saw."""

import base64
import io
import re

import numpy as np
from PIL import Image

import ingest
from tests.support import NUMBERS, TOP, config_for, local_loader

AUGMENTED = (
    "sample.transforms=[{call: 'ingest.augment:RandomCrop', args: {size: [28, 80]}}, "
    "ingest.augment:ColorJitter]"
)


def small(datasets, *overrides, streams=NUMBERS, **loader):
    loader = {"batch_size": 6, "block_size": 8, "decode_workers": 0} | loader
    return config_for(datasets, streams, *overrides, **loader)


def with_camera(datasets, *overrides, **loader):
    return small(datasets, *overrides, streams=NUMBERS | {TOP: {}}, **loader)


def train(config, run, steps, world_size=1, state=None, loss=lambda step, rank: None):
    """Logs `steps` on each rank, from blocks out of order.

    Returns each step's batches, and the data state after each step.
    """
    seen, states = {step: [] for step in steps}, {step: [] for step in steps}
    for rank in range(world_size):
        with local_loader(config, rank, world_size) as loader:
            log = loader.log_samples(run)
            if state:
                loader.load_state_dict(state)
            batches = (batch for _ in range(99) for batch in loader)
            for step, batch in zip(steps, batches, strict=False):
                log.record(step, loss(step, rank))
                seen[step].append(batch)
                states[step].append(loader.state_dict())
    return seen, states


def assert_shows(run, step, batches, **options):
    """Asserts that the step's report has exactly these batches, and nothing to add."""
    report = ingest.show(run, step, **options)
    assert report.notes == []
    for shown, batch in zip(report.batches, batches, strict=True):
        assert shown.columns.keys() == batch.keys()
        for name, values in batch.items():
            np.testing.assert_array_equal(shown.columns[name], values, err_msg=name)
    places = [place for b in batches for place in zip(b["episode_index"], b["frame_index"])]  # noqa: B905
    assert [(s["episode_index"], s["frame_index"]) for s in report.samples] == places
    return report


def pictures_in(page):
    """Returns a page's lossless pictures, each as [C, H, W]."""
    files = map(base64.b64decode, re.findall(r'src="data:image/png;base64,([^"]+)"', page))
    return [np.asarray(Image.open(io.BytesIO(file))).transpose(2, 0, 1) for file in files]
