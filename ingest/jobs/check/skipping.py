"""Applies `on_error` to jobs that have to know all their episodes before they start."""

import dataclasses
import logging

import numpy as np

from ingest.catalog import Catalog
from ingest.errors import DataError
from ingest.jobs.check.run import find_faults
from ingest.samples.report import SkipCounter, Skipped, skip_cap

logger = logging.getLogger("ingest")


def require_sound_numbers(catalog: Catalog) -> None:
    """Raises what a stream would for faulty numbers, for a job that only copies them."""
    each = {}
    for dataset in catalog.datasets if catalog.config.mixture.on_error == "fail" else ():
        if names := [name for name in dataset.bindings if catalog.streams[name].kind == "number"]:
            each[dataset.number] = dataclasses.replace(
                catalog, datasets=(dataset.with_streams(names),)
            )
    for number, findings in find_faults(each, catalog.config, False, "Checking").items():
        if fault := next((own for own in findings.faults if own.kind == "values"), None):
            raise DataError(
                f"Dataset {each[number].datasets[0].name!r}, episode {fault.episode}: "
                f"{fault.message} `ingest check` lists every fault."
            )


def without_faults(catalog: Catalog) -> Catalog:
    """With `on_error: skip`, the catalog less the episodes that a stream would skip."""
    if catalog.config.mixture.on_error != "skip":
        return catalog
    each = {d.number: dataclasses.replace(catalog, datasets=(d,)) for d in catalog.datasets}
    faults = find_faults(each, catalog.config, False, "Checking")
    counter, datasets = SkipCounter(skip_cap(catalog)), []
    for dataset in catalog.datasets:
        bad = {f.episode: f.message for f in faults[dataset.number].faults if f.episode is not None}
        for episode, message in bad.items():
            reason = f"Dataset {dataset.name!r}, episode {episode}: {message}"
            counter.add(Skipped(dataset=dataset.name, episode=episode, reason=reason, positions=[]))
            logger.warning("Skipping: %s", reason)
        old = dataset.selection
        kept = ~np.isin(dataset.episodes.index[old.episode_slot], list(bad))
        if not kept.any():
            raise DataError(f"Dataset {dataset.name!r} has no valid episode. Remove it.")
        selection = old.subset(kept)
        datasets.append(dataclasses.replace(dataset, selection=selection))
    return dataclasses.replace(catalog, datasets=tuple(datasets))
