"""Builds the Ray dataset: a source of tokens, then a pool of workers that make a block for each."""

import dataclasses
import os
import threading
from dataclasses import dataclass

import ray
from ray.actor import ActorHandle
from ray.data import ActorPoolStrategy, DataContext, Dataset

from ingest.graph.cluster.pool import Pool, placed_options, remote_options
from ingest.graph.cluster.ray_internals import free_cpus_by_node, mark_as_our_graph
from ingest.graph.cluster.session import prepare_ray_data
from ingest.graph.messages import ExecutionKey
from ingest.graph.pool_internals import follow_demand
from ingest.graph.source import TokenSource
from ingest.graph.stats_leak import trim_statistics
from ingest.graph.worker import ReadAndDecode
from ingest.plan.work import SamplerWork, Tasks, Work
from ingest.samples.memory import STORE_BLOCKS_PER_WORKER, STORE_SPARE_BLOCKS, MemoryPlan
from ingest.samples.pipeline import Pipeline

# If Ray Data fetches a block's metadata in a thread, each task takes two scheduler steps to finish,
# which slows blocks of under 0.25 s. Ray reads this undocumented variable at a process's first
# execution. It is set on import because the actor that executes a `streaming_split` never builds
# the dataset, and only unpickles it.
os.environ.setdefault("RAY_DATA_METADATA_PREFETCH_ON_THREAD", "0")

_MIN_LIMIT_BYTES = 1 << 20
# Each loader starts its graph in a thread of its own, but Ray's current `DataContext` is global. So
# two graphs that were built at once could get each other's options, including `preserve_order`.
build_lock = threading.RLock()


@dataclass(frozen=True, repr=False)
class Graph:
    """Everything that is needed to build one Ray dataset."""

    pipeline: Pipeline
    work: Work  # The blocks to make.
    memory: MemoryPlan
    pool: Pool
    coordinator: ActorHandle
    cores: list[int] | None = None  # The CPU affinity of the workers, if they are on this machine.
    will_decode: bool = False  # Whether the workers should import the decoder before any block.

    def tasks(self, work: Work) -> Tasks:
        """Returns the blocks of `work`, split to the size that the workers have memory for."""
        return Tasks(work, self.memory.block_size)


def build_dataset(
    graph: Graph, key: ExecutionKey, context: DataContext, node: str | None = None
) -> Dataset:
    """Returns the graph as a lazy Ray dataset of one row per sample. `context` is copied.

    The source runs on the node with the id `node`, by default this one. That should be the
    consumer's node, so that the loss of any other node leaves the source running.
    """
    prepare_ray_data()
    pool = graph.pool
    options = remote_options(pool, graph.pipeline.catalog.config.loader)
    if pool.places:
        options |= placed_options(pool, range(pool.initial_size), free_cpus_by_node())
    context = context.copy()
    _configure(context, graph, key)
    is_ordered = context.execution_options.preserve_order
    source = TokenSource(graph.coordinator, key, graph.tasks(graph.work), pool.max_size)
    with build_lock, DataContext.current(context):
        tokens = source.to_dataset(node or ray.get_runtime_context().get_node_id())
    return tokens.map_batches(
        ReadAndDecode,
        fn_constructor_args=[
            graph.pipeline,
            graph.coordinator,
            key,
            graph.cores,
            is_ordered,
            graph.will_decode,
            pool.other_homes,
        ],
        batch_size=1,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            min_size=pool.initial_size,
            max_size=pool.max_size,
            # A worker runs both of its tasks at once, so neither queues behind a slow one.
            max_tasks_in_flight_per_actor=2,
            max_concurrent_calls_per_actor=2,
            enable_true_multi_threading=True,
        ),
        **options,
    )


def _configure(context: DataContext, graph: Graph, key: ExecutionKey) -> None:
    """Sets Ray Data's options, in place, for an endless dataset whose consumer may pause."""
    catalog, options = graph.pipeline.catalog, context.execution_options
    options.preserve_order |= catalog.config.loader.strict_batch_order
    options.preserve_order |= isinstance(graph.work, SamplerWork)
    context.target_max_block_size = None  # A worker's block has the right size, and stays whole.
    context.execution_no_progress_timeout_s = -1  # The coordinator detects stalls instead.
    # Ray's iterator holds on to two blocks that were already consumed. If few blocks fit into the
    # object store, the pool would wait for that memory for ever. An undocumented side effect of a
    # tiny fraction is that an idle pool may always start one task.
    context.object_store_memory_pressure_fraction = 1e-9
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # By default Ray adds workers only when tasks queue up inside them, and ours never do. This
    # matters where `follow_demand` is not in effect, as in a union with another dataset.
    context.autoscaling_config = dataclasses.replace(
        context.autoscaling_config, actor_pool_util_upscaling_threshold=0.9
    )
    per_worker = 0
    if key.is_run_by_ingest:
        mark_as_our_graph(context)
        # Without a limit, Ray fills half of its object store with blocks that nobody needs yet.
        block, limits = graph.memory.block, options.resource_limits
        limit = (STORE_BLOCKS_PER_WORKER * graph.pool.initial_size + STORE_SPARE_BLOCKS) * block
        if (limit := max(limit, _MIN_LIMIT_BYTES)) < limits.object_store_memory:
            options.resource_limits = limits.copy(object_store_memory=limit)
            per_worker = STORE_BLOCKS_PER_WORKER * block
    follow_demand(context, graph.pool, key.execution, per_worker)
    trim_statistics(context)
