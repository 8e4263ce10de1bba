"""Builds the graph: the source of tickets, and then the pool that makes a block for each."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset

from ingest.graph.cluster.logs import hide_restart_warning, hide_tracebacks_of_our_errors
from ingest.graph.cluster.pool import Pool, remote_options
from ingest.graph.messages import Address, Meeting
from ingest.graph.source import tickets
from ingest.graph.stats_leak import trim_statistics
from ingest.graph.worker import ReadAndDecode
from ingest.plan.samplers import SamplerWork
from ingest.plan.work import Work
from ingest.samples.pipeline import Pipeline

# Ray counts each task in flight as about two blocks, and keeps a quarter of a limit for the source.
_BLOCKS_PER_WORKER, _SPARE_BLOCKS = 8, 8
_LEAST_LIMIT_BYTES = 1 << 20


@dataclass(frozen=True, repr=False)
class Graph:
    """All that one graph is built from."""

    pipeline: Pipeline
    work: Work
    block_size: int
    pool: Pool
    gate: Any
    cores: list[int] | None = None  # Of this machine, for the workers to run on.
    meeting: Meeting | None = None


def build(graph: Graph, address: Address, context: DataContext, node: str | None = None) -> Dataset:
    """The graph as a dataset of one row per sample, with a copy of `context`.

    Its source runs on `node`, by default this one. That should be where the dataset will be read,
    so that the loss of no other node interrupts the source.
    """
    hide_tracebacks_of_our_errors()
    hide_restart_warning()
    pool, loader = graph.pool, graph.pipeline.catalog.config.loader
    options = remote_options(pool, loader)
    node = node or ray.get_runtime_context().get_node_id()
    context = _configured(context.copy(), graph, address)
    is_ordered = context.execution_options.preserve_order
    with DataContext.current(context):
        rows = tickets(graph.gate, address, graph.work, pool.most, node, graph.meeting)
    return rows.map_batches(
        ReadAndDecode,
        fn_constructor_args=[graph.pipeline, graph.gate, address, graph.cores, is_ordered],
        batch_size=1,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            min_size=pool.size,
            max_size=pool.most,
            # A worker runs both of its tasks at once. One that only queued would have to wait for
            # a slow one before it.
            max_tasks_in_flight_per_actor=2,
            max_concurrent_calls_per_actor=2,
            enable_true_multi_threading=True,
        ),
        **options,
    )


def _configured(context: DataContext, graph: Graph, address: Address) -> DataContext:
    catalog, options = graph.pipeline.catalog, context.execution_options
    options.preserve_order |= catalog.config.loader.strict_batch_order
    options.preserve_order |= isinstance(graph.work, SamplerWork)
    context.target_max_block_size = None  # A task's block has the right size, and stays whole.
    context.execution_no_progress_timeout_s = -1  # A trainer may pause. The gate notices a hang.
    # Ray's iterator holds on to two blocks that have been read. Where few fit into the object
    # store, the pool would wait for those for ever. With this, an idle pool may start one task.
    context.object_store_memory_pressure_fraction = 1e-9
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # Ray adds workers only when tasks queue up inside them, and ours never do.
    context.autoscaling_config = dataclasses.replace(
        context.autoscaling_config, actor_pool_util_upscaling_threshold=0.9
    )
    if address.has_own_reader:
        # Without a limit, Ray fills half of its object store with frames that nobody needs yet.
        blocks = _BLOCKS_PER_WORKER * graph.pool.most + _SPARE_BLOCKS
        limit = max(_LEAST_LIMIT_BYTES, blocks * graph.block_size * catalog.sample_bytes)
        limits = options.resource_limits
        options.resource_limits = limits.copy(
            object_store_memory=min(limit, limits.object_store_memory)
        )
    trim_statistics(context)
    return context
