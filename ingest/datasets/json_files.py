"""Parses JSON and JSON Lines files, and explains why one does not parse."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ingest.config import limits
from ingest.datasets.unreadable import unreadable
from ingest.errors import DataError
from ingest.storage.files import File, Store
from ingest.text import decode_text

_NEXT_VALUE = re.compile(r"[^ \t\r\n\ufeff]")  # Joined files have byte order marks inside.


class UnfinishedFileError(DataError):
    """The file begins as it should, and then stops."""


def parse_json(store: Store, name: str, limit: int) -> Any:
    """Parses a JSON file of at most `limit` bytes, or raises `DataError`."""
    text = _text(store, name, limit)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(File(store, name), text, error) from None


def json_entries(store: Store, name: str, number_key: str) -> Iterator[dict[str, Any]]:
    """Yields the objects of JSON Lines or of a JSON list. Each has an integer `number_key`."""
    text, decoder, end = _text(store, name, limits.TABLE_BYTES), json.JSONDecoder(), 0
    while found := _NEXT_VALUE.search(text, end):
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem, rest = _invalid(File(store, name), text, error), text[start:].rstrip(" ")
            is_truncated = rest.startswith("{") and not re.search(r"[\r\n]|}$", rest)
            raise (UnfinishedFileError(str(problem)) if is_truncated else problem) from None
        for entry in value if isinstance(value, list) else [value]:
            try:
                entry[number_key] = int(entry[number_key])
                if abs(entry[number_key]) >= 2**63:
                    raise OverflowError
            except (KeyError, TypeError, ValueError, OverflowError):
                line = text.count("\n", 0, start) + 1
                raise DataError(
                    f"{store.label(name)} has an entry without a whole number as its "
                    f"{number_key}, from line {line}. Give each entry one."
                ) from None
            yield entry


def _text(store: Store, name: str, limit: int) -> str:
    """Decodes a file. If it is cut short inside a character, that character is left out."""
    content = store.read(name, limit)
    try:
        return decode_text(content, truncated=True)
    except UnicodeError as error:
        if not (content.lstrip()[:1] in (b"{", b"[") and content.rstrip()[-1:] in (b"}", b"]")):
            raise unreadable(File(store, name), "JSON", f"it {error}") from None
        raise DataError(
            f"{store.label(name)} {error}. Convert it, as `iconv -f ENCODING -t UTF-8` does."
        ) from None


def _invalid(file: File, text: str, error: Exception) -> DataError:
    """Returns the error for a syntax mistake, or else for a truncated or foreign file."""
    body = text.strip()
    if isinstance(error, json.JSONDecodeError) and body.startswith(("{", "[", "/", "#")):
        is_truncated = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        if body.endswith(("}", "]")) and not is_truncated and "\0" not in text:
            return DataError(
                f"{file.label} is not valid JSON at line {error.lineno}, column {error.colno} "
                f"({error.msg}). Correct it there."
            )
    return unreadable(file, "JSON", error)
