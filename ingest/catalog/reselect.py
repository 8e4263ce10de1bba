"""Selects the frames of an opened dataset by other settings than the config's."""

import numpy as np

from ingest.arrays import Flags
from ingest.catalog.catalog import Catalog, DatasetEntry
from ingest.catalog.curation.rules import Scan
from ingest.catalog.curation.scope import Columns
from ingest.catalog.margins import Margins
from ingest.catalog.resolver import FeatureResolver
from ingest.catalog.selection import Selection, episodes_to_use, select
from ingest.datasets.choose import open_extras
from ingest.datasets.file_cache import FileCache


def reselect(
    catalog: Catalog,
    dataset: DatasetEntry,
    is_used: Flags,
    is_held_out: Flags,
    margins: Margins,
    rules: dict[str, str],
    *,
    has_frame_ranges: bool = True,
) -> Selection:
    """Selects the catalog's split of the used episodes. The flags are by episode slot.

    The side tables and `frame_ranges` are still the config's. `margins` stands for all the settings
    that trim episodes.
    """
    episodes = dataset.episodes
    settings = dataset.config.model_copy(
        update={
            "episodes": None,
            "exclude_episodes": tuple(episodes.index[np.flatnonzero(~is_used)].tolist()),
            "drop_first": margins.first,
            "drop_last": margins.last,
            "frame_ranges": dataset.config.frame_ranges if has_frame_ranges else {},
        }
    )
    results: Columns = {}
    if rules and len(slots := episodes_to_use(episodes, settings)):
        extras = open_extras(dataset.source, FileCache(catalog.config.loader))
        for table in settings.tables:
            extras.table(table)
        resolver = FeatureResolver(dataset.info, dataset.config, extras)
        results = Scan(catalog.config, dataset.source, resolver, slots, False, rules).results()
    return select(episodes, settings, is_held_out, catalog.split, Margins(), Margins(), results)
