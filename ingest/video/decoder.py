"""Defines the interface of a decoding library, and chooses between PyAV and torchcodec."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, TypeAlias, cast

import numpy as np

from ingest.config import LoaderConfig
from ingest.errors import SetupError
from ingest.video.track import Codec

if TYPE_CHECKING:
    import torch

Pixels: TypeAlias = "np.ndarray | torch.Tensor"  # It is a tensor only if it is on a GPU.
Packet = tuple[memoryview, int, bool]  # Its data, its pts, and whether it is a keyframe.


class Frame(Protocol):
    """A decoded picture, still in the codec's own pixel format."""

    pts: int
    pixel_format: str  # FFmpeg's name for it.
    bit_depth: int
    rotation: float  # Degrees anticlockwise by which it is rotated for display.

    def planes(self) -> list[np.ndarray]:
        """Returns the stored values of each component as [H, W], not yet rotated."""

    def rgb(self) -> Pixels:
        """Returns uint8 [3, H, W], rotated for display."""


class PacketDecoder(Protocol):
    """A decoder for one codec setup. Its errors are `RuntimeError`s."""

    size: tuple[int, int]  # Height and width, as the header declares them.

    def decode(self, packets: Iterable[Packet]) -> Iterator[Frame]:
        """Yields the frames of packets that start with a keyframe. The caller may stop early."""


class Library(Protocol):
    """The module `pyav_decoder` or `torchcodec_decoder`."""

    NAME: str
    VERSION: str  # Of the library and of its FFmpeg.
    REMEDY: str  # What to do if it lacks a codec.
    REPORTS_CONCEALMENT: bool  # Whether damage that FFmpeg conceals is an error too.
    OPEN_ERRORS: tuple[type[Exception], ...]  # What `Decoder` raises if it cannot be opened.
    # It takes the codec, the device, and the frames' pixel format if that is known.
    Decoder: Callable[[Codec, str, str | None], PacketDecoder]


def library_for(loader: LoaderConfig) -> Library:
    """Returns the library. `auto` is PyAV, but torchcodec on a GPU or if PyAV is missing."""
    if loader.decoder != "auto":
        return _load(loader.decoder)
    if loader.decode_device == "cuda":
        return _load("torchcodec")
    try:
        return _load("pyav")
    except SetupError:
        with suppress(SetupError):
            return _load("torchcodec")
        raise


def damage_checker(library: Library) -> Library | None:
    """Returns a second library to detect the damage that `library` conceals, or None."""
    with suppress(SetupError):
        return None if library.REPORTS_CONCEALMENT else _load("pyav")
    return None


@functools.cache
def _load(name: str) -> Library:
    return cast(Library, importlib.import_module(f"ingest.video.{name}_decoder"))
