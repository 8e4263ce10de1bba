"""Runs a trainer's per-sample code in the workers, and delivers batches in the trainer's form.

A trainer's sample is a nested dict that may hold tensors. It travels as flat NumPy columns, each
named after its path in that dict.
"""

import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import ingest
from ingest.trainers.summary import Summary

Sample = dict[str, Any]
Batch = dict[str, Any]
_BFLOAT16 = " bfloat16"  # NumPy has no such type, so these travel as 16-bit integers.
# A worker has two threads, but a trainer's code is not thread-safe: it draws from the global random
# generators, and may keep a sample's state in a shared object.
_TRAINER_CODE_LOCK = threading.Lock()


@dataclass(frozen=True)
class SampleMapper:
    """A loader's `map_sample` that runs `transform` with seeded generators, and flattens it."""

    transform: Callable[[Sample], Mapping[str, Any]]
    seed: int

    def __call__(self, sample: Sample) -> Sample:
        packed = {"episode_index": sample["episode_index"], "frame_index": sample["episode_row"]}
        # With no decode workers, this runs in the trainer's process and shares its generators.
        with _TRAINER_CODE_LOCK, preserve_generators():
            seed_generators(self.seed, int(sample["position"]))
            transformed = self.transform(sample)
        for path, value in flatten(transformed).items():
            name = json.dumps(path)
            if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
                name, value = name + _BFLOAT16, value.view(torch.int16)
            packed[name] = value.numpy() if isinstance(value, torch.Tensor) else value
        return packed

    @staticmethod
    def readable(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Gives `ingest show` a block of results by plain names, with bfloat16 as float32."""
        found = {}
        for name, column in columns.items():
            if name.endswith(_BFLOAT16):
                column = torch.from_numpy(column).view(torch.bfloat16).float().numpy()
            if name.startswith("["):
                found["/".join(json.loads(name.removesuffix(_BFLOAT16)))] = column
        return found


def unpack(batch: Batch) -> Batch:
    """Restores the nesting and the dtypes that `SampleMapper` flattened."""
    tree: Batch = {}
    for name, value in batch.items():
        if name.startswith("["):
            *parents, key = json.loads(name.removesuffix(_BFLOAT16))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[key] = value.view(torch.bfloat16) if name.endswith(_BFLOAT16) else value
    return tree


def flatten(tree: Mapping[str, Any], path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Returns the leaves of a nested dict by their paths, except those that are None."""
    leaves: dict[tuple[str, ...], Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves |= flatten(value, (*path, key))
        elif value is not None:
            leaves[(*path, key)] = value
    return leaves


def seed_generators(seed: int, position: int) -> None:
    """Seeds the global generators, so that a sample is augmented alike in any worker or run."""
    (mixed,) = np.random.SeedSequence([seed, position]).generate_state(1).tolist()
    random.seed(mixed)
    np.random.seed(mixed)
    torch.default_generator.manual_seed(mixed)


@contextmanager
def preserve_generators() -> Iterator[None]:
    """Restores the state of the global random generators on exit."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def as_tensors(sample: Sample) -> Sample:
    """Converts a sample to tensors and text, as LeRobot's datasets return it."""
    return {
        key: value if isinstance(value, str) else torch.from_numpy(np.asarray(value))
        for key, value in sample.items()
    }


class TrainerLoader:
    """A trainer's replacement DataLoader: our loader, with `convert` applied to each batch."""

    def __init__(self, loader: ingest.Loader, convert: Callable[[Batch], Any]) -> None:
        self.loader, self.convert, self.batch_size = loader, convert, loader.batch_size
        self._summary: Summary | None = None
        self._training: TrainerLoader | None = None
        self._workers: int | None = None  # Those that a validation loader has been given.

    def map(self, function: Callable[[Any], Any]) -> "TrainerLoader":
        """Returns a wrapper of the same loader that applies `function` after `convert`."""
        return TrainerLoader(self.loader, lambda batch: function(self.convert(batch)))

    def use_for_training(self, state: dict[str, Any] | None = None) -> None:
        """Turns on the job's summaries for this loader, and resumes it from a data state."""
        self._summary = Summary(self.loader) if self.loader.rank == 0 else None
        if state:
            self.loader.load_state_dict(state)

    def use_for_validation(self, training: "TrainerLoader") -> None:
        """Limits this loader to a quarter as many workers as `training` has, to save memory."""
        self._training = training

    def __iter__(self) -> Iterator[Any]:
        if self._training is not None:  # Its pool starts late, and may grow.
            workers, config = _validation_workers(self._training.loader), self.loader.config
            if self._workers is None or workers > self._workers:
                self.loader.close()
                self.loader = self.loader.replace(
                    config.replace({"loader.decode_workers": workers})
                )
                self._workers = workers
        batches = map(self.convert, self.loader)
        return self._summary.track(batches) if self._summary else batches

    def __len__(self) -> int:
        return len(self.loader)


def _validation_workers(training: ingest.Loader) -> int:
    settings = training.config.loader
    needs_ray = settings.decode_workers != 0 and bool(
        settings.runtime_env or settings.decode_device == "cuda"
    )
    return max((training.workers or settings.decode_workers or 0) // 4, int(needs_ray))
