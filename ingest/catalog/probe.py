"""Checks that each dataset's files are there, and measures their GOPs, before any worker starts."""

import numpy as np

from ingest.catalog.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import for_each_dataset, shared_by_ranks
from ingest.errors import DataError


def probe_gops(catalog: Catalog) -> list[int]:
    """Returns, for each dataset, how many neighbouring frames are cheap to read together."""
    tries = 8 if catalog.config.mixture.on_error == "skip" else 1
    return shared_by_ranks(
        catalog,
        lambda: for_each_dataset(catalog.config, lambda n: _probe(catalog.datasets[n], tries)),
    )


def _probe(dataset: DatasetEntry, tries: int) -> int:
    """Probes the longest episode, or the next longest if it is faulty, up to `tries` in all."""
    episodes, slots = dataset.episodes, dataset.selection.episode_slots
    candidates = slots[np.argsort(-episodes.length[slots], kind="stable")[:tries]]
    unplaced = np.intersect1d(slots, [slot for some in episodes.unplaced.values() for slot in some])
    if tries == 1 and len(unplaced):  # Such an entry would end the run later, so it does now.
        candidates = unplaced[:1].astype(np.int64)
    for episode_slot in candidates:
        try:
            return _longest_gop(dataset, episode_slot)
        except DataError as error:
            if episode_slot == candidates[-1]:
                can_exclude = episode_slot in unplaced and len(unplaced) < len(slots)
                raise DataError(
                    f"Dataset {dataset.name!r}, episode {episodes.index[episode_slot]}: {error}"
                    + (" Or add the episode to exclude_episodes." if can_exclude else "")
                ) from None
    return 1


def _longest_gop(dataset: DatasetEntry, episode_slot: int) -> int:
    dataset.source.require_rows(episode_slot)
    gops = [1]
    for key, camera in dataset.cameras.items():
        try:
            gops.append(dataset.source.probe_gop(episode_slot, camera))
        except DataError as error:
            unplaced = dataset.episodes.unplaced.get(key, ())
            if episode_slot in unplaced and len(unplaced) < len(dataset.episodes.index):
                raise  # The fault is this episode's, and not the camera's.
            raise DataError(
                f"{error} If the camera {key!r} is not needed, list the streams that are in "
                "sample.streams."
            ) from None
    return max(gops)
