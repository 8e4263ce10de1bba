"""Sets of one dataset's frames, as `Ranges` of addresses, and in the data state's packed form."""

import numpy as np

from ingest.arrays import Floats, Ints
from ingest.catalog.selection import Selection
from ingest.datasets.episodes import EpisodeTable
from ingest.plan.packing import pack, unpack
from ingest.plan.ranges import Ranges

_STRIDE = 1 << 32  # Longer than any episode, so that no range spans two.


def address(episode_slot: Ints, frame: Ints) -> Ints:
    """Returns one number for each frame. They ascend in stored order."""
    return episode_slot * _STRIDE + frame


def place(addresses: Ints) -> tuple[Ints, Ints]:
    """Returns each address's episode slot and frame."""
    episode_slot, frame = np.divmod(addresses, _STRIDE)
    return episode_slot, frame


def frame_set(selection: Selection) -> Ranges:
    first = address(selection.episode_slot, selection.start)
    return Ranges(np.stack([first, first + selection.length], axis=1))


def as_selection(frames: Ranges) -> Selection:
    return Selection(*place(frames.pairs[:, 0]), np.diff(frames.pairs)[:, 0])


def weights_of(selection: Selection, frames: Ranges) -> Floats | None:
    """Returns the weights that a selection gives these frames, or None if it lacks some."""
    if selection.weights is None or len(frames - frame_set(selection)):
        return None
    return selection.weights[frames.contains(address(*selection.frame_indices()))]


def pack_frames(frames: Ranges, episodes: EpisodeTable, *, uses_lengths: bool) -> str:
    """Packs frames by their episodes' numbers.

    With `uses_lengths` the text is shorter, but stands for other frames if an episode's length
    changes.
    """
    ranges = as_selection(frames)
    step = np.diff(episodes.index[ranges.episode_slot], prepend=-1)
    stop = ranges.start + ranges.length
    gap = ranges.start - np.where(step == 0, np.roll(stop, 1), 0)
    reaches_end = uses_lengths & (stop == episodes.length[ranges.episode_slot])
    return pack(step, gap, np.where(reaches_end, 0, ranges.length))


def unpack_frames(text: str, episodes: EpisodeTable) -> Ranges | None:
    """Returns the frames that were packed, or None if some of their episodes are gone."""
    step, gap, length = unpack(text, 3)
    numbers = np.cumsum(step) - 1
    if not np.isin(numbers, episodes.index).all():
        return None
    episode_slot, before = np.searchsorted(episodes.index, numbers), np.cumsum(gap + length)
    before -= gap + length
    start = before + gap - np.maximum.accumulate(np.where(step > 0, before, 0))
    stop = np.where(length == 0, episodes.length[episode_slot], start + length)
    return Ranges(np.stack([address(episode_slot, start), address(episode_slot, stop)], axis=1))
