"""The transforms and hooks that the random configs name."""

import numpy as np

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
