"""Recognises camera messages by their fields, and turns their data into pictures."""

import base64
import io
import json
import re
import struct
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from ingest.config import limits
from ingest.datasets.features import Feature
from ingest.datasets.mcap.messages import Fields
from ingest.datasets.pictures import Picture, as_picture
from ingest.errors import DataError

H264, IMAGE_FILE, _INVERSE_DEPTH = "h264", "an image file", "compressedDepth"
# By encoding: the type of a value, and how many a pixel has.
_RAW = {
    **dict.fromkeys(("rgb8", "bgr8", "8UC3"), ("u1", 3)),
    **dict.fromkeys(("rgba8", "bgra8", "8UC4"), ("u1", 4)),
    **dict.fromkeys(("mono8", "8UC1"), ("u1", 1)),
    **dict.fromkeys(("mono16", "16UC1"), ("u2", 1)),
    **dict.fromkeys(("yuyv", "yuv422_yuy2", "uyvy", "yuv422"), ("u1", 2)),
    "32FC1": ("f4", 1),
}
_DEPTH_UNITS = {"16UC1": "mm", "32FC1": "m"}  # As ROS defines them.
_DEPTH_HEADER = struct.Struct("<iff")  # compressedDepth's format, and its two parameters.
_FILE_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF"]
_PNG = b"\x89PNG"


class Form(NamedTuple):
    """How a camera's messages hold their pictures. Within a bag it must not change."""

    storage: str  # A key of `_RAW`, `IMAGE_FILE`, `_INVERSE_DEPTH` or `H264`.
    height: int = 0
    width: int = 0
    channels: str | None = None  # "rgb" or "bgr", if the message says which.
    deep: str | None = None  # For one channel of over 8 bits: its ROS encoding.
    step: int = 0  # The bytes of a row of a raw image, with its padding.
    is_big_endian: bool = False
    is_json: bool = False  # Then the whole message is read, since its data is in Base64.

    def __str__(self) -> str:
        return f"{self.width}×{self.height} pixels as {self.storage}"

    def declaration(self) -> dict[str, Any]:
        """Returns the feature in LeRobot's notation. Grey of 8 bits is a colour camera."""
        dtype = "video" if self.storage == H264 else "image"
        shape = [self.height, self.width, 1 if self.deep else 3]
        names = ["height", "width", "channels"]
        declared: dict[str, Any] = {"dtype": dtype, "shape": shape, "names": names}
        if self.deep in _DEPTH_UNITS:
            declared["info"] = {"is_depth_map": True, "depth_unit": _DEPTH_UNITS[self.deep]}
        return declared


def is_camera(fields: Fields) -> bool:
    """Returns whether a message has the fields of a sensor_msgs or foxglove image or video."""
    is_raw = fields.keys() >= {"encoding", "width", "height"}
    return isinstance(fields.get("data"), bytes | str) and (is_raw or "format" in fields)


def examine(fields: Fields) -> tuple[Form | None, bytes]:
    """Returns a camera message's form and its picture's bytes. No form if a file is unreadable.

    Raises:
        ValueError: The message cannot be used. The text says what it holds.
    """
    data, is_json = fields["data"], isinstance(fields["data"], str)
    data = base64.b64decode(data) if is_json else data
    is_raw = "encoding" in fields and "width" in fields
    stated = str(fields["encoding" if is_raw else "format"])
    if re.search(r"[hx]\.?264|avc", stated.lower()):  # ffmpeg_image_transport names its encoder.
        return Form(H264, is_json=is_json), data
    if is_raw:
        return _raw_form(fields, len(data))._replace(is_json=is_json), data
    if stated and not re.search("jpe?g|png|webp|tiff|8$|compresseddepth$", stated.lower()):
        raise ValueError(f"the format {stated!r}, and not JPEG, PNG, WebP or H.264")
    skipped = _DEPTH_HEADER.size * ("compressedDepth" in stated and not data.startswith(_PNG))
    try:
        image = PIL.Image.open(io.BytesIO(data[skipped:]), formats=_FILE_FORMATS)
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        return None, data  # Decoding reports it, if a sample shows it.
    form = Form(IMAGE_FILE, image.height, image.width, is_json=is_json)
    if skipped and stated.startswith("32FC1"):
        return form._replace(storage=_INVERSE_DEPTH, deep="32FC1"), data
    if image.mode.startswith(("I", "F")):
        deep = "32FC1" if image.mode == "F" else "mono16" if "mono16" in stated else "16UC1"
        return form._replace(deep=deep), data[skipped:]
    # image_transport names the order that it gave OpenCV's encoder, which expects BGR.
    target = re.search("compressed (rgb|bgr)", stated)
    return form._replace(channels=target and {"rgb": "bgr", "bgr": "rgb"}[target[1]]), data


def payload(stored: bytes, form: Form) -> bytes:
    """Returns the picture's bytes, given those that the scan has noted."""
    return examine(json.loads(stored))[1] if form.is_json else stored


def to_picture(data: bytes, form: Form, camera: Feature, channels: str | None) -> Picture:
    """Returns a picture whose colours are in the order `channels`, which the dataset declares."""
    is_swapped = (form.channels == "bgr") != (channels == "bgr") and not form.deep
    if form.storage == IMAGE_FILE and not is_swapped:
        return data
    if form.storage == IMAGE_FILE:
        pixels = np.array(_decoded(data, camera).convert("RGB"))
    elif form.storage == _INVERSE_DEPTH:
        codes = np.array(_decoded(data[_DEPTH_HEADER.size :], camera), np.float32)
        _, scale, offset = _DEPTH_HEADER.unpack_from(data)
        with np.errstate(divide="ignore"):
            pixels = np.where(codes > 0, scale / (codes - offset), np.nan).astype(np.float32)
    else:
        pixels = _raw_pixels(data, form)
    if camera.kind == "image" and pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels.repeat(3, 2)
    if camera.may_lose_bits and pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    return as_picture(pixels[..., ::-1].copy() if is_swapped else pixels, camera)


def _raw_form(fields: Fields, size: int) -> Form:
    encoding, height, width = str(fields["encoding"]), int(fields["height"]), int(fields["width"])
    if encoding not in _RAW:
        raise ValueError(f"the encoding {encoding!r}, and none of {', '.join(_RAW)}")
    dtype, count = _RAW[encoding]
    row = width * count * np.dtype(dtype).itemsize
    step = row if size == row * height else int(fields.get("step", 0))  # Some publishers set none.
    is_valid = min(height, width) > 0 and max(height, width) <= limits.IMAGE_SIDE
    if not (is_valid and step >= row and size == step * height):
        raise ValueError(f"{size:,} bytes for {width}×{height} pixels of {encoding}, {step} a row")
    if count == 2 and width % 2:
        raise ValueError(f"the odd width {width}, though {encoding} stores pairs of pixels")
    channels = encoding[:3] if encoding[:3] in ("rgb", "bgr") else None
    deep = None if dtype == "u1" else encoding
    return Form(encoding, height, width, channels, deep, step, bool(fields.get("is_bigendian")))


def _raw_pixels(data: bytes, form: Form) -> np.ndarray:
    """Returns a writable array of [height, width, 1 or 3]."""
    name, count = _RAW[form.storage]
    dtype = np.dtype(name).newbyteorder(">" if form.is_big_endian else "<")
    strides = form.step, count * dtype.itemsize, dtype.itemsize
    stored = np.ndarray((form.height, form.width, count), dtype, data, 0, strides)
    if count != 2:
        return stored[..., :3].astype(name)
    import av

    pairs = stored if form.storage in ("yuyv", "yuv422_yuy2") else stored[..., ::-1]
    even = np.pad(pairs, ((0, form.height % 2), (0, 0), (0, 0)))  # PyAV takes no odd height.
    frame = av.VideoFrame.from_ndarray(even, "yuyv422")
    return frame.to_ndarray(format="rgb24")[: form.height].copy()


def _decoded(data: bytes, camera: Feature) -> PIL.Image.Image:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FILE_FORMATS)
        image.load()
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise DataError(
            f"an image of {camera.key!r} does not decode ({error}). Restore the bag."
        ) from None
    return image
