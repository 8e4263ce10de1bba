"""Records in a Ray dataset's context which graph it was built from.

The context survives a user's operators and Ray Train's sharding. So `ingest.batches` and
`ingest.data_config` can recognise a dataset that began as `ingest.stream`, and rebuild its graph.
"""

import uuid
from dataclasses import dataclass

import ray
from ray.data import DataContext, Dataset
from typing_extensions import Self

from ingest.graph.build import Graph, build_dataset
from ingest.graph.messages import ExecutionKey

# Keys of `DataContext.get_config`: the `Origin`, and True once `data_config` shards the dataset.
ORIGIN, SHARDED_BY_DATA_CONFIG = "ingest.origin", "ingest.sharded"


class StreamDataset(Dataset):
    """The dataset that `ingest.stream` returns, as long as no operator has been added to it.

    Ray's operators return plain datasets, so the class shows that the graph is unchanged. It can
    then be rebuilt when it is read, for the ranks and the free CPUs that there are by then.
    """


@dataclass(frozen=True, repr=False)
class Origin:
    """The graph that a dataset was built from, before any operator was added."""

    graph_ref: ray.ObjectRef  # Not the graph itself, since Ray sends the context with every task.
    key: ExecutionKey
    is_rank_shard: bool = False  # Whether `data_config` built this graph for one rank.

    def __deepcopy__(self, _: object) -> Self:
        """Returns itself. Ray deep-copies a context for each operator, and this is immutable."""
        return self


def build_with_origin(graph: Graph, context: DataContext, rank_node: str | None = None) -> Dataset:
    """Builds a dataset that carries its `Origin`, and that any process may execute many times.

    If the graph is one rank's shard, `rank_node` is the id of that rank's node.
    """
    key = ExecutionKey(channel=uuid.uuid4().hex, execution="")
    dataset = build_dataset(graph, key, context, rank_node)
    dataset.context.set_config(ORIGIN, Origin(ray.put(graph), key, rank_node is not None))
    return dataset


def without_origin(context: DataContext) -> DataContext:
    """Returns a copy of the context that has no `Origin`, for building another graph with."""
    context = context.copy()
    context.remove_config(ORIGIN)
    return context
