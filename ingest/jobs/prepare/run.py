"""The `prepare` job: writes the missing parts, then each dataset's metadata and the config."""

import hashlib
import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np

from ingest.catalog import Catalog, open_catalog
from ingest.catalog.probe import probe_gops
from ingest.config import ConfigLike, as_config, limits
from ingest.config.fields import absolute
from ingest.config.load import given_settings
from ingest.config.yaml_text import to_yaml
from ingest.datasets.json_files import parse_json
from ingest.datasets.lerobot.prepared import read_origin, write_origin
from ingest.datasets.parquet import ParquetFile, to_stored_array
from ingest.errors import ConfigError, DataError, SetupError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.faults import find_faults, skip_faulty_episodes
from ingest.jobs.partitions import PIXEL_S, count_frames, estimate_seconds
from ingest.jobs.prepare.layout import CURATION_TABLE, Layout
from ingest.jobs.prepare.part import psnr, record_name, write_part
from ingest.jobs.write.encoding import encode_tables
from ingest.jobs.write.meta import Entry, file_name, write_meta
from ingest.jobs.write.statistics import LEVELS, Statistics, as_vectors, pooled
from ingest.statistics.quantiles import Histogram, QuantileSearch
from ingest.storage.files import File, Store

logger = logging.getLogger("ingest")
CONFIG = "config.yaml"
Record = dict[str, Any]  # What `write_part` stores about a finished part.


def prepare(
    config: ConfigLike, out: str | os.PathLike[str], *, min_psnr: float = 40.0
) -> dict[str, Any]:
    """Rewrites the needed streams at training size. It resumes after an interruption.

    Args:
        config: The mixture and its streams. The datasets are only read.
        out: The folder or URL for <dataset name>/, and for config.yaml, which reads those.
        min_psnr: The minimum quality of each video against the resized source, in dB.

    Returns:
        The new config's path, and each dataset's size and quality.

    Raises:
        ConfigError: `out` holds something else, or lies inside a dataset.
        DataError: An episode is faulty.
    """
    config = as_config(config).with_absolute_paths()
    root = Store(absolute(os.fspath(out)), config.mixture.storage_options)
    root.warn_if_temporary()
    catalog = open_catalog(config, "all")
    catalog.warn()
    probe_gops(catalog)
    if config.mixture.on_error == "fail":
        _validate_numbers(catalog)
    catalog = skip_faulty_episodes(catalog)
    layouts = [Layout(catalog, dataset, root, min_psnr) for dataset in catalog.datasets]
    _claim_output(catalog, root, layouts)
    records = {x: [_read_record(x, number) for number in range(len(x.parts))] for x in layouts}
    tasks = [
        _task(layout, number)
        for layout in layouts
        for number in range(len(layout.parts))
        if not records[layout][number]
    ]
    for task, _ in run_tasks(write_part, tasks, config.loader, "Preparing"):
        records[task.shared][task.argument] = record = _read_record(task.shared, task.argument)
        if not record:
            raise SetupError(
                f"What a worker wrote to {root.location} is not visible here. Choose a disk that "
                "all nodes share, or object storage."
            )
    datasets = [_finish_dataset(layout, records[layout]) for layout in layouts]
    # The curation tables replace the mixture's rules.
    shared = config.mixture.model_dump(exclude_unset=True, exclude={"where", "frame_weight"})
    entries = [layout.entry(config) for layout in layouts]
    prepared = config.replace({"mixture": shared | {"datasets": entries}})
    text = to_yaml(given_settings(prepared.without_secrets())).encode()
    root.write(_marker_name(text), b"")
    root.write(CONFIG, text)
    return {
        "config": root.label(CONFIG),
        "datasets": datasets,
        "parts_written": len(tasks),
        "parts_kept": sum(map(len, records.values())) - len(tasks),
        "secrets_left_out": prepared.secret_settings(),
    }


def _task(layout: Layout, number: int) -> Task:
    """Returns the task that writes one part."""
    slots = layout.parts[number]
    frames = count_frames(layout.dataset, slots)
    # Each byte of a sample is encoded, and decoded again to measure its quality.
    writing_s = frames * layout.catalog.sample_bytes * PIXEL_S
    reading_s = estimate_seconds(layout.dataset, len(slots), frames, frames)
    return Task(layout, number, frames, reading_s + writing_s)


def _validate_numbers(catalog: Catalog) -> None:
    """Raises the `DataError` that the loader would for faulty numbers, which a copy would hide."""
    names = [name for name, stream in catalog.streams.items() if stream.kind == "number"]
    datasets = tuple(d.with_streams(names) for d in catalog.datasets if d.bindings.keys() & names)
    scans = find_faults([replace(catalog, datasets=datasets)], catalog.config.loader)
    for dataset, scan in zip(datasets, scans.values(), strict=True):
        if fault := next((f for f in scan.faults if f.kind == "values"), None):
            raise DataError(
                f"Dataset {dataset.name!r}, episode {fault.episode}: {fault.message} "
                "`ingest check` lists every fault."
            )


def _marker_name(config: bytes) -> str:
    """Returns the name of the empty file that shows that `prepare` wrote exactly this config."""
    return f".prepare/{hashlib.sha256(config).hexdigest()}"


def _claim_output(catalog: Catalog, root: Store, layouts: list[Layout]) -> None:
    """Marks the output folders as this job's. Raises if that would write over anything else."""

    def real(store: Store) -> str:
        location = store.location if store.is_remote else os.path.realpath(store.path())
        return f"{location.rstrip('/')}/"

    sources = {real(dataset.store): dataset.name for dataset in catalog.datasets}
    for location in (real(root), *(real(layout.out) for layout in layouts)):
        if name := next((n for folder, n in sources.items() if location.startswith(folder)), None):
            raise ConfigError(
                f"Preparing would write inside the dataset {name!r}, at {location}. Choose another "
                "--out."
            )
    if root.exists(CONFIG) and not root.exists(_marker_name(root.read(CONFIG, 1 << 30))):
        raise ConfigError(
            f"{root.label(CONFIG)} is not as `ingest prepare` left it, and would be lost. "
            "Move it away, or choose another --out."
        )
    origins = [read_origin(layout.out) for layout in layouts]
    for layout, origin in zip(layouts, origins, strict=True):
        if origin and origin != layout.origin:
            raise ConfigError(
                f"{layout.out.location} was prepared from other data or settings, or in an older "
                "format. Remove it, or choose another --out."
            )
        if not origin and layout.out.files_under(""):
            raise ConfigError(f"{layout.out.location} is not empty. Choose another --out.")
    for layout, origin in zip(layouts, origins, strict=True):
        if not origin:
            write_origin(layout.out, layout.origin)


def _read_record(layout: Layout, number: int) -> Record:
    """Returns a part's record, or an empty one unless it and all its files are complete."""
    try:
        record: Record = parse_json(layout.out, record_name(number), limits.TABLE_BYTES)
        sizes = {name: File(layout.out, name).size for name in record["files"]}
    except DataError:
        return {}
    return record if sizes == record["files"] else {}


def _finish_dataset(layout: Layout, records: list[Record]) -> dict[str, Any]:
    """Writes a dataset's metadata, and returns its entry in the job's result."""
    dataset, features = layout.dataset, layout.features()
    if warning := next((text for r in records for text in r["warnings"].values()), None):
        logger.warning("Warning: %s", warning)
    entries = [Entry(**entry) for record in records for entry in record["episodes"]]
    statistics = pooled([entry.statistics for entry in entries])
    _measure_numbers(layout, features, statistics)
    info = dataset.info
    write_meta(
        layout.out, "v3.0", info.fps, features, entries, dataset.tasks, statistics, info.robot_type
    )
    if layout.has_rules:
        layout.out.write(CURATION_TABLE, encode_tables([layout.curation_table()]))
    quality = {
        key: psnr(*np.sum([record["errors"][key] for record in records], axis=0))
        for key in records[0]["errors"]
    }
    return {
        "name": dataset.name,
        "path": layout.out.location,
        "episodes": len(entries),
        "frames": sum(entry.length for entry in entries),
        "source_bytes": sum(File(dataset.store, name).size for name in layout.source_files()),
        "bytes": sum(size for record in records for size in record["files"].values()),
        "psnr_db": quality,
    }


def _measure_numbers(layout: Layout, features: dict[str, Any], statistics: Statistics) -> None:
    """Sets each number feature's dtype and exact quantiles, from the written data files.

    A source may declare float32 and store float64, so only those files show the dtype. It takes two
    passes, with one file in memory at a time.
    """
    numbers = {key: f for key, f in layout.tables.items() if f.kind == "number"}

    def count(searches: dict[str, QuantileSearch]) -> dict[str, Histogram]:
        totals: dict[str, Histogram] = {}
        for part in range(len(layout.parts)) if numbers else ():
            table = ParquetFile(File(layout.out, file_name("v3.0", part))).read(list(numbers))
            for key, feature in numbers.items():
                values = to_stored_array(table[key], feature)
                if values.dtype != feature.dtype:
                    features[key]["dtype"] = values.dtype.name
                counts = Histogram.of(as_vectors(values), searches[key].bins if searches else None)
                totals[key] = totals[key] + counts if key in totals else counts
        return totals

    coarse = count({})
    searches = {k: QuantileSearch(coarse[k], features[k]["shape"][-1], LEVELS) for k in coarse}
    for key, fine in count(searches).items():
        statistics[key] |= {level: q.tolist() for level, q in searches[key].finish(fine).items()}
