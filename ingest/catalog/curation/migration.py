"""Recognises the fingerprint that release 0.1 gave to the weights from a float64 column."""

import numpy as np

from ingest.catalog.bindings import FeatureResolver
from ingest.catalog.build import Catalog, DatasetEntry
from ingest.catalog.curation.marks import mark_frames
from ingest.catalog.parallel import io_map
from ingest.catalog.selection import Selection, episodes_to_use, select
from ingest.datasets.extras import Extras
from ingest.datasets.file_cache import FileCache


def float32_fingerprint(catalog: Catalog, dataset: DatasetEntry, part: Selection) -> str | None:
    """Returns the fingerprint of `part` with columns rounded to float32, as in that release.

    Returns None if it has no weights, or if rounding changes more than those.
    """
    if part.weights is None:
        return None
    config, source, own = catalog.config, dataset.source, dataset.config
    extras, slots = Extras(source, FileCache(config.loader)), episodes_to_use(dataset.episodes, own)
    names = FeatureResolver(source.info, own, extras)
    marks = mark_frames(config, source, names, extras, slots, io_map(config), as_float32=True)
    lags = dataset.camera_lag.values()
    old = select(dataset.episodes, own, config.mixture, catalog.split, lags, marks)
    old = old.subset(np.isin(old.episode_slot, part.episode_slot))
    is_same = np.array_equal(old.frame_indices(), part.frame_indices())
    return old.fingerprint(dataset.episodes) if is_same else None
