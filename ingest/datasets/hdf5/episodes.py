"""Finds the episodes of an HDF5 file, and what the file says about them. Results are plain JSON."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from ingest.config import limits
from ingest.datasets.chunked.array import StoredArray
from ingest.datasets.chunked.features import as_text, is_number
from ingest.datasets.chunked.tasks import TASK_NAMES, distinct
from ingest.datasets.episodes import as_written
from ingest.datasets.hdf5.arrays import open_array, require_own_storage
from ingest.datasets.hdf5.file import Hdf5File, arrays_below, find, names_in
from ingest.datasets.recordings.layouts import in_natural_order
from ingest.errors import DataError
from ingest.storage.files import File

Facts = dict[str, Any]
_EPISODE_NAME = re.compile(r"(demo|traj|trajectory|ep|episode|rollout)[_-]?\d+", re.IGNORECASE)
# These are episodes only if they have actions. One such as robot0 may be a part of an episode.
_LIKELY_NAME = re.compile(rf"\d|(demonstration|trial|run)[_-]?\d|{_EPISODE_NAME.pattern}", re.I)
_ACTIONS = "action", "actions"
_EPISODE_LISTS = "meta/episode_ends", "episode_ends", "ep_len"
_END_FLAGS = "terminals", "timeouts"
_RATE_NAMES = "fps", "frame_rate", "control_freq", "control_frequency"
_JSON_ATTRIBUTES = "env_args", "env_info", "problem_info", "ep_meta"
_BULKY_ATTRIBUTES = "model_file", "bddl_file_content"
_FACT_CHARACTERS = 1000
_REMOTE_THREADS, _EPISODES_PER_THREAD = 8, 16


def scan_file(file: File) -> dict[str, Any]:
    """Returns a file's `facts`, its `masks`, and an entry for each of its `episodes`."""

    def scan_some(groups: list[str]) -> list[Facts]:
        with Hdf5File(file) as own:
            return [scan_episode(own, group) for group in groups]

    with Hdf5File(file) as opened:
        groups, facts = read_header(opened)
        masks = _masks(opened) if groups != [""] else {}
        if file.store.is_remote and len(groups) > _EPISODES_PER_THREAD:
            starts = range(0, len(groups), _EPISODES_PER_THREAD)
            shares = [groups[start : start + _EPISODES_PER_THREAD] for start in starts]
            with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
                episodes = [entry for some in pool.map(scan_some, shares) for entry in some]
        else:
            episodes = [scan_episode(opened, group) for group in groups]
    return {"facts": facts, "masks": masks, "episodes": episodes}


def read_header(opened: Hdf5File) -> tuple[list[str], Facts]:
    """Returns the episodes' groups in natural order, or "" for the root, and the file's facts."""

    def read(root: h5py.Group) -> tuple[list[str], Facts]:
        label = opened.file.label
        facts, data = _facts(root), find(root, "data", label)
        if isinstance(data, h5py.Group):
            names, found = names_in(data), _episodes_in(data, label)
            if found or not names or {"total", "env_args"} & {*data.attrs}:
                paths = [f"data/{name}" for name in found or names]
                return in_natural_order(paths), facts | _facts(data)
        paths = _episodes_in(root, label)
        if not (paths or _has_actions(root)):  # They may lie in a group for each task or split.
            for name, parent in _groups(root, names_in(root), label):
                below = _groups(parent, _episodes_in(parent, label), label)
                paths += [f"{name}/{own}" for own, group in below if _has_actions(group)]
        return in_natural_order(paths) or [""], facts

    return opened.run(read)


def _episodes_in(parent: h5py.Group, label: str) -> list[str]:
    """Lists the members that are named as episodes, and the other groups that are like them."""
    names = names_in(parent)
    found = [name for name in names if _EPISODE_NAME.fullmatch(name)]
    if not (found or _has_actions(parent)):
        likely = _groups(parent, filter(_LIKELY_NAME.match, names), label)
        found = [name for name, group in likely if _has_actions(group)]
    if not (found and (others := dict(_groups(parent, {*names} - {*found}, label)))):
        return found
    members = next(({*group} for _, group in _groups(parent, found, label) if len(group)), None)
    for name, group in others.items():
        is_alike = {*group} == members
        if re.search(r"\d", name):
            is_episode = is_alike or _has_actions(group)
        else:  # Outside robomimic's group of demos, it may hold the statistics of each array.
            is_episode = is_alike and parent.name == "/data"
        if is_episode:
            found.append(name)
    return found


def _groups(
    parent: h5py.Group, names: Iterable[str], label: str
) -> Iterator[tuple[str, h5py.Group]]:
    """Yields those of some members that are groups in this file."""
    for name in names:
        with suppress(DataError):
            if isinstance(member := find(parent, name, label), h5py.Group):
                yield name, member


def _has_actions(group: h5py.Group) -> bool:
    return any(group.id.links.exists(name.encode()) for name in _ACTIONS)


def scan_episode(opened: Hdf5File, group: str) -> Facts:
    """Returns an episode's `group`, and either its `fault` or its `length`, `tasks` and `facts`."""
    try:
        entry: Facts = opened.run(partial(_episode, opened.file, group))
        for flags in entry.pop("end_arrays"):
            is_end = flags.read(0, flags.shape[0]).astype(bool)
            if (is_end[:-1] & ~is_end[1:]).any():
                raise _joined(opened.file, flags.key)
        if (array := entry.pop("task_array", None)) is not None:
            texts = as_text(array, array.read(0, array.shape[0]))
            # With any other number of rows, they are wordings of one instruction.
            is_per_row = array.shape[0] == len(texts) and abs(len(texts) - entry["length"]) <= 1
            entry["tasks"] = distinct(texts[: entry["length"] if is_per_row else 1])
            entry["task_key"] = array.key
    except DataError as error:
        entry = {"fault": str(error)}
    return entry | {"group": group}


def stated_rate(facts: Facts) -> float | None:
    rates = [facts.get(name, 0) for name in _RATE_NAMES]
    return next((r for r in rates if type(r) in (int, float) and 0 < r < math.inf), None)


def _episode(file: File, path: str, root: h5py.Group) -> Facts:
    group = find(root, path, file.label)
    if not isinstance(group, h5py.Group):
        raise DataError(f"{file.label} has no group {path!r}, though it lists one. Write it again.")
    entry: Facts = {"facts": _facts(group) if path else {}, "tasks": []}
    names = {*names_in(group)}
    entry["length"] = _length(file, group, names)
    stated = entry["facts"].get("num_samples")  # robomimic reads no more rows than that.
    if type(stated) is int and 0 < stated < entry["length"]:
        entry["length"] = stated
    entry["end_arrays"] = [] if path else _end_arrays(file, group)
    for name in [name for name in (*TASK_NAMES, "success") if name in names]:
        with suppress(DataError):  # It leads to another file, and is reported if a stream uses it.
            if not isinstance(dataset := find(group, name, file.label), h5py.Dataset):
                continue
            require_own_storage(dataset, file.label)
            if dataset.shape == () and _is_single_value(dataset):
                entry["facts"][name] = _scalar(dataset[()])
            elif dataset.shape and name != "success" and h5py.check_string_dtype(dataset.dtype):
                entry.setdefault("task_array", open_array(file, dataset, name))
    return entry


def _end_arrays(file: File, root: h5py.Group) -> list[StoredArray]:
    """Returns D4RL's flags for the ends of episodes. Raises if an array lists several episodes."""
    found = {}
    for key in (*_EPISODE_LISTS, *_END_FLAGS):
        with suppress(DataError):  # It leads to another file.
            if isinstance(dataset := find(root, key, file.label), h5py.Dataset):
                require_own_storage(dataset, file.label)
                if dataset.shape and dataset.shape[0] > 1 and is_number(dataset.dtype):
                    found[key] = dataset
    if lists := [key for key in _EPISODE_LISTS if key in found]:
        raise _joined(file, lists[0])
    if len(found) < len(_END_FLAGS):
        return []
    return [open_array(file, dataset, key, is_sparse=True) for key, dataset in found.items()]


def _joined(file: File, key: str) -> DataError:
    return DataError(
        f"{file.label} joins several episodes in each array, as its {key!r} shows, so a window "
        "would run from one into the next. Write each episode as a group, such as data/demo_0, or "
        "write the arrays as a Zarr replay buffer."
    )


def _length(file: File, group: h5py.Group, names: set[str]) -> int:
    """Returns the number of actions, or else the number of rows that most arrays have."""
    for name in [name for name in _ACTIONS if name in names]:
        if isinstance(actions := find(group, name, file.label), h5py.Dataset):
            require_own_storage(actions, f"{actions.name!r} in {file.label}")
            if actions.shape:
                return int(actions.shape[0])
    lengths = Counter[int]()
    for key, dataset in arrays_below(group, file.label):
        if isinstance(dataset, h5py.Dataset) and not key.startswith("initial_state/"):
            with suppress(DataError):
                require_own_storage(dataset, file.label)
                lengths.update((dataset.shape or ())[:1])
    if not lengths and group.attrs.get("num_samples") != 0:
        raise DataError(
            f"{file.label} has no arrays in {group.name!r}. If its recorder was stopped, delete it."
        )
    return max(lengths, key=lambda length: (length > 1, lengths[length], -length), default=0)


def _masks(opened: Hdf5File) -> dict[str, list[str]]:
    """Returns the names of the demos in each of robomimic's filter keys."""

    def find_arrays(root: h5py.Group) -> list[Any]:
        group = find(root, "mask", opened.file.label)
        found = arrays_below(group, opened.file.label) if isinstance(group, h5py.Group) else ()
        arrays = []
        for key, dataset in found:
            if isinstance(dataset, DataError):
                raise dataset
            if (dataset.dtype.kind in "SO" and dataset.shape) or dataset.shape == (0,):
                arrays.append(open_array(opened.file, dataset, key))
        return arrays

    return {a.key: as_text(a, a.read(0, a.shape[0])).tolist() for a in opened.run(find_arrays)}


def _facts(group: h5py.Group) -> Facts:
    """Returns a group's attributes that are single values, and those inside the usual JSON ones."""
    facts: Facts = {}
    for name in group.attrs:
        if not isinstance(name, str) or name in _BULKY_ATTRIBUTES:
            continue
        if not _is_single_value(group.attrs.get_id(name)):
            continue
        value = _scalar(group.attrs[name])
        if name in _JSON_ATTRIBUTES:
            facts = _from_json(value) | facts
        else:
            facts[name] = value
    return {
        name: value
        for name, value in facts.items()
        if isinstance(value, bool | int | float)
        or (isinstance(value, str) and (name in TASK_NAMES or len(value) <= _FACT_CHARACTERS))
    }


def _from_json(text: Any) -> Facts:
    facts: Facts = {}
    with suppress(ValueError, TypeError, RecursionError):
        facts = dict(json.loads(text))
    with suppress(KeyError, TypeError):  # robosuite
        facts["control_freq"] = facts["env_kwargs"]["control_freq"]
    with suppress(KeyError, TypeError, ZeroDivisionError):  # Isaac Lab
        step_s = float(facts["sim_args"]["dt"] or 0) * facts["sim_args"]["decimation"]
        facts["control_freq"] = round(1 / step_s, 6)
    with suppress(KeyError, TypeError):  # LIBERO may have a list of words, or quotes around them.
        words = facts["language_instruction"]
        text = words if isinstance(words, str) else " ".join(words)
        facts["language_instruction"] = text.strip('"')
    return facts


def _is_single_value(stored: Any) -> bool:
    """Returns whether an attribute or an array is one number or string. Others are never read."""
    try:
        dtype = stored.dtype
    except TypeError:  # NumPy has no such type.
        return False
    is_plain = dtype.kind in "biuf" or h5py.check_string_dtype(dtype) is not None
    return is_plain and stored.shape in ((), (1,)) and dtype.itemsize <= limits.INFO_BYTES


def _scalar(value: Any) -> bool | int | float | str | None:
    """Returns a single value as Python's own, or None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        value = as_written(np.asarray(value)).item()
    if isinstance(value, str):  # h5py escapes the bytes that are not UTF-8.
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float) else None
