"""Parses a side table's file: parquet, OpenTau's advantages, or CSV as a spreadsheet saves it.

A column's numbers can become weights, so a CSV column that has two readings stays text. An
expression that needs a number then fails, and `text_column_warning` names the cell and the
settings.
"""

import io
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ingest.config.tables import TableConfig
from ingest.errors import DataError
from ingest.text import decode_text

ADVANTAGES = "meta/advantages.json"
_KEYS = "episode_index", "frame_index"
_TYPES = ["BOOLEAN", "BIGINT", "DOUBLE", "VARCHAR"]
# In a column of numbers these are NULL. In a column of text they are words.
_NO_NUMBER = ["", "#N/A", "N/A", "n/a", "NA", "na", "NULL", "null", "None", "none"]
_MAY_BE_THOUSANDS = r"^[-+]?([1-9]\d{0,2}[.,]\d{3}|\d{1,3}|\D*)$"


def parse_table(content: bytes, label: str, config: TableConfig) -> pa.Table:
    """Parses a file by its first bytes and the suffix of `label`, which names it in messages."""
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
    return _advantages(content, label) if suffix == "json" else _read_csv(content, label, config)


def _advantages(content: bytes, label: str) -> pa.Table:
    try:
        entries = [
            (*key.split(","), "nan" if value is None else value)
            for key, value in json.loads(decode_text(content)).items()
        ]
        episodes, seconds, values = ([float(entry[at]) for entry in entries] for at in range(3))
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise DataError(
            f'{label} is not OpenTau\'s advantages file, which maps "episode,timestamp" to a '
            f"number ({error}). Give other tables as parquet or CSV."
        ) from None
    return pa.table({"episode_index": episodes, "timestamp": seconds, "advantage": values})


def _read_csv(content: bytes, label: str, config: TableConfig) -> pa.Table:
    """Returns the table without empty rows or unnamed empty columns. `label` is for messages."""
    import duckdb

    lines = _lines_from_header(content, label, config)
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as engine:
        path = Path(folder, "table.csv")
        path.write_text("".join(lines), encoding="utf-8")

        def read(**options: Any) -> pa.Table:
            options.update(sample_size=-1, skiprows=0, comment="", quotechar='"', escapechar='"')
            return engine.read_csv(str(path), **options).to_arrow_table()

        try:
            # The header is read as a row, since DuckDB would rename a repeated column.
            cells = read(header=False, all_varchar=True, delimiter=config.delimiter)
            if cells.num_columns == 1 and re.search(r"[,;\t]", lines[0]):
                raise duckdb.Error("its rows have more or fewer cells than its header.")
            text = _tidied(cells, label)
            pyarrow.csv.write_csv(text, path)  # DuckDB infers types only from a file.
            options = {"delimiter": ",", "thousands": config.thousands, "na_values": _NO_NUMBER}
            # Spreadsheets put semicolons between cells where the comma is the decimal separator.
            has_semicolons = lines[0].count(";") >= cells.num_columns - 1
            marks = config.decimal_separator or (",." if has_semicolons else ".,")
            readings = [
                read(header=True, auto_type_candidates=_TYPES, decimal=mark, **options)
                for mark in marks.replace(config.thousands or "", "") or marks
            ]
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(path), label)
            raise DataError(
                f"{label} cannot be read as CSV: {reason} Give every row as many cells as the "
                "header, and put text that holds the delimiter in double quotes. Or say how it is "
                "written, as in tables: {NAME: {path: PATH, skip: 2, delimiter: ';'}}."
            ) from None
    columns = zip(text.columns, *(reading.columns for reading in readings), strict=True)
    return pa.table([_typed(*column) for column in columns], text.column_names)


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
    if not any(line.strip(' \n\t,;"') for line in lines):
        raise DataError(f"{label} is empty. Give it a header with episode_index, and rows.")
    return [line if line.strip(" \n") else "\n" for line in lines]


def _tidied(cells: pa.Table, label: str) -> pa.Table:
    """Trims the cells, names the columns by the first row, and drops empty rows and columns."""
    columns: dict[str, pa.ChunkedArray] = {}
    is_used = pa.repeat(False, cells.num_rows - 1)
    for default_name, column in zip(cells.column_names, cells.columns, strict=True):
        column = pc.utf8_trim_whitespace(column)
        column = pc.if_else(pc.equal(column, ""), None, column)
        name = column[0].as_py() or default_name
        if name.lower() in map(str.lower, columns):
            raise DataError(f"{label} has the column {name!r} twice. Rename one of them.")
        if column.null_count < len(column):
            columns[name.lower() if name.lower() in _KEYS else name] = column[1:]
            is_used = pc.or_(is_used, column[1:].is_valid())
    return pa.table(columns).filter(is_used)


def _typed(text: pa.ChunkedArray, *readings: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column as numbers or booleans if it has one such reading, and otherwise as text.

    `readings` has the column as read with the usual decimal separator, and then with the other.
    """
    if pc.all(pc.match_substring_regex(text, _MAY_BE_THOUSANDS)).as_py():
        readings = readings[:1]  # Between tabs, 1,250 may be over a thousand.
    for column in readings:
        if not pa.types.is_string(column.type) and column.null_count == text.null_count:
            return column
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column.cast(pa.float64(), safe=False)  # Some cells are in `_NO_NUMBER`.
    return text


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring_regex(cells, pattern))
