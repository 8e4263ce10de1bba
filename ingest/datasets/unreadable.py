"""Explains a metadata or data file that does not parse, by the format that it really has."""

import re

from ingest.errors import DataError
from ingest.storage.files import File

_SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"ARROW1": "Arrow IPC",
    b"\xff\xff\xff\xff": "Arrow IPC",
    b"\x89HDF": "HDF5",
    b"PAR1": "parquet",
    b"PARE": "encrypted parquet",
    b'{"': "JSON",
    b'[{"': "JSON",
}


def unreadable(file: File, expected: str, reason: object) -> DataError:
    """Returns the error for a file that does not parse as `expected`."""
    head = file.read(0, 64)
    kinds = [kind for start, kind in _SIGNATURES.items() if head.startswith(start)]
    if re.match(rb'[\w."/ ]*,[\w."/ ,]+(\r?\n|$)', head):
        kinds.append("CSV")
    if not kinds or kinds[0] in expected or head.startswith(b"\xff" * 8):
        return file.damaged(expected, reason)
    is_packed = kinds[0] in ("gzip", "zip", "Zstandard")
    remedy = "Unpack it" if is_packed else f"Convert it to {expected}"
    return DataError(f"{file.label} holds {kinds[0]} data, and not {expected}. {remedy}.")
