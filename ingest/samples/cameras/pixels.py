"""Converts a video frame, an image file or an array to its stream's colour or depth values."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps

from ingest.config import limits
from ingest.datasets.features import DepthScale, Feature
from ingest.datasets.pictures import Picture
from ingest.errors import DataError
from ingest.samples.cameras.jpeg import decode_jpeg
from ingest.video import bitstream
from ingest.video.clips import Clip
from ingest.video.decoder import Frame, Pixels

_IMAGE_FORMATS = ["PNG", "TIFF", "JPEG", "WEBP", "GIF"]
_PNG_BIT_DEPTH_AT, _PNG_COLOUR_TYPE_AT, _PNG_GREY_WITH_ALPHA = 24, 25, 4
_ONE_CHANNEL_MODES = ("1", "L", "I", "I;16", "I;16B", "I;16L", "F")  # Pillow's names.


def _refuse_deep_grey(bit_depth: int, feature: Feature, label: str) -> None:
    """Refuses to make 8-bit RGB of deeper grey, which is usually depth, unless the user asks."""
    if bit_depth > 8 and not feature.may_lose_bits:
        problem = f"{label} is declared as RGB, but is gray, of {bit_depth} bits."
        raise _use_setting(problem, feature, "one_channel", "get the stored values")


def rgb_frame(raw: Frame, feature: Feature, clip: Clip) -> Pixels:
    """Returns a video frame as uint8 [3, H, W]."""
    if raw.bit_depth > 8 and (
        raw.pixel_format.startswith(("gray", "ya")) or bitstream.is_monochrome(clip.codec)
    ):
        _refuse_deep_grey(raw.bit_depth, feature, clip.label)
    return raw.rgb()


def one_channel_frame(raw: Frame, feature: Feature, clip: Clip) -> np.ndarray:
    """Returns float32 [1, H, W]: millimetres for LeRobot's depth codes, or the stored values."""
    label = clip.label
    if feature.depth is not None:
        if raw.bit_depth != 12:
            raise DataError(
                f"{label} is marked as depth, but is {raw.pixel_format}, not 12-bit. "
                f"Correct is_depth_map in {feature.declared_in}."
            )
        values = _millimetres(raw.planes()[0], feature.depth)
    else:
        first, *others = raw.planes()
        # FFmpeg gives a grey H.264 stream two colour planes, which hold the middle value.
        neutral = 1 << (raw.bit_depth - 1)
        if not raw.pixel_format.startswith(("gray", "yuv")) or any(
            (p != neutral).any() for p in others
        ):
            problem = f"{label} is declared with one channel, but is {raw.pixel_format}, in colour."
            raise _use_setting(problem, feature, "rgb8", "get it as RGB")
        values = first.astype(np.float32)
    return np.rot90(values[None], round(raw.rotation / 90), (1, 2))


def rgb_image(picture: Picture, feature: Feature, label: str) -> np.ndarray:
    """Returns an image file or an array as uint8 [3, H, W]."""
    if isinstance(picture, np.ndarray):  # With `pixels: rgb8` it may be grey, or have alpha.
        channels = picture.transpose(2, 0, 1)[:3]
        return channels if len(channels) == 3 else channels.repeat(3, 0)
    if (pixels := decode_jpeg(picture, label)) is not None:
        return pixels.transpose(2, 0, 1)
    image = _open(picture, label)
    if image.mode.startswith(("I", "F")):
        _refuse_deep_grey(16 if ";" in image.mode else 32, feature, label)
        if image.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
            image = PIL.Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    elif image.format == "PNG" and picture[_PNG_COLOUR_TYPE_AT] == _PNG_GREY_WITH_ALPHA:
        # Pillow opens it as 8-bit RGBA.
        _refuse_deep_grey(picture[_PNG_BIT_DEPTH_AT], feature, label)
    PIL.ImageOps.exif_transpose(image, in_place=True)
    return np.array(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)


def one_channel_image(picture: Picture, feature: Feature, label: str) -> np.ndarray:
    """Returns float32 [1, H, W]: millimetres for a depth map, and otherwise the stored values."""
    stored = _one_channel(picture, feature, label)
    values = stored.astype(np.float32)
    if feature.is_depth_map and _unit(stored, feature) == "m":
        values *= np.float32(1000)
    return values[None]


def depth_unit(picture: Picture, feature: Feature) -> str:
    """Returns the unit that a depth picture is stored in: "m" or "mm"."""
    return _unit(_one_channel(picture, feature, f"an image of {feature.key!r}"), feature)


def _unit(stored: np.ndarray, feature: Feature) -> str:
    """Follows LeRobot, which stores whole millimetres, or metres as floats."""
    return feature.depth_unit or ("m" if stored.dtype.kind == "f" else "mm")


def _one_channel(picture: Picture, feature: Feature, label: str) -> np.ndarray:
    """Returns a picture's stored values as [H, W]."""
    if isinstance(picture, np.ndarray):
        return picture[..., 0]
    image = _open(picture, label)
    if image.mode not in _ONE_CHANNEL_MODES:
        problem = f"{label} is declared with one channel, but is {image.mode}."
        raise _use_setting(problem, feature, "rgb8", "get it as RGB")
    return np.asarray(image)


def _millimetres(codes: np.ndarray, scale: DepthScale) -> np.ndarray:
    """Converts depth codes to whole millimetres. It uses float32, to match LeRobot exactly."""
    low, high = scale.near, scale.far
    if scale.logarithmic:
        low, high = np.log(low + scale.shift), np.log(high + scale.shift)
    metres = codes.astype(np.float32) * np.float32((high - low) / 4095)
    metres += np.float32(low)
    if scale.logarithmic:
        metres = np.exp(metres) - np.float32(scale.shift)
    return np.asarray(np.rint(metres.clip(scale.near, scale.far) * np.float32(1000)))


def _open(data: bytes, label: str) -> PIL.Image.Image:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if max(image.size) > limits.IMAGE_SIDE:
            raise ValueError(f"it is over the limit of {limits.IMAGE_SIDE} pixels a side")
        image.load()
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise DataError(f"{label} does not decode ({error}). Restore the data file.") from None
    return image


def _use_setting(problem: str, feature: Feature, value: str, purpose: str) -> DataError:
    """Returns an error that suggests a value for the dataset's `pixels` setting."""
    return DataError(
        f"{problem} To {purpose}, set pixels: {{{feature.key}: {value}}} on this dataset."
    ).with_fix({"pixels": {feature.key: value}})
