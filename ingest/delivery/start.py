"""Starts a rank's source of blocks: the graph, or with no decode workers this process itself."""

from ingest.blocks.block import RefillableSource
from ingest.blocks.in_process import InProcessBlocks
from ingest.blocks.mapping import MapSample
from ingest.blocks.pipeline import Pipeline
from ingest.plan.work import Work


def start_blocks(
    pipeline: Pipeline,
    work: Work,
    block_size: int,
    world_size: int = 1,
    *,
    is_refillable: bool = False,
    map_sample: MapSample | None = None,
) -> RefillableSource:
    pipeline = pipeline.mapped(map_sample)
    if pipeline.catalog.config.loader.decode_workers == 0:
        return InProcessBlocks(pipeline, work, is_refillable)
    from ingest.graph import execution  # Late, as it loads Ray.

    return execution.start(pipeline, work, block_size, world_size, is_refillable=is_refillable)
