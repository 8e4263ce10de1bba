"""Each process gets its own shard, whatever launched it."""

import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (It registers the backend.)

import ingest
from tests.support import NUMBERS, config_for, local_loader

JOB = "SLURM_JOB_ID=7 SLURM_NTASKS=8"


@pytest.fixture
def config(marked):
    return config_for(marked, NUMBERS, passes=1)


@pytest.fixture
def join():
    """Joins a process group of two as the given rank, on one store for the whole test."""
    store = dist.HashStore()

    def leave():
        if dist.is_initialized():
            dist.destroy_process_group()

    def join(rank):
        leave()
        dist.init_process_group("fake", store=store, rank=rank, world_size=2)

    yield join
    leave()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=3 WORLD_SIZE=4", (3, 4)),
        ("SLURM_PROCID=5 SLURM_NTASKS=8", (5, 8)),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4", (0, 4)),
        (f"{JOB} SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 WORLD_SIZE=8", (5, 8)),
        (f"{JOB} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", (9, 16)),
        (f"{JOB} SLURM_PROCID=0", (0, 1)),  # The batch script itself.
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", (0, 1)),  # A shell.
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
    ],
)
def test_launchers_variables(config, monkeypatch, variables, expected):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    loader = ingest.loader(config)
    assert (loader.rank, loader.world_size) == expected
    alone = ingest.loader(config, world_size=1)
    assert (alone.rank, len(alone)) == (0, 10)


def test_a_loader_that_is_built_before_the_process_group(config, join):
    loader = ingest.loader(config)
    assert len(loader) == 10
    join(1)
    assert (loader.rank, loader.world_size, len(loader)) == (1, 2, 5)
    dist.destroy_process_group()
    assert loader.rank == 1


def test_an_unknown_rank_is_refused(config, monkeypatch, join):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    loader = ingest.loader(config)
    with pytest.raises(ingest.ConfigError, match="nothing says which rank"):
        next(iter(loader))
    join(1)
    assert loader.rank == 1


def test_jax_on_several_hosts(config, monkeypatch):
    distributed = SimpleNamespace(is_initialized=lambda: False)
    jax = SimpleNamespace(distributed=distributed, process_index=lambda: 2, process_count=lambda: 4)
    monkeypatch.setitem(sys.modules, "jax", jax)
    loader = ingest.loader(config, format="numpy")
    assert loader.world_size == 1
    distributed.is_initialized = lambda: True
    assert (loader.rank, loader.world_size) == (2, 4)


def test_a_loader_for_one_rank_alone_joins_the_ray_of_the_other_ranks(config, monkeypatch):
    def connect_rank(world_size):
        raise ingest.SetupError(f"One of {world_size} ranks")

    monkeypatch.setattr("ingest.graph.owned.connect_rank", connect_rank)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    loader = ingest.loader(config, rank=0, world_size=1)
    with pytest.raises(ingest.SetupError, match="One of 8 ranks"):
        list(loader.replace(config.replace({"loader.passes": None})))


def test_one_sampler_on_two_ranks_is_refused(config, join, monkeypatch):
    join(0)
    assert len(list(local_loader(config, sampler=range(64)))) == 2
    join(1)
    with pytest.raises(ingest.ConfigError, match="ranks 0 and 1 give the same indices"):
        next(iter(local_loader(config, sampler=range(64))))


def test_an_unsharded_dataset_is_refused_on_each_of_several_ranks(config, join, cluster):
    stream = ingest.stream(config)
    for rank in range(2):
        join(rank)
        with pytest.raises(ingest.ConfigError, match="each would get the same samples"):
            ingest.batches(stream, config)
