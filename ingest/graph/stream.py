"""`ingest.stream`: returns the graph as a `ray.data.Dataset`."""

from dataclasses import replace

import ray
from ray.data import DataContext, Dataset

from ingest.catalog import Split
from ingest.config import ConfigLike, as_config
from ingest.graph.build import Graph
from ingest.graph.cluster.address import has_cluster
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.resources import snapshot_cluster
from ingest.graph.cluster.start import connect
from ingest.graph.coordinator import get_coordinator
from ingest.graph.origin import StreamDataset, build_with_origin
from ingest.plan.samplers import Sampler
from ingest.plan.sizes import BLOCK_BYTES
from ingest.plan.state import SavedState
from ingest.plan.state_io import require_all_ranks
from ingest.plan.work import PlannedWork, SamplerWork, Tasks, Work
from ingest.samples.pipeline import Pipeline
from ingest.samples.trial import try_user_code


def stream(
    config: ConfigLike,
    *,
    sampler: Sampler | None = None,
    split: Split = "train",
    state: SavedState | None = None,
) -> Dataset:
    """Returns the config's samples as a Ray dataset, one per row. It starts Ray if necessary.

    The config's hook and transforms are tried on one sample first, and raise their own errors.

    Args:
        config: The mixture, its streams and the loader's settings.
        sampler: Indices into the selected frames of all datasets, which are followed exactly.
        split: "train", "validation" or "all".
        state: A saved `state_dict()`, or a list of each rank's. Its samples are left out.

    Returns:
        A dataset that is endless, unless `loader.passes` or the sampler ends it.

    Raises:
        ConfigError: The config asks for what the datasets lack, or does not fit `state`.
        DataError: A dataset's metadata is damaged.
        SetupError: The cluster has too few CPUs, or cannot be reached.
    """
    config = as_config(config)
    pipeline = Pipeline(config, split, state)
    require_all_ranks(state)
    pipeline.catalog.warn(has_sampler=sampler is not None)
    try_user_code(pipeline.catalog, pipeline.transforms, workers_may_differ=has_cluster())
    return build_stream(pipeline, sampler)


def build_stream(pipeline: Pipeline, sampler: Sampler | None = None) -> Dataset:
    """Does the work of `stream`, for datasets that are open and planned."""
    config, pipeline = pipeline.catalog.config, pipeline.for_ranks(1)
    work: Work
    if sampler is not None:
        work = SamplerWork(pipeline.run_sampler(sampler))
    connect()
    if sampler is None:
        # The user may split this one graph among all the cluster's GPUs. In strict order the
        # blocks decide the batches, so there they must not depend on the cluster.
        gpus = 1 if config.loader.strict_batch_order else ray.cluster_resources().get("GPU", 1)
        work = PlannedWork(pipeline.shard(pipeline.plan, consumers=gpus))
    memory = pipeline.plan_memory(work, 1)
    if config.loader.strict_batch_order:  # Nor on this machine's memory.
        fits = max(1, BLOCK_BYTES // pipeline.catalog.sample_bytes)
        memory = replace(memory, block_size=min(work.block_size, fits))
    # The workers reserve no CPUs, which leaves room for trainers and for the user's own operators.
    pool = plan_pool(
        snapshot_cluster(),
        config.loader,
        may_reserve=False,
        max_blocks=Tasks(work, memory.block_size).max_blocks,
        memory=memory,
    )
    graph = Graph(pipeline, work, memory, pool, get_coordinator())
    dataset = build_with_origin(graph, DataContext.get_current())
    dataset.__class__ = StreamDataset  # Ray has no public way to build a subclass of Dataset.
    return dataset
