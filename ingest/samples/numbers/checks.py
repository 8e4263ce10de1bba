"""Finds the faults in an episode's numbers: NaNs, lost precision, bad rotations, wrapped deltas."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import DatasetEntry
from ingest.catalog.bindings import Part
from ingest.catalog.streams import StreamSpec
from ingest.datasets.rows import Rows
from ingest.errors import DataError
from ingest.samples.numbers import wraps
from ingest.samples.numbers.poses import converted
from ingest.samples.numbers.precision import LARGE, find_flattened_drift, find_flattened_large
from ingest.samples.numbers.transforms import Values, ValueTransforms

_CHUNK_BYTES = 16 << 20
# These match a dimension's name.
_ANGLE, _NOT_AN_ANGLE = re.compile("roll|pitch|yaw|rot"), re.compile(r"grip|finger|^[xyz]$")


@dataclass(frozen=True)
class NumberFault:
    """What is wrong with some of an episode's samples."""

    message: str
    stream: str | None = None
    key: str | None = None  # The stored feature, where one alone is at fault.
    frames: list[int] = field(default_factory=list)  # The rows that start the unusable samples.
    settings: dict[str, Any] = field(default_factory=dict)  # Settings that would fix it.
    is_absent: bool = False  # Whether the cause is a missing value in a side table.


class NumberChecks:
    """Runs one dataset's value transforms, and validates their inputs and results.

    `apply` does cheap checks on every block. `faults` is the full check of one episode.
    """

    def __init__(
        self, streams: Mapping[str, StreamSpec], dataset: DatasetEntry, transforms: ValueTransforms
    ) -> None:
        self._dataset, self._transforms = dataset, transforms
        self._converts_units = bool(transforms.transform or transforms.rescale)
        self._bindings = {k: b for k, b in dataset.bindings.items() if not b.feature.is_camera}
        self._streams = {name: streams[name] for name in self._bindings}
        floats = {k: s for k, s in self._streams.items() if s.dtype.startswith("float")}
        self._must_be_finite = [name for name, s in floats.items() if not s.config.allow_nonfinite]
        self._cast_to_float32 = [name for name, s in floats.items() if s.config.float_dtype is None]
        self._deltas = {
            name: stream.config.delta
            for name, stream in floats.items()
            if stream.config.delta in self._bindings and not stream.config.allow_delta_jumps
        }

    def apply(self, values: Values) -> tuple[Values, Ints]:
        """Transforms some samples.

        Returns:
            The values, and the indices of the samples whose episodes need the full check.

        Raises:
            DataError: A transform refused a sample, or a result is not finite.
        """
        suspects = [np.zeros(0, np.int64)]
        for name in self._cast_to_float32:
            if not (values[name].max(initial=0) < LARGE and values[name].min(initial=0) > -LARGE):
                large = (values[name] >= LARGE) | (values[name] <= -LARGE)
                suspects.append(np.flatnonzero(large.reshape(len(large), -1).any(axis=1)))
        transformed, result = self._run_steps(values)
        if bad := self._find_nonfinite(result):
            raise DataError(f"{next(iter(bad))!r} is NaN or infinite.")
        for name in self._deltas:
            operands = self._delta_operands(name, transformed)
            suspects += [wraps.suspects(*operands, turn) for turn in wraps.turns_in(*operands)]
            suspects.append(wraps.flip_suspects(*operands))
        return result, np.concatenate(suspects)

    def has_drift(self, rows: Rows) -> bool:
        """Returns whether an episode has float64 values that drift too finely for float32."""
        return any(
            self._find_drift(name, part, rows)
            for name in self._cast_to_float32
            for part in self._bindings[name].parts
        )

    def faults(self, rows: Rows, episode_slot: int) -> Iterator[NumberFault]:
        """Yields the faults of all the samples that are selected in one episode."""
        selection = self._dataset.selection
        ranges = slice(*np.searchsorted(selection.episode_slot, [episode_slot, episode_slot + 1]))
        starts, stops = selection.start[ranges], selection.start[ranges] + selection.length[ranges]
        if not (len(starts) and self._bindings):
            return
        frames = np.concatenate(list(map(np.arange, starts, stops)))
        yield from self._precision_faults(rows, frames)
        if self._converts_units or not self._all_rows_valid(rows):
            chunks = self._chunks(frames)
            unusable = [found for chunk in chunks for found in self._find_unusable(rows, chunk)]
            yield from self._explain(rows, unusable)
            frames = np.setdiff1d(frames, [frame for frame, _ in unusable])
        for name in self._deltas if len(frames) else ():
            yield from self._wrap_faults(name, rows, frames)

    def _run_steps(self, values: Values) -> tuple[Values, Values]:
        """Returns the values after the dataset's transform and `rescale`, and after all steps."""
        transformed = self._transforms.apply_transform(values)
        with np.errstate(invalid="ignore", over="ignore"):
            transformed = self._transforms.apply_rescale(transformed)
            return transformed, self._transforms.finish(transformed)

    def _find_nonfinite(self, result: Values) -> dict[str, Any]:
        """Returns, by stream, where the values are not finite in the type that is delivered."""
        found = {}
        for name in self._must_be_finite:
            if result[name].dtype.kind == "f":
                with np.errstate(over="ignore"):
                    delivered = result[name].astype(self._streams[name].dtype, copy=False)
                if not (is_finite := np.isfinite(delivered)).all():
                    found[name] = ~is_finite
        return found

    def _window_rows(self, name: str, rows: Rows, frames: Ints) -> Ints:
        """Returns the rows that a stream takes for the samples that start at `frames`."""
        offsets = self._bindings[name].offsets
        if offsets is None:
            return frames
        return np.clip(frames[:, None] + offsets, 0, len(rows.seconds) - 1)

    def _gather(self, rows: Rows, frames: Ints, *, repeat_row: bool = False) -> Values:
        """Gathers samples. With `repeat_row`, every step of a window is the sample's row."""
        values = {}
        for name, binding in self._bindings.items():
            seen = self._window_rows(name, rows, frames)
            if repeat_row and seen.ndim > 1:
                seen = np.broadcast_to(frames[:, None], seen.shape)
            for part in binding.parts:
                rows.require_values(part.feature.key, seen)
            values[name] = binding.gather(rows.values, seen)
        return values

    def _chunks(self, frames: Ints) -> list[Ints]:
        """Splits `frames` so that the samples of one chunk take bounded memory."""
        size = sum(8 * math.prod(stream.shape) for stream in self._streams.values())
        step = max(1, _CHUNK_BYTES // size)
        return np.split(frames, range(step, len(frames), step))

    def _all_rows_valid(self, rows: Rows) -> bool:
        """Returns True if the rows alone show that all samples are valid, without their windows."""
        every = np.arange(len(rows.seconds))
        try:
            values = {k: b.gather(rows.values, every) for k, b in self._bindings.items()}
            for name, poses in self._transforms.poses.items():
                if name in values:
                    current = values.get(self._streams[name].config.delta or "")
                    converted(values[name], poses, current)
        except DataError:
            return False
        numbers = [array for array in values.values() if array.dtype.kind == "f"]
        # Half of the largest float32, so that no difference overflows.
        return not rows.absent and all(np.abs(array).max(initial=0) < 2.0**126 for array in numbers)

    def _find_unusable(self, rows: Rows, frames: Ints) -> Iterator[tuple[int, str | DataError]]:
        """Yields each sample's row with its error, or with the stream that is not finite."""
        try:
            found = self._find_nonfinite(self._run_steps(self._gather(rows, frames))[1])
        except DataError as error:
            if len(frames) == 1:
                yield int(frames[0]), error
            else:
                for half in np.array_split(frames, 2):
                    yield from self._find_unusable(rows, half)
            return
        for name, is_bad in found.items():
            bad = frames[is_bad.reshape(len(frames), -1).any(axis=1)]
            yield from ((frame, name) for frame in bad.tolist())

    def _explain(
        self, rows: Rows, unusable: list[tuple[int, str | DataError]]
    ) -> Iterator[NumberFault]:
        """Yields one fault for all errors, and one for each feature that is not finite."""
        if errors := [(f, cause) for f, cause in unusable if isinstance(cause, DataError)]:
            fault = self._explain_error(rows, *errors[0])
            yield dataclasses.replace(fault, frames=[frame for frame, _ in errors])
        by_cause: dict[str | None, NumberFault] = {}
        for name in self._must_be_finite:
            if frames := [frame for frame, cause in unusable if cause == name]:
                fault = self._explain_nonfinite(rows, frames[0], name)
                by_cause.setdefault(fault.key or name, fault).frames.extend(frames)
        yield from by_cause.values()

    def _explain_error(self, rows: Rows, frame: int, error: DataError) -> NumberFault:
        """Traces a transform's error back to the row, or the missing value, that caused it."""
        seen = {name: self._window_rows(name, rows, np.array([frame])) for name in self._bindings}
        for name, binding in self._bindings.items():
            for key in (part.feature.key for part in binding.parts):
                if key in rows.absent and rows.absent[key][seen[name]].any():
                    return NumberFault(str(error), name, key, is_absent=True)
        where = f"the sample of row {frame}"
        for row in np.unique(np.concatenate(list(seen.values()), axis=None)).tolist():
            try:
                self._run_steps(self._gather(rows, np.array([row]), repeat_row=True))
            except DataError as row_error:
                if str(row_error) == str(error):
                    where = f"row {row}"
                    break
        text = str(error).removeprefix(f"Dataset {self._dataset.name!r}, ")
        return NumberFault(f"at {where}, {text}")

    def _explain_nonfinite(self, rows: Rows, frame: int, name: str) -> NumberFault:
        """Traces a NaN or infinity back to a stored value, or else to the step that made it."""
        one, reference = np.array([frame]), self._streams[name].config.delta
        remedy = (
            "Leave out the samples that see it, with where, drop_first or frame_ranges, or set "
            f"sample.streams.{name}.allow_nonfinite: true to deliver it."
        )
        seen = self._window_rows(name, rows, one).ravel()
        transformed, result = self._run_steps(self._gather(rows, one))
        is_bad = self._find_nonfinite(result).get(name, np.ones(len(seen), bool))
        bad_rows = seen[is_bad.reshape(len(seen), -1).any(axis=1)]
        for stream, stream_rows in ((name, bad_rows), (reference, one)):
            if stream not in self._bindings or np.isfinite(transformed[stream]).all():
                continue
            for part, row in itertools.product(self._bindings[stream].parts, stream_rows.tolist()):
                stored = part.take(rows.values, np.array([row])).ravel()
                with np.errstate(over="ignore"):
                    is_finite = np.isfinite(stored.astype(self._streams[stream].dtype))
                if not is_finite.all():
                    value, key = stored[is_finite.argmin()], part.feature.key
                    cast = ", which float32 cannot hold" if np.isfinite(value) else ""
                    cause = f"where {key!r} has {value}{cast}"
                    message = f"{name!r} is NaN or infinite in row {row}, {cause}. {remedy}"
                    return NumberFault(message, name, key)
        step = self._transforms.transform
        cause = f"after the transform {step!r}" if step else "after its rescale, delta or poses"
        message = f"{name!r} is NaN or infinite in row {bad_rows[0]}, {cause}. {remedy}"
        return NumberFault(message, name)

    def _precision_faults(self, rows: Rows, frames: Ints) -> Iterator[NumberFault]:
        """Yields a fault for each feature that the cast to float32 would flatten."""
        for name in self._cast_to_float32:
            for part in self._bindings[name].parts:
                key, column = part.feature.key, rows.values[part.feature.key]
                found = self._find_drift(name, part, rows)
                if not found and column.itemsize == 8 and not np.abs(column).max(initial=0) < LARGE:
                    seen = np.unique(self._window_rows(name, rows, frames))
                    stored = part.take(rows.values, seen).reshape(len(seen), -1)
                    if at := find_flattened_large(stored):
                        found = int(seen[at[0]]), stored[at]
                if found:
                    message = self._precision_message(name, key, *found)
                    yield NumberFault(message, name, key, settings={"float_dtype": "float64"})

    def _find_drift(self, name: str, part: Part, rows: Rows) -> tuple[int, float] | None:
        """Returns the row and value at which one source of a stream drifts too finely, if any."""
        if rows.values[part.feature.key].dtype != np.float64:
            return None
        length = len(rows.seconds)
        stored = part.take(rows.values, np.arange(length)).reshape(length, -1)
        dimensions = [dimension.text for dimension in self._bindings[name].names if dimension]
        at = find_flattened_drift(stored, " ".join([part.feature.key, *dimensions]))
        return at and (at[0], stored[at])

    def _precision_message(self, name: str, key: str, row: int, value: Any) -> str:
        config, poses = self._streams[name].config, self._bindings[name].poses
        in_float32 = {"delta": config.delta, "poses": poses, "normalize": config.normalize}
        steps = " and ".join(step for step, is_set in in_float32.items() if is_set)
        return (
            f"{key!r} is {value} in row {row}, which the stream {name!r} would flatten to "
            f"{float(np.float32(value)):.12g} in float32. Set sample.streams.{name}.float_dtype: "
            f"float64{f', and remove its {steps},' if steps else ''} to get the stored values, or "
            "float32 to accept the loss."
        )

    def _delta_dims(self, name: str, width: int) -> list[int]:
        """Lists the dimensions of a stream that its plain delta applies to."""
        dims = self._transforms.delta_dims.get(name, self._streams[name].config.delta_dims)
        by_default = () if self._bindings[name].poses else range(width)
        return list(by_default if dims is None else dims)

    def _flatten_operands(self, name: str, target: Any, reference: Any) -> tuple[Any, Any]:
        """Takes the subtracted dimensions of [samples, steps, ...] and [samples, ...], flat."""
        target = target[..., None] if target.ndim == 2 else target
        reference = reference[..., None] if reference.ndim == 1 else reference
        dims = self._delta_dims(name, target.shape[-1])
        if dims != list(range(target.shape[-1])):
            target = target[..., dims]
        reference = np.broadcast_to(reference[..., dims], target[:, 0].shape)
        flat = target.reshape(*target.shape[:2], -1), reference.reshape(len(target), -1)
        return flat[0].astype(np.float32, copy=False), flat[1].astype(np.float32, copy=False)

    def _delta_operands(self, name: str, values: Values) -> tuple[Any, Any]:
        """Returns the steps of a delta's stream, and the current value that is subtracted."""
        reference = self._deltas[name]
        target, current = values[name], values[reference]
        if window := self._streams[reference].config.window:
            current = current[:, window.index(0)]
        steps = target if self._streams[name].time_axis else target[:, None]
        return self._flatten_operands(name, steps, current)

    def _delta_series(self, name: str, rows: Rows, frames: Ints) -> tuple[Any, Any, int]:
        """Returns both sides of a delta in each row (NaN where unknown), and its width."""
        length = len(rows.seconds)
        if not self._converts_units:
            target = self._bindings[name].gather(rows.values, np.arange(length))
            reference = self._bindings[self._deltas[name]].gather(rows.values, np.arange(length))
            steps, current = self._flatten_operands(name, target[:, None], reference)
            return steps[:, 0], current, target.shape[-1] if target.ndim > 1 else 1
        series = None
        for chunk in self._chunks(frames):
            values = self._transforms.apply_transform(self._gather(rows, chunk))
            steps, current = self._delta_operands(name, self._transforms.apply_rescale(values))
            if series is None:
                series = np.full((2, length, current.shape[1]), np.nan, np.float32)
            series[0][self._window_rows(name, rows, chunk).reshape(len(chunk), -1)] = steps
            series[1][chunk] = current
        assert series is not None
        is_scalar = self._transforms.is_scalar(name, values[name])
        return series[0], series[1], 1 if is_scalar else values[name].shape[-1]

    def _wrap_faults(self, name: str, rows: Rows, frames: Ints) -> Iterator[NumberFault]:
        """Yields a fault if a stream's delta spans an angle's wrap or a rotation's sign flip."""
        target, reference, width = self._delta_series(name, rows, frames)
        dims, found = self._delta_dims(name, width), dict[int, str]()
        names = () if self._transforms.transform else self._bindings[name].names
        seen = self._window_rows(name, rows, frames).reshape(len(frames), -1)
        for form, (count, length, _) in wraps.FLIPPING.items():
            for at in wraps.find_flips(target, reference, form):
                steps = target[seen, at : at + count]
                current = reference[frames, None, at : at + count]
                if len(wrong := np.argwhere((steps * current).sum(axis=-1) < -(length**2) / 2)):
                    flipped = [dims[dim % len(dims)] for dim in range(at, at + count)]
                    found |= dict.fromkeys(
                        flipped,
                        f"dimensions {flipped} of {name!r} change their sign like {form}, between "
                        f"{self._deltas[name]!r} in row {frames[wrong[0, 0]]} and row "
                        f"{seen[tuple(wrong[0])]}, so their delta is off.",
                    )
        with np.errstate(invalid="ignore", over="ignore"):
            moves = np.diff(target, axis=0), np.diff(reference, axis=0), target - reference
            largest = np.abs(np.concatenate(moves)).max(axis=0)
        for turn, unit in wraps.TURNS.items():
            for at in np.flatnonzero(~(largest <= turn / 2)).tolist():
                dim = dims[at % len(dims)]
                label = names[dim].text if names and names[dim] else ""  # type: ignore[union-attr]
                if _NOT_AN_ANGLE.search(label.lower()) and not _ANGLE.search(label):
                    continue
                if not (counts := wraps.unwrap_counts(target[:, at], reference[:, at], turn)):
                    continue
                steps, current = target[seen, at], reference[frames, at]
                chosen = wraps.suspects(steps[..., None], current[:, None], turn)
                is_wrong = counts[0][seen[chosen]] != counts[1][frames[chosen], None]
                is_wrong &= np.abs(steps[chosen] - current[chosen, None]) > turn / 2
                if is_wrong.any():
                    sample, step = np.argwhere(is_wrong)[0]
                    sample = chosen[sample]
                    found[dim] = (
                        f"dimension {dim}{f' ({label})' if label else ''} of {name!r} wraps like "
                        f"an angle in {unit}. It is {steps[sample, step]:.4g} in row "
                        f"{seen[sample, step]}, and {self._deltas[name]!r} is "
                        f"{current[sample]:.4g} in row {frames[sample]}, so their delta of "
                        f"{steps[sample, step] - current[sample]:.4g} is off by a full turn."
                    )
        if found:
            message = (
                f"{found[min(found)]} Give a pose's rotation in sample.streams.{name}.poses, or "
                f"leave {sorted(found)} out of delta_dims. If the jump is real, set "
                "allow_delta_jumps: true on the stream."
            )
            kept = [dim for dim in dims if dim not in found]
            yield NumberFault(message, name, settings={"delta_dims": {name: kept}})
