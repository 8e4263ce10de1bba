"""Chooses the number of shards, the shape of the grid and each rank's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ingest.catalog import Catalog
from ingest.plan import sizes
from ingest.plan.deal import Columns
from ingest.plan.placement import Node, assign_columns, default_shards, holding
from ingest.plan.state import DataState


@dataclass(frozen=True)
class Ranks:
    """Those who read the plan. Without `nodes`, nothing is known of their caches."""

    world_size: int = 1
    nodes: Sequence[Node] | None = None


@dataclass(frozen=True)
class Layout:
    """The fields of `MixSpec` that have these names, and the ranks' columns if they have any."""

    shards: int | None
    lanes: int
    depth: int
    columns: int = 0
    owned: Columns | None = None


def choose_layout(
    catalog: Catalog, depth: int, previous: DataState | None, ranks: Ranks | None
) -> Layout:
    """Returns the layout for GOP runs of up to `depth` frames.

    Args:
        previous: The state that is resumed, or one of an earlier epoch.
        ranks: None keeps the layout of `previous`, and without that means one rank.
    """
    loader, shards = catalog.config.loader, _choose_shards(catalog, previous, ranks)
    is_sharded = shards not in (None, 1)
    if previous and is_sharded and previous.mix.shards == shards:
        depth = previous.mix.depth  # It decides which shard has each draw.
    if ranks is None and previous and shards and previous.mix.depth == depth:
        mix, deal = previous.mix, previous.deal
        return Layout(shards, mix.lanes, depth, mix.columns, deal.columns if deal else None)
    if ranks is None and previous and previous.deal:
        ranks = Ranks(len(previous.deal.columns))
    if is_sharded or (shards and loader.strict_batch_order):
        # Strict order must not depend on a rank's batch, even if a narrower grid would be cheaper.
        width, ranks = loader.batch_size, ranks or Ranks()
        width = width if loader.strict_batch_order else min(width, sizes.lanes(catalog, depth))
        columns = width * ranks.world_size
        owned = _assign(ranks, shards or 1, width, previous) if ranks.world_size > 1 else None
    else:  # Each rank gets whole grids.
        return Layout(shards, sizes.lanes(catalog, depth), depth)
    lanes = sizes.lanes_for(catalog, depth, columns)
    return Layout(shards, lanes, depth, columns if is_sharded else 0, owned)


def _choose_shards(catalog: Catalog, previous: DataState | None, ranks: Ranks | None) -> int | None:
    loader = catalog.config.loader
    # A loader knows its ranks only once it is iterated, so a state from before that is undecided.
    if previous and (ranks is None or previous.has_begun or previous.mix.shards != 1):
        return previous.mix.shards
    if not loader.shuffle:
        return 1
    if loader.shards or not (ranks and ranks.nodes):
        return loader.shards or 1
    # Strict order gives the same batches in every run, whatever an earlier one has left behind.
    return default_shards(ranks.nodes, heeds_caches=not loader.strict_batch_order)


def _assign(ranks: Ranks, shards: int, width: int, previous: DataState | None) -> Columns:
    nodes = ranks.nodes if shards > 1 else None
    nodes = nodes or [Node((rank,)) for rank in range(ranks.world_size)]
    if shards > 1 and previous and previous.deal:
        before = previous.deal.columns
        had = [replace(node, holds=holding(before, node.ranks, shards)) for node in nodes]
        nodes = nodes if any(node.holds for node in nodes) else had
        shape = len(before), previous.mix.columns, previous.mix.shards
        if shape == (ranks.world_size, ranks.world_size * width, shards) and list(nodes) == had:
            return before  # Assigning them anew could swap columns, and so change a rank's batches.
    return assign_columns(nodes, shards, width)
