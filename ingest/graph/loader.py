"""`ingest.loader`: connects a `Loader` to the graph, or to this process if it has no workers."""

import functools

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.collate import Device, Format, make_collate
from ingest.delivery.loader import Loader
from ingest.plan.samplers import Sampler
from ingest.plan.work import Work
from ingest.samples.block import PersistentSource
from ingest.samples.in_process import InProcessBlocks
from ingest.samples.mapping import MapSample
from ingest.samples.pipeline import Pipeline


def loader(
    config: Config,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    sampler: Sampler | None = None,
    split: Split = "train",
    format: Format = "torch",
    device: Device = None,
    map_sample: MapSample | None = None,
) -> Loader:
    """Returns a loader of this rank's batches. It starts or joins Ray when iteration begins.

    With `loader.decode_workers: 0` there is no Ray: the iterating thread makes the samples itself.

    Args:
        config: The mixture, its streams and the loader's settings.
        rank: By default that of torch.distributed, JAX or the launcher. It is looked up again when
            iteration begins, so the loader may be built before the process group.
        world_size: The number of ranks, with the same default.
        sampler: This rank's indices into the selected frames. It is run afresh for each epoch.
        split: "train", "validation" or "all".
        format: "torch" for tensors, with lists for text, or "numpy" for arrays.
        device: Where the tensors go. For a CUDA device they are pinned, and copied ahead of time.
        map_sample: Runs last, in the workers, on each sample. It gets a dict of NumPy values,
            which also has `episode_row`, the frame's place in its episode. It returns the dict of
            arrays, numbers and text that is batched in its place, with any keys and shapes.
            `position` and `dataset_index` are added to that again.

    Returns:
        An iterable of dicts, whose workers last until it is closed or dropped.

    Raises:
        ConfigError: The config asks for what the datasets lack, or the rank is out of range.
        DataError: A dataset's metadata is damaged.
    """
    start = functools.partial(start_blocks, map_sample=map_sample)
    return Loader(config, rank, world_size, sampler, split, make_collate(format, device), start)


def start_blocks(
    pipeline: Pipeline,
    work: Work,
    block_size: int,
    world_size: int = 1,
    *,
    is_persistent: bool = False,
    map_sample: MapSample | None = None,
) -> PersistentSource:
    """Starts making the blocks of `work`: on Ray, or in this process if `decode_workers` is 0.

    `StartBlocks` describes the arguments. `map_sample` is as for `loader`.
    """
    pipeline = pipeline.with_map_sample(map_sample)
    if pipeline.catalog.config.loader.decode_workers == 0:
        return InProcessBlocks(pipeline, work, is_persistent)
    from ingest.graph import execution  # Imported late, because it imports Ray.

    return execution.start(pipeline, work, block_size, world_size, is_persistent=is_persistent)
