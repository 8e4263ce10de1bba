"""The settings that filter, convert and augment. docs/how-to/curate.md has recipes for them."""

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
    """Turns the booleans that YAML makes of `true` and `false` back into SQL."""
    return str(value).lower() if isinstance(value, bool) else value


def _check_rotation_form(name: str) -> str:
    if not _ROTATION.fullmatch(name):
        raise ValueError(
            "should be quaternion_xyzw, quaternion_wxyz, rot6d_rows, rot6d_columns, axis_angle, or "
            "euler_ with three axes: xyz about fixed ones, XYZ about moving ones. The last two "
            "take _degrees after them"
        )
    return name


Expression = Annotated[
    str, Field(min_length=1, max_length=limits.EXPRESSION_CHARACTERS), BeforeValidator(_as_sql)
]
Prompts = dict[str, Annotated[tuple[str, ...], Field(min_length=1)]]
RotationForm = Annotated[str, AfterValidator(_check_rotation_form)]


class DropIdle(Section):
    """Which frames count as idle. The defaults are those of openpi's filter for DROID."""

    stream: str
    """The stream, or else the stored feature, whose changes count as motion."""
    dims: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    """The dimensions to watch. Null watches all."""
    threshold: Amount = 1e-3
    """A row is still if no dimension differs from the row before by this much or more."""
    min_idle: Count = 7
    """At least this many consecutive still rows are idle, and are dropped."""
    min_moving: Count = 16
    """What lies between idle rows is also dropped, unless it has at least this many rows."""
    trim_end: Index = 10
    """How many rows are dropped from the end of each range that is kept."""


def _not_zero(value: float) -> float:
    if value == 0:
        raise ValueError("should not be 0, which cannot be undone")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Factor = Annotated[Real, AfterValidator(_not_zero)]


class Rescale(Section):
    """A change of units: value * scale + offset."""

    scale: Annotated[tuple[_Factor, ...], Field(min_length=1), BeforeValidator(_as_list)] = (1.0,)
    """The factor: one number, or one for each dimension."""
    offset: Annotated[tuple[Real, ...], Field(min_length=1), BeforeValidator(_as_list)] = (0.0,)
    """What is added after scaling: one number, or one for each dimension."""


class Pose(Section):
    """A pose in a stream: three numbers of position, directly followed by a rotation."""

    start: Index = 0
    """The dimension at which the three numbers of position start."""
    rotation: RotationForm
    """The rotation's stored form: `quaternion_xyzw`, `quaternion_wxyz`, `rot6d_rows`,
    `rot6d_columns`, `axis_angle`, or `euler_` and three axes (`xyz` for fixed ones, `XYZ` for
    moving ones). The last two are in radians, unless they end in `_degrees`."""
    output: RotationForm | None = None
    """The form in which the rotation is delivered. Null keeps the stored form."""
    reference_start: Index | None = None
    """Where the current pose starts in the `delta` stream. Null uses the same `start`, or pairs the
    two streams' poses in order."""
    reference_rotation: RotationForm | None = None
    """The form of the current pose's rotation. Null uses the one that the `delta` stream lists, or
    else `rotation`."""

    @property
    def stop(self) -> int:
        """One past the pose's last stored dimension."""
        return self.start + 3 + rotation_width(self.rotation)

    @property
    def widening(self) -> int:
        """How many more numbers the pose has in a sample than in the dataset."""
        return rotation_width(self.output or self.rotation) - rotation_width(self.rotation)


def rotation_width(form: str) -> int:
    """Returns how many numbers a rotation of this form has."""
    return {"quaternion": 4, "rot6d": 6}.get(form.partition("_")[0], 3)


class TransformCall(Section):
    """A transform that is built from keyword arguments."""

    call: str
    """The `package.module:name` of a class, or of a function that returns a transform."""
    args: dict[str, Any] = Field(default={}, repr=False)
    """The keyword arguments that it is called with."""


def _as_transform(value: Any) -> Any:
    if isinstance(value, str | TransformCall) or callable(value):
        return value
    if not (isinstance(value, dict) and "call" in value and value.keys() <= {"call", "args"}):
        raise ValueError("should be package.module:function, or {call: package.module:Class, args}")
    return TransformCall.model_validate(value)


def _serialize_transform(transform: Any, info: Any) -> Any:
    """Serializes a transform. For JSON, an object becomes its import path, or a placeholder."""
    if isinstance(transform, TransformCall):
        return transform.model_dump(mode=info.mode, exclude_unset=True)
    if isinstance(transform, str) or not info.mode_is_json():
        return transform
    return import_path(transform) or f"<the Python object {transform_name(transform)}>"


def transform_name(transform: Any) -> str:
    """Returns a transform's name for messages."""
    if isinstance(transform, str | TransformCall):
        return transform if isinstance(transform, str) else transform.call
    return str(getattr(transform, "__qualname__", type(transform).__qualname__))


SampleTransform = Annotated[
    str | TransformCall | Callable[..., Any],
    PlainValidator(_as_transform),
    PlainSerializer(_serialize_transform, return_type=Any),
    WithJsonSchema({"anyOf": [{"type": "string"}, TransformCall.model_json_schema()]}),
]
