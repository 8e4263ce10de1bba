"""Chooses the sizes of GOP runs, grids and blocks. docs/architecture.md gives the reasons."""

import math
from collections.abc import Iterator, Sequence

from ingest.catalog import Catalog
from ingest.plan.state import GopRuns

BLOCK_BYTES = 512 << 20
_MIN_LANES = 32  # So a batch can mix at least this many episodes.
_MAX_GOP, _MAX_RUN_LENGTH = 4096, 32
# Samples per block. This is multiplied by ceil(trainers / 64), because one Ray executor handles
# only about 30 blocks a second.
_CAMERA_BLOCK, _TABULAR_BLOCK, _TRAINERS = 128, 8192, 64
_TABULAR_BLOCK_BYTES = 128 << 20


def gop_runs(catalog: Catalog, gops: Sequence[int]) -> Iterator[GopRuns]:
    """Yields each dataset's GOP runs: by default a whole short GOP, or up to half a long one."""
    loader = catalog.config.loader
    requested = loader.run_length if loader.shuffle else 1
    # With longer GOP runs than this, a grid would not fit in a block.
    max_length = max(1, min(_MAX_RUN_LENGTH, BLOCK_BYTES // (catalog.sample_bytes * _MIN_LANES)))
    for gop in (min(gop, _MAX_GOP) for gop in gops):
        if requested:
            yield GopRuns(_round_up(requested, gop), requested)
        else:
            per_gop = 1 if gop <= min(4, max_length) else max(2, math.ceil(gop / max_length))
            yield GopRuns(gop, max(1, gop // per_gop))


def lanes_for(catalog: Catalog, depth: int, batch: int) -> int:
    """Returns the width of a grid whose rows are whole batches, so that none repeats a GOP run."""
    min_grid = _CAMERA_BLOCK if catalog.has_cameras else 1024
    return _round_up(max(_MIN_LANES, min_grid // depth), batch)


def lanes(catalog: Catalog, depth: int) -> int:
    """Returns the width of a grid for one rank: whole batches, if memory allows."""
    wanted = lanes_for(catalog, depth, catalog.config.loader.batch_size)
    fits = BLOCK_BYTES // (catalog.sample_bytes * depth)
    return wanted if wanted <= fits or depth == 1 else max(_MIN_LANES, fits - fits % _MIN_LANES)


def block_size(
    catalog: Catalog, grid_size: int, total: int | None, world_size: int = 1, readers: float = 1
) -> int:
    """Returns the number of samples in a block.

    Args:
        grid_size: The number of a rank's consecutive samples that share their decoding.
        total: The samples of a finite stream, which are divided among `world_size` ranks.
        readers: The number of trainers that one graph feeds.
    """
    config = catalog.config
    if config.loader.block_size:
        return config.loader.block_size
    if catalog.has_cameras:
        size, budget = _CAMERA_BLOCK * math.ceil(readers / _TRAINERS), BLOCK_BYTES
    else:
        size, budget = _TABULAR_BLOCK * math.ceil(readers / _TRAINERS), _TABULAR_BLOCK_BYTES
    fits = max(1, budget // catalog.sample_bytes)
    unit = grid_size if grid_size > 1 else min(config.loader.batch_size, fits)
    size = max(unit, min(size, fits) // unit * unit)
    if total is not None:  # Every rank is to get several blocks.
        largest = math.ceil(total / (4 * max(world_size, 2)))
        size = min(size, _round_up(max(largest, 1), config.loader.batch_size))
    return size


def _round_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit
