"""Assigns the columns of a global batch to nodes, so that each keeps the frames that it has cached.

Shard s of S has the part from s/S to (s + 1)/S of every dataset's line, whatever S is. So what a
node holds is written in such fractions, and also guides a later run with another number of shards.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingest.config import limits
from ingest.plan.deal import Columns
from ingest.plan.ranges import Ranges, as_pairs

# Parts of the line, as (start, stop, the fraction of the node's samples that came from there).
Holding = tuple[tuple[float, float, float], ...]
_MAX_SHARDS_PER_NODE = 4


@dataclass(frozen=True)
class Node:
    """The ranks whose workers share one cache, and what that was last given."""

    ranks: tuple[int, ...]
    holds: Holding = ()


def default_shards(nodes: Sequence[Node], heeds_caches: bool = True) -> int:
    """Returns one shard for each node, or a few if the nodes are unlike or have cached other parts.

    In the last case the shards are cut where the cached parts end, so that each node keeps its own.
    """
    counts, most = [len(node.ranks) for node in nodes], _MAX_SHARDS_PER_NODE * len(nodes)
    exact = sum(counts) // math.gcd(*counts)
    shards = exact if exact <= most else len(nodes)
    sizes = (stop - start for node in nodes for start, stop, _ in node.holds)
    held = Counter(round(1 / size) for size in sizes if 1 / (limits.SHARDS + 1) < size <= 1)
    if heeds_caches and held and len(nodes) > 1:
        before = min(held, key=lambda count: (-held[count], count))
        both = math.lcm(before, shards)
        shards = both if both <= most else before * math.ceil(len(nodes) / before)
    return min(shards, limits.SHARDS)


def assign_columns(nodes: Sequence[Node], shards: int, width: int) -> Columns:
    """Gives each rank `width` columns: first of the shards that its node holds, then any."""
    nodes = sorted(nodes, key=lambda node: node.ranks)
    needed = [width * len(node.ranks) for node in nodes]
    shard_of = _shard_of_columns(sum(needed), shards)
    free = [np.flatnonzero(shard_of == shard).tolist() for shard in range(shards)]
    owned: list[list[int]] = [[] for _ in nodes]

    def take(node: int, columns: list[int]) -> None:
        count = needed[node] - len(owned[node])
        owned[node] += columns[:count]
        del columns[:count]

    claims = [
        (-share, number, shard)
        for number, node in enumerate(nodes)
        for shard, share in _shares(node.holds, shards).items()
    ]
    for _, number, shard in sorted(claims):
        take(number, free[shard])
    rest = [column for columns in free for column in columns]
    by_rank = {}
    for number, node in enumerate(nodes):
        take(number, rest)
        for rank, own in zip(node.ranks, np.sort(owned[number]).reshape(-1, width), strict=True):
            by_rank[rank] = tuple(as_pairs(Ranges.of(own)))
    return tuple(by_rank[rank] for rank in range(len(by_rank)))


def holding(columns: Columns, ranks: Sequence[int], shards: int) -> Holding:
    """Returns what a node holds if it has these ranks' columns. Other ranks have none."""
    shard_of = _shard_of_columns(sum(b - a for own in columns for a, b in own), shards).tolist()
    pairs = [pair for rank in ranks if rank < len(columns) for pair in columns[rank]]
    counts = Counter(shard for start, stop in pairs for shard in shard_of[start:stop])
    return tuple(
        (shard / shards, (shard + 1) / shards, count / counts.total())
        for shard, count in sorted(counts.items())
    )


def _shard_of_columns(count: int, shards: int) -> np.ndarray:
    """Returns the shard that each of `count` columns belongs to most of the time."""
    return (2 * np.arange(count) + 1) * shards // (2 * count)


def _shares(holds: Holding, shards: int) -> dict[int, float]:
    """Returns the fraction of a node's samples that came from each of so many shards."""
    shares: dict[int, float] = {}
    for start, stop, share in holds:
        for shard in range(
            max(0, math.floor(start * shards)), min(shards, math.ceil(stop * shards))
        ):
            overlap = min(stop, (shard + 1) / shards) - max(start, shard / shards)
            if overlap > 1e-9:
                shares[shard] = shares.get(shard, 0) + share * overlap / (stop - start)
    return {shard: round(share, 6) for shard, share in shares.items()}
