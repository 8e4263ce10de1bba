"""Runs a trainer's own code on each sample in the workers, and gives it batches in its own form.

A trainer's sample is a nested dict that may hold tensors. It travels as flat NumPy columns, each
named after its path in that dict.
"""

import json
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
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
# A worker has two threads. A trainer's code is written for one: it draws from the global random
# generators, and may keep a sample's state in a shared object.
_ONE_SAMPLE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class SampleMapper:
    """A loader's `map_sample`. `unpack` undoes its flattening."""

    finish: Callable[[Sample], Mapping[str, Any]]
    seed: int

    def __call__(self, sample: Sample) -> Sample:
        packed = {"episode_index": sample["episode_index"], "frame_index": sample["episode_row"]}
        # With no decode workers, the generators are the trainer's own.
        with _ONE_SAMPLE_AT_A_TIME, kept_generators():
            seed_generators(self.seed, int(sample["position"]))
            finished = self.finish(sample)
        for path, value in flatten(finished).items():
            name = json.dumps(path)
            if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
                name, value = name + _BFLOAT16, value.view(torch.int16)
            packed[name] = value.numpy() if isinstance(value, torch.Tensor) else value
        return packed


def unpack(batch: Batch) -> Batch:
    """What `finish` returned, batched."""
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
    leaves: dict[tuple[str, ...], Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves |= flatten(value, (*path, key))
        elif value is not None:
            leaves[(*path, key)] = value
    return leaves


def seed_generators(seed: int, position: int) -> None:
    """So that a sample's augmentation is the same in any worker, and in a resumed run."""
    (mixed,) = np.random.SeedSequence([seed, position]).generate_state(1).tolist()
    random.seed(mixed)
    np.random.seed(mixed)
    torch.default_generator.manual_seed(mixed)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Afterwards, the global random generators are as they were before."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def as_tensors(sample: Sample) -> Sample:
    """A sample as LeRobot's datasets give one: tensors and text."""
    return {
        key: value if isinstance(value, str) else torch.from_numpy(np.asarray(value))
        for key, value in sample.items()
    }


def equal_share(indices: Sequence[int], rank: int, world_size: int) -> list[int]:
    """One rank's part of a validation set.

    Ranks evaluate in step, so all need as many samples. Like accelerate, this fills up the last
    rank's part with the first samples.
    """
    each = math.ceil(len(indices) / world_size)
    return [indices[at % len(indices)] for at in range(rank * each, (rank + 1) * each)]


class TrainerLoader:
    """What a trainer gets in place of its DataLoader."""

    def __init__(self, loader: ingest.Loader, convert: Callable[[Batch], Any]) -> None:
        self.loader, self.convert, self.batch_size = loader, convert, loader.batch_size
        self._summary: Summary | None = None
        self._training: TrainerLoader | None = None

    def announce(self) -> None:
        """Makes this the job's training loader, whose summaries and progress rank 0 prints."""
        self._summary = Summary(self.loader)

    def validate_beside(self, training: "TrainerLoader") -> None:
        """Gives this loader a quarter of the workers of `training`, which hold a rank's memory."""
        self._training = training

    def __iter__(self) -> Iterator[Any]:
        if self._training is not None:
            self.loader, self._training = _beside(self.loader, self._training.loader), None
        batches = map(self.convert, self.loader)
        return self._summary.watched(batches) if self._summary else batches

    def __len__(self) -> int:
        return len(self.loader)


def _beside(validation: ingest.Loader, training: ingest.Loader) -> ingest.Loader:
    settings = training.config.loader
    needs_ray = settings.decode_workers != 0 and bool(
        settings.runtime_env or settings.decode_device == "cuda"
    )
    workers = max((training.workers or settings.decode_workers or 0) // 4, int(needs_ray))
    return validation.replace(
        ingest.parse_config(validation.config, [f"loader.decode_workers={workers}"])
    )
