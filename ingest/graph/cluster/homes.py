"""Places the workers of a sharded plan, as a pure function of a snapshot of the cluster.

A rank's *home* is the node whose cache has its frames. Its workers go there first. Only a pool that
outgrows its part of the home takes CPUs elsewhere, so no CPU idles while a trainer waits.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ingest.config import LoaderConfig
from ingest.graph.cluster.pool import Pool
from ingest.graph.cluster.resources import Cluster
from ingest.samples.memory import DEFAULT_SHARE

Room = dict[str, int]  # How many workers fit on each node, by its id, in the order of addresses.


def wants_homes(shards: int, pool: Pool, cluster: Cluster) -> bool:
    """Returns whether it matters where the workers run. Those that need a GPU go where one is."""
    return min(shards, pool.ranks) > 1 and len(cluster.nodes) > 1 and not pool.gpus


def room_on_nodes(
    cluster: Cluster,
    free: Mapping[str, float],
    loader: LoaderConfig,
    ranks: int,
    worker_bytes: int = 1,
) -> Room:
    """Returns the room that the `free` CPUs give, or all CPUs if too few are free for the ranks."""
    nodes = sorted(cluster.nodes, key=lambda node: (node.address, node.id))
    cpus = {node.id: int(free.get(node.id, 0)) for node in nodes}
    if sum(cpus.values()) < ranks:
        cpus = {node.id: int(node.cpus) for node in nodes}
    room = {n.id: int(min(cpus[n.id], DEFAULT_SHARE * n.memory / worker_bytes)) for n in nodes}
    # As without shards, a set number of workers keeps off the accelerators' nodes if it can.
    on_cpu_nodes = {node.id: room[node.id] for node in nodes if not node.has_accelerator}
    fits = loader.decode_workers and sum(on_cpu_nodes.values()) >= loader.decode_workers * ranks
    return on_cpu_nodes if fits else room


def choose_homes(trainers: Sequence[str], room: Room, warm: Collection[str] = ()) -> list[str]:
    """Returns each rank's home, given its trainer's node. Of equal nodes, `warm` ones come first.

    That is the trainer's node, if it has room for a worker of each rank. But if most of the room is
    on nodes without a trainer, all ranks are spread over all nodes in proportion to their room.
    """
    wanted = Counter(trainers)
    seats = Counter({node: min(count, room.get(node, 0)) for node, count in wanted.items()})
    if 2 * sum(room.get(node, 0) for node in wanted) < sum(room.values()):
        seats.clear()
    if not any(room.values()):
        return list(trainers)

    def priority(node: str) -> tuple[float, bool, bool]:
        return room[node] / (seats[node] + 1), node in warm, seats[node] < wanted[node]

    while seats.total() < len(trainers):
        seats[max(room, key=priority)] += 1
    vacant, homes = (seats - wanted).elements(), []
    for node in trainers:
        homes.append(node if seats[node] > 0 else next(vacant))
        seats[node] -= 1
    return homes


def place_pools(pool: Pool, homes: Sequence[str], room: Room, is_fixed: bool) -> list[Pool]:
    """Returns each rank's copy of `pool`, with a node for each worker. No two have the same CPU.

    The CPUs beyond a rank's part of its home are on nodes that are nobody's home, as far as those
    go. Ranks with the same home get the same such nodes, so that those caches add up too. Unless
    its size `is_fixed`, a pool is cut down to the room that there is.
    """
    counts, left = Counter(homes), Counter(room)
    places = [[h] * max(1, min(pool.size, room.get(h, 0) // counts[h])) for h in homes]
    left.subtract(itertools.chain.from_iterable(places))
    spare = iter(sorted(left.elements(), key=lambda node: node in counts))
    pools = {}
    for rank in sorted(range(len(homes)), key=homes.__getitem__):
        own = (*places[rank], *itertools.islice(spare, pool.size - len(places[rank])))
        size = pool.size if is_fixed else len(own)
        pools[rank] = replace(
            pool,
            size=size,
            initial_size=min(size, pool.initial_size),
            places=own,
            other_homes=tuple(node for node in counts if node != homes[rank]),
        )
    return [pools[rank] for rank in range(len(homes))]


def place_own_pool(
    pool: Pool, cluster: Cluster, room: Room, own: str, ranks_here: int, order: int
) -> Pool:
    """Places the pool of a rank on the node `own`, which does not know where the other ranks are.

    It takes the nodes with accelerators for theirs, or all nodes if its own has none. The rest is
    divided among the ranks, of which this one is number `order`.
    """
    is_like_the_rest = any(node.id == own and not node.has_accelerator for node in cluster.nodes)
    homes = [node.id for node in cluster.nodes if node.has_accelerator or is_like_the_rest]
    spare = list(Counter({node: room[node] for node in room if node not in homes}).elements())
    start, stop = (number * len(spare) // pool.ranks for number in (order, order + 1))
    places = [own] * (room.get(own, 0) // ranks_here) + spare[start:stop]
    if not places and own in room:
        places = [own]
    others = tuple(node for node in homes if node != own)
    return replace(pool, places=tuple(places[: pool.size]), other_homes=others) if places else pool
