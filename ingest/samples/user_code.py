"""Keeps the user's code from affecting the trainer, where it runs in the trainer's process."""

import io
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import cloudpickle
import numpy as np

from ingest.config.curation import TransformCall, transform_name
from ingest.config.imports import SearchPath
from ingest.plan.plan import Plan
from ingest.samples.pipeline import Pipeline

T = TypeVar("T")
# These draw only from the generators that they are given, and keep no state.
_BUILT_IN = {"ingest.aloha", "ingest.augment"}


def has_user_code(pipeline: Pipeline) -> bool:
    """Returns whether making a block runs code that may use the global random generators."""
    sample = pipeline.catalog.config.sample
    transforms = [dataset.config.transform for dataset in pipeline.catalog.datasets]
    return is_user_code(sample.hook, pipeline.map_sample, *sample.transforms, *transforms)


def is_user_code(*steps: object) -> bool:
    """Returns whether any of these functions or import paths is given, and not built in."""
    return any(_module_of(step) not in _BUILT_IN for step in steps if step is not None)


def _module_of(step: object) -> str:
    """Returns the module of a function, of a callable object, or of an import path."""
    if isinstance(step, str | TransformCall):
        return transform_name(step).partition(":")[0]
    return getattr(step, "__module__", "")


def private_copy(holder: T) -> T:
    """Returns a copy of an object and of the user's code in it, as a worker would get them.

    Code often opens a file or a tokenizer at its first call, and can no longer be pickled then. So
    this process runs a copy, and the workers are sent the original. Raises if pickling fails.
    """
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            # Unpickling a script's class in its own process would replace that class's methods.
            if not isinstance(value, type | Plan | SearchPath):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    Pickler(data := io.BytesIO()).dump(holder)
    data.seek(0)
    copy: T = Unpickler(data).load()
    return copy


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
        if "torch" in sys.modules:
            import torch  # This waits, if another thread is still importing it.

            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.seed()
            if torch.cuda.is_initialized():  # `torch.manual_seed` seeds every GPU too.
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield
