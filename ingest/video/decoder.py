"""What a decoding library has to offer, and which of the two is used."""

import functools
import importlib
from collections.abc import Iterable, Iterator
from typing import Protocol, cast

import numpy as np
import torch

from ingest.config import LoaderConfig
from ingest.errors import SetupError
from ingest.video.track import Codec

Packet = tuple[memoryview, int, bool]  # Its data, its pts, and whether it is a keyframe.


class Frame(Protocol):
    """A decoded picture, still in the codec's own pixel format."""

    pts: int
    pixel_format: str  # FFmpeg's name for it.
    bit_depth: int
    rotation: float  # Degrees anticlockwise by which it is to be turned for display.

    def planes(self) -> list[np.ndarray]:
        """The stored values of each component, not yet turned."""

    def rgb(self) -> torch.Tensor:
        """uint8 [3, H, W], turned for display."""


class PacketDecoder(Protocol):
    """A decoder for one codec setup. Its errors are `RuntimeError`s."""

    size: tuple[int, int]  # Height and width, as the header declares them.

    def decode(self, packets: Iterable[Packet]) -> Iterator[Frame]:
        """The frames of packets that start with a keyframe. It may be left before its end."""


class Library(Protocol):
    """A module of this package: `with_pyav` or `with_torchcodec`."""

    NAME: str
    VERSION: str  # Its own, and that of its FFmpeg.
    REMEDY: str  # What to do if it lacks a codec.
    REPORTS_CONCEALMENT: bool  # Whether damage that FFmpeg conceals is an error too.

    def open_decoder(self, codec: Codec, device: str, pixel_format: str | None) -> PacketDecoder:
        """`pixel_format` is that of the frames, if it is known."""


def library_for(loader: LoaderConfig) -> Library:
    """With `auto`, PyAV decodes on the CPU, and torchcodec on a GPU or where PyAV is missing."""
    if loader.decoder != "auto":
        return _load(loader.decoder)
    if loader.decode_device == "cuda":
        return _load("torchcodec")
    try:
        return _load("pyav")
    except SetupError as missing:
        try:
            return _load("torchcodec")
        except SetupError:
            raise missing from None


def damage_checker(library: Library) -> Library | None:
    """Returns a library to find the damage that `library` conceals, if one is needed and there."""
    if library.REPORTS_CONCEALMENT:
        return None
    try:
        return _load("pyav")
    except SetupError:
        return None


@functools.cache
def _load(name: str) -> Library:
    return cast(Library, importlib.import_module(f"ingest.video.{name}_decoder"))
