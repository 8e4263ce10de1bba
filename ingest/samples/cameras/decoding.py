"""Decodes an episode slice's frames, at their streams' sizes, into a block's camera arrays."""

import platform
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import PIL

from ingest.catalog import StreamSpec
from ingest.config import LoaderConfig
from ingest.errors import DataError, SetupError
from ingest.samples.cameras import pixels
from ingest.samples.cameras.fit import fit_into
from ingest.samples.cameras.orientation import oriented
from ingest.samples.read.frame_cache import Cameras
from ingest.samples.read.reader import EpisodeSlice
from ingest.samples.read.tasks import DecodeTask, Output
from ingest.video.clips import Clip
from ingest.video.decoder import Pixels, library_for
from ingest.video.packets import ClipDecoder

# Raise this with any change of ours that alters a pixel, so that cached frames are made anew.
_REVISION = 2


class CameraDecoder:
    """Decodes, converts and resizes pictures. It is not thread-safe."""

    def __init__(self, streams: Mapping[str, StreamSpec], loader: LoaderConfig) -> None:
        if loader.decode_device == "cuda" and not _sees_gpu():
            raise SetupError("This worker sees no GPU. Set loader.decode_device: cpu.")
        library = library_for(loader)
        self.name, self._streams = library.NAME, streams
        # This names all that affects a pixel, other than the file, the stream's settings and torch.
        software = _REVISION, library.NAME, library.VERSION, PIL.__version__, platform.machine()
        self.identity = repr((*software, loader.decode_device))
        self._colour = ClipDecoder(library, loader.decode_device)
        self._depth = ClipDecoder(library, "cpu")

    def decode_into(self, episode_slice: EpisodeSlice, cameras: Cameras) -> None:
        """Draws a slice's pictures on `cameras`, which are arrays of [samples, *shape]."""
        for task in episode_slice.tasks:
            self.draw(task, cameras)

    def draw(
        self,
        task: DecodeTask,
        cameras: Cameras,
        keep: Callable[[Output, np.ndarray], None] | None = None,
    ) -> None:
        """Draws a task's frames on `cameras`, and holds only one of them at a time.

        `keep` is called with each frame that belongs in the cache. The frames are valid only if
        this returns without an error.
        """
        canvases: dict[str, np.ndarray] = {}
        correction = task.camera.correction
        for stored, key, label in self._decode(task):
            frame = oriented(stored, correction)
            # A frame is resized once for each size, and copied to its other destinations.
            drawn: dict[object, np.ndarray] = {}
            for output in task.outputs[key]:
                name, config = output.stream, self._streams[output.stream].config
                if name not in canvases:
                    canvases[name] = cameras[name].reshape(-1, *cameras[name].shape[-3:])
                canvas, copies = canvases[name], output.destinations
                if (out := drawn.get(form := (canvas.shape[1:], config.size, config.fit))) is None:
                    out = drawn[form] = canvas[copies[0]] if copies else np.empty_like(canvas[0])
                    copies = copies[1:]
                    if config.size is None and frame.shape != out.shape:
                        declared = list(correction.turned(out.shape))
                        raise DataError(
                            f"{label} is declared with shape {declared}, but is stored with "
                            f"shape {list(stored.shape)}. Correct {task.camera.declared_in}, or "
                            f"give {name!r} a size."
                        ).with_fix({"size": list(frame.shape[1:])})
                    fit_into(out[::-1] if correction.is_bgr else out, frame, config.fit)
                    may_fail = task.camera.kind == "depth_image" and not config.allow_nonfinite
                    if keep and output.file and (not may_fail or np.isfinite(out).all()):
                        keep(output, out)
                for destination in copies:
                    canvas[destination] = out

    def _decode(self, task: DecodeTask) -> Iterator[tuple[Pixels, int, str]]:
        """Yields each frame as [C, H, W], with its key in `task.outputs` and its label."""
        camera, pictures = task.camera, task.pictures
        is_colour = camera.kind in ("video", "image")
        if isinstance(pictures, Clip):
            convert = pixels.rgb_frame if is_colour else pixels.one_channel_frame
            for raw in (self._colour if is_colour else self._depth).frames(pictures):
                yield convert(raw, camera, pictures), raw.pts, pictures.label
            return
        decode_image = pixels.rgb_image if is_colour else pixels.one_channel_image
        label = f"an image of {camera.key!r}"
        for frame in task.outputs:
            stored = pictures[frame]
            picture = stored() if callable(stored) else stored
            yield decode_image(picture, camera, label), frame, label


def _sees_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
