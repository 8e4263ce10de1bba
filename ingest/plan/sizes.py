"""How large runs, groups and blocks are. docs/architecture.md gives the reasons."""

import math

from ingest.catalog import Catalog

BLOCK_BYTES = 512 << 20
_LANES = 32  # Episodes that a batch can mix, at the least.
_LONGEST_RUN = 32
# A block's samples for each 64 trainers, which keeps Ray's executor near 30 blocks a second.
_CAMERA_BLOCK, _PLAIN_BLOCK, _TRAINERS = 128, 8192, 64
_PLAIN_BYTES = 128 << 20


def longest_run(catalog: Catalog) -> int:
    return max(1, min(_LONGEST_RUN, BLOCK_BYTES // (catalog.sample_bytes * _LANES)))


def lanes(catalog: Catalog, depth: int) -> int:
    """Whole batches to a row if memory allows, so that no batch holds two frames of a run."""
    batch = catalog.config.loader.batch_size
    group = _CAMERA_BLOCK if catalog.has_cameras else 1024
    wanted = _round_up(max(_LANES, group // depth), batch)
    fits = BLOCK_BYTES // (catalog.sample_bytes * depth)
    return wanted if wanted <= fits or depth == 1 else max(_LANES, fits - fits % _LANES)


def block_size(
    catalog: Catalog, grid_size: int, total: int | None, world_size: int = 1, readers: float = 1
) -> int:
    """The samples in one block.

    Args:
        grid_size: The number of neighbouring positions that share their decoding.
        total: The samples of a finite stream, which are to be divided among `world_size` ranks.
        readers: The trainers that one graph has to feed.
    """
    config = catalog.config
    if config.loader.block_size:
        return config.loader.block_size
    if catalog.has_cameras:
        size, budget = _CAMERA_BLOCK * math.ceil(readers / _TRAINERS), BLOCK_BYTES
    else:
        size, budget = _PLAIN_BLOCK * math.ceil(readers / _TRAINERS), _PLAIN_BYTES
    fits = max(1, budget // catalog.sample_bytes)
    unit = grid_size if grid_size > 1 else min(config.loader.batch_size, fits)
    size = max(unit, min(size, fits) // unit * unit)
    if total is not None:  # Leave something for every rank.
        share = math.ceil(total / (4 * max(world_size, 2)))
        size = min(size, _round_up(max(share, 1), config.loader.batch_size))
    return size


def _round_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit
