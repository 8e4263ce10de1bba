"""How Ray Train hands a stream to its workers: each rank gets a graph of its own."""

import uuid
from typing import Any

from ray.data import DataIterator, Dataset
from ray.train import DataConfig

from ingest.config import Config
from ingest.errors import ConfigError
from ingest.graph.build import Graph
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.resources import look_at_cluster
from ingest.graph.gate import shared_gate
from ingest.graph.messages import Meeting
from ingest.graph.stream import (
    StreamDataset,
    build_with_origin,
    mark_divided,
    origin_of,
    pool_settings,
)
from ingest.plan.samplers import SamplerWork
from ingest.plan.work import PlannedWork, Work


def data_config(config: Config) -> DataConfig:
    """The `dataset_config` for a Ray Train trainer that reads from `stream`.

    Ray's default would drop the tail of a finite stream and forget its order. With this one, each
    rank gets its own share of the plan and of the CPUs that the trainers leave free.

    Args:
        config: The config of the trainer's streams.
    """
    return _StreamDataConfig(config.loader.strict_batch_order)


class _StreamDataConfig(DataConfig):
    def __init__(self, strict: bool) -> None:
        super().__init__()
        self._strict, self._has_reserved = strict, False

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: Any,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        others = {name: d for name, d in datasets.items() if not origin_of(d.context)}
        shards = super().configure(others, world_size, worker_handles, worker_node_ids, **kwargs)
        for name in datasets.keys() - others.keys():
            iterators = self._divide(name, datasets[name], world_size, worker_node_ids)
            for shard, iterator in zip(shards, iterators, strict=True):
                shard[name] = iterator
        return shards

    def _divide(
        self, name: str, dataset: Dataset, world_size: int, nodes: list[str] | None
    ) -> list[DataIterator]:
        origin = origin_of(dataset.context)
        assert origin is not None
        graph = origin.graph
        dataset.context.execution_options.preserve_order |= self._strict
        mark_divided(dataset.context)
        indices = graph.work.indices if isinstance(graph.work, SamplerWork) else None
        if indices and indices.replicas > 1 and world_size > 1:
            raise ConfigError(
                f"The sampler of {name!r} is for one of {indices.replicas} ranks, but Ray Train "
                "divides a stream among its workers itself. Give it a sampler over all the frames."
            )
        # A user's own operators, and a sampler that can only be run as it goes, must run just once.
        if not (isinstance(dataset, StreamDataset) and nodes) or (
            indices and indices.total is None
        ):
            shards: list[DataIterator] = dataset.streaming_split(world_size, equal=False)
            return shards
        graphs = self._graph_for_each_rank(name, graph, nodes)
        return [
            build_with_origin(own, dataset.context, node).iterator()
            for own, node in zip(graphs, nodes, strict=True)
        ]

    def _graph_for_each_rank(self, name: str, whole: Graph, nodes: list[str]) -> list[Graph]:
        """`nodes` has each rank's node."""
        pipeline, world_size = whole.pipeline, len(nodes)
        works: list[Work]
        if isinstance(whole.work, SamplerWork):
            works = [whole.work.indices.work(0, rank, world_size) for rank in range(world_size)]
            block_size = whole.block_size
        else:
            pipeline = pipeline.balanced(world_size)
            shards = [pipeline.shard(pipeline.plan, rank, world_size) for rank in range(world_size)]
            works, block_size = [PlannedWork(shard) for shard in shards], shards[0].block_size
        # The trainers hold their CPUs by now. But all streams are divided before any starts, so
        # they all see the same CPUs free, and only the main one may reserve them.
        is_main = not self._has_reserved and (name == "train" or works[0].max_blocks is None)
        self._has_reserved |= is_main
        pool = plan_pool(
            look_at_cluster(),
            pool_settings(pipeline.catalog.config),
            sharers=world_size,
            may_reserve=is_main,
            max_blocks=works[0].max_blocks,
        )
        # A pool that grew before a slower rank had started its own would take that rank's CPUs.
        may_grow = pool.most > pool.size
        meeting = Meeting(whole.gate, uuid.uuid4().hex, world_size) if may_grow else None
        # One gate could not keep up with hundreds of ranks, so each further node gets its own.
        gates = [whole.gate if node == nodes[0] else shared_gate(node) for node in nodes]
        return [
            Graph(pipeline, work, block_size, pool, gate, None, meeting)
            for work, gate in zip(works, gates, strict=True)
        ]
