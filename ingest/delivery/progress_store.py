"""Lets any one rank learn all ranks' progress, with no collective call.

Training scripts often save on rank 0 alone. So each rank posts its recent steps' progress to the
key-value store that torch.distributed runs anyway, and the saving rank reads the matching step.
"""

import hashlib
import json
import logging
import os
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ingest.plan.shards import Progress

logger = logging.getLogger("ingest")
_HISTORY = 512  # Batches that a rank may be ahead, as under gradient accumulation.
# How long to wait for a rank that is behind. NCCL lets a rank run on before the others have their
# batch. Without a process group, nothing keeps the ranks in step anyway.
_LAG_S, _UNGROUPED_LAG_S = 120.0, 3.0
# A second loader of the same config has the same keys, and must not write over the first's posts.
_posting: "weakref.WeakValueDictionary[str, ProgressStore]" = weakref.WeakValueDictionary()


class Post(NamedTuple):
    epoch: int
    steps: int  # The batches that the rank has taken in that epoch.
    progress: Progress
    loop_start: int = 0  # The steps that were taken before the current training loop.
    stopped: bool = False  # No batch follows, so nobody need wait for one.


class ProgressStore:
    """One epoch's posts. It writes over those of the epoch before last, so the keys are bounded."""

    def __init__(self, name: str, rank: int, world_size: int, start: Post) -> None:
        """`name` is alike on all ranks, and `start` is any rank's post before a batch."""
        self._name = f"ingest/{name}/{start.epoch % 2}"
        self._rank, self._world_size = rank, world_size
        self._own = self._start = start
        self._store = shared_store(world_size)

    def post(self, post: Post) -> None:
        self._own = post
        prefix = f"{self._name}/{self._rank}"
        other = _posting.get(prefix, self)._own
        is_behind_other = (other.epoch, other.steps) > (post.epoch, post.steps)
        if not self._store or (is_behind_other and not other.stopped):
            return
        _posting[prefix] = self
        try:
            for slot in (post.steps % _HISTORY, "last"):
                self._store.set(f"{prefix}/{slot}", json.dumps(post))
        except dist.DistError:  # The rank that ran the store has finished.
            self._store = None

    def read(self) -> dict[int, Progress]:
        """Each rank's progress after as many steps as this one has had. Alone, only its own."""
        found = {self._rank: self._own.progress}
        deadline = time.monotonic() + (_LAG_S if dist.is_initialized() else _UNGROUPED_LAG_S)
        with suppress(dist.DistError):
            for rank in set(range(self._world_size)) - {self._rank} if self._store else ():
                if post := self._matching_post(rank, deadline):
                    found[rank] = post.progress
        return found

    def _matching_post(self, rank: int, deadline: float) -> Post | None:
        """Never one of a later step, whose batch the saved weights have not been trained on."""
        while True:
            last = self._posted(rank, "last") or self._start
            wanted = self._same_step(last)
            is_behind = last.steps < wanted and not last.stopped
            if not is_behind or time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        if is_behind and dist.is_initialized():
            logger.warning(
                "Rank %d has not taken batch %d, so this data state leaves that batch to come "
                "again. If it belongs to this step, call dist.barrier() first.",
                *(rank, wanted),
            )
        if last.steps <= wanted:
            return None if is_behind and last is self._start else last
        earlier = self._posted(rank, wanted % _HISTORY)
        return earlier if earlier and earlier.steps <= wanted else None

    def _same_step(self, other: Post) -> int:
        """Returns this rank's step, as the rank that posted `other` counts.

        Ranks run the same loops. If one has passed the step at which the other began its loop, and
        began none there, then the other took some batches alone, and the loops are what match.
        """
        own = self._own
        earlier, later = sorted([own, other], key=lambda post: post.loop_start)
        if earlier.steps <= later.loop_start + 1:
            return own.steps
        return own.steps - own.loop_start + other.loop_start

    def _posted(self, rank: int, slot: int | str) -> Post | None:
        key = f"{self._name}/{rank}/{slot}"
        if not (self._store and self._store.check([key])):
            return None
        post = Post(*json.loads(self._store.get(key)))
        return post if post.epoch == self._start.epoch else None


def name_for(*facts: object) -> str:
    """A name that is alike on all ranks, whatever other loaders some of them have made."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def first_claim(name: str, value: str, world_size: int) -> str:
    """The value that the first rank to get here gave for `name`. No rank waits for another."""
    if store := shared_store(world_size):
        with suppress(dist.DistError):
            return store.compare_set(f"ingest/{name}", "", value).decode()
    return value


def shared_store(world_size: int) -> dist.Store | None:
    """The process group's store or else torchrun's, if it has the same ranks as the loader."""
    if world_size == 1:
        return None
    if dist.is_initialized():
        if dist.get_world_size() != world_size:
            return None
        if dist.group.WORLD and hasattr(dist.group.WORLD, "get_group_store"):
            return dist.group.WORLD.get_group_store()
        return _store_at_master_address()  # torch 2.7 has no public way to a group's store.
    environment = os.environ.get("TORCHELASTIC_USE_AGENT_STORE"), os.environ.get("WORLD_SIZE")
    return _store_at_master_address() if environment == ("True", str(world_size)) else None


def _store_at_master_address() -> dist.Store | None:
    with suppress(KeyError, dist.DistError):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(*address, timeout=timedelta(seconds=20))
    return None
