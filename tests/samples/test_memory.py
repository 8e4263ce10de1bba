"""The memory budget: its limit, how it is divided, and what is refused."""

import pytest

import ingest
from ingest import node_limits
from ingest.plan.work import PlannedWork
from ingest.samples.memory import GB, budget_bytes, require_room
from ingest.samples.pipeline import Pipeline
from tests.support import NUMBERS, TOP, config_for, local_loader, wait_until

HD = {f"camera{n}": {"source": TOP, "size": [720, 1280]} for n in range(3)}
CLIPS = {f"camera{n}": {"source": TOP, "size": [224, 224], "horizon": 33} for n in range(3)}


@pytest.fixture
def job_of_6_gb(monkeypatch):
    monkeypatch.setattr(node_limits, "memory_limit", lambda: 6 * GB)


def plan_of(config, world_size=1):
    pipeline = Pipeline(config)
    return pipeline.plan_memory(PlannedWork(pipeline.shard(pipeline.plan)), world_size)


@pytest.mark.parametrize(
    ("cgroup", "files", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "600"}, [600]),
        ("0::/on/the/host", {"memory.max": "700\n"}, [700]),
        ("5:cpu:/x\n4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "800"}, [800]),
        ("0::/", {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, cgroup, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert node_limits.cgroup_limits(tmp_path) == limits


def test_the_default_is_a_share_of_the_job_divided_among_its_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert budget_bytes(ingest.LoaderConfig(), 16) == 0.375 * GB
    assert budget_bytes(ingest.LoaderConfig(memory_gb=3), 16) == 3 * GB


@pytest.mark.parametrize("streams", [HD, CLIPS])
def test_large_samples_fit_a_job_of_6_gb_in_smaller_blocks(marked, job_of_6_gb, streams):
    config = config_for(marked, streams)
    plan = plan_of(config)
    assert plan.block_size < 32 and plan.max_workers >= 2
    assert plan.total(plan.max_workers) <= 4.5 * GB < plan.total(plan.max_workers + 1)
    assert ingest.describe(config, memory=True)["memory"] == plan.summary()


@pytest.mark.parametrize(
    ("streams", "settings", "remedy"),
    [
        (HD, {"batch_size": 256}, "Lower loader.batch_size"),
        (HD, {"decode_workers": 16}, r"Lower loader.decode_workers to \d,"),
        (NUMBERS, {"memory_gb": 0.3}, "which is loader.memory_gb. Set loader.decode_workers: 0"),
    ],
)
def test_what_cannot_fit_is_refused(marked, job_of_6_gb, monkeypatch, streams, settings, remedy):
    monkeypatch.setattr("ingest.graph.loader.has_cluster", lambda: False)
    config = config_for(marked, streams, **settings)
    with pytest.raises(ingest.SetupError, match=remedy):
        next(iter(ingest.loader(config)))


def test_batches_that_map_sample_may_shrink_are_refused_only_once_measured(marked, job_of_6_gb):
    config = config_for(marked, HD, batch_size=256)
    pipeline = Pipeline(config).with_map_sample(dict)
    work = PlannedWork(pipeline.shard(pipeline.plan))
    for delivered_bytes in (0, 3 * 3 * 224 * 224):
        require_room(pipeline.plan_memory(work, 1, delivered_bytes), config.loader, 1, 1)
    with pytest.raises(ingest.SetupError, match=r"Lower loader\.batch_size"):
        require_room(pipeline.plan_memory(work, 1, 3 * 3 * 720 * 1280), config.loader, 1, 1)


def test_ranks_that_may_be_on_other_nodes_are_no_reason_to_refuse(marked, job_of_6_gb, monkeypatch):
    config = config_for(marked, HD)
    require_room(plan_of(config, 64), config.loader, 1, 64)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(ingest.SetupError, match=r"Its budget is 0\.56 GB"):
        require_room(plan_of(config, 64), config.loader, 1, 64)


@pytest.mark.parametrize(("batches", "depth"), [(0.5, 1), (3.5, 3), (100, 5)])
def test_the_trainers_queue_is_bounded_in_bytes(marked, batches, depth):
    config = config_for(marked, {TOP: {}})
    with local_loader(config) as loader:
        batch = sum(column.nbytes for column in next(iter(loader)).values())
    with local_loader(config.replace({"loader.memory_gb": batches * batch / 0.15 / GB})) as loader:
        next(iter(loader))
        queue = loader._epochs.reader._items
        wait_until(lambda: not queue._has_room(queue._ready))
        assert queue.depth == depth
