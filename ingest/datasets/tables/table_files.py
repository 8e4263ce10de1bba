"""Parses a side table's file: parquet, CSV as a spreadsheet saves it, or OpenTau's advantages."""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ingest.errors import DataError

ADVANTAGES = "meta/advantages.json"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Those that spreadsheets save, the surest first.
_GROUPING = r"[. \x{a0}\x{202f}]"
_WITH_COMMA = rf"^[-+]?(\d+|\d{{1,3}}({_GROUPING}\d{{3}})+)(,\d+)?([eE][-+]?\d+)?$"
_WITH_POINT = r"^[-+]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?([eE][-+]?\d+)?$"
_NO_VALUE = r"(?i)^(#?n/?a|nan|null|none)$"
_MAY_BE_THOUSANDS = r"^[-+]?([1-9]\d{0,2},\d{3}|\d{1,3})$"
_KEYS = "episode_index", "frame_index"
_OPTIONS = (
    "skip = 0, sample_size = -1, comment = '', quote = '\"', escape = '\"', "
    "auto_type_candidates = ['BOOLEAN', 'BIGINT', 'DOUBLE', 'VARCHAR']"
)


def parse_table(content: bytes, label: str) -> pa.Table:
    suffix = label.lower().rpartition(".")[2]
    if content.startswith(b"version https://git-lfs"):
        raise DataError(f"{label} is a Git LFS pointer. Run `git lfs pull` there.")
    if content.startswith(b"PAR1") or suffix == "parquet":
        try:
            return pq.ParquetFile(pa.BufferReader(content)).read()
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"{label} cannot be read as parquet ({error}). Copy it again."
            ) from None
    if content.startswith(b"PK\3\4") or suffix == "xls":
        raise DataError(f"{label} is a spreadsheet's own file. Save it as CSV.")
    return _advantages(content, label) if suffix == "json" else _csv(content, label)


def _advantages(content: bytes, label: str) -> pa.Table:
    try:
        entries = [
            (*key.split(","), "nan" if value is None else value)
            for key, value in json.loads(content).items()
        ]
        episodes, seconds, values = ([float(entry[at]) for entry in entries] for at in range(3))
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise DataError(
            f'{label} is not OpenTau\'s advantages file, which maps "episode,timestamp" to a '
            f"number ({error}). Give other tables as parquet or CSV."
        ) from None
    return pa.table({"episode_index": episodes, "timestamp": seconds, "advantage": values})


def _csv(content: bytes, label: str) -> pa.Table:
    import duckdb
    from charset_normalizer import from_bytes

    # Nothing counts as too messy for text, since a table of numbers looks nothing like prose.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=10)
    decoded = min(readings, key=lambda own: _ENCODINGS.index(own.encoding), default=None)
    if decoded is None or not (text := str(decoded).lstrip("\ufeff").strip("\r\n")):
        raise DataError(f"{label} is empty, or is not text. Save it as CSV in UTF-8.")
    text = re.sub(r"(?m)^ +$", "", re.sub(r"\r\n?", "\n", text))
    # Above the header there may be a title, or a line that names the separator.
    header = re.search(r"^.*\bepisode_index\b", text, re.M | re.I)
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as engine:
        path = Path(folder, "table.csv")
        path.write_text(text[header.start() if header else 0 :] + "\n", encoding="utf-8")

        def query(sql: str) -> pa.Table:
            return engine.sql(sql, params=[str(path)]).to_arrow_table()

        try:
            sniffed = query(f"FROM sniff_csv(?, header = true, {_OPTIONS})")
            table = query(f"FROM read_csv(?, header = true, {_OPTIONS})")
            # The engine would number a name that is there twice.
            first = query(f"FROM read_csv(?, header = false, all_varchar = 1, {_OPTIONS}) LIMIT 1")
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(path), label)
            raise DataError(
                f"{label} cannot be read as CSV: {reason} Give it a header, and every row as many "
                "cells as that."
            ) from None
    if table.num_columns == 1 and re.search(r"[,;\t]", table.column_names[0]):
        raise DataError(
            f"{label} has rows with more or fewer cells than its header. Give all as many, and put "
            "text that holds the separator in double quotes."
        )
    names = Counter(name.strip().lower() for name in first.to_pylist()[0].values() if name)
    if doubled := [name for name, count in names.items() if name and count > 1]:
        raise DataError(f"{label} has the column {doubled[0]!r} twice. Rename one of them.")
    return _tidied(table, sniffed["Delimiter"][0].as_py())


def _tidied(table: pa.Table, delimiter: str) -> pa.Table:
    """Without a spreadsheet's empty rows and columns, and with the keys' names in small letters."""
    columns = {}
    is_used = pa.repeat(False, table.num_rows)
    for name, column in zip(map(str.strip, table.column_names), table.columns, strict=True):
        if pa.types.is_string(column.type):
            column = _typed(column, delimiter)
        if column.null_count == len(column) and re.fullmatch(r"column\d+", name):
            continue
        columns[name.lower() if name.lower() in _KEYS else name] = column
        is_used = pc.or_(is_used, column.is_valid())
    return pa.table(columns).filter(is_used)


def _typed(column: pa.ChunkedArray, delimiter: str) -> pa.ChunkedArray:
    """Reads what the engine leaves as text: cells with spaces around them, and decimal commas."""
    column = pc.utf8_trim_whitespace(column)
    column = pc.if_else(pc.equal(column, ""), None, column)
    if _all_match(column, "(?i)^(true|false)$"):
        return column.cast(pa.bool_())
    cells = pc.replace_substring(column, "\N{MINUS SIGN}", "-")
    cells = pc.if_else(pc.match_substring_regex(cells, _NO_VALUE), None, cells)
    # 1,234 may be over a thousand. It stays text then, which no expression takes as a number.
    if delimiter != ";" and _all_match(cells, _MAY_BE_THOUSANDS) and _has(cells, ","):
        return column
    if _all_match(cells, _WITH_COMMA) and _has(cells, ","):
        cells = pc.replace_substring(pc.replace_substring_regex(cells, _GROUPING, ""), ",", ".")
    elif _all_match(cells, _WITH_POINT):
        cells = pc.replace_substring(cells, ",", "")
    else:
        return column
    # The engine has left 007 as text on purpose.
    return column if _has(cells, r"^0\d") else cells.cast(pa.float64())


def stray_text(column: pa.ChunkedArray) -> str | None:
    """In a column of text that is meant to be numbers, the first cell that is no plain number."""
    if not pa.types.is_string(column.type):
        return None
    cells = column.drop_null()
    like_numbers = pc.sum(pc.match_substring_regex(cells, r"^[-+]?[\d.,]+$")).as_py() or 0
    strays = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^[-+]?[\d.]+$")))
    return strays[0].as_py() if len(strays) and 2 * like_numbers >= len(cells) else None


def _has(column: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())
