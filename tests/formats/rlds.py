"""Writes RLDS datasets as TensorFlow Datasets lays them out, and reads them, with `tfrecord`.

An episode is a nested dict with `steps`, whose leaves have a value for each step. A leaf is an
array, text, or an `Images` or a `Tensor` that says how it is encoded.
"""

import io
import itertools
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tfrecord import TFRecordWriter, example_loader

from tests.support import marked_episode, marked_frames

CAMERAS = "observation/image_0", "observation/image_1"
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_CLASSES = "tensorflow_datasets.core.features."


@dataclass
class Images:
    """Arrays of [H, W, C], or image files that are stored as they are."""

    frames: Any
    encoding: str = "jpeg"
    shape: tuple | None = None  # As declared, with -1 for an open side. By default the first's.


@dataclass
class Tensor:
    values: Any
    encoding: str = "none"  # Or "bytes" or "zlib".
    shape: tuple | None = None


def rlds_episode(episode, length, cameras=CAMERAS[:1], frames=None, encoding="jpeg"):
    """Returns an episode like Bridge's. Its state and action start with its episode and frame.

    Each camera shows `frames`, or by default marked frames.
    """
    marked, step = marked_episode(episode, length, cameras=()), np.arange(length)
    steps = {
        key: Images(marked_frames(episode, length, number) if frames is None else frames, encoding)
        for number, key in enumerate(cameras)
    }
    steps |= {
        "observation/state": marked["observation.state"],
        "action": marked["action"],
        "language_instruction": marked["task"],
        "reward": np.float32(step == length - 1),
        "is_first": step == 0,
        "is_last": step == length - 1,
    }
    metadata = {"episode_id": np.int32(episode), "file_path": f"recordings/{episode}.npy"}
    return {"steps": _nested(steps), "episode_metadata": metadata}


def write_marked_rlds(root, lengths, cameras=CAMERAS[:1], **options):
    """Writes marked episodes with these lengths as the split `train`. Returns `root`."""
    episodes = (rlds_episode(number, length, cameras) for number, length in enumerate(lengths))
    return write_rlds(root, episodes, **options)


def write_rlds(root, splits, per_shard=2, version="1.0.0", template=TEMPLATE, name="recording"):
    """Writes episodes, or `{split: episodes}`, into `root`/`version`. Returns `root`."""
    (folder := Path(root, version)).mkdir(parents=True, exist_ok=True)
    listed = []
    for split, episodes in (splits if isinstance(splits, Mapping) else {"train": splits}).items():
        lengths, remaining = [], iter(episodes)
        for first in remaining:
            writer = TFRecordWriter(str(folder / f"{len(lengths)}.partial"))
            lengths.append(0)
            for episode in itertools.chain([first], itertools.islice(remaining, per_shard - 1)):
                example = {}
                features = _declare(episode, "", example)
                writer.write(example)
                lengths[-1] += 1
            writer.close()
        for number in range(len(lengths)):
            index, count = f"{number:05}", f"{len(lengths):05}"
            path = folder / template.format(
                DATASET=name,
                SPLIT=split,
                FILEFORMAT="tfrecord",
                SHARD_INDEX=index,
                NUM_SHARDS=count,
                SHARD_X_OF_Y=f"{index}-of-{count}",
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.partial").rename(path)
        shards = list(map(str, lengths))
        listed.append({"name": split, "filepathTemplate": template, "shardLengths": shards})
    info = {"name": name, "version": version, "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=2))
    (folder / "features.json").write_text(json.dumps(features, indent=2))
    return Path(root)


def shard_files(root):
    return sorted(Path(root).rglob("*.tfrecord-*"))


def read_examples(shard):
    """Returns each record of a shard as flat lists, by keys such as "steps/action"."""
    return list(example_loader(str(shard), None))


def image_file(frame, encoding):
    """Encodes [H, W, C]. The four bytes of a float are the channels of a PNG."""
    if isinstance(frame, bytes):
        return frame
    frame = np.ascontiguousarray(frame)
    pixels = frame.view(np.uint8) if frame.dtype == np.float32 else frame
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file := io.BytesIO(), encoding, quality=95)  # TensorFlow's default quality.
    return file.getvalue()


def _nested(flat):
    tree = {}
    for key, value in flat.items():
        parent, _, name = key.rpartition("/")
        (tree.setdefault(parent, {}) if parent else tree)[name] = value
    return tree


def _feature(kind, **content):
    return {"pythonClassName": _CLASSES + kind, **content}


def _declare(value, key, example):
    """Adds a value's lists to `example`, and returns its entry in features.json."""
    if isinstance(value, Mapping):
        inner = {k: _declare(v, f"{key}/{k}".lstrip("/"), example) for k, v in value.items()}
        feature = _feature("features_dict.FeaturesDict", featuresDict={"features": inner})
        sequence = {"feature": feature, "length": "-1"}
        return _feature("dataset_feature.Dataset", sequence=sequence) if key == "steps" else feature
    if isinstance(value, Images):
        example[key] = [image_file(frame, value.encoding) for frame in value.frames], "byte"
        first = value.frames[0] if len(value.frames) else np.zeros((0, 0, 3), np.uint8)
        first = np.atleast_3d(Image.open(io.BytesIO(first))) if isinstance(first, bytes) else first
        image = _shaped(value.shape or first.shape, first.dtype.name)
        return _feature("image_feature.Image", image=image | {"encodingFormat": value.encoding})
    tensor = value if isinstance(value, Tensor) else Tensor(value)
    values = tensor.values if key.startswith("steps/") else [tensor.values]
    is_text = len(values) and isinstance(values[0], str | bytes)
    if is_text:
        example[key] = [text.encode() if isinstance(text, str) else text for text in values], "byte"
        if isinstance(values[0], str):
            return _feature("text_feature.Text", text={})
        return _feature("tensor_feature.Tensor", tensor=_shaped((), "string"))
    values = np.asarray(values)
    if tensor.encoding != "none":
        pack = zlib.compress if tensor.encoding == "zlib" else bytes
        example[key] = [pack(step.tobytes()) for step in values], "byte"
    elif values.dtype.kind == "f":  # A record has no wider floats than float32.
        example[key] = values.ravel().tolist(), "float"
    else:
        example[key] = values.astype(np.int64).ravel().tolist(), "int"
    shape = tensor.shape or values.shape[1:]
    declared = _shaped(shape, values.dtype.name) | {"encoding": tensor.encoding}
    return _feature("tensor_feature.Tensor" if shape else "scalar.Scalar", tensor=declared)


def _shaped(shape, dtype):
    return {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype}
