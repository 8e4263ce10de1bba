"""A first look at each dataset's files: that they are there, and how long their GOPs are."""

import numpy as np

from ingest.catalog.build import Catalog, DatasetEntry
from ingest.catalog.parallel import for_each_dataset
from ingest.errors import DataError
from ingest.video.containers import read_track

# One embedded image costs a read of its whole row group, as one frame of a long GOP does.
_IMAGE_SPAN = 256
_SAMPLED_PACKETS = 1000  # Of a video that has to be read through to be indexed.


def probe_gops(catalog: Catalog) -> list[int]:
    """For each dataset, how many neighbouring frames are cheap to read together."""
    tries = 8 if catalog.config.mixture.on_error == "skip" else 1
    return for_each_dataset(catalog.config, lambda n: _probe(catalog.datasets[n], tries))


def _probe(dataset: DatasetEntry, tries: int) -> int:
    episode_slots = dataset.selection.episode_slots
    longest = episode_slots[
        np.argsort(-dataset.episodes.length[episode_slots], kind="stable")[:tries]
    ]
    placements = [dataset.episodes.data, *dataset.episodes.videos.values()]
    unplaced = np.intersect1d(
        episode_slots,
        [episode_slot for placement in placements for episode_slot in placement.faults],
    )
    if tries == 1 and len(unplaced):  # Such an entry would end the run later, so it does now.
        longest = unplaced[:1].astype(np.int64)
    for episode_slot in longest:
        try:
            return _gop(dataset, episode_slot)
        except DataError as error:
            if episode_slot == longest[-1]:
                can_exclude = episode_slot in unplaced and len(unplaced) < len(episode_slots)
                raise DataError(
                    f"Dataset {dataset.name!r}, episode "
                    f"{dataset.episodes.index[episode_slot]}: {error}"
                    + (" Or add the episode to exclude_episodes." if can_exclude else "")
                ) from None
    return 1


def _gop(dataset: DatasetEntry, episode_slot: int) -> int:
    dataset.source.require_rows(episode_slot)
    spans = [_IMAGE_SPAN for feature in dataset.features.values() if feature.is_image]
    for key, placement in dataset.episodes.videos.items():
        try:
            file = dataset.source.open_video(placement.file(episode_slot))
            spans.append(read_track(file, _SAMPLED_PACKETS).gop)
        except DataError as error:
            if episode_slot in placement.faults and len(placement.faults) < len(
                dataset.episodes.index
            ):
                raise
            raise DataError(
                f"{error} If the camera {key!r} is not needed, list the streams that are in "
                "sample.streams."
            ) from None
    return max(spans, default=1)
