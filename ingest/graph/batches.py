"""`ingest.batches`: reads a Ray dataset, or a Ray Train shard of one, as batches."""

import functools
import sys
from dataclasses import replace

import ray
from ray.data import DataContext, DataIterator, Dataset

from ingest.config import ConfigLike, as_config
from ingest.delivery.audit import AuditedSource
from ingest.delivery.batches import Batches
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Device, Format, make_collate
from ingest.delivery.rank import find_rank
from ingest.errors import ConfigError
from ingest.graph import execution, metrics, owned
from ingest.graph.build import Graph
from ingest.graph.loader import start_blocks
from ingest.graph.origin import ORIGIN, SHARDED_BY_DATA_CONFIG, StreamDataset, without_origin
from ingest.plan.rank_shard import RankShard
from ingest.plan.work import PlannedWork, SamplerWork, Work
from ingest.samples.block import Block, BlockSource
from ingest.samples.memory import MemoryPlan
from ingest.samples.pipeline import Pipeline


def batches(
    dataset: Dataset | DataIterator,
    config: ConfigLike,
    *,
    format: Format = "torch",
    device: Device = None,
) -> Batches:
    """Returns batches of `loader.batch_size` from a Ray dataset, or from a Ray Train shard.

    Args:
        dataset: What `stream` returned, with or without operators of your own, or a shard of that.
        config: The config that `stream` was given.
        format: "torch" for tensors, with lists for text, or "numpy" for arrays.
        device: Where the tensors go. For a CUDA device they are pinned, and copied ahead of time.

    Returns:
        An iterator of dicts. It starts to load at once, and stops when it is closed.

    Raises:
        ConfigError: Several ranks would each get the whole dataset, or Ray Train has sharded it
            without `data_config`.
        IngestError: While iterating: the first error in a worker, or a lost worker.
    """
    config = as_config(config)
    metrics.enable()
    collate, loader = make_collate(format, device), config.loader
    iterator = dataset.iterator() if isinstance(dataset, Dataset) else dataset
    context = iterator.get_context()
    source: BlockSource
    if (origin := context.get_config(ORIGIN)) is None:  # It does not come from `stream`.
        source = execution.Execution(iterator, None, None, loader.stall_timeout_s)
        return Batches(source, loader.batch_size, collate)

    graph: Graph = ray.get(origin.graph_ref)
    pipeline, work = graph.pipeline, graph.work
    shard = work.first if isinstance(work, PlannedWork) else None  # A sampler has no data state.
    if not context.get_config(SHARDED_BY_DATA_CONFIG):
        _validate_sharding(dataset, graph)
    epoch, world_size = None, 1
    if origin.is_rank_shard:  # `data_config` has sized a graph for this rank.
        rank_shard = work.first if isinstance(work, PlannedWork) else work.shard
        epoch, world_size = Epoch.for_shard(rank_shard, loader.batch_size), rank_shard.world_size
        start = functools.partial(_start_as_planned, graph, without_origin(context))
        source = start_blocks(pipeline, work, world_size, start_graph=start, prefetches=True)
    elif isinstance(dataset, StreamDataset):
        source, shard = _start_resized(graph, without_origin(context))
    else:  # The user has added operators or split the dataset, so it has to run as it is.
        timeout_s = loader.stall_timeout_s
        source = execution.Execution(iterator, graph.coordinator, origin.key, timeout_s)
        source = AuditedSource(source, pipeline, graph.tasks(work)) if shard else source
        world_size = iterator.world_size() if hasattr(iterator, "world_size") else 1
    return Batches(source, loader.batch_size, collate, pipeline, shard, epoch, world_size)


def _start_as_planned(
    graph: Graph,
    context: DataContext,
    pipeline: Pipeline,
    work: Work,
    memory: MemoryPlan,
    world_size: int,
    *,
    is_persistent: bool,
    first_block: Block | None,
) -> owned.OwnedExecution:
    """Stands in for `owned.start` where `data_config` has already sized the rank's graph."""
    graph = replace(graph, memory=memory)  # Only this process knows its node's memory and ranks.
    return owned.run(graph, context, is_persistent=is_persistent, first_block=first_block)


def _start_resized(graph: Graph, context: DataContext) -> tuple[BlockSource, RankShard | None]:
    """Starts a new graph in place of `graph`, sized for one consumer and the CPUs now free.

    Returns its blocks, and its shard of the plan. The shard is None if it follows a sampler.
    """
    pipeline, work = graph.pipeline, graph.work
    if isinstance(work, SamplerWork):
        shard, ranks = None, work.indices.replicas
    else:
        shard = pipeline.shard(pipeline.plan)
        work, ranks = PlannedWork(shard), 1
    # A persistent graph reports the end of a sampler without a length at once. Any other graph
    # would first have to run all of its remaining read tasks.
    is_persistent = shard is None and work.max_blocks is None
    start = functools.partial(owned.start, context=context)
    source = start_blocks(
        pipeline, work, ranks, is_persistent=is_persistent, start_graph=start, prefetches=True
    )
    return source, shard


def _validate_sharding(dataset: Dataset | DataIterator, graph: Graph) -> None:
    """Raises if ranks would lose or repeat samples of a dataset that `data_config` has not seen."""
    if not isinstance(dataset, Dataset) and _is_train_worker():
        raise ConfigError(
            "Ray Train has divided this stream in its default way, which drops the last samples of "
            "a finite stream and forgets its order. Pass dataset_config=ingest.data_config(config) "
            "to the trainer."
        )
    is_split = hasattr(dataset, "world_size")  # Only the iterators of `streaming_split` have it.
    needs_shards = (
        isinstance(graph.work, PlannedWork) and graph.pipeline.catalog.split != "validation"
    )
    if needs_shards and not is_split and find_rank().world_size > 1:
        raise ConfigError(
            "This process is one of several ranks, and a stream is not divided among them, so each "
            "would get the same samples. Use ingest.loader, or a Ray Train shard. To give one rank "
            "all samples, pass rank=0 and world_size=1 to ingest.loader."
        )


def _is_train_worker() -> bool:
    """Returns whether this code runs in a Ray Train worker. It does not import Ray Train."""
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except RuntimeError:  # Ray raises this outside a training function.
        return False
    return True
