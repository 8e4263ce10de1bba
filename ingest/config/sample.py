"""The `sample` section: the streams that a sample holds."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator
from typing_extensions import Self

from ingest.config import limits
from ingest.config.curation import Pose, SampleTransform
from ingest.config.fields import Count, Fit, Index, Int, Location, Offset, Section, Side
from ingest.errors import did_you_mean


def _as_sources(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    return [{"key": part} if isinstance(part, str) else part for part in parts]


class Source(Section):
    """A stored feature, or chosen entries of its last axis."""

    key: str
    """The feature's key, after the dataset's `rename`."""
    indices: Annotated[tuple[Int, ...], Field(min_length=1)] | None = None
    """The entries of its last axis to take, in this order. Null takes all."""


def _shortest_form(sources: tuple[Source, ...]) -> Any:
    parts = [s.key if s.indices is None else {"key": s.key, "indices": s.indices} for s in sources]
    return parts[0] if len(parts) == 1 else parts


Sources = Annotated[
    tuple[Source, ...],
    Field(min_length=1),
    BeforeValidator(_as_sources),
    PlainSerializer(_shortest_form),
]


class StreamConfig(Section):
    """One key of a sample: its source, its window and its processing."""

    source: Sources | None = None
    """The stored feature: a key, `{key, indices}`, or a list of those to concatenate along the last
    axis. Null uses the stream's name as the key."""
    offsets: (
        Annotated[tuple[Offset, ...], Field(min_length=1, max_length=limits.WINDOW_STEPS)] | None
    ) = None
    """The steps of a window relative to the current one, such as `[-2, 0]`. Adds a leading axis,
    and `<name>_is_pad` to the sample."""
    horizon: Annotated[Count, Field(le=limits.WINDOW_STEPS)] | None = None
    """Short for a window of this many steps, from the current one on: the offsets 0 to `horizon` -
    1, each times `stride`."""
    history: Annotated[Count, Field(le=limits.WINDOW_STEPS)] | None = None
    """Short for a window of this many steps, up to and including the current one: the offsets 1 -
    `history` to 0, each times `stride`."""
    stride: Count | None = None
    """The distance between the steps of `horizon` or `history`. `{horizon: 16, stride: 2}` is the
    offsets 0, 2, … 30. Null means 1."""
    whole_windows: bool | None = None
    """Overrides `sample.whole_windows` for this stream."""
    size: tuple[Side, Side] | None = None
    """A camera's `[height, width]` in pixels. Null keeps the stored size."""
    fit: Fit = "pad_center"
    """How a picture reaches `size`. `pad_center` and `pad_top_left` keep the aspect ratio and pad
    with 0, `crop` keeps it and cuts, and `stretch` changes it."""
    pad_to: Annotated[Count, Field(le=limits.VECTOR_WIDTH)] | None = None
    """Pads the last axis with zeros to this width. Adds `<name>_dim_mask` to the sample."""
    optional: bool = False
    """True delivers zeros for a dataset that lacks the stream. Adds `<name>_mask` to the sample."""
    delta: str | None = None
    """The name of a stream whose current value is subtracted from every step of this one."""
    delta_dims: tuple[Index, ...] | None = None
    """The dimensions that `delta` subtracts. Null means all, or none if the stream has `poses`."""
    poses: tuple[Pose, ...] = ()
    """The poses in the stream. Their rotations can be converted, and `delta` makes them relative to
    the current pose."""
    normalize: Literal["zscore", "quantile", "minmax"] | None = None
    """How the values are normalised, with the statistics of `sample.norm_stats`. Null leaves them
    as they are."""
    float_dtype: Literal["float32", "float64"] | None = None
    """The type of floats. Null delivers float32, but raises if that would flatten large values such
    as a Unix time."""
    allow_nonfinite: bool = False
    """True delivers NaNs and infinities, which are otherwise faults."""
    allow_delta_jumps: bool = False
    """True allows a delta to jump by a full turn, which is otherwise taken for an angle that
    wraps."""
    allow_name_mismatch: bool = False
    """True allows a dimension's name to be at different indices in two datasets, or in a stream and
    its `delta`."""
    allow_unlike_units: bool = False
    """True allows datasets with very different ranges of values to share statistics."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        given = [key for key in ("offsets", "horizon", "history") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(
                f"has both {given[0]} and {given[1]}. Keep one: horizon N is offsets 0..N-1, "
                "history N is 1-N..0, and offsets can list both past and future steps"
            )
        if self.stride and self.offsets:
            raise ValueError(
                "has both offsets and stride, but offsets lists the steps as they are. Remove "
                "stride, or use horizon or history in place of offsets"
            )
        if self.stride and not given:
            raise ValueError(
                "has a stride but no horizon or history. Set one of those to the number of steps"
            )
        if (reach := max(map(abs, self.window or (0,)))) > limits.WINDOW_REACH:
            raise ValueError(
                f"has a window that reaches {reach:,} steps from the current one, over the limit "
                f"of {limits.WINDOW_REACH:,}. Lower {given[0]} or stride"
            )
        return self

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.delta_dims is not None and self.delta is None:
            raise ValueError("has delta_dims but no delta. Set delta to the stream to subtract")
        if self.float_dtype == "float64" and (self.delta or self.poses or self.normalize):
            raise ValueError(
                "has float_dtype: float64, but delta, poses and normalize compute in float32. "
                "Remove those, or give the large values a stream of their own"
            )
        return self

    @property
    def window(self) -> tuple[int, ...] | None:
        """The steps of this stream's window, or None for a single step with no time axis."""
        stride = self.stride or 1
        if self.horizon:
            return tuple(range(0, self.horizon * stride, stride))
        if self.history:
            return tuple(range((1 - self.history) * stride, 1, stride))
        return self.offsets


class SampleConfig(Section):
    """What a sample holds."""

    fps: Literal["native"] | float | None = None
    """What a window's steps count: each dataset's frames (`native`), or steps at this rate in Hz.
    Null counts frames, but raises if a window's datasets differ in rate."""
    streams: dict[str, StreamConfig] | None = None
    """The streams by name, which is also their key in a batch. Null delivers every feature under
    its stored key."""
    whole_windows: bool = False
    """True samples only the frames whose windows lie wholly inside their episode, so that no step
    is padding. Each dataset leaves out as many frames as its rate requires."""
    norm_stats: Location | None = None
    """The normalisation statistics: a folder of `<group>/norm_stats.json`, or one .json file for
    all datasets."""
    hook: str | None = None
    """A `package.module:function` that is called on each sample, before padding."""
    transforms: tuple[SampleTransform, ...] = ()
    """Applied last, in order, to batches of samples. Each is a `package.module:function` or `{call,
    args}`, or in Python any callable."""

    @field_validator("fps", mode="before")
    @classmethod
    def _check_fps(cls, value: Any) -> Any:
        if isinstance(value, str):  # Like any other number, it may be in quotes.
            with suppress(ValueError):
                value = float(value)
        is_rate = type(value) in (int, float) and 0 < value < float("inf")
        if not (is_rate or value in (None, "native")):
            raise ValueError("should be 'native' or a positive rate in Hz")
        return value

    @model_validator(mode="after")
    def _check_deltas(self) -> Self:
        streams = self.streams or {}
        for name, stream in streams.items():
            if stream.delta is None:
                continue
            if stream.delta not in streams:
                raise ValueError(
                    f"streams.{name}.delta names {stream.delta!r}, which is not a stream. "
                    + did_you_mean(stream.delta, streams)
                )
            reference = streams[stream.delta]
            if reference.delta is not None or 0 not in (reference.window or (0,)):
                raise ValueError(
                    f"streams.{name}.delta subtracts the current value of {stream.delta!r}, so "
                    "that stream needs offset 0 in its window, and no delta of its own"
                )
        return self

    def whole_streams(self) -> list[str]:
        """Lists the streams whose windows must lie wholly inside the episode.

        Returns:
            The names of the streams that have a window, and that set or inherit `whole_windows`.
        """
        return [
            name
            for name, stream in (self.streams or {}).items()
            if stream.window
            if (self.whole_windows if stream.whole_windows is None else stream.whole_windows)
        ]
