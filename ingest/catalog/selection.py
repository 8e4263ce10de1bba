"""Selects the frames of a dataset that become samples. Windows still reach the other frames."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ingest.arrays import Flags, Floats, Ints
from ingest.catalog.curation.idle import covered, true_ranges
from ingest.catalog.curation.scope import Columns
from ingest.catalog.margins import Margins
from ingest.config import DatasetConfig
from ingest.datasets.episodes import EpisodeTable
from ingest.errors import ConfigError, DataError

Split = Literal["train", "validation", "all"]


@dataclass(frozen=True)
class Selection:
    """Ranges of frames, in stored order. Each is `length` rows from `start` in one episode."""

    episode_slot: Ints
    start: Ints
    length: Ints
    weights: Floats | None = None  # With `frame_weight`, one for each frame. All are above 0.
    # How many frames each rule has left out, of those that the rules before it kept.
    dropped: dict[str, int] = field(default_factory=dict)
    # The slots of the episodes that `whole_windows` leaves out, as no window fits into them.
    too_short: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def frames(self) -> int:
        return int(self.length.sum())

    @property
    def episode_slots(self) -> Ints:
        return np.unique(self.episode_slot)

    @property
    def is_weighted(self) -> bool:
        """Whether the frames have weights that are not all equal."""
        return self.weights is not None and len(self.weights) > 0 and bool(np.ptp(self.weights))

    @property
    def total_weight(self) -> float:
        return self.frames if self.weights is None else float(self.weights.sum())

    @property
    def last_rule(self) -> str | None:
        """The last rule that has left out any frames."""
        return next((rule for rule, count in reversed(self.dropped.items()) if count), None)

    def frame_indices(self) -> tuple[Ints, Ints]:
        """Returns each selected frame's episode slot, and its row in that episode."""
        before = np.cumsum(self.length) - self.length
        rows = np.arange(self.frames) + np.repeat(self.start - before, self.length)
        return np.repeat(self.episode_slot, self.length), rows

    def subset(self, kept: np.ndarray) -> "Selection":
        """Returns the ranges for which `kept` is true."""
        weights = None if self.weights is None else self.weights[np.repeat(kept, self.length)]
        return Selection(self.episode_slot[kept], self.start[kept], self.length[kept], weights)

    def split_after(self, frames: int) -> tuple["Selection", "Selection"]:
        """Returns the ranges that end within the first `frames` frames, and the other ranges."""
        is_early = np.cumsum(self.length) <= frames
        return self.subset(is_early), self.subset(~is_early)

    def without_weights(self) -> "Selection":
        return replace(self, weights=None)

    def fingerprint(self, episodes: EpisodeTable) -> str:
        """Returns a digest of the frames and their weights, which a data state records."""
        arrays = [
            episodes.index[self.episode_slot],
            episodes.length[self.episode_slot],
            self.start,
            self.length,
        ]
        if episodes.identities is not None:
            arrays.append(episodes.identities[self.episode_slot])
        digest = hashlib.sha256(np.array(arrays, "<i8").tobytes())
        if self.weights is not None and self.is_weighted:
            digest.update(self.weights.astype("<f8").tobytes())
        return digest.hexdigest()[:16]


def episodes_to_use(episodes: EpisodeTable, dataset: DatasetConfig) -> Ints:
    """Returns the slots of the requested episodes that have frames, of both splits."""
    index = episodes.index
    requested = {
        "episodes": dataset.episodes,
        "exclude_episodes": dataset.exclude_episodes,
        "validation_episodes": dataset.validation_episodes,
        "frame_ranges": list(dataset.frame_ranges),
    }
    for setting, numbers in requested.items():
        if numbers and len(unknown := np.setdiff1d(numbers, index)):
            held = f"{len(index)} episodes" + (f", {index[0]} to {index[-1]}" if len(index) else "")
            raise ConfigError(
                f"{setting} lists {unknown[:10].tolist()}, but it has {held}. Correct the list."
            )
    kept = episodes.requested(dataset)
    _refuse_faulty_entries(episodes, kept, dataset)
    return np.flatnonzero(kept & (episodes.length > 0))


def select(
    episodes: EpisodeTable,
    dataset: DatasetConfig,
    is_held_out: Flags,
    split: Split,
    lags: Margins,
    windows: Margins,
    results: Columns,
) -> Selection:
    """Selects one split's frames. The result may be empty.

    `is_held_out` is by episode slot. `lags` and `windows` are what `camera_lag` and `whole_windows`
    leave out. `results` has each rule's flag or weight for every frame of `episodes_to_use`.
    """
    dropped, left = {}, int(episodes.length.sum())

    def count(rule: str, lengths: Ints) -> None:
        nonlocal left
        if lost := left - int(np.maximum(lengths, 0).sum()):
            dropped[rule], left = lost, left - lost

    slots = used = episodes_to_use(episodes, dataset)
    count("episodes", episodes.length[slots])
    if split != "all":
        slots = slots[is_held_out[slots] == (split == "validation")]
        count("validation" if split == "train" else "training", episodes.length[slots])
    episode_slot, start, stop = _frame_ranges(episodes, slots, dataset)
    count("frame_ranges", stop - start)

    def trim(rule: str, margins: Margins) -> Flags:
        """Cuts the margins off the ranges, and returns which of them still have frames."""
        np.maximum(start, margins.first, out=start)
        np.minimum(stop, np.maximum(episodes.length[episode_slot] - margins.last, 0), out=stop)
        count(rule, stop - start)
        return stop > start

    trim("drop_first", Margins(first=dataset.drop_first))
    trim("drop_last", Margins(last=dataset.drop_last))
    had_frames = trim("camera_lag", lags)
    kept = trim("whole_windows", windows)
    is_short = episodes.length[episode_slot] <= windows.first + windows.last
    too_short = np.unique(episode_slot[had_frames & is_short])
    selection = Selection(
        episode_slot[kept], start[kept], (stop - start)[kept], None, dropped, too_short
    )
    return _apply_rules(selection, results, episodes, used) if results else selection


def _apply_rules(
    selection: Selection, results: Columns, episodes: EpisodeTable, slots: Ints
) -> Selection:
    """Returns the frames of `selection` that the rules keep, with their weights."""
    lengths = episodes.length[slots]
    firsts = np.cumsum(lengths) - lengths
    start = firsts[np.searchsorted(slots, selection.episode_slot)] + selection.start
    kept = covered(start, start + selection.length, int(lengths.sum()))
    dropped, weights = dict(selection.dropped), results.get("frame_weight")

    def locate(frames: Ints) -> tuple[Ints, Ints]:
        at = np.searchsorted(firsts, frames, "right") - 1
        return slots[at], frames - firsts[at]

    for rule, result in results.items():
        if result is weights:
            if len(bad := np.flatnonzero(kept & ~((result >= 0) & (result < np.inf)))):
                (episode_slot,), (row,) = locate(bad[:1])
                raise _bad_weight(result[bad[0]], episodes.index[episode_slot], row, len(bad))
            result = result > 0
        dropped[rule] = int(np.count_nonzero(kept & ~result))
        kept &= result

    start, stop = true_ranges(kept, firsts)
    kept_weights = None if weights is None else weights[kept]
    return Selection(*locate(start), stop - start, kept_weights, dropped, selection.too_short)


def _bad_weight(weight: float, episode: int, row: int, count: int) -> ConfigError:
    found = "null or NaN" if np.isnan(weight) else "negative" if weight < 0 else "infinite"
    remedy = (
        "Say what a missing value weighs, as coalesce(…, 0) or CASE WHEN score IS NULL THEN 1 does"
        if np.isnan(weight)
        else "Make it a number from 0 up, as least(greatest(…, 0), 100) does"
    )
    return ConfigError(
        f"frame_weight is {found} in episode {episode}, row {row}, and is unusable in {count:,} "
        f"frames in all. {remedy}, or leave those frames out with where."
    )


def require_frames(selection: Selection, episodes: EpisodeTable, windows: Margins) -> None:
    """Raises if the selection is empty, and names the setting that dropped the last frames."""
    if selection.frames:
        return
    last = selection.last_rule
    causes = {
        "where": "where is true for none of the frames that reach it. Loosen it",
        "frame_weight": "frame_weight is zero for all frames that reach it. Raise it for some",
        "drop_idle": "drop_idle finds no stretch that moves for long enough. Lower its threshold, "
        "min_moving or trim_end",
        "camera_lag": "camera_lag is longer than they are. Correct it",
        "whole_windows": f"whole_windows needs {windows.first:,} frames before a sample and "
        f"{windows.last:,} after it, which no selected frame has. Shorten the windows, set "
        "whole_windows: false",
        "validation": "all are held out. Choose fewer with validation_episodes, or [] for none",
    }
    others = "Loosen episodes, exclude_episodes, drop_first, drop_last and frame_ranges"
    raise ConfigError(
        f"no frames are left of its {len(episodes.index)} episodes"
        + (f": {causes[last]}" if last in causes else f". {others}")
        + ", or remove the dataset."
    )


def without_damaged(
    episodes: EpisodeTable, dataset: DatasetConfig, cap: int | None
) -> EpisodeTable:
    """Skips the recordings whose files cannot be opened. `cap` is `max_skipped_episodes`."""
    requested = episodes.requested(dataset)
    damaged, count = sorted(slot for slot in episodes.faults if requested[slot]), requested.sum()
    cap = skip_limit(int(count), cap)
    if len(damaged) == count:  # Nothing would be left, which `episodes_to_use` explains.
        return episodes
    if len(damaged) > cap:
        raise DataError(
            f"{len(damaged):,} episodes cannot be read, over the cap of {cap:,}. Run "
            "`ingest check`, or raise mixture.max_skipped_episodes. The first is episode "
            f"{episodes.index[damaged[0]]}: {episodes.faults[damaged[0]]}"
        )
    return replace(episodes, skipped_slots=tuple(damaged))


def skip_limit(episodes: int, cap: int | None) -> int:
    """Returns how many of so many episodes may be skipped: never all, or a stream would hang."""
    return min(max(10, episodes // 100), episodes // 2) if cap is None else min(cap, episodes - 1)


def _refuse_faulty_entries(
    episodes: EpisodeTable, requested: np.ndarray, dataset: DatasetConfig
) -> None:
    """Raises if a requested episode has a faulty entry in the episode table.

    Without its length an episode cannot be planned, so only `without_damaged` can skip it.
    """
    episode_slots = [episode_slot for episode_slot in episodes.faults if requested[episode_slot]]
    if not episode_slots:
        return
    faulty = episodes.index[episode_slots].tolist()
    error = DataError(
        f"episode {faulty[0]}: {episodes.faults[episode_slots[0]]} "
        "To leave out the episodes with such "
        f"entries, add {faulty[:20]} to exclude_episodes."
    )
    if len(episode_slots) < requested.sum():
        error.with_fix({"exclude_episodes": sorted({*faulty, *dataset.exclude_episodes})})
    raise error


def _frame_ranges(episodes: EpisodeTable, episode_slots: Ints, dataset: DatasetConfig) -> Ints:
    """Returns [3, ranges] of episode slot, start and stop, with `frame_ranges` merged."""
    if not dataset.frame_ranges:
        return np.stack(
            [episode_slots, np.zeros_like(episode_slots), episodes.length[episode_slots]]
        )
    found: list[list[int]] = []
    for episode_slot in episode_slots.tolist():
        episode, length = int(episodes.index[episode_slot]), int(episodes.length[episode_slot])
        for start, stop in sorted(dataset.frame_ranges.get(episode, [(0, length)])):
            if not start < stop <= length:
                raise ConfigError(
                    f"frame_ranges has [{start}, {stop}] for episode {episode}, which has "
                    f"{length} frames. Give [start, stop] with start < stop <= {length}."
                )
            if found and found[-1][0] == episode_slot and start <= found[-1][2]:
                found[-1][2] = max(found[-1][2], stop)
            else:
                found.append([episode_slot, start, stop])
    return np.array(found, np.int64).reshape(-1, 3).T
