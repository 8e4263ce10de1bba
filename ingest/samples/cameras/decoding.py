"""Decodes an episode slice's frames, at their streams' sizes, into a block's camera arrays."""

import platform
from collections.abc import Iterator, Mapping

import numpy as np
import PIL

from ingest.catalog import StreamSpec
from ingest.config import LoaderConfig
from ingest.errors import DataError, SetupError
from ingest.samples.cameras import pixels
from ingest.samples.cameras.fit import fit_into
from ingest.samples.read.reader import CameraPictures, Cameras, EpisodeSlice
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
        """Draws a slice's pictures on `cameras`, which are zeroed arrays of [samples, *shape]."""
        for found in episode_slice.pictures:
            self.draw(found, cameras)

    def draw(self, found: CameraPictures, cameras: Cameras) -> None:
        """Draws some pictures of one camera on `cameras`."""
        canvas = {name: array.reshape(-1, *array.shape[-3:]) for name, array in cameras.items()}
        for frame, indices, label in self._decode(found):
            # A frame is resized once for each stream, and copied to its other targets.
            drawn: dict[str, np.ndarray] = {}
            for name, destination in (t for index in indices for t in found.targets[index]):
                out, config = canvas[name][destination], self._streams[name].config
                if name in drawn:
                    out[...] = drawn[name]
                elif config.size is None and frame.shape != out.shape:
                    raise DataError(
                        f"{label} is declared with shape {list(out.shape)}, but is stored with "
                        f"shape {list(frame.shape)}. Correct {found.camera.declared_in}, or "
                        f"give {name!r} a size."
                    ).with_fix({"size": list(frame.shape[1:])})
                else:
                    fit_into(out, frame, config.fit)
                    drawn[name] = out

    def _decode(self, found: CameraPictures) -> Iterator[tuple[Pixels, list[int], str]]:
        """Yields each frame as [C, H, W], with its indices in `found.targets` and its label."""
        camera, label = found.camera, f"an image of {found.camera.key!r}"
        is_colour = camera.kind in ("video", "image")
        decode_image = pixels.rgb_image if is_colour else pixels.one_channel_image
        decoder = self._colour if is_colour else self._depth
        convert = pixels.rgb_frame if is_colour else pixels.one_channel_frame
        for at, picture in enumerate(found.pictures):
            if not isinstance(picture, Clip):
                yield decode_image(picture, camera, label), [at], label
                continue
            for raw in decoder.frames(picture):
                yield convert(raw, camera, picture), picture.wanted[raw.pts], picture.label


def _sees_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
