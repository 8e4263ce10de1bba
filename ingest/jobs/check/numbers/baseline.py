"""Learns a stream's usual range and largest step, from a sample of a dataset's episodes.

"Usual" is what several episodes reach, so a faulty one does not widen the limits that it is judged
by. With fewer than three episodes, it is what several rows reach.

A dimension is never judged on a finer scale than the stream's typical one. Otherwise a joint that
rests in most episodes would be an outlier whenever it moved.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Flags, Floats, Ints
from ingest.catalog import DatasetEntry
from ingest.catalog.bindings import Binding

_MIN_EPISODES, _MAX_EPISODES, _SAMPLE_FRAMES = 8, 64, 100_000
_MIN_ROWS = 8  # Shorter episodes count only if there are no others.
_MAX_LEVELS = 4  # A dimension with so few values in each episode is a switch, such as a gripper.
_GRIPPER = re.compile(r"grip|jaw|claw")
# A jump is over so many usual largest steps, and also over so much of the usual range.
_JUMP_STEPS, _JUMP_RANGE = 5.0, 0.5
# A glitch may be in every episode, so the usual range ends so many ranges past most of the rows.
_MAX_TAIL = 20.0
USUAL_JUMP = 1 / _JUMP_STEPS  # The `jump` score of a step that is as large as usual.


@dataclass(frozen=True)
class Baseline:
    """How a stream usually moves. Each array has one entry for each dimension."""

    low: Floats
    high: Floats
    step: Floats  # An episode's largest change from one row to the next.
    scale: Floats  # The size of the range, or of the typical dimension's. Infinite if both are 0.
    max_step: Floats  # A larger step is a jump.
    is_smooth: Flags  # False for what jumps by nature: switches, grippers and poses' rotations.


def sample_slots(dataset: DatasetEntry, max_frames: int = _SAMPLE_FRAMES) -> Ints:
    """Returns evenly spaced episodes, with about `max_frames` in all. A small dataset gives all."""
    slots = dataset.selection.episode_slots
    count = max_frames / dataset.episodes.length[slots].mean()
    count = int(np.clip(count, _MIN_EPISODES, _MAX_EPISODES))
    chosen: Ints = slots[np.unique(np.linspace(0, len(slots) - 1, count).round().astype(int))]
    return chosen


def summarise(values: Floats) -> tuple[int, Floats]:
    """Returns an episode's number of rows, and the [7, width] figures that `fit` needs.

    `values` is [rows, width], with NaN for what does not count.
    """
    steps, tail = np.abs(np.diff(values, axis=0, prepend=values[:1])), max(4, len(values) // 50)
    levels = 1 + (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(axis=0)
    extremes = [_largest(x, 0) for x in (-values, values, steps)]
    trimmed = [_largest(x, skip) for x, skip in ((-values, tail), (values, tail), (steps, 4))]
    return len(values), np.array([*extremes, *trimmed, levels])


def fit(summaries: Iterable[tuple[int, Floats]], binding: Binding) -> Baseline:
    """Returns a stream's baseline, from the result of `summarise` for each sampled episode."""
    summaries = list(summaries)
    long = [figures for rows, figures in summaries if rows >= _MIN_ROWS]
    stacked = np.array(long or [figures for _, figures in summaries])
    count = len(stacked)
    # Each of these is [-low, high, step]. The first is of all rows, the others are trimmed.
    skip = min(max(3, count // 7), count // 2) if count > 2 else 0
    whole, held = np.nan_to_num(_largest(stacked[:, :6], skip, count)).reshape(2, 3, -1)
    ever = np.nan_to_num(_largest(stacked[:, 3:6], 0))
    is_switch = (stacked[:, 6].max(axis=0) <= _MAX_LEVELS) | _is_gripper(binding)
    tail = _MAX_TAIL * np.maximum(held[0] + held[1], _typical(held[0] + held[1], is_switch))
    usual = np.minimum(whole, held + tail) if count > 2 and tail.any() else ever
    usual = np.where(is_switch, np.maximum(usual, ever), usual)
    span = np.maximum(usual[0] + usual[1], 0)
    step = np.where(is_switch, span, usual[2])
    scale = np.maximum(span, _typical(span, is_switch))
    scale[scale == 0] = np.inf
    max_step = np.maximum(
        _JUMP_STEPS * np.maximum(step, _typical(step, is_switch)), _JUMP_RANGE * scale
    )
    is_rotation = np.zeros(len(span), bool)
    for pose in binding.poses:  # Their angles may wrap, and their quaternions may change sign.
        is_rotation.reshape(-1, binding.shape[-1])[:, pose.start + 3 : pose.stop] = True
    scale[is_rotation] = max_step[is_rotation] = np.inf
    return Baseline(0 - usual[0], usual[1], step, scale, max_step, ~(is_switch | is_rotation))


def _largest(values: Floats, skip: int, count: int | None = None) -> Floats:
    """Returns the largest values along the first axis, after the `skip` largest. NaNs come last.

    It skips at most a quarter of those that are not NaN or, given their `count`, half.
    """
    known = (~np.isnan(values)).sum(axis=0, keepdims=True)
    at = np.minimum(skip, known // (4 if count is None else 2))
    return np.asarray(-np.take_along_axis(np.sort(-values, axis=0), at, axis=0)[0])


def _typical(sizes: Floats, is_switch: Flags) -> float:
    """Returns the size that a third of the moving dimensions exceed. Switches count only alone."""
    moving = sizes[(sizes > 0) & ~is_switch]
    ordered = np.sort(moving if len(moving) else sizes[sizes > 0])[::-1]
    return float(ordered[len(ordered) // 3]) if len(ordered) else 0.0


def _is_gripper(binding: Binding) -> Flags:
    """Flags the dimensions whose name, or whose feature's key, says that they are a gripper."""
    keys = [part.feature.key for part in binding.parts for _ in range((part.shape or (1,))[-1])]
    names = binding.names or [None] * len(keys)
    texts = [f"{key} {name and name.text}".lower() for key, name in zip(keys, names, strict=True)]
    return np.resize(
        [bool(_GRIPPER.search(text)) for text in texts], np.prod(binding.shape, dtype=int)
    )
