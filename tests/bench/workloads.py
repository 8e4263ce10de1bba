"""Builds the benchmark's v3.0 datasets from the episodes of a real v2 dataset with one camera."""

import json
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import ingest
from ingest.jobs.write import statistics
from ingest.jobs.write.encoding import encode_rows
from ingest.jobs.write.meta import Entry, file_name, video_feature, write_meta
from ingest.storage.files import Store

WORK = Path(os.environ.get("INGEST_BENCH_DIR", "runs/bench")).resolve()
EPISODES = 40
CACHE_OFF = "loader.frame_cache_gb=0"
# The height, the width and x264's options of each encoding. The recording's own is "av1".
ENCODINGS = {
    "av1": (480, 640, None),
    "h264": (480, 640, ["-g", 250]),
    "h264-720p": (720, 1280, ["-g", 2, "-preset", "ultrafast", "-vf", "scale=1280:720"]),
}


@dataclass(frozen=True)
class Workload:
    title: str
    dataset: str  # The stem of its folder, which workloads of the same files share.
    encoding: str = "av1"
    stored_cameras: int = 3
    cameras: int = 3
    offsets: tuple[int, ...] = ()  # Of each camera's window.
    size: tuple[int, int] | None = (224, 224)
    batch_size: int = 32


def _clips(title, offsets):
    return Workload(f"3 cameras, AV1, {title}", "av1", offsets=tuple(offsets), batch_size=8)


WORKLOADS = {
    "av1": Workload("3 cameras, AV1, GOP 2", "av1"),
    "three_of_seven": Workload("3 of 7 cameras needed", "three_of_seven", stored_cameras=7),
    "h264_gop250": Workload("3 cameras, H.264, GOP 250", "h264_gop250", "h264"),
    "av1_windows": Workload("3 cameras, AV1, windows of 2", "av1", offsets=(-1, 0)),
    "clips_16": _clips("clips of 16 with stride 2, batches of 8", range(0, 32, 2)),
    "clips_33": _clips("clips of 33, batches of 8", range(33)),
    "no_cameras": Workload("No cameras", "no_cameras", stored_cameras=0, cameras=0),
    "av1_pass": Workload("AV1, one whole pass", "av1"),
    "720p": Workload("3 cameras, 1280×720, not resized", "720p", "h264-720p", size=None),
}


def footage():
    if "INGEST_TEST_DATA" not in os.environ:
        raise SystemExit(
            "Set INGEST_TEST_DATA to the folder that holds g1; see docs/benchmarks.md."
        )
    return Path(os.environ["INGEST_TEST_DATA"]).resolve() / "g1"


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def clips(encoding, episodes=EPISODES):
    """Returns the recording's videos, at most `episodes` of them, in one of `ENCODINGS`."""
    originals = sorted(footage().glob("videos/*/*/*.mp4"))[:episodes]
    if (options := ENCODINGS[encoding][2]) is None:
        return originals
    paths = [WORK / encoding / path.name for path in originals]
    for original, path in zip(originals, paths, strict=True):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial.mp4")
            ffmpeg("-i", original, "-c:v", "libx264", *options, "-pix_fmt", "yuv420p", partial)
            partial.rename(path)
    return paths


def build(name, episodes=EPISODES, one_row_group=False):
    """Builds a dataset of one data file and one video file per camera, and returns its folder."""
    workload = WORKLOADS[name]
    root = WORK / f"{workload.dataset}-{episodes}{'-one-group' * one_row_group}"
    if (root / "meta/info.json").exists():
        return root
    info = json.loads((footage() / "meta/info.json").read_text())
    fps, store = info["fps"], Store(str(root))
    tables = [pq.read_table(path) for path in sorted(footage().glob("data/*/*.parquet"))]
    cameras = [f"observation.images.cam{number}" for number in range(workload.stored_cameras)]
    rows, entries, first = [], [], 0
    for episode in range(episodes):
        table = tables[episode % len(tables)]
        frame = np.arange(table.num_rows)
        rows.append(
            {
                key: table[key].combine_chunks()
                for key in ("observation.state", "action", "timestamp")
            }
            | {"frame_index": frame, "episode_index": 0 * frame + episode}
            | {"index": first + frame, "task_index": 0 * frame}
        )
        videos = dict.fromkeys(cameras, (0, first / fps))
        entries.append(Entry(len(frame), ["task"], 0, videos, episode_statistics(rows[-1])))
        first += len(frame)
    store.write(file_name("v3.0", 0), encode_rows(rows, fps))
    if one_row_group:  # As LeRobot's converter leaves it.
        path = root / file_name("v3.0", 0)
        pq.write_table(pq.read_table(path), path)
    features = {
        key: info["features"][key] | {"names": None} for key in ("observation.state", "action")
    }
    if cameras:
        sources = clips(workload.encoding, episodes)
        quoted = (str(sources[e % len(sources)]).replace("'", "'\\''") for e in range(episodes))
        # Left to itself, FFmpeg would add up durations that are rounded to milliseconds.
        lines = zip(quoted, (entry.length / fps for entry in entries), strict=True)
        (root / "list.txt").write_text("".join(f"file '{p}'\nduration {s:.6f}\n" for p, s in lines))
        ffmpeg("-f", "concat", "-safe", 0, "-i", root / "list.txt", "-c", "copy", root / "all.mp4")
    for key in cameras:
        path = root / file_name("v3.0", 0, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.link(root / "all.mp4", path)
        height, width, x264_options = ENCODINGS[workload.encoding]
        codec = "h264" if x264_options else "av1"
        features[key] = video_feature(height, width, fps, codec=codec, pix_fmt="yuv420p")
    write_meta(store, "v3.0", fps, features, entries, ["task"], pooled_statistics(entries))
    return root


def episode_statistics(rows):
    keys = "observation.state", "action"
    return statistics.of_columns({key: np.array(rows[key].to_pylist()) for key in keys})


def pooled_statistics(entries):
    return statistics.pooled([entry.statistics for entry in entries])


def by_episode():
    """Builds the three-camera workload as v2.1, with a file per episode and ALOHA's 14 joints."""
    root, source = WORK / "lerobot-home/bench/av1", build("av1")
    if (root / "meta/info.json").exists():
        return root
    info, store = json.loads((source / "meta/info.json").read_text()), Store(str(root))
    table, sources, entries = pq.read_table(source / file_name("v3.0", 0)), clips("av1"), []
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    for episode in range(EPISODES):
        episode_rows = table.filter(pc.field("episode_index") == episode)
        rows = {key: episode_rows[key].combine_chunks() for key in episode_rows.column_names}
        for key in ("observation.state", "action"):
            rows[key], info["features"][key]["shape"] = pc.list_slice(rows[key], 0, 14), [14]
        store.write(file_name("v2.1", episode), encode_rows([rows], info["fps"]))
        for key in cameras:
            store.write(
                file_name("v2.1", episode, key), sources[episode % len(sources)].read_bytes()
            )
        videos = dict.fromkeys(cameras, (episode, 0.0))
        entries.append(
            Entry(episode_rows.num_rows, ["task"], episode, videos, episode_statistics(rows))
        )
    write_meta(
        store, "v2.1", info["fps"], info["features"], entries, ["task"], pooled_statistics(entries)
    )
    return root


def _tree(root, workload):
    """Returns a workload's settings, in terms that earlier releases know too."""
    streams = {
        "state": {"source": "observation.state"},
        "actions": {"source": "action", "horizon": 50},
    }
    for number in range(workload.cameras):
        camera = {"source": f"observation.images.cam{number}", "size": workload.size}
        camera["offsets"] = list(workload.offsets)
        streams[f"cam{number}"] = {key: value for key, value in camera.items() if value}
    return {
        "mixture": {"datasets": [{"path": str(root)}]},
        "sample": {"streams": streams},
        "loader": {"batch_size": workload.batch_size},
    }


def config(root, cameras, *overrides):
    """Returns a config of single frames. The frame cache is off, unless an override turns it on."""
    tree = _tree(root, replace(WORKLOADS["av1"], cameras=cameras))
    return ingest.parse_config(tree, [CACHE_OFF, *overrides])


def task(name, root, *overrides):
    """Returns a `contenders.Task` as JSON data. All but `overrides` is at ingest's defaults."""
    workload = WORKLOADS[name]
    return {
        "root": str(root),
        "cameras": workload.cameras,
        "offsets": workload.offsets,
        "batch_size": workload.batch_size,
        "tree": _tree(root, workload),
        "overrides": overrides,
    }


def prepared(name, episodes):
    """Runs `ingest prepare` on a workload, and returns the new folder and the job's report."""
    root = build(name, episodes)
    report = ingest.prepare(config(root, WORKLOADS[name].cameras), WORK / "prepared" / root.name)
    return Path(report["datasets"][0]["path"]), report["datasets"][0]
