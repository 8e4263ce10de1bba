"""The unit of decoding: one clip or a few images, and where each of their frames goes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ingest.datasets.features import Feature
from ingest.datasets.pictures import Deferred, Picture, Pictures
from ingest.errors import DataError
from ingest.storage.cache.slots import SlotFile
from ingest.video.clips import Clip

_IMAGES_PER_TASK = 8


class Output(NamedTuple):
    """Where one frame goes, at the size of one stream."""

    stream: str
    # Indices among the stream's frames in the block. A frame that is only kept has none.
    destinations: Sequence[int] = ()
    file: SlotFile | None = None  # Its file in the frame cache, if that has room for it.
    slot: int = 0


Outputs = dict[int, list[Output]]  # By a frame's number in its episode, or by its pts.


@dataclass(frozen=True)
class DecodeTask:
    """Pictures of one camera that are decoded together, and that succeed or fail together."""

    camera: Feature
    pictures: Clip | Mapping[int, Picture | Deferred]  # Images are by frame.
    outputs: Outputs  # By pts for a clip, and by frame for images.
    claims: tuple[int, ...] = ()  # Other workers that would cache these frames have the same.
    # If it has frames that are only kept, this reads tasks for the others alone.
    read_needed: Callable[[], list["DecodeTask"]] | None = None

    @property
    def cost(self) -> int:
        """How many frames it decodes at most."""
        return len(self.pictures.packets if isinstance(self.pictures, Clip) else self.outputs)

    def with_outputs(self, outputs: Outputs) -> "DecodeTask":
        """Returns the task for some of its frames. A clip then ends at the last of those."""
        if not isinstance(clip := self.pictures, Clip):
            return replace(self, outputs=outputs)
        last = max(at for at, (_, pts, _) in enumerate(clip.packets) if pts in outputs)
        wanted = {pts: clip.wanted[pts] for pts in outputs}
        clip = replace(clip, packets=clip.packets[: last + 1], wanted=wanted)
        return replace(self, pictures=clip, outputs=outputs)

    def joined(self, other: "DecodeTask") -> "DecodeTask":
        """Adds the frames of `other`, if both are clips that start with the very same packet."""
        ours, theirs = self.pictures, other.pictures
        if not (isinstance(ours, Clip) and isinstance(theirs, Clip)):
            return self
        if (ours.label, ours.packets[0]) != (theirs.label, theirs.packets[0]):
            return self
        packets = max(ours.packets, theirs.packets, key=len)
        clip = replace(ours, packets=packets, wanted=theirs.wanted | ours.wanted)
        outputs = {
            pts: self.outputs.get(pts, []) + other.outputs.get(pts, []) for pts in clip.wanted
        }
        return replace(self, pictures=clip, outputs=outputs)


def tasks_for(
    camera: Feature, pictures: Pictures | Sequence[Deferred], outputs: Outputs
) -> Iterator[tuple[DecodeTask, list[int]]]:
    """Cuts a source's answer for the sorted frames of `outputs` into tasks, each with its frames.

    Raises:
        DataError: The answer is incomplete, so that some frames would stay black.
    """
    frames = sorted(outputs)
    clips = [picture for picture in pictures if isinstance(picture, Clip)]
    count = len(pictures) + sum(sum(map(len, clip.wanted.values())) - 1 for clip in clips)
    if count != len(frames):
        raise DataError(
            f"its source gave {count} of {len(frames)} frames of {camera.key!r}. "
            "Correct the source's pictures()."
        )
    for clip in clips:
        by_pts = {
            pts: [output for at in indices for output in outputs[frames[at]]]
            for pts, indices in clip.wanted.items()
        }
        own = [frames[at] for indices in clip.wanted.values() for at in indices]
        yield DecodeTask(camera, clip, by_pts), own
    images = [(frames[at], p) for at, p in enumerate(pictures) if not isinstance(p, Clip)]
    for start in range(0, len(images), _IMAGES_PER_TASK):
        some = dict(images[start : start + _IMAGES_PER_TASK])
        yield DecodeTask(camera, some, {frame: outputs[frame] for frame in some}), list(some)
