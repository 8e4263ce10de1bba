"""`ingest.data_config`: shards a dataset for Ray Train by giving each rank a graph of its own."""

from typing import Any

import ray
from ray.data import DataIterator, Dataset
from ray.train import DataConfig

from ingest.config import ConfigLike, as_config
from ingest.errors import ConfigError
from ingest.graph.build import Graph
from ingest.graph.cluster.homes import place_pools, room_on_nodes, wants_homes
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.ray_internals import free_cpus_by_node
from ingest.graph.cluster.resources import snapshot_cluster
from ingest.graph.coordinator import get_coordinator
from ingest.graph.origin import ORIGIN, SHARDED_BY_DATA_CONFIG, StreamDataset, build_with_origin
from ingest.graph.survey import Survey
from ingest.plan.work import PlannedWork, SamplerWork, Tasks, Work


def data_config(config: ConfigLike) -> DataConfig:
    """Returns the `dataset_config` for a Ray Train trainer that reads from `stream`.

    Ray's default would drop the tail of a finite dataset and forget its order. With this one, each
    rank gets its own shard of the plan, and an equal part of the CPUs that the trainers leave free.

    Args:
        config: The config that `stream` was given.

    Returns:
        A `ray.train.DataConfig`. It leaves datasets that are not from `stream` to Ray's default.
    """
    config = as_config(config)
    return _StreamDataConfig(config.loader.strict_batch_order)


class _StreamDataConfig(DataConfig):
    def __init__(self, preserve_order: bool) -> None:
        super().__init__()
        self._preserve_order, self._has_reserved_cpus = preserve_order, False
        self._survey: Survey | None = None

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: Any,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        """Returns each rank's iterators, by dataset name. Ray Train calls it."""
        others = {name: d for name, d in datasets.items() if not d.context.get_config(ORIGIN)}
        shards = super().configure(others, world_size, worker_handles, worker_node_ids, **kwargs)
        # "train" goes first, so that it gets to reserve CPUs.
        for name in sorted(datasets.keys() - others.keys(), key=lambda key: (key != "train", key)):
            iterators = self._shard(name, datasets[name], world_size, worker_node_ids)
            for shard, iterator in zip(shards, iterators, strict=True):
                shard[name] = iterator
        return shards

    def _shard(
        self, name: str, dataset: Dataset, world_size: int, nodes: list[str] | None
    ) -> list[DataIterator]:
        """Returns an iterator for each rank of a dataset that comes from `stream`.

        Each rank gets a graph of its own if possible. But a user's operators, and a sampler without
        a length, have to run exactly once, so such a dataset goes through `streaming_split`.
        """
        graph: Graph = ray.get(dataset.context.get_config(ORIGIN).graph_ref)
        dataset.context.execution_options.preserve_order |= self._preserve_order
        dataset.context.set_config(SHARDED_BY_DATA_CONFIG, True)
        indices = graph.work.indices if isinstance(graph.work, SamplerWork) else None
        if indices and indices.replicas > 1 and world_size > 1:
            raise ConfigError(
                f"The sampler of {name!r} is for one of {indices.replicas} ranks, but Ray Train "
                "divides a stream among its workers itself. Give it a sampler over all the frames."
            )
        must_run_once = not isinstance(dataset, StreamDataset) or (
            indices and indices.total is None
        )
        if must_run_once or not nodes:
            return list(dataset.streaming_split(world_size, equal=False))
        return [
            build_with_origin(rank_graph, dataset.context, node).iterator()
            for rank_graph, node in zip(self._rank_graphs(name, graph, nodes), nodes, strict=True)
        ]

    def _rank_graphs(self, name: str, whole: Graph, nodes: list[str]) -> list[Graph]:
        """Divides the work of `whole` into one graph per rank. `nodes` has each rank's node id."""
        pipeline, world_size = whole.pipeline, len(nodes)
        loader, cluster = pipeline.catalog.config.loader, snapshot_cluster()
        works: list[Work]
        survey = None
        if isinstance(whole.work, SamplerWork):
            works = [SamplerWork(whole.work.indices, 0, r, world_size) for r in range(world_size)]
        else:
            # A validation dataset gets the homes of training, whose workers hold CPUs by now.
            if not (self._survey and self._survey.is_current(nodes, cluster)):
                self._survey = Survey.take(nodes, cluster, loader)
            survey = self._survey
            pipeline = pipeline.for_ranks(world_size, survey.nodes)
            if pipeline.catalog.split != "validation":
                survey.remember(pipeline.plan, loader.cache_dir)
            shards = [pipeline.shard(pipeline.plan, rank, world_size) for rank in range(world_size)]
            works = [PlannedWork(shard) for shard in shards]
        memory = pipeline.plan_memory(works[0], world_size)
        # All datasets are sharded before any starts, so they all see the same CPUs free. Only one
        # may reserve those: the first that is called "train" or is endless.
        reserves = not self._has_reserved_cpus and (name == "train" or works[0].max_blocks is None)
        self._has_reserved_cpus |= reserves
        pool = plan_pool(
            cluster,
            loader,
            ranks=world_size,
            may_reserve=reserves,
            max_blocks=Tasks(works[0], memory.block_size).max_blocks,
            memory=memory,
            is_validation=pipeline.catalog.split == "validation",
        )
        pools = [pool] * world_size
        if survey and len(survey.nodes) > 1 and wants_homes(pipeline.plan.shards, pool, cluster):
            room = room_on_nodes(cluster, free_cpus_by_node(), loader, world_size, memory.worker)
            pools = place_pools(pool, survey.homes, room, loader.decode_workers is not None)
        # One coordinator could not keep up with hundreds of ranks, so each node gets its own.
        # The ranks on rank 0's node use the one that `stream` made.
        coordinators = [whole.coordinator if n == nodes[0] else get_coordinator(n) for n in nodes]
        return [
            Graph(pipeline, work, memory, own, coordinator)
            for work, own, coordinator in zip(works, pools, coordinators, strict=True)
        ]
