"""What the manual says a config delivers, worked out one frame at a time.

It uses pyarrow, PyAV and NumPy, and nothing of `ingest`. A config is a plain dict. The caller gives
a Python twin of each SQL expression, since nothing here speaks SQL.
"""

import csv
import functools
import json
import pkgutil
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq

# Files.


@functools.cache
def read_dataset(path):
    """Returns a dataset's rate, and by episode its rows as dicts, pictures included."""
    root = Path(path)
    info = json.loads((root / "meta/info.json").read_text())
    if info["codebase_version"] == "v3.0":
        table = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
        tasks = pq.read_table(root / "meta/tasks.parquet").to_pandas()
        texts = dict(zip(tasks["task_index"], tasks.index, strict=True))
    else:
        table = _json_lines(root / "meta/episodes.jsonl")
        texts = {row["task_index"]: row["task"] for row in _json_lines(root / "meta/tasks.jsonl")}
    rows = [
        row for f in sorted(root.glob("data/*/*.parquet")) for row in pq.read_table(f).to_pylist()
    ]
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    episodes = {}
    for entry in table:
        number = entry["episode_index"]
        episodes[number] = [row for row in rows if row["episode_index"] == number]
        for row in episodes[number]:
            row |= {"task": texts[row["task_index"]], "length": entry["length"]}
        for key in cameras:
            name = info["video_path"].format(
                video_key=key,
                episode_chunk=0,
                episode_index=number,
                chunk_index=entry.get(f"videos/{key}/chunk_index"),
                file_index=entry.get(f"videos/{key}/file_index"),
            )
            times, pictures = _decode(root / name)
            for row in episodes[number]:
                wanted = entry.get(f"videos/{key}/from_timestamp", 0) + row["timestamp"]
                row[key] = pictures[np.abs(times - wanted).argmin()]
    return info["fps"], episodes


def _side_table(path):
    lines = csv.DictReader(Path(path).read_text().splitlines())
    rows = [{key: int(cell) for key, cell in line.items()} for line in lines]
    return {(row["episode_index"], row["frame_index"]): row for row in rows}


def _json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@functools.cache
def _decode(path):
    with av.open(str(path)) as video:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in video.decode(video=0)]
    return np.array([time for time, _ in frames]), [p.transpose(2, 0, 1) for _, p in frames]


# Which frames, and how often.


def frame_weights(config, number, twins):
    """Returns the weight of each (episode, frame) that a dataset keeps, in either split."""
    entry, kept = config["mixture"]["datasets"][number], {}
    labels = _side_table(entry["tables"]["labels"]) if "tables" in entry else {}
    for episode, rows in read_dataset(entry["path"])[1].items():
        if episode in entry.get("exclude_episodes", ()):
            continue
        if episode not in entry.get("episodes", [episode]):
            continue
        for frame, stored in enumerate(rows):
            row = stored | labels.get((episode, frame), {})
            if not entry.get("drop_first", 0) <= frame < len(rows) - entry.get("drop_last", 0):
                continue
            if not _starts_a_sample(config, number, episode, frame):
                continue
            if "where" in entry and not twins[entry["where"]](row):
                continue
            if weight := twins[entry["frame_weight"]](row) if "frame_weight" in entry else 1:
                kept[episode, frame] = weight
    return kept


def _starts_a_sample(config, number, episode, frame):
    """Tells whether each camera has a picture for the frame, and each whole window is whole."""
    entry, settings = config["mixture"]["datasets"][number], config["sample"]
    length = len(read_dataset(entry["path"])[1][episode])
    for name, (_, lag, wanted) in _wanted_rows(config, number, frame).items():
        is_whole = settings["streams"][name].get("whole_windows", settings.get("whole_windows"))
        if not all(_exists(at, lag, length) for at in [frame, *(wanted if is_whole else ())]):
            return False
    return True


def _exists(row, lag, length):
    return 0 <= row < length and 0 <= row + lag < length


def _wanted_rows(config, number, frame):
    """Returns for each stream that the dataset has its stored key, its lag and its rows."""
    entry = config["mixture"]["datasets"][number]
    fps, episodes = read_dataset(entry["path"])
    rate, found = config["sample"].get("fps", "native"), {}
    stored_key = {used: stored for stored, used in entry.get("rename", {}).items()}
    for name, stream in config["sample"]["streams"].items():
        key = stored_key.get(stream["source"], stream["source"])
        if key in episodes[0][0]:
            steps = window_of(stream) or [0]
            wanted = [frame + round(k * (1 if rate == "native" else fps / rate)) for k in steps]
            wanted = [min(row, frame - 1) for row in wanted] if max(steps) < 0 else wanted
            found[name] = key, entry.get("camera_lag", {}).get(key, 0), wanted
    return found


def frequencies(config, twins, held_out):
    """Returns the share of the training samples that each (dataset, episode, frame) should have."""
    is_finite, found = config["loader"].get("passes"), {}
    for number, entry in enumerate(config["mixture"]["datasets"]):
        weights = frame_weights(config, number, twins)
        kept = {k: w for k, w in weights.items() if k[0] not in held_out[number]}
        share = entry.get("weight", len(kept))
        if is_finite or not config["loader"].get("shuffle", True):
            kept = dict.fromkeys(kept, 1)
        if is_finite and share:
            share = len(kept)
        whole = sum(kept.values())
        found |= {(number, *key): share * weight / whole for key, weight in kept.items() if share}
    whole = sum(found.values())
    return {key: weight / whole for key, weight in found.items()}


# One sample.


def stored_streams(config, number, episode, frame):
    """Returns the windows that a robot would give for this frame, and which steps are padding."""
    entry = config["mixture"]["datasets"][number]
    rows = read_dataset(entry["path"])[1][episode]
    values, is_pad = {}, {}
    for name, (key, lag, wanted) in _wanted_rows(config, number, frame).items():
        present = [at for at in range(len(rows)) if _exists(at, lag, len(rows))]
        nearest = [min(max(at, present[0]), present[-1]) for at in wanted]
        window = np.array([rows[at + lag][key] for at in nearest])
        if entry.get("pictures", {}).get(key, {}).get("channels") == "bgr":  # A robot gives RGB.
            window = window[:, ::-1].copy()
        if window_of(config["sample"]["streams"][name]):
            values[name], is_pad[name] = window, np.array([at not in present for at in wanted])
        else:
            values[name] = window[0]
    return values, is_pad


def window_of(stream):
    stride = stream.get("stride", 1)
    if "horizon" in stream:
        return [step * stride for step in range(stream["horizon"])]
    if "history" in stream:
        return sorted(-step * stride for step in range(stream["history"]))
    return stream.get("offsets")


def sample(config, number, episode, frame):
    """Returns the sample as it is before `sample.transforms`."""
    entry, streams = config["mixture"]["datasets"][number], config["sample"]["streams"]
    values, is_pad = stored_streams(config, number, episode, frame)
    result = {
        name: _fitted(
            _turned(values.pop(name), **entry.get("pictures", {}).get(s["source"], {})), s["size"]
        )
        for name, s in streams.items()
        if "size" in s and name in values
    }
    if "transform" in entry:
        changed = pkgutil.resolve_name(entry["transform"])({k: v[None] for k, v in values.items()})
        values = {name: value[0] for name, value in changed.items()}
    for name in entry.get("rescale", {}).keys() & values.keys():
        step = entry["rescale"][name]
        values[name] = values[name] * np.array(step.get("scale", 1)) + step.get("offset", 0)
    for name, value in values.items():
        stream = streams[name]
        if "delta" in stream:
            steps, current = window_of(streams[stream["delta"]]), values[stream["delta"]]
            current = current[steps.index(0)] if steps else current
            value = _relative(value, stream, current, streams[stream["delta"]])
        elif "poses" in stream:
            value = _relative(value, stream, None, {})
        if "normalize" in stream:
            value = _normalised(value, stream["normalize"], _statistics(config, entry)[name])
        result[name] = value
    row = read_dataset(entry["path"])[1][episode][frame]
    result |= {k: row[k] for k in ("task", "task_index", "episode_index", "frame_index", "index")}
    result |= {f"{name}_is_pad": flags for name, flags in is_pad.items()} | {
        "dataset_index": number
    }
    if "hook" in config["sample"]:
        result = pkgutil.resolve_name(config["sample"]["hook"])(result)
    for name, stream in streams.items():
        if stream.get("optional"):
            result[f"{name}_mask"] = name in result
        if name not in result:  # The only optional streams are cameras.
            steps = [len(window_of(stream))] if window_of(stream) else []
            result[name] = np.zeros((*steps, 3, *stream["size"]), np.uint8)
            result |= {f"{name}_is_pad": np.ones(steps, bool)} if steps else {}
        if "pad_to" in stream:
            width, padded = (
                result[name].shape[-1],
                np.zeros((*result[name].shape[:-1], stream["pad_to"])),
            )
            padded[..., :width] = result[name]
            result |= {name: padded, f"{name}_dim_mask": np.arange(stream["pad_to"]) < width}
    return result


def _turned(pictures, rotate=0, flip=None, **_):
    for _ in range(rotate // 90):  # Clockwise, the left column becomes the top row, bottom first.
        pictures = pictures[..., ::-1, :].swapaxes(-1, -2)
    rows, columns = (-1 if flip == side else 1 for side in ("vertical", "horizontal"))
    return pictures[..., ::rows, ::columns].copy()


def _fitted(pictures, size):
    """Scales [..., 3, h, w] to fit into `size`, and pads both sides."""
    shape = pictures.shape[-2:]
    ratio = max(shape[0] / size[0], shape[1] / size[1])
    height, width = int(shape[0] / ratio), int(shape[1] / ratio)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    out = np.zeros((*pictures.shape[:-2], *size), np.uint8)
    scaled = _triangle_filter(shape[0], height) @ pictures @ _triangle_filter(shape[1], width).T
    out[..., top : top + height, left : left + width] = np.rint(scaled)
    return out


@functools.cache
def _triangle_filter(old, new):
    centres = (np.arange(new)[:, None] + 0.5) * old / new
    weights = np.maximum(0, 1 - np.abs(np.arange(old) + 0.5 - centres) / max(old / new, 1))
    return weights / weights.sum(axis=1, keepdims=True)


def _relative(value, stream, current, reference):
    """Subtracts `current`, if any. A pose is stored with an xyzw quaternion, and becomes rot6d."""
    poses, steps = stream.get("poses"), []
    for step in np.atleast_2d(value).astype(float):
        for dim in stream.get("delta_dims", () if poses else range(len(step))):
            step[dim] -= current[dim]
        if poses:
            at = poses[0]["start"]
            motion = _matrix(step[at : at + 7])
            if current is not None:
                origin = reference["poses"][0]["start"]
                motion = np.linalg.inv(_matrix(current[origin : origin + 7])) @ motion
            step = np.array([*step[:at], *motion[:3, 3], *motion[:2, :3].ravel(), *step[at + 7 :]])
        steps.append(step)
    return np.array(steps) if value.ndim == 2 else steps[0]


def _matrix(pose):
    x, y, z, w = pose[3:] / np.linalg.norm(pose[3:])
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * w * cross + 2 * cross @ cross
    matrix[:3, 3] = pose[:3]
    return matrix


def _statistics(config, entry):
    location = Path(config["sample"]["norm_stats"])
    if location.suffix != ".json":
        location = location / entry.get("group", entry["name"]) / "norm_stats.json"
    return _parsed(location.read_text())["norm_stats"]


_parsed = functools.lru_cache(8)(json.loads)


def _normalised(value, method, statistics):
    of = {
        key: np.array(found)[: value.shape[-1]]
        for key, found in statistics.items()
        if key != "count"
    }
    if method == "zscore":
        return (value - of["mean"]) / (of["std"] + 1e-6)
    low, high = (of["q01"], of["q99"]) if method == "quantile" else (of["min"], of["max"])
    return 2 * (value - low) / (high - low + 1e-6) - 1
