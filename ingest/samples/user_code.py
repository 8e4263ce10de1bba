"""Keeps the user's code from affecting the trainer, where it runs in the trainer's process."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ingest.config.curation import transform_name
from ingest.samples.pipeline import Pipeline

_BUILT_IN = "ingest.augment"  # These transforms draw only from the generators that they are given.


def has_user_code(pipeline: Pipeline) -> bool:
    """Returns whether making a block runs code that may use the global random generators."""
    sample = pipeline.catalog.config.sample
    modules = (
        transform.__module__ if callable(transform) else transform_name(transform).partition(":")[0]
        for transform in sample.transforms
    )
    return bool(sample.hook or pipeline.map_sample) or any(name != _BUILT_IN for name in modules)


@contextmanager
def separate_generators() -> Iterator[None]:
    """Seeds the global generators afresh, as a new worker's are, and restores them on exit.

    How many blocks the trainer's process makes depends on timing, so they must not change the
    numbers that the trainer draws. No other thread may draw any within the context.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed()
        np.random.seed()
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.seed()
            if torch.cuda.is_initialized():  # `torch.manual_seed` seeds every GPU too.
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield
