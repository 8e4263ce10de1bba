"""The settings that filter, weight, relabel and augment. See docs/how-to/curate.md."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from ingest.config import limits
from ingest.config.fields import Amount, Count, Index, Real, Section
from ingest.config.imports import import_path

_ROTATION = re.compile(
    r"quaternion_(xyzw|wxyz)|rot6d_(rows|columns)"
    r"|(axis_angle|euler_(?!.?(?P<axis>.)(?P=axis))([xyz]{3}|[XYZ]{3}))(_degrees)?"
)


def _as_sql(value: Any) -> Any:
    """YAML makes true and false into values, but they are expressions too."""
    return str(value).lower() if isinstance(value, bool) else value


def _named_rotation(name: str) -> str:
    if not _ROTATION.fullmatch(name):
        raise ValueError(
            "should be quaternion_xyzw, quaternion_wxyz, rot6d_rows, rot6d_columns, axis_angle, or "
            "euler_ with three axes: xyz about fixed ones, XYZ about moving ones. The last two "
            "take _degrees after them"
        )
    return name


Expression = Annotated[
    str, Field(min_length=1, max_length=limits.EXPRESSION_LETTERS), BeforeValidator(_as_sql)
]
Prompts = dict[str, Annotated[tuple[str, ...], Field(min_length=1)]]
RotationForm = Annotated[str, AfterValidator(_named_rotation)]


class DropIdle(Section):
    """Which stretches count as still. The defaults are those of openpi's filter for DROID."""

    stream: str
    dims: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    threshold: Amount = 1e-3
    min_idle: Count = 7
    min_moving: Count = 16
    trim_end: Index = 10


def _not_zero(value: float) -> float:
    if value == 0:
        raise ValueError("should not be 0, which cannot be undone")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Factor = Annotated[Real, AfterValidator(_not_zero)]


class Rescale(Section):
    """value * scale + offset. Each is one number, or one for each dimension."""

    scale: Annotated[tuple[_Factor, ...], Field(min_length=1), BeforeValidator(_as_list)] = (1.0,)
    offset: Annotated[tuple[Real, ...], Field(min_length=1), BeforeValidator(_as_list)] = (0.0,)


class Pose(Section):
    """Three numbers of position in a stream, and right after them a rotation."""

    start: Index = 0
    rotation: RotationForm
    output: RotationForm | None = None
    reference_start: Index | None = None
    reference_rotation: RotationForm | None = None

    @property
    def stop(self) -> int:
        return self.start + 3 + rotation_width(self.rotation)

    @property
    def widening(self) -> int:
        """How many numbers more it has in a sample than as it is stored."""
        return rotation_width(self.output or self.rotation) - rotation_width(self.rotation)


def rotation_width(form: str) -> int:
    return {"quaternion": 4, "rot6d": 6}.get(form.partition("_")[0], 3)


class TransformCall(Section):
    """A class, or a function that returns a transform, with its keyword arguments."""

    call: str
    args: dict[str, Any] = {}


def _as_transform(value: Any) -> Any:
    if isinstance(value, str | TransformCall) or callable(value):
        return value
    if not (isinstance(value, dict) and "call" in value and value.keys() <= {"call", "args"}):
        raise ValueError("should be package.module:function, or {call: package.module:Class, args}")
    return TransformCall.model_validate(value)


def _written(transform: Any, how: Any) -> Any:
    """An object that no path imports is written as a name, which says so when it is imported."""
    if isinstance(transform, TransformCall):
        return transform.model_dump(mode=how.mode, exclude_unset=True)
    if isinstance(transform, str) or not how.mode_is_json():
        return transform
    return import_path(transform) or f"<the Python object {transform_name(transform)}>"


def transform_name(transform: Any) -> str:
    if isinstance(transform, str | TransformCall):
        return transform if isinstance(transform, str) else transform.call
    return str(getattr(transform, "__qualname__", type(transform).__qualname__))


SampleTransform = Annotated[
    str | TransformCall | Callable[..., Any],
    PlainValidator(_as_transform),
    PlainSerializer(_written, return_type=Any),
    WithJsonSchema({"type": "object"}),
]
