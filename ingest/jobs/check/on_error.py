"""Applies `mixture.on_error` for the jobs that must know all their episodes before they start."""

import dataclasses
import logging

import numpy as np

from ingest.catalog import Catalog
from ingest.errors import DataError
from ingest.jobs.check.scan import find_faults
from ingest.samples.report import SkipCounter, Skipped, skip_cap

logger = logging.getLogger("ingest")


def validate_numbers(catalog: Catalog) -> None:
    """Raises the `DataError` that the loader would for faulty numbers, with `on_error: fail`.

    A job that only copies the numbers would not notice them otherwise.
    """
    catalogs = {}
    for dataset in catalog.datasets if catalog.config.mixture.on_error == "fail" else ():
        if names := [name for name in dataset.bindings if catalog.streams[name].kind == "number"]:
            catalogs[dataset.number] = dataclasses.replace(
                catalog, datasets=(dataset.with_streams(names),)
            )
    for number, scan in find_faults(catalogs, catalog.config).items():
        if fault := next((f for f in scan.faults if f.kind == "values"), None):
            raise DataError(
                f"Dataset {catalogs[number].datasets[0].name!r}, episode {fault.episode}: "
                f"{fault.message} `ingest check` lists every fault."
            )


def skip_faulty_episodes(catalog: Catalog) -> Catalog:
    """Returns the catalog without the episodes that the loader would skip with `on_error: skip`."""
    if catalog.config.mixture.on_error != "skip":
        return catalog
    catalogs = {d.number: dataclasses.replace(catalog, datasets=(d,)) for d in catalog.datasets}
    faults = find_faults(catalogs, catalog.config)
    counter, datasets = SkipCounter(skip_cap(catalog)), []
    for dataset in catalog.datasets:
        faulty = {
            f.episode: f.message for f in faults[dataset.number].faults if f.episode is not None
        }
        for episode, message in faulty.items():
            reason = f"Dataset {dataset.name!r}, episode {episode}: {message}"
            counter.add(Skipped(dataset=dataset.name, episode=episode, reason=reason, positions=[]))
            logger.warning("Skipping: %s", reason)
        old = dataset.selection
        kept = ~np.isin(dataset.episodes.index[old.episode_slot], list(faulty))
        if not kept.any():
            raise DataError(f"Dataset {dataset.name!r} has no valid episode. Remove it.")
        selection = old.subset(kept)
        datasets.append(dataclasses.replace(dataset, selection=selection))
    return dataclasses.replace(catalog, datasets=tuple(datasets))
