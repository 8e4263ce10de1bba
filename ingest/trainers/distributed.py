"""Divides work between a trainer's ranks."""

import itertools
import math
import os
import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

import ingest

T = TypeVar("T")
_TIMEOUT = timedelta(days=7)
_call_numbers = itertools.count()


def equal_shard(indices: Sequence[int], rank: int, world_size: int) -> list[int]:
    """Returns one rank's shard of a validation set.

    Ranks evaluate in lockstep, so all need the same number of samples. Like accelerate, this pads
    the last shard with the first samples.
    """
    size = math.ceil(len(indices) / world_size)
    return [indices[i % len(indices)] for i in range(rank * size, (rank + 1) * size)]


def compute_on_rank_0(compute: Callable[[], T]) -> T:
    """Runs `compute` on rank 0, and returns its result or raises its `IngestError` on every rank.

    All ranks must call this. They wait on the rendezvous store, because NCCL aborts a collective
    after ten minutes.
    """
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    key = f"ingest/result/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_call_numbers)}"
    if dist.get_rank() == 0:
        try:
            outcome: object = compute()
        except ingest.IngestError as error:
            outcome = ingest.cause_of(error) or error  # Ray's wrapper cannot be pickled.
        store.set(key, pickle.dumps(outcome).hex())
    store.wait([key], _TIMEOUT)
    result: T | ingest.IngestError = pickle.loads(bytes.fromhex(store.get(key).decode()))
    if isinstance(result, ingest.IngestError):
        raise result
    return result
