"""Writes a prepared dataset's metadata, from the records of its parts. It holds one at a time."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ingest.catalog import Catalog, DatasetEntry
from ingest.config import limits
from ingest.datasets.json_files import parse_json
from ingest.datasets.parquet import ParquetFile, nesting_levels
from ingest.errors import DataError, abridged
from ingest.jobs.prepare.config import CURATION_TABLE, curation_table, pictures_of
from ingest.jobs.prepare.layout import Layout, is_converted
from ingest.jobs.prepare.names import VECTORS
from ingest.jobs.prepare.part import record_name
from ingest.jobs.prepare.video import psnr
from ingest.jobs.write import statistics
from ingest.jobs.write.encoding import encode_tables
from ingest.jobs.write.facts import is_plain
from ingest.jobs.write.meta import Entry, file_name, is_own_column, write_meta
from ingest.storage.files import File

logger = logging.getLogger("ingest")
Record = dict[str, Any]  # What `write_part` stores about a finished part.


def is_written(layout: Layout, number: int) -> bool:
    """Returns whether a part's record and all its files are complete."""
    try:
        files = _read_record(layout, number)["files"]
        return all(File(layout.out, name).size == size for name, size in files.items())
    except DataError:
        return False


def finish_dataset(catalog: Catalog, layout: Layout) -> dict[str, Any]:
    """Writes a dataset's metadata, and returns its entry in the job's result."""
    dataset, features, info = layout.dataset, layout.features(), layout.dataset.info
    errors = {camera.key: np.zeros(2) for camera in layout.colour_cameras}
    sizes, warnings = [], []

    def records() -> Iterator[Record]:
        return (_read_record(layout, number) for number in range(len(layout.parts)))

    def summed() -> Iterator[statistics.Statistics]:
        for record in records():
            sizes.append(sum(record["files"].values()))
            warnings.extend(record["warnings"].values())
            for key in errors:
                errors[key] += record["errors"][key]
            yield from (entry["statistics"] for entry in record["episodes"])

    overall = statistics.pooled(summed())
    for warning in warnings[:1]:
        logger.warning("Warning: %s", warning)
    if faulty := [key for key, own in overall.items() if not np.isfinite(own["mean"]).all()]:
        logger.warning(
            "Warning: The copy of %r has a NaN or an infinity in %s, and so do its statistics. "
            "LeRobot's own loader uses those, and every row. If you train with it, exclude such "
            "episodes or leave out such features.",
            *(dataset.name, abridged(faulty, 8)),
        )
    statistics.set_exact_quantiles(overall, lambda: _read_numbers(layout, features))
    if layout.has_rules:
        layout.out.write(CURATION_TABLE, encode_tables([curation_table(catalog, layout)]))
    entries = (Entry(**entry) for record in records() for entry in record["episodes"])
    write_meta(
        *(layout.out, "v3.0", info.fps, features, entries, dataset.tasks, overall),
        *(info.robot_type, _facts(dataset)),
    )
    slots = dataset.selection.episode_slots
    return {
        "name": dataset.name,
        "path": layout.out.location,
        "episodes": len(slots),
        "frames": int(dataset.episodes.length[slots].sum()),
        "source_bytes": layout.source_bytes,
        "bytes": sum(sizes),
        "psnr_db": {key: psnr(*error) for key, error in errors.items()},
        "features": layout.sources,
        "stale_rows": layout.stale.rows,
        "lacks": [key for key in VECTORS.values() if is_converted(dataset) and key not in features],
        "turned": [key for key, picture in pictures_of(layout).items() if picture.applied],
    }


def _read_record(layout: Layout, number: int) -> Record:
    record: Record = parse_json(layout.out, record_name(number), limits.TABLE_BYTES)
    return record


def _read_numbers(layout: Layout, features: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    """Yields the numbers of each written data file, and corrects their dtypes in `features`.

    A source may declare float32 and store float64, so only those files show the dtype.
    """
    keys = [key for key in layout.columns.by_key if features[key]["dtype"] != "string"]
    for part in range(len(layout.parts)) if keys else ():
        table, columns = ParquetFile(File(layout.out, file_name("v3.0", part))).read(keys), {}
        for key in keys:
            values = np.asarray(nesting_levels(table[key])[-1])
            if values.dtype.name in ("float64", "uint64"):
                features[key]["dtype"] = values.dtype.name
            columns[key] = values.reshape(-1, features[key]["shape"][-1])
        yield columns


def _facts(dataset: DatasetEntry) -> pa.Table:
    """Returns the copied episodes' facts. Those of a type that LeRobot may not read become JSON."""
    facts, columns = dataset.source.episode_facts(), {}
    _, firsts = np.unique(facts["episode_index"].to_numpy(), return_index=True)
    facts = facts.take(firsts[dataset.selection.episode_slots])
    for name in sorted(facts.column_names):
        is_taken = is_own_column(name)
        if is_taken and (name in ("episode_index", "length") or not is_converted(dataset)):
            continue  # The copy has its own.
        values = facts[name]
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if not is_plain(values.type):
            listed = values.to_pylist()
            values = pa.array([v if v is None else json.dumps(v, default=str) for v in listed])
        columns[f"source.{name}" if is_taken else name] = values
    return pa.table(columns)
