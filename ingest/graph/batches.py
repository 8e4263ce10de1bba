"""`ingest.batches`: finds out what a Ray dataset is, and reads it as a source of blocks."""

import sys

from ray.data import DataIterator, Dataset

from ingest.config import Config
from ingest.delivery.audit import AuditedSource
from ingest.delivery.batches import Batches
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Device, Format, collator
from ingest.delivery.rank import find_rank
from ingest.errors import ConfigError
from ingest.graph import execution
from ingest.graph.stream import StreamDataset, is_divided, origin_of, without_origin
from ingest.plan.samplers import SamplerWork
from ingest.plan.work import PlannedWork
from ingest.samples.block import BlockSource
from ingest.samples.in_process import InProcessBlocks


def batches(
    dataset: Dataset | DataIterator,
    config: Config,
    *,
    format: Format = "torch",
    device: Device = None,
) -> Batches:
    """Batches of `loader.batch_size` from a stream, or from a Ray Train shard of one.

    Args:
        dataset: What `stream` returned, with or without operators of your own, or a shard of that.
        config: The stream's config.
        format: "torch" for tensors, with lists for text, or "numpy" for arrays.
        device: Where the tensors go. For a CUDA device they are pinned, and copied ahead of time.

    Returns:
        An iterator of dicts. The graph starts at once, and stops when the iterator is closed.

    Raises:
        ConfigError: Several ranks would each get the whole stream, or Ray Train has divided it
            without `data_config`.
        IngestError: While iterating: the first fault that a worker met, or a lost worker.
    """
    collate, loader = collator(format, device), config.loader
    iterator = dataset.iterator() if isinstance(dataset, Dataset) else dataset
    context = iterator.get_context()
    origin = origin_of(context)
    source: BlockSource
    if origin is None:  # The dataset is not one of our streams.
        source = execution.Execution(iterator, None, None, loader.stall_timeout_s)
        return Batches(source, loader.batch_size, collate)
    graph = origin.graph
    pipeline, work = graph.pipeline, graph.work
    shard = work.first if isinstance(work, PlannedWork) else None
    if not (isinstance(dataset, Dataset) or is_divided(context)) and _is_train_worker():
        raise ConfigError(
            "Ray Train has divided this stream in its default way, which drops the last samples of "
            "a finite stream and forgets its order. Pass dataset_config=ingest.data_config(config) "
            "to the trainer."
        )
    is_whole = not is_divided(context) and not hasattr(iterator, "world_size")
    if shard and is_whole and pipeline.catalog.split != "validation" and find_rank().world_size > 1:
        raise ConfigError(
            "This process is one of several ranks, and a stream is not divided among them, so each "
            "would get the same samples. Use ingest.loader, or a Ray Train shard. To give one rank "
            "all samples, pass rank=0 and world_size=1 to ingest.loader."
        )
    is_in_process = pipeline.catalog.config.loader.decode_workers == 0
    if origin.is_rank_shard:  # Ray Train has been given a graph for each rank.
        assert isinstance(work, PlannedWork | SamplerWork)
        own = work.first if isinstance(work, PlannedWork) else work.shard
        source = (
            InProcessBlocks(pipeline, work)
            if is_in_process
            else execution.run(graph, without_origin(context))
        )
        return Batches(
            source,
            loader.batch_size,
            collate,
            pipeline,
            shard,
            Epoch.of_share(own, loader.batch_size),
            own.world_size,
        )
    if isinstance(dataset, StreamDataset):
        # With no operator after it, a stream is built anew, sized for what is free at this moment.
        block_size, sharers = graph.block_size, 1
        # A sampler without a length tells its end soonest to a graph that could take another.
        is_open = shard is None and work.max_blocks is None
        if isinstance(work, SamplerWork):
            sharers = work.indices.replicas
        else:
            shard = pipeline.shard(pipeline.plan)
            work, block_size = PlannedWork(shard), shard.block_size
        source = (
            InProcessBlocks(pipeline, work)
            if is_in_process
            else execution.start(
                pipeline,
                work,
                block_size,
                sharers,
                is_refillable=is_open,
                context=without_origin(context),
            )
        )
        return Batches(source, loader.batch_size, collate, pipeline, shard)
    # The user has added operators, or has split the stream, so their dataset is run as it is.
    source = execution.Execution(iterator, graph.gate, origin.address, loader.stall_timeout_s)
    audited = AuditedSource(source, pipeline, graph.block_size) if shard else source
    world_size = iterator.world_size() if hasattr(iterator, "world_size") else 1
    return Batches(audited, loader.batch_size, collate, pipeline, shard, world_size=world_size)


def _is_train_worker() -> bool:
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except RuntimeError:  # Ray's answer outside a training function.
        return False
    return True
