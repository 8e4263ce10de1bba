"""The robots again as HDF5, MCAP, Zarr and RLDS, and cases that read those copies.

The reference still reads the LeRobot files, so the two share no code.
"""

import copy
from dataclasses import dataclass, field

import h5py
import numpy as np

import ingest
from tests.formats import mcap, rlds, zarr
from tests.properties.cases import LENGTHS, Draw, draw_config
from tests.properties.checks import Case
from tests.properties.reference_loader import read_dataset
from tests.support import TOP

_KEYS = "observation.state", "qpos", "action", "observation.eef", "target", "score", "clock", TOP
_ONE_TASK, _WITHOUT_TASKS = "task 0", {"hdf5", "zarr"}


def write_copies(robots):
    for name in LENGTHS:
        fps, episodes = read_dataset(str(robots / name))
        columns = [_columns(rows) for rows in episodes.values()]
        for format, write in _WRITERS.items():
            write(robots / f"{name}.{format}", columns, fps)


def _columns(rows):
    """Returns an episode's arrays by key, and its tasks."""
    types = {"clock": np.float64, TOP: np.uint8}
    keys = [key for key in _KEYS if key in rows[0]]
    arrays = {key: np.array([row[key] for row in rows], types.get(key, np.float32)) for key in keys}
    if TOP in arrays:
        arrays[TOP] = arrays[TOP].transpose(0, 2, 3, 1)
    return arrays, [row["task"] for row in rows]


def _write_hdf5(path, episodes, fps):
    with h5py.File(path, "w") as file:
        for number, (arrays, _) in enumerate(episodes):
            for key, values in arrays.items():
                file.create_dataset(f"data/demo_{number}/{key}", data=values, compression="gzip")


def _write_zarr(path, episodes, fps):
    joined = {key: np.concatenate([e[key] for e, _ in episodes]) for key in episodes[0][0]}
    zarr.write_arrays(path, [len(tasks) for _, tasks in episodes], joined, chunk=5)


def _write_rlds(path, episodes, fps):
    def steps(arrays, tasks):
        found = arrays | {"clock": rlds.Tensor(arrays["clock"], "bytes")}
        found |= {TOP: rlds.Images(arrays[TOP], "png")} if TOP in arrays else {}
        return found | {"language_instruction": tasks}

    rlds.write_rlds(path, [{"steps": steps(*episode)} for episode in episodes])


def _write_mcap(path, episodes, fps):
    for number, (arrays, tasks) in enumerate(episodes):
        stamps = mcap.times(len(tasks), fps)
        topics = [
            mcap.camera(_topic(key), values, stamps, "png")
            if key == TOP
            else mcap.floats(_topic(key), values.reshape(len(stamps), -1), stamps)
            for key, values in arrays.items()
        ]
        mcap.write_bag(path / f"{number}.mcap", *topics, mcap.text("/task", tasks, stamps))


def _topic(key):
    return "/" + key.replace(".", "/")


_WRITERS = {"hdf5": _write_hdf5, "mcap": _write_mcap, "rlds": _write_rlds, "zarr": _write_zarr}


@dataclass
class RawCase(Case):
    formats: dict = field(default_factory=dict)  # By robot. The others stay LeRobot's.
    unchecked = frozenset({"task_index"})  # Each format numbers its tasks as it finds them.

    @classmethod
    def draw(cls, seed, robots, scratch):
        tree, draw = draw_config(seed, robots, scratch), Draw(seed)
        first, *others = (entry["name"] for entry in tree["mixture"]["datasets"])
        formats = {name: draw.choice([*_WRITERS, None]) for name in others}
        case = cls(seed, tree, formats=formats | {first: sorted(_WRITERS)[seed // 2 % 4]})
        ingest.stats(case.config)
        return case

    def as_configured(self, entry):
        if not (format := self.formats[entry["name"]]):
            return entry
        fps, episodes = read_dataset(entry["path"])
        entry = copy.deepcopy(entry) | {"path": f"{entry['path']}.{format}", "fps": fps}
        if format in _WITHOUT_TASKS:
            entry["task"] = _ONE_TASK
            if "task" in entry.get("where", ""):  # The same frames as with the stored tasks.
                stored = "(episode_index + frame_index // 6) % 3 <> 2"
                entry["where"] = entry["where"].replace("task <> 'task 2'", stored)
        if format == "mcap":
            keys = {k: _topic(k) + ".data" * (k != TOP) for k in _KEYS if k in episodes[0][0]}
            entry["rename"] = {new: entry.get("rename", {}).get(k, k) for k, new in keys.items()}
            for setting in entry.keys() & {"pictures", "camera_lag"}:
                entry[setting] = {keys[key]: value for key, value in entry[setting].items()}
            entry["max_age_s"] = 0.01  # Each row has a message of its own.
        return entry

    def expected(self, place):
        name = self.tree["mixture"]["datasets"][place[0]]["name"]
        task = {"task": _ONE_TASK} if self.formats[name] in _WITHOUT_TASKS else {}
        return super().expected(place) | task
