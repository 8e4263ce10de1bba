"""Decodes an episode slice's frames, at their streams' sizes, into a block's camera arrays."""

from collections.abc import Mapping
from typing import Any

import PIL
import torch
from numpy.typing import NDArray

from ingest.catalog import StreamSpec
from ingest.config import LoaderConfig
from ingest.errors import DataError, SetupError
from ingest.samples.cameras import pixels
from ingest.samples.cameras.resize import fit_into
from ingest.samples.read.reader import EpisodeSlice
from ingest.video import avc
from ingest.video.clips import Target
from ingest.video.decoder import library_for
from ingest.video.packets import ClipDecoder

# Raise this with any change of ours that alters a pixel, so that cached frames are made anew.
_REVISION = 2


class CameraDecoder:
    """For one thread at a time."""

    def __init__(self, streams: Mapping[str, StreamSpec], loader: LoaderConfig) -> None:
        if loader.decode_device == "cuda" and not torch.cuda.is_available():
            raise SetupError("This worker sees no GPU. Set loader.decode_device: cpu.")
        library = library_for(loader)
        self.name, self._streams = library.NAME, streams
        # All that has a say in a pixel's value, other than the file and the stream's settings.
        processor = torch.backends.cpu.get_cpu_capability()
        software = _REVISION, library.NAME, library.VERSION, torch.__version__, PIL.__version__
        self.identity = repr((*software, loader.decode_device, processor))
        self._colour = ClipDecoder(library, loader.decode_device)
        self._depth = ClipDecoder(library, "cpu")

    def decode_into(self, episode_slice: EpisodeSlice, cameras: Mapping[str, NDArray[Any]]) -> None:
        """`cameras` are zeroed arrays of [samples, *stream.shape]."""
        if not (episode_slice.clips or episode_slice.stills):
            return
        canvas = {
            name: torch.from_numpy(array).view(-1, *array.shape[-3:])
            for name, array in cameras.items()
        }
        for clip in episode_slice.clips:
            stream = next(iter(clip.wanted.values()))[0][0]
            feature = episode_slice.dataset.bindings[stream].feature
            is_colour = feature.kind == "video"
            for raw in (self._colour if is_colour else self._depth).frames(clip):
                if is_colour:
                    if raw.bit_depth > 8 and (
                        raw.pixel_format.startswith(("gray", "ya")) or avc.is_monochrome(clip.codec)
                    ):
                        pixels.refuse_deep_grey(raw.bit_depth, feature, clip.label)
                    frame = raw.rgb()
                else:
                    frame = pixels.one_channel_frame(raw, feature, clip.label)
                self._fit(frame, clip.wanted[raw.pts], canvas, clip.label)
        for data, targets in episode_slice.stills:
            feature = episode_slice.dataset.bindings[targets[0][0]].feature
            label = f"an image of {feature.key!r}"
            decode = pixels.rgb_image if feature.kind == "image" else pixels.one_channel_image
            self._fit(decode(data, feature, label), targets, canvas, label)

    def _fit(
        self,
        frame: torch.Tensor,
        targets: list[Target],
        canvas: Mapping[str, torch.Tensor],
        label: str,
    ) -> None:
        drawn: dict[str, torch.Tensor] = {}
        for name, frame_slot in targets:
            out, config = canvas[name][frame_slot], self._streams[name].config
            if name in drawn:
                out.copy_(drawn[name])
                continue
            if config.size is None and frame.shape != out.shape:
                raise DataError(
                    f"{label} is declared with shape {list(out.shape)}, but is stored with shape "
                    f"{list(frame.shape)}. Correct meta/info.json, or give {name!r} a size."
                ).with_fix({"size": list(frame.shape[1:])})
            fit_into(out, frame, config.fit)
            drawn[name] = out
