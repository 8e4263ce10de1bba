"""Writes datasets whose frames encode their own indices, and reads and damages them."""

import importlib
import io
import itertools
import json
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from typer.testing import CliRunner

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from ingest.cli.main import app
from ingest.delivery.audit import AuditedSource
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import make_collate
from ingest.plan.plan import Plan
from ingest.plan.work import PlannedWork, Tasks
from ingest.samples.block import Block
from ingest.samples.in_process import InProcessBlocks
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report

ROOT = Path(__file__).parent.parent
TOP, DEPTH = "observation.images.top", "observation.images.depth"
NUMBERS = {"state": {"source": "observation.state"}, "actions": {"source": "action", "horizon": 4}}


def marked_frames(episode, length, camera=0):
    """Returns [N, 32, 96, 3]. Three stripes of 12 bits hold the frame, episode and camera."""
    numbers = np.stack(np.broadcast_arrays(np.arange(length), episode, camera, 0), axis=1)
    bits = (numbers[..., None] >> np.arange(12) & 1).astype(np.uint8) * 255
    return bits.repeat(8, 1).repeat(8, 2)[..., None].repeat(3, 3)


def read_marks(frames):
    """Decodes [..., 3, H, W] marked frames to [..., 3]: frame, episode and camera."""
    bits = np.asarray(frames)[..., 1, 4:24:8, 4:96:8] > 127
    return (bits << np.arange(12)).sum(-1)


def marked_episode(episode, length, cameras=(TOP,), width=3):
    """Returns an episode of marked frames, whose state starts with its episode and frame."""
    state = np.zeros((length, width), np.float32)
    state[:, 0], state[:, 1] = episode, np.arange(length)
    state[:, 2:] = np.random.default_rng(episode).normal(size=(length, width - 2))
    return {
        **{key: marked_frames(episode, length, number) for number, key in enumerate(cameras)},
        "observation.state": state,
        "action": state + np.float32([0, 0] + [1] * (width - 2)),
        "task": [f"task {(episode + frame // 30) % 3}" for frame in range(length)],
    }


def write_marked(root, lengths, fps=30, cameras=(TOP,), width=3, **options):
    """Writes a dataset of marked episodes with these lengths, and returns its path."""
    episodes = [marked_episode(e, length, cameras, width) for e, length in enumerate(lengths)]
    ingest.write_dataset(root, episodes, fps, **options)
    return Path(root)


def config_for(datasets, streams=None, *overrides, **loader):
    """Builds a config. `datasets` is a path, an entry, or a list of them."""
    listed = datasets if isinstance(datasets, list) else [datasets]
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in listed]
    entries = [entry | {"path": str(entry["path"])} for entry in entries]
    tree = {"mixture": {"datasets": entries}, "sample": {"streams": streams}, "loader": loader}
    return ingest.parse_config(tree, overrides)


def saved(config, folder):
    """Saves the config as config.yaml in `folder`, and returns that path."""
    ingest.save_config(config, path := folder / "config.yaml")
    return path


def plan_of(config, state=None, split="train"):
    catalog = open_catalog(config, split)
    return Plan(catalog, probe_gops(catalog), state)


def samples(config, count=None, report=None, split="train", reuses_cache=False):
    """Returns the first `count` samples (by default one pass) as columns, without Ray.

    The cache is on. Unless the config names its folder or `reuses_cache` is set, it starts empty,
    so that comparing two calls compares two decodings.
    """
    with tempfile.TemporaryDirectory() as empty:
        if not (reuses_cache or config.loader.cache_dir):
            config = config.replace({"loader.cache_dir": empty})
        catalog = open_catalog(config, split)
        plan = Plan(catalog, probe_gops(catalog))
        maker = BlockMaker(catalog, build_transforms(catalog), uses_caches=True)
        stop = count or plan.total or plan.frames
        blocks = (plan.samples(start, min(start + 128, stop)) for start in range(0, stop, 128))
        return joined([maker.make(block, report or Report()) for block in blocks])


def in_order(config, **options):
    """Returns one pass as columns, sorted by dataset, episode and frame."""
    found = samples(ingest.parse_config(config, ["loader.passes=1"]), **options)
    order = np.lexsort([found[key] for key in ("frame_index", "episode_index", "dataset_index")])
    return {key: values[order] for key, values in found.items()}


def joined(batches):
    """Concatenates batches, column by column."""
    batches = list(batches)
    return {key: np.concatenate([np.asarray(b[key]) for b in batches]) for key in batches[0]}


def stacked(rows):
    """Stacks the samples of `ingest.dataset` into columns."""
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def assert_shows_its_row(found, stream=TOP, camera=0):
    """Asserts that each picture is marked with its sample's frame and episode."""
    claimed = np.stack(np.broadcast_arrays(found["frame_index"], found["episode_index"], camera), 1)
    np.testing.assert_array_equal(read_marks(found[stream]), claimed)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_column(path, name, change):
    """Replaces a parquet column by `change(list of values)`. None removes the column."""
    table = pq.read_table(path)
    at = table.column_names.index(name)
    if change is None:
        table = table.remove_column(at)
    else:
        values = change(table[name].to_pylist())
        kind = table[name].type if pa.types.is_primitive(table[name].type) else None
        table = table.set_column(
            at, name, values if isinstance(values, pa.Array) else pa.array(values, kind)
        )
    pq.write_table(table, path)


def with_images(root, key, frames, kind, **declared):
    """Adds a camera of embedded images to a dataset of one data file."""
    files = []
    for frame in frames:
        Image.fromarray(frame).save(buffer := io.BytesIO(), kind)
        files.append({"bytes": buffer.getvalue(), "path": f"frame.{kind}"})
    table = pq.read_table(data_file(root))
    pq.write_table(table.append_column(key, pa.array(files)), data_file(root))
    feature = {"dtype": "image", "shape": [*frames.shape[1:3], 1]} | declared
    edit_json(root / "meta/info.json", lambda info: info["features"].update({key: feature}))


def with_entry(at, value):
    """Returns a change for `edit_column` that sets the row `at` to `value`."""
    return lambda values: [*values[:at], value, *values[at + 1 :]]


def data_file(root, number=0):
    return sorted(root.glob("data/*/*.parquet"))[number]


def video_file(root, number=0):
    return sorted(root.glob("videos/*/*/*.mp4"))[number]


def episode_table(root):
    return root / "meta/episodes/chunk-000/file-000.parquet"


def ffmpeg_over(path, *options, before=()):
    """Rewrites a video in place. `before` has FFmpeg's options for the input."""
    new = path.with_name(f"new-{path.name}")
    ffmpeg(*before, "-i", path, *options, new)
    new.replace(path)


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def command(module, *arguments, **options):
    """Runs `python -m module` in a new process, and captures its output."""
    line = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=360, **options)


def command_here(*arguments):
    """Runs an `ingest` command in this process, which saves the time for its imports."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def is_running(process):
    """Returns whether a `psutil.Process` has yet to exit."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def metrics(run_dir):
    """Returns the complete lines of a run's metrics.jsonl."""
    path = Path(run_dir) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def wait_until(condition, seconds=180):
    """Polls `condition` until it is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {seconds} s."
        time.sleep(0.1)
    return result


def leave_all_to_workers(set_attribute=setattr):
    """Keeps loaders from making their first blocks here. Small datasets would need no worker."""
    set_attribute(importlib.import_module("ingest.graph.loader"), "local_pipeline", lambda *_: None)


class LocalBlocks(InProcessBlocks):
    """The in-process source, made to behave like a pool of workers.

    It is read ahead by a thread, waits between epochs, and delivers planned blocks out of order.
    """

    started = 0

    def __init__(self, pipeline, work, world_size=1, *, is_persistent=False):
        LocalBlocks.started += 1
        self._queued, self._random = queue.SimpleQueue(), np.random.default_rng(0)
        super().__init__(pipeline, self._reordered(work), is_persistent, prefetches=True)

    def __iter__(self):
        for block in super().__iter__():
            yield block
            if block.epoch_size is not None and (work := self._queued.get()) is not None:
                super().start_epoch(self._reordered(work))

    def start_epoch(self, work):
        self._queued.put(work)
        return True

    def stop(self):
        super().stop()
        self._queued.put(None)

    def _reordered(self, work):
        def specs():
            remaining, window = iter(work), 3 if isinstance(work, PlannedWork) else 1
            while self._queued.empty() and (some := list(itertools.islice(remaining, window))):
                yield from (some[at] for at in self._random.permutation(len(some)))

        return _Work(work.epoch, specs())


@dataclass
class _Work:
    epoch: int
    specs: Iterator

    def __iter__(self):
        return self.specs


def local_loader(config, rank=None, world_size=None, sampler=None, format="numpy", device=None):
    """Returns a loader that reads from `LocalBlocks`."""
    return ingest.Loader(
        config, rank, world_size, sampler, "train", make_collate(format, device), LocalBlocks
    )


def local_batches(config, state=None, rank=0, world_size=1, edit=None):
    """Returns batches like a Ray Train shard's. `edit` is a user's operator on each block."""
    pipeline = Pipeline(config, "train", state).for_ranks(world_size)
    shard, size = pipeline.shard(pipeline.plan, rank, world_size), config.loader.batch_size
    source, epoch = LocalBlocks(pipeline, PlannedWork(shard)), Epoch.for_shard(shard, size)
    if edit:
        edited = _Edited(source, edit)
        source, epoch = (
            AuditedSource(edited, pipeline, Tasks(PlannedWork(shard), shard.block_size)),
            None,
        )
    return ingest.Batches(
        source, size, make_collate("numpy", None), pipeline, shard, epoch, world_size
    )


class _Edited:
    workers, max_workers, prefetches = 0, 0, True

    def __init__(self, source, edit):
        self._source, self._edit, self.stop = source, edit, source.stop
        self.demand = source.demand

    def __iter__(self):
        return (Block(self._edit(block.columns), block.report) for block in self._source)
