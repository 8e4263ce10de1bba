"""`ingest.stream`: the graph as a `ray.data.Dataset`, and how to recognise one again."""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.data import DataContext, Dataset
from typing_extensions import Self

from ingest.catalog import Split
from ingest.config import Config, LoaderConfig
from ingest.graph.build import Graph, build
from ingest.graph.cluster.pool import plan_pool
from ingest.graph.cluster.resources import look_at_cluster
from ingest.graph.cluster.start import connect
from ingest.graph.gate import shared_gate
from ingest.graph.messages import Address
from ingest.plan.samplers import Sampler, SamplerWork
from ingest.plan.state import SavedState
from ingest.plan.work import PlannedWork
from ingest.samples.pipeline import Pipeline

_ORIGIN, _DIVIDED = "ingest.origin", "ingest.divided"


class StreamDataset(Dataset):
    """A stream to which no operator has been added, since Ray's operators return plain datasets.

    `ingest.batches` and `ingest.data_config` build such a stream's graph again when it is read,
    for the ranks and the free CPUs that there are by then.
    """


@dataclass(frozen=True, repr=False)
class Origin:
    """In a dataset's context: the graph that it was built from, or began as."""

    stored_graph: Any  # In the object store, since Ray sends a context along with every task.
    address: Address
    is_rank_shard: bool = False  # It is one rank's graph, sized and with nothing added.

    @property
    def graph(self) -> Graph:
        graph: Graph = ray.get(self.stored_graph)
        return graph

    def __deepcopy__(self, _: object) -> Self:
        return self


def stream(
    config: Config,
    *,
    sampler: Sampler | None = None,
    split: Split = "train",
    state: SavedState | None = None,
) -> Dataset:
    """The config's samples as a Ray dataset, one per row. It starts Ray if need be.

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
    pipeline = Pipeline(config, split, state)
    pipeline.catalog.warn(has_sampler=sampler is not None)
    work: PlannedWork | SamplerWork
    if sampler is not None:
        work = pipeline.run_sampler(sampler).work()
        block_size = work.indices.block_size
    connect()
    if sampler is None:
        # The user may split this one graph among all the cluster's GPUs. In strict order the
        # blocks decide the batches, so there they must not depend on the cluster.
        gpus = 1 if config.loader.strict_batch_order else ray.cluster_resources().get("GPU", 1)
        work = PlannedWork(pipeline.shard(pipeline.plan, readers=gpus))
        block_size = work.first.block_size
    # The workers reserve no CPUs, which leaves room for trainers and for the user's own operators.
    pool = plan_pool(
        look_at_cluster(), pool_settings(config), may_reserve=False, max_blocks=work.max_blocks
    )
    graph = Graph(pipeline, work, block_size, pool, shared_gate())
    dataset = build_with_origin(graph, DataContext.get_current())
    dataset.__class__ = StreamDataset
    return dataset


def pool_settings(config: Config) -> LoaderConfig:
    """Returns the loader's settings for a graph, which needs a worker if Ray is to run it."""
    loader = config.loader
    return loader.model_copy(update={"decode_workers": 1}) if loader.decode_workers == 0 else loader


def build_with_origin(graph: Graph, context: DataContext, rank_node: str | None = None) -> Dataset:
    """A dataset that anyone may run, any number of times. With `rank_node`, a rank's shard."""
    address = Address(uuid.uuid4().hex, "")
    dataset = build(graph, address, context, rank_node)
    dataset.context.set_config(_ORIGIN, Origin(ray.put(graph), address, rank_node is not None))
    return dataset


def origin_of(context: DataContext) -> Origin | None:
    origin: Origin | None = context.get_config(_ORIGIN)
    return origin


def mark_divided(context: DataContext) -> None:
    """Records that `data_config`, and not Ray Train's default, divides this dataset."""
    context.set_config(_DIVIDED, True)


def is_divided(context: DataContext) -> bool:
    return bool(context.get_config(_DIVIDED))


def without_origin(context: DataContext) -> DataContext:
    context = context.copy()
    context.remove_config(_ORIGIN)
    return context
