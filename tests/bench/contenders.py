"""The loaders that are measured. Each is a function from a `Task` to a `Contender`.

The peers run in another environment, so each loader's imports are inside its function. That also
makes them count towards its first batch.
"""

import functools
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

CORES = len(os.sched_getaffinity(0))


@dataclass
class Task:
    """What a loader is to deliver. `workloads.task` makes its fields."""

    root: str
    cameras: int
    offsets: list[int]  # Of each camera's window.
    batch_size: int
    tree: dict[str, Any]  # The same as ingest's settings, which `overrides` change.
    overrides: list[str]
    options: dict[str, Any] = field(default_factory=dict)  # For one loader's function.

    def config(self):
        import ingest

        return ingest.parse_config(self.tree, self.overrides)

    def delta_timestamps(self):
        """Returns the windows as LeRobot takes them."""
        seconds = {"action": [step / 30 for step in range(50)]}
        for number in range(self.cameras if self.offsets else 0):
            seconds[f"observation.images.cam{number}"] = [step / 30 for step in self.offsets]
        return seconds


@dataclass
class Contender:
    batches: Iterator[Any]  # Each batch's episode numbers.
    # Returns the number of batches after which every worker has delivered once.
    period: Callable[[], int] = lambda: CORES
    loader: Any = None  # If it is ingest's.


def episode_numbers(batches):
    for batch in batches:  # Unlike a generator expression, this starts no worker until it is read.
        yield batch["episode_index"]


def letterbox(frames):
    """Resizes 640×480 to 224×224 by the fastest means that we found: uint8, channels last."""
    batch = frames.reshape(-1, *frames.shape[-3:]).contiguous(memory_format=torch.channels_last)
    small = torch.nn.functional.interpolate(batch, (168, 224), mode="bilinear", antialias=True)
    return torch.nn.functional.pad(small, (0, 0, 28, 28)).reshape(*frames.shape[:-2], 224, 224)


def ours(task):
    import ingest

    config = task.config()
    if task.options.get("cold"):
        threading.Thread(target=keep_cold, args=[config.loader.cache_dir], daemon=True).start()
    loader = ingest.loader(config)

    @functools.cache
    def block_size():
        return loader.state_dict()["loader"]["block_size"]

    def period():
        return math.ceil(loader.workers * block_size() / task.batch_size)

    return Contender(episode_numbers(loader), period, loader)


def keep_cold(folder):
    """Drops the cache's files from the system's memory, many times in each pass."""
    os.sync()
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    while True:
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(0.5)


def lerobot(task, root=None, start_method=None, **options):
    from lerobot.datasets import LeRobotDataset

    dataset = LeRobotDataset(
        "bench/bench",
        root or Path(task.root),
        delta_timestamps=task.delta_timestamps(),
        image_transforms=letterbox,
        return_uint8=True,
        **options,
    )
    # With replacement, so that no epoch ends inside the measurement.
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        dataset,
        task.batch_size,
        sampler=sampler,
        num_workers=CORES,
        multiprocessing_context=start_method,
    )
    return Contender(episode_numbers(loader))


def lance(task):
    """Reads a Lance copy, from S3 if given ingest's options for one. Its threads cannot fork."""
    if "url" not in task.options:
        return lerobot(task, start_method="spawn")
    given = json.loads(task.options["storage"])
    storage = {
        "endpoint": f"http://{given['endpoint_override']}",
        "allow_http": "true",
        "region": given["region"],
        "access_key_id": given["access_key"],
        "secret_access_key": given["secret_key"],
    }
    return lerobot(task, task.options["url"], "spawn", storage_options=storage)


def lerobot_streaming(task):
    from lerobot.datasets import StreamingLeRobotDataset

    torch.set_num_threads(1)
    dataset = StreamingLeRobotDataset(
        "bench/bench",
        Path(task.root),
        delta_timestamps=task.delta_timestamps(),
        image_transforms=letterbox,
        return_uint8=True,
        repeat=True,
        decode_threads=1,
        episode_pool_size=32,
    )
    loader = torch.utils.data.DataLoader(dataset, task.batch_size, num_workers=CORES)
    return Contender(episode_numbers(loader))


def ray_lerobot(task):
    import ray

    def shrink(batch):
        torch.set_num_threads(1)
        out = {key: batch[key] for key in ("observation.state", "action", "episode_index")}
        for key in (f"observation.images.cam{number}" for number in range(task.cameras)):
            out[key] = torch.stack(
                [letterbox(torch.from_numpy(f).movedim(-1, -3)) for f in batch[key]]
            ).numpy()
        return out

    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    copies = 2 if task.cameras else 50  # So that no epoch ends inside the measurement.
    dataset = ray.data.read_lerobot(
        [task.root] * copies, delta_timestamps=task.delta_timestamps(), read_granularity="episode"
    )
    passes = (
        dataset.map_batches(shrink).iter_batches(batch_size=task.batch_size)
        for _ in itertools.count()
    )
    batches = episode_numbers(itertools.chain.from_iterable(passes))
    return Contender(batches, lambda: CORES * 17 // 2)


class Bare(torch.utils.data.IterableDataset):
    """Decodes straight through and resizes: no seeking, no tables, no batches to hand over."""

    def __init__(self, task):
        self.paths = sorted(Path(task.root).glob("videos/*/*/*.mp4"))[: task.cameras]
        self.batch_size = task.batch_size

    def __iter__(self):
        import av

        count = 0
        for path in itertools.cycle(self.paths):
            stream = (container := av.open(path)).streams.video[0]
            stream.codec_context.thread_count = 1
            converter = av.video.reformatter.VideoReformatter()
            for raw in container.decode(stream):
                pixels = converter.reformat(raw, format="rgb24", threads=1).to_ndarray()
                frame = torch.from_numpy(pixels).permute(2, 0, 1)[None]
                torch.nn.functional.interpolate(frame, (168, 224), mode="bilinear", antialias=True)
                count += 1
                if count % (self.batch_size * len(self.paths)) == 0:
                    yield torch.zeros(1)


def bare(task):
    return Contender(iter(torch.utils.data.DataLoader(Bare(task), None, num_workers=CORES)))


LOADERS = {f.__name__: f for f in (ours, lerobot, lance, lerobot_streaming, ray_lerobot, bare)}
