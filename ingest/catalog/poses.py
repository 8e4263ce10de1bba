"""Resolves which poses a stream has in one dataset, and where their references lie."""

from collections.abc import Mapping

from ingest.config import DatasetConfig, StreamConfig
from ingest.config.curation import Pose, rotation_width
from ingest.errors import ConfigError


def poses_of(
    streams: Mapping[str, StreamConfig], dataset: DatasetConfig, name: str
) -> tuple[Pose, ...]:
    """Returns a stream's poses in one dataset, with all their defaults filled in.

    If the `delta` stream lists no poses, a reference has the same dimensions as its pose. Otherwise
    the poses pair by equal `start` if all can, and else in order.
    """
    listed = {key: dataset.poses.get(key, stream.poses) for key, stream in streams.items()}
    if not (poses := listed.get(name)):
        return ()
    references = listed.get(streams[name].delta or "", ())
    context = (
        f"Dataset {dataset.name or dataset.folder!r}: the poses of {name!r} are relative to "
        f"{streams[name].delta!r}, and"
    )
    forms = {pose.start: pose.rotation for pose in references}
    unpaired = [pose.start for pose in poses if pose.reference_start is None]
    taken = {pose.reference_start for pose in poses}
    free = [start for start in forms if start not in taken]
    if not forms or set(unpaired) <= set(free):
        free = unpaired
    elif len(free) != len(unpaired):
        raise ConfigError(
            f"{context} it is not clear with which of that stream's poses, at {list(forms)}, those "
            f"at {unpaired} go. Give each a reference_start."
        )
    starts, filled = dict(zip(unpaired, free, strict=True)), []
    for pose in poses:
        start = starts[pose.start] if pose.reference_start is None else pose.reference_start
        form = pose.reference_rotation or forms.get(start, pose.rotation)
        if forms and start not in forms:
            stop = start + 3 + rotation_width(form)
            overlaps = any(start < other.stop and other.start < stop for other in references)
            if overlaps or not pose.reference_rotation:
                raise ConfigError(
                    f"{context} reference_start is {start}, but that stream's poses start at "
                    f"{list(forms)}. Choose one of those, or list the pose there too."
                )
        defaults = {"reference_start": start, "reference_rotation": form}
        filled.append(pose.model_copy(update=defaults | {"output": pose.output or pose.rotation}))
    return tuple(filled)
