"""One run of one loader, in a process of its own: contenders.py NAME DATASET CAMERAS SECONDS.

The peers run in another environment, so each loader's imports are inside its function. A loader
gives an endless iterable of each batch's episode numbers, and its period: the number of batches
after which every worker has delivered once. CAMERAS is a number, or 3x2 for windows of two steps.
"""

import itertools
import json
import math
import os
import sys
import threading
import time
from pathlib import Path

import torch

BATCH = 32
CORES = len(os.sched_getaffinity(0))
# Ray is still starting its helper processes when the first batch comes.
WARM_UP_S = {"ours": 6, "ray_lerobot": 6, "lance": 4}
STEPS = 1  # Of each camera's window.
extra_results = {}  # What only ingest can add to its result.


def windows(cameras):
    """Returns LeRobot's `delta_timestamps`."""
    seconds = {"action": [step / 30 for step in range(50)]}
    for number in range(cameras if STEPS > 1 else 0):
        seconds[f"observation.images.cam{number}"] = [step / 30 for step in range(1 - STEPS, 1)]
    return seconds


def letterbox(frames):
    """Resizes 640×480 to 224×224 by the fastest means that we found: uint8, channels last."""
    batch = frames.reshape(-1, *frames.shape[-3:]).contiguous(memory_format=torch.channels_last)
    small = torch.nn.functional.interpolate(batch, (168, 224), mode="bilinear", antialias=True)
    return torch.nn.functional.pad(small, (0, 0, 28, 28)).reshape(*frames.shape[:-2], 224, 224)


def ours(root, cameras, *overrides):
    import ingest
    from ingest.samples.pipeline import Pipeline
    from tests.bench.workloads import config

    settings = config(root, cameras, *(o for o in overrides if "=" in o), steps=STEPS)
    if "cold" in overrides:
        threading.Thread(target=keep_cold, args=[settings.loader.cache_dir], daemon=True).start()
    pipeline = Pipeline(settings, "train", None)
    ingest.connect()
    extra_results["ready"] = time.time()  # The first batch is timed from when Ray is up.
    period = CORES * pipeline.shard(pipeline.plan).block_size // BATCH
    batches = ingest.batches(ingest.stream(settings), settings)
    extra_results["cached_share"] = lambda: (
        batches.stats.cached_frames / max(batches.stats.frames, 1)
    )
    count = pipeline.plan.frames // BATCH if "whole_pass" in overrides else None
    return (batch["episode_index"] for batch in itertools.islice(batches, count)), period


def keep_cold(folder):
    """Drops the cache's files from the system's memory, many times in each pass."""
    os.sync()
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    while True:
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(0.5)


def lerobot(root, cameras, start_method=None, **options):
    from lerobot.datasets import LeRobotDataset

    dataset = LeRobotDataset(
        "bench/bench",
        root,
        delta_timestamps=windows(cameras),
        image_transforms=letterbox,
        return_uint8=True,
        **options,
    )
    # With replacement, so that no epoch ends inside the measurement.
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, sampler=sampler, num_workers=CORES, multiprocessing_context=start_method
    )
    return (batch["episode_index"] for batch in loader), CORES


def lance(root, cameras, url=None, options=None):
    """`options` are ingest's for an S3 server. Lance's threads do not survive a fork."""
    if url is None:
        return lerobot(root, cameras, "spawn")
    given = json.loads(options)
    storage = {
        "endpoint": f"http://{given['endpoint_override']}",
        "allow_http": "true",
        "region": given["region"],
        "access_key_id": given["access_key"],
        "secret_access_key": given["secret_key"],
    }
    return lerobot(url, cameras, "spawn", storage_options=storage)


def lerobot_streaming(root, cameras, workers=CORES, threads=1):
    from lerobot.datasets import StreamingLeRobotDataset

    torch.set_num_threads(1)
    dataset = StreamingLeRobotDataset(
        "bench/bench",
        root,
        delta_timestamps=windows(cameras),
        image_transforms=letterbox,
        return_uint8=True,
        repeat=True,
        decode_threads=int(threads),
        episode_pool_size=32,
    )
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=int(workers))
    return (batch["episode_index"] for batch in loader), CORES


def ray_lerobot(root, cameras):
    import ray

    def shrink(batch):
        torch.set_num_threads(1)
        out = {key: batch[key] for key in ("observation.state", "action", "episode_index")}
        for key in (f"observation.images.cam{number}" for number in range(cameras)):
            out[key] = torch.stack(
                [letterbox(torch.from_numpy(f).movedim(-1, -3)) for f in batch[key]]
            ).numpy()
        return out

    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    copies = 2 if cameras else 50  # So that no epoch ends inside the measurement.
    dataset = ray.data.read_lerobot(
        [str(root)] * copies, delta_timestamps=windows(cameras), read_granularity="episode"
    )
    passes = (dataset.map_batches(shrink).iter_batches(batch_size=BATCH) for _ in itertools.count())
    return (batch["episode_index"] for batches in passes for batch in batches), CORES * 17 // 2


class Bare(torch.utils.data.IterableDataset):
    """Decodes straight through and resizes: no seeking, no tables, no batches to hand over."""

    def __init__(self, root, cameras):
        self.paths = sorted(root.glob("videos/*/*/*.mp4"))[:cameras]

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
                if count % (BATCH * len(self.paths)) == 0:
                    yield [0]


def bare(root, cameras):
    return torch.utils.data.DataLoader(Bare(root, cameras), None, num_workers=CORES), CORES


def measure(batches, period, warm_up_s, seconds):
    """Measures the rate over whole periods, from the last one that began within the warm-up."""
    marks, episodes = [], []
    for number, batch in enumerate(batches):
        episodes.append(len(set(batch.tolist() if hasattr(batch, "tolist") else batch)))
        if number % period == 0:
            marks.append(time.time())
            first = sum(mark <= marks[0] + warm_up_s for mark in marks) - 1
            if marks[-1] - marks[first] >= seconds and marks[-1] - marks[0] > warm_up_s:
                break
    return {
        "samples_per_s": (len(marks) - 1 - first) * period * BATCH / (marks[-1] - marks[first]),
        "episodes_per_batch": sum(episodes) / len(episodes),
        "first_batch_at": marks[0],
    }


if __name__ == "__main__":
    name, root, cameras, seconds, *extra = sys.argv[1:]
    cameras, _, steps = cameras.partition("x")
    STEPS = int(steps or 1)
    batches, period = globals()[name](Path(root), int(cameras), *extra)
    ready = extra_results.pop("ready", None) or time.time()
    timing = (0, math.inf) if "whole_pass" in extra else (WARM_UP_S.get(name, 2), float(seconds))
    result = measure(batches, period, *timing)
    result["first_batch_s"] = result.pop("first_batch_at") - ready
    result["cached_share"] = extra_results["cached_share"]() if extra_results else None
    print("\nRESULT", json.dumps(result), flush=True)
