"""`ingest.loader`: connects a `Loader` to the graph, or to this process if it has no workers."""

import functools
import threading
from collections.abc import Callable

from ingest.catalog import Split
from ingest.config import ConfigLike, as_config
from ingest.delivery.collate import Device, Format, make_collate
from ingest.delivery.loader import Loader
from ingest.delivery.rank import find_rank
from ingest.graph import metrics
from ingest.graph.cluster import environment, interpreter_exit
from ingest.graph.cluster.address import has_cluster
from ingest.graph.growth import training_sources
from ingest.graph.takeover import HeldGraph, Takeover, local_pipeline
from ingest.plan.samplers import Sampler
from ingest.plan.work import Work
from ingest.samples.block import Block, PersistentSource
from ingest.samples.in_process import InProcessBlocks
from ingest.samples.mapping import MapSample
from ingest.samples.memory import require_room
from ingest.samples.pipeline import Pipeline
from ingest.samples.trial import try_user_code


def loader(
    config: ConfigLike,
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

    The first batches do not wait for that: this process makes them, until the workers are up.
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
    config = as_config(config)
    start = functools.partial(start_blocks, map_sample=map_sample, trainer=threading.get_ident())
    return Loader(config, rank, world_size, sampler, split, make_collate(format, device), start)


def start_blocks(
    pipeline: Pipeline,
    work: Work,
    world_size: int = 1,
    *,
    is_persistent: bool = False,
    map_sample: MapSample | None = None,
    start_graph: Callable[..., HeldGraph] | None = None,
    prefetches: bool = False,
    trainer: int | None = None,
) -> PersistentSource:
    """Starts making the blocks of `work`: first in this process if it can, and then on Ray.

    `StartBlocks` describes the first arguments, and `loader` describes `map_sample`.

    Args:
        start_graph: Starts the graph in place of `owned.start`.
        prefetches: Whether a thread makes the blocks ahead of time if `decode_workers` is 0.
        trainer: The id of the trainer's thread, if the user's code has yet to be tried.

    Raises:
        SetupError: The batches do not fit in the memory budget.
    """
    environment.make_writes_thread_safe()
    metrics.enable()
    pipeline = pipeline.with_map_sample(map_sample)
    settings = pipeline.catalog.config.loader
    # A loader that one rank reads alone still shares the machine with the other ranks.
    world_size = max(world_size, find_rank().world_size)
    memory = pipeline.plan_memory(work, world_size)
    # The workers are checked later if they may be on other nodes, which takes Ray to find out.
    is_local = settings.memory_gb or not has_cluster()
    workers = 1 if settings.decode_workers is None else settings.decode_workers
    require_room(memory, settings, workers if is_local else 0, world_size)
    local = None if settings.decode_workers == 0 else local_pipeline(pipeline, work)
    is_main = threading.current_thread() is threading.main_thread()
    # In a third thread, the trial could change the random numbers that the trainer draws.
    if trainer and (is_main or trainer == threading.get_ident()):
        try_user_code(
            pipeline.catalog,
            pipeline.transforms,
            map_sample,
            # If this process makes the first batch, that is the trial of the other functions.
            only_transforms=settings.decode_workers == 0 or (is_main and local is not None),
            workers_may_differ=has_cluster(),
        )
    if settings.decode_workers == 0:
        return InProcessBlocks(pipeline, work, is_persistent, prefetches, memory.block_size)

    def start(first_block: Block | None) -> HeldGraph:
        with interpreter_exit.delayed():
            from ingest.graph import owned  # Imported late, because it imports Ray.

        delivered_bytes = first_block.nbytes // len(first_block) if first_block else 0
        measured = pipeline.plan_memory(work, world_size, delivered_bytes)
        return (start_graph or owned.start)(
            pipeline,
            work,
            measured,
            world_size,
            is_persistent=is_persistent,
            first_block=first_block,
        )

    source: Takeover | HeldGraph
    if local:
        source = Takeover(local, work, memory.block_size, world_size, start, is_persistent)
    else:
        source = start(None)
    if pipeline.catalog.split != "validation":
        training_sources.add(source)
    return source
