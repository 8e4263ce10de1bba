"""Runs one dataset's value transforms, and finds the faults of an episode's numbers."""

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
from ingest.catalog.streams import StreamSpec
from ingest.datasets.rows import Rows
from ingest.errors import DataError
from ingest.samples.numbers import wraps
from ingest.samples.numbers.poses import converted
from ingest.samples.numbers.precision import LARGE, first_flattened
from ingest.samples.numbers.transforms import Values, ValueTransforms

_CHUNK_BYTES = 16 << 20
_NO_ANGLE = re.compile(r"grip|finger|^[xyz]$")  # Of a dimension's name.


@dataclass(frozen=True)
class NumberFault:
    """What is wrong with some of an episode's samples."""

    message: str
    stream: str | None = None
    key: str | None = None  # The stored feature, where one alone is at fault.
    frames: list[int] = field(default_factory=list)  # The rows that start the unusable samples.
    settings: dict[str, Any] = field(default_factory=dict)  # That would pass it.
    is_absent: bool = False  # A side table has no value.


class NumberChecks:
    def __init__(
        self, streams: Mapping[str, StreamSpec], dataset: DatasetEntry, transforms: ValueTransforms
    ) -> None:
        self._dataset, self._transforms = dataset, transforms
        self._later_steps = dataclasses.replace(transforms, transform=None, rescale={})
        self._bindings = {k: b for k, b in dataset.bindings.items() if not b.feature.is_camera}
        self._streams = {name: streams[name] for name in self._bindings}
        floats = {k: s for k, s in self._streams.items() if s.dtype.startswith("float")}
        self._finite = [name for name, s in floats.items() if not s.config.allow_nonfinite]
        self._narrowed = [name for name, s in floats.items() if s.config.float_dtype is None]
        self._deltas = {
            name: stream.config.delta
            for name, stream in floats.items()
            if stream.config.delta in self._bindings and not stream.config.allow_delta_jumps
        }

    def apply(self, values: Values) -> tuple[Values, Ints]:
        """Transforms some samples, and lists those whose episodes `faults` has to look at.

        Raises:
            DataError: A transform refused a sample, or a result is not finite.
        """
        doubtful = [np.zeros(0, np.int64)]
        for name in self._narrowed:
            if not (values[name].max(initial=0) < LARGE and values[name].min(initial=0) > -LARGE):
                large = (values[name] >= LARGE) | (values[name] <= -LARGE)
                doubtful.append(np.flatnonzero(large.reshape(len(large), -1).any(axis=1)))
        transformed, result = self._steps(values)
        if bad := self._not_finite(result):
            raise DataError(f"{next(iter(bad))!r} is NaN or infinite.")
        for name in self._deltas:
            operands = self._operands(name, transformed)
            doubtful += [wraps.suspects(*operands, turn)[0] for turn in wraps.TURNS.values()]
            doubtful.append(wraps.opposed(*operands))
        return result, np.concatenate(doubtful)

    def faults(self, rows: Rows, episode_slot: int) -> Iterator[NumberFault]:
        """Yields the faults of all the samples that are selected in one episode."""
        selection = self._dataset.selection
        own = slice(*np.searchsorted(selection.episode_slot, [episode_slot, episode_slot + 1]))
        starts, stops = selection.start[own], selection.start[own] + selection.length[own]
        if not (len(starts) and self._bindings):
            return
        frames = np.concatenate(list(map(np.arange, starts, stops)))
        yield from self._flattened(rows, frames)
        if self._transforms.transform or self._transforms.rescale or not self._is_sound(rows):
            unusable = [f for some in self._chunks(frames) for f in self._unusable(rows, some)]
            yield from self._explained(rows, unusable)
            frames = np.setdiff1d(frames, [frame for frame, _ in unusable])
        for name in self._deltas if len(frames) else ():
            yield from self._wrapped(name, rows, frames)

    def _steps(self, values: Values) -> tuple[Values, Values]:
        """Returns the values after the dataset's transform and `rescale`, and after all steps."""
        transformed = self._transforms.transformed(values)
        with np.errstate(invalid="ignore", over="ignore"):
            transformed = self._transforms.rescaled(transformed)
            return transformed, self._later_steps.apply(transformed)

    def _not_finite(self, result: Values) -> dict[str, Any]:
        """Returns, by stream, where the values are not finite in the type that is delivered."""
        found = {}
        for name in self._finite:
            if result[name].dtype.kind == "f":
                with np.errstate(over="ignore"):
                    delivered = result[name].astype(self._streams[name].dtype, copy=False)
                if not (is_finite := np.isfinite(delivered)).all():
                    found[name] = ~is_finite
        return found

    def _seen(self, name: str, rows: Rows, frames: Ints) -> Ints:
        """Returns the rows that a stream takes for the samples that start at `frames`."""
        offsets = self._bindings[name].offsets
        if offsets is None:
            return frames
        return np.clip(frames[:, None] + offsets, 0, len(rows.seconds) - 1)

    def _gather(self, rows: Rows, frames: Ints, *, is_still: bool = False) -> Values:
        """Gathers samples. With `is_still`, every step of a window is the sample's own row."""
        values = {}
        for name, binding in self._bindings.items():
            seen = self._seen(name, rows, frames)
            if is_still and seen.ndim > 1:
                seen = np.broadcast_to(frames[:, None], seen.shape)
            for part in binding.parts:
                rows.require_values(part.feature.key, seen)
            values[name] = binding.gather(rows.values, seen)
        return values

    def _chunks(self, frames: Ints) -> list[Ints]:
        size = sum(8 * math.prod(stream.shape) for stream in self._streams.values())
        step = max(1, _CHUNK_BYTES // size)
        return np.split(frames, range(step, len(frames), step))

    def _is_sound(self, rows: Rows) -> bool:
        """Tells from the rows alone that all samples are usable, which spares their windows."""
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

    def _unusable(self, rows: Rows, frames: Ints) -> Iterator[tuple[int, str | DataError]]:
        """Yields each sample's row with its error, or with the stream that is not finite."""
        try:
            found = self._not_finite(self._steps(self._gather(rows, frames))[1])
        except DataError as error:
            if len(frames) == 1:
                yield int(frames[0]), error
            else:
                for half in np.array_split(frames, 2):
                    yield from self._unusable(rows, half)
            return
        for name, is_bad in found.items():
            bad = frames[is_bad.reshape(len(frames), -1).any(axis=1)]
            yield from ((frame, name) for frame in bad.tolist())

    def _explained(
        self, rows: Rows, unusable: list[tuple[int, str | DataError]]
    ) -> Iterator[NumberFault]:
        """Yields one fault for all errors, and one for each feature that is not finite."""
        if errors := [(f, cause) for f, cause in unusable if isinstance(cause, DataError)]:
            fault = self._explain_error(rows, *errors[0])
            yield dataclasses.replace(fault, frames=[frame for frame, _ in errors])
        by_cause: dict[str | None, NumberFault] = {}
        for name in self._finite:
            if frames := [frame for frame, cause in unusable if cause == name]:
                fault = self._explain_not_finite(rows, frames[0], name)
                by_cause.setdefault(fault.key or name, fault).frames.extend(frames)
        yield from by_cause.values()

    def _explain_error(self, rows: Rows, frame: int, error: DataError) -> NumberFault:
        one = np.array([frame])
        for name, binding in self._bindings.items():
            for key in (part.feature.key for part in binding.parts):
                if key in rows.absent and rows.absent[key][self._seen(name, rows, one)].any():
                    return NumberFault(str(error), name, key, is_absent=True)
        seen = np.concatenate([self._seen(name, rows, one).ravel() for name in self._bindings])
        where = f"the sample of row {frame}"
        for row in np.unique(seen).tolist():
            try:
                self._steps(self._gather(rows, np.array([row]), is_still=True))
            except DataError as own:
                if str(own) == str(error):
                    where = f"row {row}"
                    break
        text = str(error).removeprefix(f"Dataset {self._dataset.name!r}, ")
        return NumberFault(f"at {where}, {text}")

    def _explain_not_finite(self, rows: Rows, frame: int, name: str) -> NumberFault:
        one, reference = np.array([frame]), self._streams[name].config.delta
        remedy = (
            "Leave out the samples that see it, with where, drop_first or frame_ranges, or set "
            f"sample.streams.{name}.allow_nonfinite: true to deliver it."
        )
        seen = self._seen(name, rows, one).ravel()
        transformed, result = self._steps(self._gather(rows, one))
        is_bad = self._not_finite(result).get(name, np.ones(len(seen), bool))
        bad_rows = seen[is_bad.reshape(len(seen), -1).any(axis=1)]
        for stream, own_rows in ((name, bad_rows), (reference, one)):
            if stream not in self._bindings or np.isfinite(transformed[stream]).all():
                continue
            for part, row in itertools.product(self._bindings[stream].parts, own_rows.tolist()):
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

    def _flattened(self, rows: Rows, frames: Ints) -> Iterator[NumberFault]:
        for name in self._narrowed:
            for part in self._bindings[name].parts:
                key, column = part.feature.key, rows.values[part.feature.key]
                if column.itemsize < 8 or np.abs(column).max(initial=0) < LARGE:
                    continue
                seen = np.unique(self._seen(name, rows, frames))
                stored = part.take(rows.values, seen).reshape(len(seen), -1)
                if found := first_flattened(stored):
                    message = self._about_flattened(name, key, int(seen[found[0]]), stored[found])
                    yield NumberFault(message, name, key, settings={"float_dtype": "float64"})

    def _about_flattened(self, name: str, key: str, row: int, value: Any) -> str:
        config = self._streams[name].config
        in_float32 = {
            "delta": config.delta,
            "poses": self._bindings[name].poses,
            "normalize": config.normalize,
        }
        steps = " and ".join(step for step, is_set in in_float32.items() if is_set)
        return (
            f"{key!r} is {value} in row {row}, which the stream {name!r} would flatten to "
            f"{float(np.float32(value)):.12g} in float32. Set sample.streams.{name}.float_dtype: "
            f"float64{f', and remove its {steps},' if steps else ''} to get the stored values, or "
            "float32 to accept the loss."
        )

    def _subtracted(self, name: str, width: int) -> list[int]:
        """Lists the dimensions of a stream that its plain delta applies to."""
        dims = self._transforms.delta_dims.get(name, self._streams[name].config.delta_dims)
        return list(
            dims if dims is not None else () if self._bindings[name].poses else range(width)
        )

    def _flat(self, name: str, own: Any, reference: Any) -> tuple[Any, Any]:
        """Takes the subtracted dimensions of [samples, steps, ...] and [samples, ...], flat."""
        own = own[..., None] if own.ndim == 2 else own
        reference = reference[..., None] if reference.ndim == 1 else reference
        dims = self._subtracted(name, own.shape[-1])
        if dims != list(range(own.shape[-1])):
            own = own[..., dims]
        reference = np.broadcast_to(reference[..., dims], own[:, 0].shape)
        flat = own.reshape(*own.shape[:2], -1), reference.reshape(len(own), -1)
        return flat[0].astype(np.float32, copy=False), flat[1].astype(np.float32, copy=False)

    def _operands(self, name: str, values: Values) -> tuple[Any, Any]:
        """Returns the steps of a delta's stream, and the current value that is subtracted."""
        reference = self._deltas[name]
        own, current = values[name], values[reference]
        if window := self._streams[reference].config.window:
            current = current[:, window.index(0)]
        return self._flat(name, own if self._streams[name].time_axis else own[:, None], current)

    def _series(self, name: str, rows: Rows, frames: Ints) -> tuple[Any, Any, int]:
        """Returns both sides of a delta in each row (NaN where unknown), and its width."""
        length = len(rows.seconds)
        if not (self._transforms.transform or self._transforms.rescale):
            own, reference = (
                self._bindings[stream].gather(rows.values, np.arange(length))
                for stream in (name, self._deltas[name])
            )
            steps, current = self._flat(name, own[:, None], reference)
            return steps[:, 0], current, own.shape[-1] if own.ndim > 1 else 1
        series = None
        for some in self._chunks(frames):
            values = self._transforms.transformed(self._gather(rows, some))
            steps, current = self._operands(name, self._transforms.rescaled(values))
            if series is None:
                series = np.full((2, length, current.shape[1]), np.nan, np.float32)
            series[0][self._seen(name, rows, some).reshape(len(some), -1)] = steps
            series[1][some] = current
        assert series is not None
        is_scalar = self._transforms.is_scalar(name, values[name])
        return series[0], series[1], 1 if is_scalar else values[name].shape[-1]

    def _wrapped(self, name: str, rows: Rows, frames: Ints) -> Iterator[NumberFault]:
        own, reference, width = self._series(name, rows, frames)
        dims, found = self._subtracted(name, width), dict[int, str]()
        names = () if self._transforms.transform else self._bindings[name].names
        seen = self._seen(name, rows, frames).reshape(len(frames), -1)
        for form, (count, length, _) in wraps.FLIPPING.items():
            for at in wraps.flips(own, reference, form):
                steps, current = (
                    own[seen, at : at + count],
                    reference[frames, None, at : at + count],
                )
                if len(wrong := np.argwhere((steps * current).sum(axis=-1) < -(length**2) / 2)):
                    flipped = [dims[dim % len(dims)] for dim in range(at, at + count)]
                    found |= dict.fromkeys(
                        flipped,
                        f"dimensions {flipped} of {name!r} change their sign like {form}, between "
                        f"{self._deltas[name]!r} in row {frames[wrong[0, 0]]} and row "
                        f"{seen[tuple(wrong[0])]}, so their delta is off.",
                    )
        with np.errstate(invalid="ignore", over="ignore"):
            moves = np.diff(own, axis=0), np.diff(reference, axis=0), own - reference
            largest = np.abs(np.concatenate(moves)).max(axis=0)
        for unit, turn in wraps.TURNS.items():
            for at in np.flatnonzero(~(largest <= turn / 2)).tolist():
                dim = dims[at % len(dims)]
                label = names[dim].text if names and names[dim] else ""  # type: ignore[union-attr]
                if _NO_ANGLE.search(label.lower()) and not re.search("roll|pitch|yaw|rot", label):
                    continue
                if not (counts := wraps.windings(own[:, at], reference[:, at], turn)):
                    continue
                steps, current = own[seen, at], reference[frames, at]
                chosen, _ = wraps.suspects(steps[..., None], current[:, None], turn)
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
