"""Pools for clusters and machines that are only described."""

from dataclasses import replace

import pytest

from ingest import LoaderConfig, node_limits
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.resources import Cluster, Node
from ingest.node_limits import Machine, workers_for_rank
from ingest.samples.memory import GB, MemoryPlan

HEAD, H100, DECODE = Node("head", 4), Node("h100", 192, True), Node("decode", 32)
ROOMY = MemoryPlan(budget=2000 * GB, sample=1, block_size=1, process=GB, batches=0, ray=0)
SRUN = "SLURM_STEP_ID=0"
SBATCH = "SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=12 SLURM_CPUS_ON_NODE=96"


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(node_limits, "memory_limit", lambda: 2000 * GB)


@pytest.mark.parametrize(
    ("nodes", "free", "workers", "options", "size", "cpus", "placed_on"),
    [
        ((HEAD, H100), 188, None, {"ranks": 8}, 23, 1, ()),  # The small node confines nothing.
        ((HEAD, H100), 188, None, {"may_reserve": False}, 188, 0, ("h100",)),
        ((HEAD, H100), 188, 2, {"ranks": 8}, 2, 1, ()),
        ((DECODE, H100), 216, 2, {"ranks": 8}, 2, 1, ("decode",)),
        ((DECODE, H100), 216, 2, {"ranks": 8, "may_reserve": False}, 2, 0, ("decode",)),
        ((DECODE, H100), 216, 5, {"ranks": 8}, 5, 1, ()),
        ((H100,), 0, None, {}, 8, 0, ("h100",)),
        ((H100,), 192, None, {"max_blocks": 3}, 3, 1, ()),
        ((HEAD,), 1, None, {"ranks": 2}, 2, 0, ("head",)),
    ],
)
def test_size_and_placement(nodes, free, workers, options, size, cpus, placed_on):
    pool = plan_pool(Cluster(nodes, free), LoaderConfig(decode_workers=workers), **options)
    assert (pool.size, pool.cpus, pool.nodes) == (size, cpus, placed_on)


def test_only_a_pool_that_reserves_and_has_no_set_size_grows():
    cluster = Cluster((DECODE,), 32)
    assert plan_pool(cluster, LoaderConfig()).max_size > 32
    assert plan_pool(cluster, LoaderConfig(), may_reserve=False).max_size == 32
    assert plan_pool(cluster, LoaderConfig(decode_workers=4)).max_size == 4
    assert plan_pool(Cluster((H100,), 192, workers_per_rank=11), LoaderConfig()).max_size == 11


def test_a_pool_starts_small_and_takes_only_its_part_of_the_cpus_that_join():
    cluster = Cluster((H100,), 184)
    pool = plan_pool(cluster, LoaderConfig(), ranks=8, memory=ROOMY)
    assert (pool.initial_size, pool.size_with(192), pool.size_with(192 + 32)) == (2, 23, 27)
    assert plan_pool(cluster, LoaderConfig(), is_validation=True).initial_size == 1
    assert plan_pool(cluster, LoaderConfig(decode_workers=5)).initial_size == 5


def test_memory_limits_a_pool_by_the_budget_or_by_the_nodes(monkeypatch):
    tight, node = replace(ROOMY, budget=int(5.5 * GB)), Node("decode", 32, memory=16.1 * GB)
    assert plan_pool(Cluster((H100,), 192), LoaderConfig(), memory=tight).max_size == 5
    assert plan_pool(Cluster((node, node), 64), LoaderConfig(), ranks=2, memory=tight).size == 12
    assert plan_pool(Cluster((node, node), 64), LoaderConfig(memory_gb=5.5), memory=tight).size == 5
    monkeypatch.setattr(node_limits, "memory_limit", lambda: 8 * GB)
    assert plan_pool(Cluster((H100,), 192), LoaderConfig()).size == 4  # For a one-off job.


def test_a_dataset_that_ray_has_to_run_gets_a_worker_even_with_none_requested():
    pool = plan_pool(Cluster((DECODE,), 32), LoaderConfig(decode_workers=0))
    assert (pool.size, pool.max_size) == (1, 1)


def test_gpu_workers_are_as_many_as_fit():
    pool = plan_pool(Cluster((H100,), 192, free_gpus=1), LoaderConfig(decode_device="cuda"))
    assert (pool.size, pool.gpus) == (4, 0.25)


@pytest.mark.parametrize(
    ("cores", "launcher_cores", "cpus", "variables", "workers"),
    [
        (192, 192, 192, "LOCAL_WORLD_SIZE=8", 23),
        (192, 192, 12, "LOCAL_WORLD_SIZE=1", 11),  # A pod on a large host.
        (96, 192, 192, "LOCAL_WORLD_SIZE=8", 23),  # torchrun --numa-binding.
        (12, 96, 192, "SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_CPUS_PER_TASK=12", 11),
        (96, 192, 192, f"{SRUN} SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=12", 11),
        (192, 192, 192, f"{SRUN} LOCAL_WORLD_SIZE=8 SLURM_CPUS_PER_TASK=64", 7),  # torchrun.
        (96, 96, 192, f"{SBATCH} LOCAL_WORLD_SIZE=8", 11),  # torchrun without srun.
        (192, 192, 192, f"{SBATCH} LOCAL_WORLD_SIZE=8", 11),  # SLURM binds no cores.
        (96, 96, 192, f"{SBATCH} LOCAL_WORLD_SIZE=8 SLURM_STEP_ID=4294967290", 11),  # salloc.
        (96, 96, 192, f"{SBATCH} LOCAL_WORLD_SIZE=1", 95),
        (2, 2, 2, "LOCAL_WORLD_SIZE=8", 1),
    ],
)
def test_how_many_workers_a_rank_may_run_on_its_machine(
    cores, launcher_cores, cpus, variables, workers
):
    variables = dict(variable.split("=") for variable in variables.split())
    assert workers_for_rank(Machine(cores, launcher_cores, cpus, variables), 16) == workers
