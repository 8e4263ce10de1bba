"""Parses a side table's file: parquet, CSV, or OpenTau's advantages."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from ingest.config.tables import TableConfig
from ingest.datasets.tables.csv_files import read_csv
from ingest.errors import DataError
from ingest.text import decode_text

ADVANTAGES = "meta/advantages.json"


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
    return _advantages(content, label) if suffix == "json" else read_csv(content, label, config)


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
