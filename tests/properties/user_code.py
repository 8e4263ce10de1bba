"""The transforms, hooks and format that the random configs name."""

import json
from pathlib import Path

import numpy as np

import ingest
from tests.properties.reference_loader import read_dataset
from tests.support import TOP

_ANGLES = {"state", "actions"}


def to_radians(values):
    return values | {name: np.deg2rad(values[name]) for name in values.keys() & _ANGLES}


def to_degrees(values):
    return values | {name: np.rad2deg(values[name]) for name in values.keys() & _ANGLES}


def mirror_state(sample):
    """A hook. It keeps the state's mean of 0 and its spread."""
    return sample | {"state": -sample["state"]}


def reverse_state(values, rng):
    """One of `sample.transforms` that draws nothing, and so runs in validation and serving too."""
    return values | {"state": -values["state"]}


def shake_state(values, rng):
    """One that is random. It reports its draw, so that a test can take that off again."""
    noise = rng.normal(0, 0.1, size=values["state"].shape).astype(np.float32)
    return values | {"state": values["state"] + noise, "noise": noise}


class ArraySource(ingest.EpisodeSource):
    """Reads a robot's dataset as a custom format, by ranges and with its pictures as arrays."""

    def __init__(self, *args, fps):
        super().__init__(*args)
        self.fps = fps

    def describe(self):
        features = json.loads(Path(self.path, "meta/info.json").read_text())["features"]
        for feature in features.values():
            if feature["dtype"] == "video":
                feature["dtype"] = "image"
        return {"fps": self.fps, "features": features}

    def list_episodes(self):
        for episode, rows in read_dataset(self.path)[1].items():
            yield {"episode_index": episode, "length": len(rows), "task": rows[0]["task"]}

    def read_range(self, episode_index, keys, start, stop):
        rows = read_dataset(self.path)[1][episode_index][start:stop]
        types = {"clock": np.float64, TOP: np.uint8}
        return {key: np.array([r[key] for r in rows], types.get(key, np.float32)) for key in keys}
