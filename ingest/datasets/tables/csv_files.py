"""Reads a CSV file, as a spreadsheet may have saved it, with DuckDB.

A column's numbers can become weights, so a column that has two readings stays text. An expression
that needs a number then fails, and `text_column_warning` names the cell and the settings.
"""

import io
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ingest.config.tables import TableConfig
from ingest.errors import DataError
from ingest.text import decode_text

_KEYS = "episode_index", "frame_index"
_TYPES = ["BOOLEAN", "BIGINT", "DOUBLE", "VARCHAR"]
_DIALECT = {"sample_size": -1, "comment": "", "quotechar": '"', "escapechar": '"', "skiprows": 0}
# In a column of numbers these are NULL. In a column of text they are words.
_NO_NUMBER = ["", " ", "#N/A", "N/A", "n/a", "NA", "na", "NULL", "null", "None", "none"]
_MAY_BE_THOUSANDS = r"^[-+]?([1-9]\d{0,2}[.,]\d{3}|\d{1,3}|\D*)$"


def read_csv(content: bytes, label: str, config: TableConfig) -> pa.Table:
    """Returns the table without empty rows or unnamed empty columns. `label` is for messages."""
    import duckdb

    lines = _lines_from_header(content, label, config)
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as engine:
        path = Path(folder, "table.csv")
        path.write_text("".join(lines), encoding="utf-8")

        def read(**options: Any) -> pa.Table:
            options |= _DIALECT | {"delimiter": config.delimiter, "auto_type_candidates": _TYPES}
            return engine.read_csv(str(path), **options).to_arrow_table()

        # Spreadsheets write semicolons between cells where the comma is the decimal separator.
        separators = config.decimal_separator or (",." if ";" in lines[0] else ".,")
        try:
            cells = read(header=False, all_varchar=True)  # DuckDB would rename a repeated header.
            readings = [
                read(header=True, decimal=mark, thousands=config.thousands, na_values=_NO_NUMBER)
                for mark in separators.replace(config.thousands or "", "") or separators
            ]
            if cells.num_columns == 1 and re.search(r"[,;\t]", lines[0]):
                raise duckdb.Error("its rows have more or fewer cells than its header.")
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(path), label)
            raise DataError(
                f"{label} cannot be read as CSV: {reason} Give every row as many cells as the "
                "header, and put text that holds the delimiter in double quotes. Or say where and "
                "how the table is written, as in tables: {NAME: {path: PATH, skip: 2, delimiter: "
                "';'}}."
            ) from None
    return _assemble(cells, readings, label)


def text_column_warning(name: str, column: pa.ChunkedArray, label: str) -> str | None:
    """Returns a sentence on a column of text whose cells mostly look like numbers, or None."""
    if not pa.types.is_string(column.type):
        return None
    cells = column.drop_null()
    if 2 * len(_matching(cells, r"^[-+−]?[\pN.,][\pN.,'’\pZ%]*$")) < len(cells):
        return None
    is_plain = pc.match_substring_regex(cells, r"^[-+]?\d*[.,]?\d+$")
    suspects = cells.filter(pc.invert(is_plain)) or _matching(cells, "[.,]")
    if not len(suspects):
        return None
    return (
        f"the column {name!r} of {label} is read as text, since it has {suspects[0].as_py()!r}. If "
        "it is numbers, write them plainly, and leave a cell empty where there is none. Or name "
        "their separators, as in tables: {NAME: {path: PATH, decimal_separator: ',', thousands: "
        "'.'}}."
    )


def _lines_from_header(content: bytes, label: str, config: TableConfig) -> list[str]:
    """Returns the file's lines with Unix line ends, from below any title."""
    try:
        text = decode_text(content, config.encoding)
    except UnicodeError as error:
        raise DataError(
            f"{label} {error}. Save it as CSV UTF-8, or name its encoding, as in tables: "
            "{NAME: {path: PATH, encoding: cp1252}} for Excel in Western Europe and the Americas."
        ) from None
    if config.thousands == " ":  # Spreadsheets write a no-break space, and DuckDB takes only ASCII.
        text = re.sub("[\xa0\u202f]", " ", text)
    lines = io.StringIO(text, newline=None).readlines()
    header = next((at for at, line in enumerate(lines) if _KEYS[0] in line.lower()), 0)
    lines = lines[header if config.skip is None else config.skip :]
    if not any(map(str.strip, lines)):
        raise DataError(f"{label} is empty. Give it a header with episode_index, and rows.")
    return [line if line.strip(" \n") else "\n" for line in lines]


def _assemble(cells: pa.Table, readings: list[pa.Table], label: str) -> pa.Table:
    """Picks each column's reading. `cells` has the file as text, with the header as a row."""
    names = [(column[0].as_py() or "").strip() for column in cells.columns]
    counts = Counter(name.lower() for name in names if name)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DataError(f"{label} has the column {repeated[0]!r} twice. Rename one of them.")
    columns, is_used = {}, pa.repeat(False, cells.num_rows - 1)
    for at, name in enumerate(names):
        column = _typed(cells.column(at)[1:], [reading.column(at) for reading in readings])
        if name or column.null_count < len(column):
            name = name.lower() if name.lower() in _KEYS else name
            columns[name or readings[0].column_names[at]] = column
            is_used = pc.or_(is_used, column.is_valid())
    return pa.table(columns).filter(is_used)


def _typed(text: pa.ChunkedArray, readings: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Returns a column's first reading that is not text, and otherwise its trimmed text."""
    trimmed = pc.utf8_trim_whitespace(text)
    trimmed = pc.if_else(pc.equal(trimmed, ""), None, trimmed)
    if _all_match(trimmed, _MAY_BE_THOUSANDS):  # Such as 1,250 between tabs.
        readings = readings[:1]
    for column in readings:
        if pa.types.is_string(column.type):
            continue
        if column.null_count == text.null_count:
            return column
        if not pa.types.is_boolean(column.type):
            return column.cast(pa.float64(), safe=False)
    return trimmed.cast(pa.bool_()) if _all_match(trimmed, "(?i)^(true|false)$") else trimmed


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())
