"""Writes tables of integers as short text, for the data state."""

import base64
import zlib

import numpy as np

from ingest.arrays import Ints
from ingest.errors import ConfigError


def pack(*columns: Ints) -> str:
    """Compresses columns of equal length, whose numbers are from 0 up. No rows give no text."""
    if not len(columns[0]):
        return ""
    table = np.array(columns, "<i8")
    width = max(1, (int(table.max()).bit_length() + 7) // 8)
    # Bytes of equal significance are put together, since the high ones are mostly 0.
    planes = table.reshape(-1, 1).view(np.uint8)[:, :width].T
    return base64.b64encode(zlib.compress(bytes([width]) + planes.tobytes())).decode()


def unpack(text: str, columns: int) -> Ints:
    """Returns what was packed, as [columns, rows]."""
    try:
        content = zlib.decompress(base64.b64decode(text)) if text else b"\1"
        planes = np.frombuffer(content, np.uint8, offset=1).reshape(content[0], -1)
        shifted = planes.astype(np.int64) << 8 * np.arange(len(planes))[:, None]
        table: Ints = shifted.sum(0).reshape(columns, -1)
    except (ValueError, IndexError, zlib.error):
        raise ConfigError("The data state is damaged. Resume from another checkpoint.") from None
    return table
