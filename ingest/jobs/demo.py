"""Generates a dataset to try things on, in which a dot moves to a goal."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ingest.config import parse_config, save_config
from ingest.jobs.write.dataset import write_dataset
from ingest.jobs.write.encoding import Encoding

_SIDE, _FPS = 96, 30
_ENCODING = Encoding(options={"preset": "ultrafast"})  # The user is waiting for it.
_GOALS = {"red": (220, 60, 50), "blue": (60, 110, 230)}


def write_demo(folder: str | os.PathLike[str]) -> Path:
    """Writes the demo's dataset and its config, unless they exist.

    Args:
        folder: The folder for dataset/ and config.yaml.

    Returns:
        The config's path.
    """
    folder = Path(folder)
    dataset, config = folder / "dataset", folder / "config.yaml"
    if not (dataset / "meta/info.json").exists():
        random = np.random.default_rng(0)
        write_dataset(dataset, [_episode(random) for _ in range(40)], _FPS, encoding=_ENCODING)
    if not config.exists():
        streams = {
            "top": {"source": "observation.images.top", "size": [64, 64]},
            "state": {"source": "observation.state", "offsets": [-2, 0]},
            "actions": {"source": "action", "horizon": 16},
        }
        tree = {
            "mixture": {"datasets": [{"path": str(dataset.resolve()), "name": "demo"}]},
            "sample": {"streams": streams},
            "train": {"steps": 200, "run_dir": str(folder.resolve() / "run")},
        }
        save_config(parse_config(tree), config)
    return config


def _episode(random: np.random.Generator) -> dict[str, Any]:
    length, colour = int(random.integers(50, 80)), str(random.choice(list(_GOALS)))
    start, goal = random.uniform(-0.8, 0.8, (2, 2))
    progress = (1 - np.cos(np.linspace(0, np.pi, length + 1)))[:, None] / 2
    path = (start + (goal - start) * progress).astype(np.float32)
    scene = np.full((_SIDE, _SIDE, 3), 40, np.uint8)
    scene[_disc(goal, 0.16)] = _GOALS[colour]
    frames = np.repeat(scene[None], length, axis=0)
    for frame, centre in zip(frames, path, strict=False):
        frame[_disc(centre, 0.09)] = 240
    return {
        "observation.images.top": frames,
        "observation.state": path[:-1],
        "action": path[1:],
        "task": f"reach the {colour} goal",
    }


def _disc(centre: np.ndarray, radius: float) -> tuple[np.ndarray, ...]:
    """Returns the rows and columns of a disc's pixels, in a frame that spans -1 to 1."""
    x, y = (np.linspace(-1, 1, _SIDE) - centre[:, None]) ** 2
    return np.nonzero(x + y[:, None] < radius**2)
