"""Where the workers of a sharded plan go, in clusters that are only described."""

from collections import Counter

import pytest

from ingest import LoaderConfig
from ingest.graph.cluster.homes import choose_homes, place_own_pool, place_pools, room_on_nodes
from ingest.graph.cluster.pool import Pool, placed_options
from ingest.graph.cluster.resources import Cluster, Node

# Capital letters are the trainers' nodes.
CLUSTER = Cluster((Node("A", 8, True), Node("B", 8, True, 4), Node("x", 4), Node("y", 4)), 24)


def pool_of(size, ranks, **fields):
    return Pool(size, size, 1, initial_size=2, ranks=ranks, **fields)


def test_room_is_limited_by_free_cpus_and_by_memory():
    free = {"A": 6, "B": 6, "x": 4, "y": 0.5}
    assert room_on_nodes(CLUSTER, free, LoaderConfig(), 2) == {"A": 6, "B": 3, "x": 4, "y": 0}
    assert room_on_nodes(CLUSTER, {}, LoaderConfig(), 2) == {"A": 8, "B": 3, "x": 4, "y": 4}
    assert room_on_nodes(CLUSTER, free, LoaderConfig(decode_workers=2), 2) == {"x": 4, "y": 0}


@pytest.mark.parametrize(
    ("trainers", "room", "homes"),
    [
        ("ABAB", {"A": 20, "B": 4, "x": 16}, "ABAB"),
        ("AABB", {"A": 0, "B": 0, "x": 4, "y": 4}, "xxyy"),
        ("AABB", {"A": 0, "B": 8}, "BBBB"),
        ("AAAA", {"A": 8, "x": 4, "y": 4, "z": 2}, "AAxy"),
        ("AB", {"x": 4, "y": 4, "z": 4}, "zx"),  # z is warm.
        ("AB", {"A": 0, "B": 0}, "AB"),
    ],
)
def test_homes(trainers, room, homes):
    assert Counter(found := choose_homes(trainers, room, warm={"z"})) == Counter(homes)
    assert all(a == b for a, b in zip(found, homes, strict=True) if b.isupper())


def test_pools_begin_at_home_and_leave_no_cpu_idle():
    room = {"A": 4, "B": 10, "x": 2}
    pools = place_pools(pool_of(4, 4), "ABAB", room, is_fixed=False)
    assert ["".join(pool.places) for pool in pools] == ["AAxx", "BBBB", "AABB", "BBBB"]
    assert pools[0].other_homes == ("B",)
    short = [place_pools(pool_of(4, 2), "AB", {"A": 1, "B": 1}, fixed)[0] for fixed in (0, 1)]
    assert [(pool.size, pool.initial_size) for pool in short] == [(1, 1), (4, 2)]


def test_a_rank_that_knows_only_its_own_node_goes_on_to_its_part_of_the_cpu_nodes():
    room = {"A": 8, "B": 8, "x": 4, "y": 4}
    pools = [place_own_pool(pool_of(6, 4), CLUSTER, room, "A", 2, order) for order in (1, 2)]
    assert ["".join(pool.places) for pool in pools] == ["AAAAxx", "AAAAyy"]
    assert place_own_pool(pool_of(6, 4), CLUSTER, room, "no CPUs", 2, 3).places == ("y", "y")
    without_accelerator = place_own_pool(pool_of(6, 4), CLUSTER, room, "x", 2, 0)
    assert without_accelerator.places == ("x", "x") and "y" in without_accelerator.other_homes


@pytest.mark.parametrize(
    ("workers", "free", "cpus", "nodes"),
    [
        (range(2), 2, 1, "in(A)"),
        (range(2), 1, 0, "in(A)"),  # Other work has taken a CPU, and the pool must not wait for it.
        (range(3), 9, 0, "in(A,x)"),
        (range(2, 3), 1, 1, "in(x)"),
        (range(3, 4), 0, 1, "!in(A,B)"),  # It waits for a node to join.
    ],
)
def test_each_workers_options(workers, free, cpus, nodes):
    pool = pool_of(3, 2, places=("A", "A", "x"), other_homes=("B",))
    options = placed_options(pool, workers, {"A": free, "x": free})
    assert (options["num_cpus"], options["label_selector"]["ray.io/node-id"]) == (cpus, nodes)
    assert options["fallback_strategy"] == [{"label_selector": {}}]
