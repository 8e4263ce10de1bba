"""Decodes an episode slice's frames, at their streams' sizes, into a block's camera arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import PIL
import torch
from numpy.typing import NDArray

from ingest.catalog import StreamSpec
from ingest.config import LoaderConfig
from ingest.datasets.features import Feature
from ingest.errors import DataError, SetupError
from ingest.samples.cameras import pixels
from ingest.samples.cameras.resize import fit_into
from ingest.samples.read.reader import EpisodeSlice, Target
from ingest.video import bitstream
from ingest.video.clips import Clip
from ingest.video.decoder import library_for
from ingest.video.packets import ClipDecoder

# Raise this with any change of ours that alters a pixel, so that cached frames are made anew.
_REVISION = 2


class CameraDecoder:
    """Decodes, converts and resizes pictures. It is not thread-safe."""

    def __init__(self, streams: Mapping[str, StreamSpec], loader: LoaderConfig) -> None:
        if loader.decode_device == "cuda" and not torch.cuda.is_available():
            raise SetupError("This worker sees no GPU. Set loader.decode_device: cpu.")
        library = library_for(loader)
        self.name, self._streams = library.NAME, streams
        # This names all that affects a pixel, other than the file and the stream's settings.
        processor = torch.backends.cpu.get_cpu_capability()
        software = _REVISION, library.NAME, library.VERSION, torch.__version__, PIL.__version__
        self.identity = repr((*software, loader.decode_device, processor))
        self._colour = ClipDecoder(library, loader.decode_device)
        self._depth = ClipDecoder(library, "cpu")

    def decode_into(self, episode_slice: EpisodeSlice, cameras: Mapping[str, NDArray[Any]]) -> None:
        """Draws a slice's pictures on `cameras`, which are zeroed arrays of [samples, *shape]."""
        if not episode_slice.pictures:
            return
        canvas = {
            name: torch.from_numpy(array).view(-1, *array.shape[-3:])
            for name, array in cameras.items()
        }
        for found in episode_slice.pictures:
            camera, label = found.camera, f"an image of {found.camera.key!r}"
            decode_image = pixels.rgb_image if camera.kind == "image" else pixels.one_channel_image
            for at, picture in enumerate(found.pictures):
                if isinstance(picture, Clip):
                    for frame, indices in self._decode_clip(picture, camera):
                        targets = [target for index in indices for target in found.targets[index]]
                        self._draw(frame, targets, canvas, camera, picture.label)
                else:
                    frame = decode_image(picture, camera, label)
                    self._draw(frame, found.targets[at], canvas, camera, label)

    def _decode_clip(self, clip: Clip, camera: Feature) -> Iterator[tuple[torch.Tensor, list[int]]]:
        """Yields each wanted frame as [C, H, W], with its indices among the requested frames."""
        is_colour = camera.kind == "video"
        for raw in (self._colour if is_colour else self._depth).frames(clip):
            if not is_colour:
                yield pixels.one_channel_frame(raw, camera, clip.label), clip.wanted[raw.pts]
                continue
            if raw.bit_depth > 8 and (
                raw.pixel_format.startswith(("gray", "ya")) or bitstream.is_monochrome(clip.codec)
            ):
                pixels.refuse_deep_grey(raw.bit_depth, camera, clip.label)
            yield raw.rgb(), clip.wanted[raw.pts]

    def _draw(
        self,
        frame: torch.Tensor,
        targets: list[Target],
        canvas: Mapping[str, torch.Tensor],
        camera: Feature,
        label: str,
    ) -> None:
        """Resizes a frame once for each stream, and copies it to that stream's other targets."""
        drawn: dict[str, torch.Tensor] = {}
        for name, destination in targets:
            out, config = canvas[name][destination], self._streams[name].config
            if name in drawn:
                out.copy_(drawn[name])
                continue
            if config.size is None and frame.shape != out.shape:
                raise DataError(
                    f"{label} is declared with shape {list(out.shape)}, but is stored with shape "
                    f"{list(frame.shape)}. Correct {camera.declared_in}, or give {name!r} a size."
                ).with_fix({"size": list(frame.shape[1:])})
            fit_into(out, frame, config.fit)
            drawn[name] = out
