"""Measures how the robot moves in one episode, against its dataset's baseline."""

import math
from collections.abc import Mapping

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.dimension_names import DimensionNames
from ingest.datasets.rows import Rows
from ingest.jobs.check.numbers.baseline import Baseline
from ingest.jobs.check.numbers.streams import (
    dimension_label,
    number_streams,
    quoted,
    streams_by_role,
)
from ingest.jobs.faults import Fault

_OUTLIER_RANGES = 2.0  # An outlier lies so many usual ranges outside the usual range.
_IDLE_S, _IDLE_RANGE = 0.25, 0.01  # Idle is less than so much of the range within so long.
_MIN_CONSTANT_ROWS = 20
_MAX_SIZE = 1e30  # Measures are stored as float32.
_REMEDY = "If that is wrong, leave it out with exclude_episodes."
MEASURES = np.dtype(
    [
        *((key, "i8") for key in ("episode_index", "length")),
        *((key, "f4") for key in ("jerk", "idle", "jump", "outlier")),
        ("is_constant", "?"),
    ]
)


def trajectory(dataset: DatasetEntry, name: str, rows: Rows, frames: Ints) -> Floats:
    """Returns a stream's stored values as [rows, width], with NaN where no sample has one."""
    binding, length = dataset.bindings[name], len(rows.seconds)
    values = binding.gather(rows.values, np.arange(length)).reshape(length, -1).astype(np.float64)
    is_seen = np.full(length, len(frames) == length)
    for offset in () if is_seen.all() else [0] if binding.offsets is None else binding.offsets:
        is_seen[np.clip(frames + offset, 0, length - 1)] = True
    values[~(is_seen[:, None] & np.isfinite(values))] = np.nan
    return values


def measure_motion(
    catalog: Catalog,
    roles: Mapping[str, str],
    baselines: Mapping[str, Baseline],
    slot: int,
    rows: Rows,
    frames: Ints,
) -> tuple[np.ndarray, list[Fault], dict[str, Floats]]:
    """Measures one episode of a catalog's only dataset, whose samples start at `frames`.

    Returns its `MEASURES`, its warnings, and each stream's [-low, high].
    """
    (dataset,), streams = catalog.datasets, catalog.streams
    episode = int(dataset.episodes.index[slot])
    values = {name: trajectory(dataset, name, rows, frames) for name in number_streams(dataset)}
    stored = {name: np.fmax.reduce([-x, x], axis=1) for name, x in values.items()}
    jumps, outliers = [Fault(episode, "", "")], [Fault(episode, "", "")]
    for name, usual in baselines.items():
        arguments = episode, name, dataset.bindings[name].names, values[name], usual
        outliers.append(_worst_outlier(*arguments))
        if not streams[name].config.allow_delta_jumps:
            jumps.append(_worst_jump(*arguments))
    jump, outlier = (max(each, key=lambda fault: fault.size) for each in (jumps, outliers))
    constant = [
        Fault(episode, "constant", f"{quoted(names)} never changes. {_REMEDY}", cause=role)
        for role, names in streams_by_role(roles).items()
        if len(frames) >= _MIN_CONSTANT_ROWS
        and not any((stored[name].sum(axis=0) > 0).any() for name in names)
    ]
    jerk, idle = _jerk(values, baselines), _idle_share(values, baselines, dataset.info.fps)
    measures = episode, len(rows.seconds), jerk, idle, jump.size, outlier.size, bool(constant)
    warnings = [fault for fault in (jump, outlier) if fault.size >= 1][:1] + constant
    return np.array([measures], MEASURES), warnings, stored


def _jerk(values: Mapping[str, Floats], baselines: Mapping[str, Baseline]) -> float:
    """Returns the root mean square of the smooth dimensions' third differences, in ranges."""
    scaled = [(values[k] / usual.scale)[:, usual.is_smooth] for k, usual in baselines.items()]
    jerks = np.abs(np.diff(np.hstack(scaled), 3, axis=0)) if scaled else np.zeros(0)
    jerks = np.minimum(jerks[~np.isnan(jerks)], _MAX_SIZE)
    return float(np.sqrt(np.mean(jerks**2))) if len(jerks) else 0.0


def _idle_share(
    values: Mapping[str, Floats], baselines: Mapping[str, Baseline], fps: float
) -> float:
    """Returns the share of the rows after which no dimension moves."""
    if not baselines:
        return 0.0
    scaled = np.hstack([values[name] / usual.scale for name, usual in baselines.items()])
    gap = min(max(round(_IDLE_S * fps), 1), len(scaled) - 1)
    moved = np.fmax.reduce(np.abs(scaled[gap:] - scaled[: len(scaled) - gap]), axis=1)
    moved = moved[~np.isnan(moved)]
    return float(np.mean(moved < _IDLE_RANGE)) if len(moved) else 0.0


def _worst_jump(
    episode: int, stream: str, names: DimensionNames, values: Floats, usual: Baseline
) -> Fault:
    """Describes the largest step. Its size is 1 at the limit."""
    sizes = np.fmax(np.abs(np.diff(values, axis=0, prepend=values[:1])) / usual.max_step, 0)
    at = int(sizes.max(axis=0).argmax())
    size = min(float(sizes[:, at].max()), _MAX_SIZE)
    row = int(np.argmax(sizes[:, at] >= 0.8 * size))  # Of a spike's two steps, the first.
    before, after = values[row - 1, at], values[row, at]
    is_turn = any(abs(abs(after - before) / turn - 1) < 0.03 for turn in (math.tau, 360))
    message = (
        f"{dimension_label(names, at)} of {stream!r} jumps from {before:.4g} to {after:.4g} in "
        f"frame {row}, where an episode's largest step is usually {usual.step[at]:.2g}. "
        f"{'It may be an angle that wraps. ' * is_turn}{_REMEDY}"
    )
    rows = [(row, row + 1)]
    return Fault(episode, "jump", message, stream=stream, rows=rows, cause="jump", size=size)


def _worst_outlier(
    episode: int, stream: str, names: DimensionNames, values: Floats, usual: Baseline
) -> Fault:
    """Describes the value furthest outside the usual range. Its size is 1 at the limit."""
    excess = np.fmax(np.maximum(usual.low - values, values - usual.high), 0)
    sizes = excess / (_OUTLIER_RANGES * usual.scale)
    row, at = divmod(int(sizes.argmax()), sizes.shape[1])
    message = (
        f"{dimension_label(names, at)} of {stream!r} is {values[row, at]:.4g} in frame {row}. Its "
        f"usual range is {usual.low[at]:.4g} to {usual.high[at]:.4g}. {_REMEDY}"
    )
    rows, size = [(row, row + 1)], min(float(sizes[row, at]), _MAX_SIZE)
    return Fault(episode, "outlier", message, stream=stream, rows=rows, cause="outlier", size=size)
