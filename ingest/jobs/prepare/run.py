"""The `prepare` job: writes the missing parts, then each dataset's metadata and the config."""

import hashlib
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from ingest.catalog import Catalog, open_catalog
from ingest.catalog.parallel import io_map
from ingest.catalog.probe import probe_gops
from ingest.config import ConfigLike, as_config
from ingest.config.fields import absolute
from ingest.config.load import given_settings
from ingest.config.yaml_text import to_yaml
from ingest.datasets.lerobot.prepared import read_origin, write_origin
from ingest.errors import ConfigError, DataError, SetupError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.orientation import unheeded_hints
from ingest.jobs.faults import STALE, find_faults, skip_faulty_episodes
from ingest.jobs.partitions import PIXEL_S, count_frames, estimate_seconds
from ingest.jobs.prepare.config import prepared_config
from ingest.jobs.prepare.finish import finish_dataset, is_written
from ingest.jobs.prepare.layout import Layout, is_converted
from ingest.jobs.prepare.names import VECTORS
from ingest.jobs.prepare.part import write_part
from ingest.statistics.norm_stats import group_folder
from ingest.storage.files import Store

logger = logging.getLogger("ingest")
CONFIG = "config.yaml"
_RAW_SUFFIX = re.compile(r"(?<=[^.])(\.(hdf5|h5|hdf|mcap|zarr|zip))+$", re.IGNORECASE)


def prepare(
    config: ConfigLike,
    out: str | os.PathLike[str],
    *,
    min_psnr: float = 40.0,
    full_size: bool = False,
) -> dict[str, Any]:
    """Copies datasets of any format to LeRobot v3.0. It resumes after an interruption.

    Args:
        config: The mixture. If it lists streams, only those are copied, at their sizes. The
            datasets are only read.
        out: The folder or URL for <dataset name>/, and for config.yaml, which reads those.
        min_psnr: The minimum quality of each video against the resized source, in dB.
        full_size: Whether cameras keep their stored size, even if their streams have another.

    Returns:
        The new config's path, and each dataset's size and quality. A dataset's `features` has the
        source's keys that each new key is made of.

    Raises:
        ConfigError: `out` holds something else, or lies inside a dataset.
        DataError: An episode is faulty.
    """
    config = as_config(config).with_absolute_paths()
    root = Store(absolute(os.fspath(out)), config.mixture.storage_options)
    root.warn_if_temporary()
    catalog = open_catalog(config, "all")
    catalog.warn()
    for dataset in catalog.datasets:  # A copy no longer has what its source's files hint at.
        for hint in unheeded_hints(dataset):
            logger.warning("Warning: Dataset %r: %s", dataset.name, hint)
    probe_gops(catalog)
    catalog = skip_faulty_episodes(catalog)
    layouts = [
        Layout(catalog, dataset, root.subfolder(folder), min_psnr, full_size)
        for dataset, folder in zip(catalog.datasets, _folders(catalog), strict=True)
    ]
    if config.mixture.on_error == "fail":
        _refuse_faulty_values(catalog, layouts)
    prepared = prepared_config(catalog, layouts)
    _claim_output(catalog, root, layouts)
    parts = [(layout, number) for layout in layouts for number in range(len(layout.parts))]
    written = io_map(prepared)(lambda part: is_written(*part), parts)
    tasks = [_task(*part) for part, is_kept in zip(parts, written, strict=True) if not is_kept]
    for task, _ in run_tasks(write_part, tasks, config.loader, "Preparing"):
        if not is_written(task.shared, task.argument):
            raise SetupError(
                f"What a worker wrote to {root.location} is not visible here. Choose a disk that "
                "all nodes share, or object storage."
            )
    datasets = [finish_dataset(catalog, layout) for layout in layouts]
    text = to_yaml(given_settings(prepared.without_secrets())).encode()
    root.write(_marker_name(text), b"")
    root.write(CONFIG, text)
    return {
        "config": root.label(CONFIG),
        "datasets": datasets,
        "parts_written": len(tasks),
        "parts_kept": len(parts) - len(tasks),
        "secrets_left_out": prepared.secret_settings(),
    }


def _folders(catalog: Catalog) -> list[str]:
    """Names each copy after its dataset. That of demo.hdf5 is demo, unless another's would be."""
    stems = [_RAW_SUFFIX.sub("", d.name) if is_converted(d) else d.name for d in catalog.datasets]
    counts = Counter(stems)
    pairs = zip(stems, catalog.names, strict=True)
    return [group_folder(stem if counts[stem] == 1 else name) for stem, name in pairs]


def _task(layout: Layout, number: int) -> Task:
    """Returns the task that writes one part."""
    slots = layout.parts[number]
    frames = count_frames(layout.dataset, slots)
    # Each byte of a sample is encoded, and decoded again to measure its quality.
    writing_s = frames * layout.catalog.sample_bytes * PIXEL_S
    reading_s = estimate_seconds(layout.dataset, len(slots), frames, frames)
    return Task(layout, number, frames, reading_s + writing_s)


def _refuse_faulty_values(catalog: Catalog, layouts: list[Layout]) -> None:
    """Raises the loader's error for faulty numbers or stale rows, which LeRobot would train on."""
    checked = (layout.dataset.with_streams(_checked_streams(catalog, layout)) for layout in layouts)
    datasets = tuple(dataset for dataset in checked if dataset.bindings)
    scans = find_faults([replace(catalog, datasets=datasets)], catalog.config.loader)
    for dataset, scan in zip(datasets, scans.values(), strict=True):
        if fault := next((f for f in scan.faults if f.kind in ("values", STALE)), None):
            raise DataError(
                f"Dataset {dataset.name!r}, episode {fault.episode}: {fault.message} "
                "`ingest check` lists every fault."
            )


def _checked_streams(catalog: Catalog, layout: Layout) -> list[str]:
    """Lists the streams to check. Of a whole recording, that is what a policy takes and gives."""
    dataset = layout.dataset
    features = {name: binding.feature for name, binding in dataset.bindings.items()}
    if is_converted(dataset) and not catalog.config.sample.streams:
        vectors = {key for new in VECTORS.values() for key in layout.sources.get(new, ())}
        features = {name: f for name, f in features.items() if f.is_camera or f.key in vectors}
    stale = layout.stale.source_keys
    return [name for name, f in features.items() if f.kind == "number" or f.key in stale]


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
    for store in (root, *(layout.out for layout in layouts)):
        if not store.is_remote and os.path.isfile(store.path()):
            raise ConfigError(f"{store.location} is a file, not a folder. Choose another --out.")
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
