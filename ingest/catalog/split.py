"""Chooses the episodes that are held out for validation.

Episode numbers are cut into strata of 1 / validation_fraction, and the seed picks one from each.
So an episode's side depends only on its number, and the fraction is right to within one episode.
With a fraction of 0.25, where v is held out:

    episode    0 1 2 3 | 4 5 6 7 | 8 9 10 11
    side       . v . . | . . . v | v . .  .

The first stratum always gives episode 1, so that a dataset of two episodes has one on each side.
"""

import numpy as np

from ingest.arrays import Flags, Ints
from ingest.config import DatasetConfig, MixtureConfig
from ingest.config.fields import absolute
from ingest.datasets.episodes import EpisodeTable
from ingest.hashing import below, hash64, text_key

_PRECISION = 10**9  # The fraction counts in whole parts of this, so that the strata are exact.


def held_out(episodes: EpisodeTable, dataset: DatasetConfig, mixture: MixtureConfig) -> Flags:
    """Returns whether each episode is for validation.

    A dataset may be in the mixture several times. No entry trains on what another validates on.
    """
    is_held = _held_out_by_entry(episodes, dataset, mixture)
    folder = dataset.folder  # Compared first, as a mixture may have thousands of entries.
    for other in mixture.datasets:
        if folder in other.path and other is not dataset and _same_files(other, dataset):
            is_held |= episodes.requested(other) & _held_out_by_entry(episodes, other, mixture)
    return is_held


def _same_files(one: DatasetConfig, other: DatasetConfig) -> bool:
    return absolute(one.path).rstrip("/") == absolute(other.path).rstrip("/")


def _held_out_by_entry(
    episodes: EpisodeTable, dataset: DatasetConfig, mixture: MixtureConfig
) -> Flags:
    if dataset.validation_episodes is not None or not mixture.validation_fraction:
        return np.isin(episodes.index, dataset.validation_episodes or ())
    if dataset.grew_at:
        return _by_rank_in_rounds(episodes, dataset, mixture)
    return by_number(episodes.index, mixture.validation_fraction, mixture.validation_seed)


def by_number(numbers: Ints, fraction: float, seed: int) -> Flags:
    """Returns whether the fraction and the seed hold out each of these episode numbers."""
    parts = min(max(round(fraction * _PRECISION), 1), _PRECISION - 1)
    stratum = numbers.astype(object) * parts // _PRECISION  # Python's integers cannot overflow.
    first, stop = (-(-edge * _PRECISION // parts) for edge in (stratum, stratum + 1))
    chosen = first + below(hash64(seed, stratum), stop - first)
    is_held: Flags = numbers == np.where(stratum == 0, 1, chosen)
    return is_held


def _by_rank_in_rounds(
    episodes: EpisodeTable, dataset: DatasetConfig, mixture: MixtureConfig
) -> Flags:
    """Returns the split that `grew_at` asks for: the lowest hashes of each round of collection."""
    index, eligible = episodes.index, episodes.length > 0
    if dataset.episodes and sum(other.path == dataset.path for other in mixture.datasets) == 1:
        eligible &= np.isin(index, dataset.episodes)
    rounds = np.searchsorted(sorted(dataset.grew_at or ()), index, "right")
    is_held = np.zeros(len(index), bool)
    for number, current in enumerate(np.unique(rounds[eligible])):
        episode_slots = np.flatnonzero(eligible & (rounds == current))
        count = round(mixture.validation_fraction * len(episode_slots))
        count = min(max(count, 0 if number else 1), len(episode_slots) - 1)
        keys = hash64(text_key(dataset.folder), mixture.validation_seed, index[episode_slots])
        is_held[episode_slots[np.argsort(keys)[:count]]] = True
    return is_held
