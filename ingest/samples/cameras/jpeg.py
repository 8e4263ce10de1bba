"""Decodes ordinary JPEG files to Pillow's pixels, in about half of Pillow's time.

Both use libjpeg-turbo. But Pillow copies the pixels several times, and ignores reports of damage.
"""

import io
import re
from contextlib import suppress

import numpy as np
import PIL.ExifTags
import PIL.Image
import simplejpeg

from ingest.config import limits
from ingest.errors import DataError

_START, _METADATA, _SCAN = b"\xff\xd8", b"\xff\xe1", b"\xff\xda"  # SOI, APP1 and SOS.
# The warnings that mean wrong pixels. Others, such as extraneous bytes, are usual from webcams.
_DAMAGE = re.compile("Corrupt JPEG data: (premature end|bad (Huffman|arith)|found marker)")


def decode_jpeg(data: bytes, label: str) -> np.ndarray | None:
    """Returns uint8 [H, W, 3], or None for a file that is left to Pillow.

    Raises:
        DataError: libjpeg reports that the picture is damaged.
    """
    if not data.startswith(_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if max(height, width) > limits.IMAGE_SIDE or colours not in ("YCbCr", "Gray"):
            return None
        pixels: np.ndarray = simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError) as error:  # The latter is for an unusual subsampling.
        if _DAMAGE.search(str(error)):
            raise DataError(f"{label} does not decode ({error}). Restore the data file.") from None
        return None
    return None if _may_be_turned(data) else pixels


def _may_be_turned(data: bytes) -> bool:
    """Returns whether Exif or XMP metadata asks for a rotation, by Pillow's reading of it."""
    at = len(_START)
    while (marker := data[at : at + 2]).startswith(b"\xff") and marker not in (_METADATA, _SCAN):
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    if marker == _SCAN:
        return False
    with suppress(OSError, SyntaxError, ValueError):
        exif = PIL.Image.open(io.BytesIO(data), formats=["JPEG"]).getexif()
        return bool(exif.get(PIL.ExifTags.Base.Orientation, 1) != 1)
    return True
