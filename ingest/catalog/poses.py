"""Resolves which poses a stream has in one dataset, and where their references lie."""

from collections.abc import Mapping, Sequence

from ingest.config import DatasetConfig, StreamConfig
from ingest.config.curation import Pose, rotation_width
from ingest.errors import ConfigError


def poses_of(
    streams: Mapping[str, StreamConfig], dataset: DatasetConfig, name: str
) -> tuple[Pose, ...]:
    """Returns a stream's poses in one dataset, with all their defaults filled in."""

    def stated(stream: str | None) -> tuple[Pose, ...]:
        if stream is None or stream not in streams:
            return ()
        return dataset.poses.get(stream, streams[stream].poses)

    if not stated(name):
        return ()
    reference = streams[name].delta
    try:
        return _with_references(stated(name), stated(reference))
    except ConfigError as error:
        raise error.with_context(
            f"Dataset {dataset.name or dataset.folder!r}: the poses of {name!r} are relative to "
            f"{reference!r}, and "
        ) from None


def _with_references(poses: Sequence[Pose], of_reference: Sequence[Pose]) -> tuple[Pose, ...]:
    """Fills in where each pose's reference lies, and its form.

    If the reference stream lists no poses, it lies where the pose does. Otherwise a pose goes with
    the listed one at its own start if all poses have such a one, and else they pair in order.
    """
    forms = {pose.start: pose.rotation for pose in of_reference}
    unpaired = [pose.start for pose in poses if pose.reference_start is None]
    taken = {pose.reference_start for pose in poses}
    free = [start for start in forms if start not in taken]
    if not forms or set(unpaired) <= set(free):
        free = unpaired
    elif len(free) != len(unpaired):
        raise ConfigError(
            f"it is not clear with which of that stream's poses, at {list(forms)}, those at "
            f"{unpaired} go. Give each a reference_start."
        )
    starts, filled = dict(zip(unpaired, free, strict=True)), []
    for pose in poses:
        start = starts[pose.start] if pose.reference_start is None else pose.reference_start
        form = pose.reference_rotation or forms.get(start, pose.rotation)
        if forms and start not in forms:
            stop = start + 3 + rotation_width(form)
            overlaps = any(start < other.stop and other.start < stop for other in of_reference)
            if overlaps or not pose.reference_rotation:
                raise ConfigError(
                    f"reference_start is {start}, but that stream's poses start at {list(forms)}. "
                    "Choose one of those, or list the pose there too."
                )
        defaults = {"reference_start": start, "reference_rotation": form}
        filled.append(pose.model_copy(update=defaults | {"output": pose.output or pose.rotation}))
    return tuple(filled)
