"""Graphs that start at the same moment, with stand-ins for the cluster. No Ray is started."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from ray.data import DataContext

from ingest.graph import build, owned
from ingest.graph.cluster.resources import Cluster, Node
from ingest.plan.work import PlannedWork
from ingest.samples.pipeline import Pipeline
from tests.support import NUMBERS, config_for


def test_loaders_that_start_together_keep_their_options_and_reserve_the_cpus_once(
    marked, monkeypatch
):
    def to_dataset(_):
        time.sleep(0.2)
        dataset = mock.Mock()
        is_ordered = DataContext.get_current().execution_options.preserve_order
        dataset.map_batches().iterator.return_value = is_ordered
        return dataset

    def start(is_strict):
        pipeline = Pipeline(config_for(marked, NUMBERS, strict_batch_order=is_strict))
        work = PlannedWork(pipeline.shard(pipeline.plan))
        return owned.start(pipeline, work, pipeline.plan_memory(work, 1), 1)

    stand_ins = {
        "connect_rank": mock.Mock(),
        "get_coordinator": mock.Mock(),
        "is_managed_ray": lambda: False,
        "snapshot_cluster": lambda _: Cluster((Node("a", 2),), free_cpus=2),
        "OwnedExecution": lambda is_ordered, graph, *_: mock.Mock(
            is_ordered=is_ordered, cpus=graph.pool.cpus
        ),
        "_reserving_cpus": set(),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(owned, name, value)
    monkeypatch.setattr(build, "TokenSource", lambda *_: mock.Mock(to_dataset=to_dataset))
    monkeypatch.setattr(build, "prepare_ray_data", mock.Mock())
    monkeypatch.setattr(build, "ray", mock.Mock())
    default = DataContext.get_current()
    with ThreadPoolExecutor(2) as threads:
        strict, loose = threads.map(start, [True, False])
    assert (strict.is_ordered, loose.is_ordered) == (True, False)
    assert strict.cpus + loose.cpus == 1 and DataContext.get_current() is default
