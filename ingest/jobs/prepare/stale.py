"""Keeps a source's stale rows as faults of its copy, in which they would pass as measurements.

A feature that has any gets a column of booleans, from which the loader knows them again.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ingest.arrays import Flags
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import io_map
from ingest.datasets.lerobot.prepared import STALE_OF
from ingest.datasets.row_faults import RowFaults
from ingest.datasets.sync import SyncedSource, configured_max_age_s
from ingest.jobs.prepare.columns import Column
from ingest.jobs.prepare.frames import FrameReader


class StaleColumns:
    """The columns that mark stale rows. `sources` has the source's keys of each copied feature."""

    def __init__(self, catalog: Catalog, sources: Mapping[str, list[str]]) -> None:
        reader, slots = FrameReader(catalog), catalog.datasets[0].selection.episode_slots.tolist()
        self.source_keys: set[str] = set()  # Those that have stale rows.
        self.rows = 0  # How many rows are stale in any of them.
        for faults in io_map(catalog.config)(reader.faults, slots):
            self.source_keys |= faults.keys()
            self.rows += int(np.any([f.is_faulty for f in faults.values()], axis=0).sum())
        self._sources = {k: own for k, own in sources.items() if self.source_keys & {*own}}

    def features(self) -> dict[str, Any]:
        """Returns the columns' entries in the features of info.json."""
        declared = {"dtype": "bool", "shape": [1], "names": None}
        return {f"stale.{key}": declared | {"info": {STALE_OF: key}} for key in self._sources}

    def values(
        self, faults: Mapping[str, RowFaults], length: int, columns: Mapping[str, Column]
    ) -> dict[str, Flags]:
        """Returns the marks of an episode that has these faults, for its cameras and `columns`."""
        marks = {}
        for name, (key, own) in zip(self.features(), self._sources.items(), strict=True):
            flags = [faults[source].is_faulty for source in own if source in faults]
            is_stale = np.any([np.zeros(length, bool), *flags], axis=0)
            marks[name] = is_stale[columns[key].source_rows(length)] if key in columns else is_stale
        return marks


def max_ages(dataset: DatasetEntry, sources: Mapping[str, list[str]]) -> dict[str, float]:
    """Returns the `max_age_s` of each copied feature that has one, which serving goes by."""
    source = dataset.source
    setting = source.max_ages if isinstance(source, SyncedSource) else dataset.config.max_age_s
    ages = {}
    for key, own in sources.items():
        limits = [
            configured_max_age_s(setting, k, dataset.features[k].kind == "string") for k in own
        ]
        if any(limits):  # The slowest of several topics decides how old their vector may be.
            ages[key] = max(filter(None, limits))
    return ages
