"""One task of the checks of the numbers: measures some episodes, and their samples."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ingest.arrays import Flags, Floats, Ints
from ingest.errors import ConfigError, DataError
from ingest.jobs.check.numbers.baseline import Baseline, fit, summarise
from ingest.jobs.check.numbers.motion import measure_motion, trajectory
from ingest.jobs.faults import Fault
from ingest.jobs.stats.scan import WeightedDataset
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.read.episode import selected_row_numbers
from ingest.samples.report import Report
from ingest.statistics.moments import Moments

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Target:
    """One dataset to measure."""

    member: WeightedDataset  # With both splits, and without cameras.
    is_held_out: Flags  # By episode slot.
    roles: dict[str, str]  # The streams that hold the robot's motion: `action` or `state`.
    baselines: dict[str, Baseline] | None = None  # Without them, a task fits its own episodes.


@dataclass(frozen=True)
class Extremes:
    """Each dimension's lowest and highest value, and where they are. All are [2, width]."""

    values: Floats
    episode: Ints
    frame: Ints

    def __add__(self, other: "Extremes") -> "Extremes":
        is_further = (other.values - self.values) * [[-1], [1]] > 0
        is_further |= np.isnan(self.values)
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return Extremes(*(np.where(is_further, new, old) for new, old in pairs))


@dataclass
class Measured:
    """The result of one task, or the sum of several. The dicts are by stream."""

    episodes: list[np.ndarray] = field(default_factory=list)  # Arrays of `MEASURES`.
    warnings: list[Fault] = field(default_factory=list)
    stored: dict[str, Floats] = field(default_factory=dict)  # [-low, high] of the stored values.
    # These are of the samples before normalising, and the moments of the training split alone.
    extremes: dict[str, Extremes] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def add(self, other: "Measured") -> None:
        self.episodes += other.episodes
        self.warnings += other.warnings
        for name, bounds in other.stored.items():
            self.stored[name] = np.fmax(self.stored.get(name, bounds), bounds)
        for name, found in other.extremes.items():
            self.extremes[name] = self.extremes[name] + found if name in self.extremes else found
        for name, moments in other.moments.items():
            self.moments[name] = self.moments[name] + moments if name in self.moments else moments


def fit_baselines(
    target: Target, episode_slots: Sequence[int], maker: BlockMaker | None = None
) -> dict[str, Baseline]:
    """Returns the baseline of each stream of motion, or none if no episode can be read."""
    dataset, summaries = target.member.dataset, dict[str, list[tuple[int, Floats]]]()
    for slot in episode_slots:
        with suppress(DataError, ConfigError):  # The scan for faults has reported it.
            maker = maker or target.member.maker()
            rows, frames = (
                maker.reader.episode(dataset, slot).rows,
                selected_row_numbers(dataset, slot),
            )
            for name in target.roles:
                found = summarise(trajectory(dataset, name, rows, frames))
                summaries.setdefault(name, []).append(found)
    return {name: fit(found, dataset.bindings[name]) for name, found in summaries.items()}


def measure_episodes(target: Target, episode_slots: Sequence[int]) -> Measured:
    """Measures some episodes. It leaves out those that cannot be read."""
    total, dataset = Measured(), target.member.dataset
    try:
        maker = target.member.maker()
    except ConfigError:  # The dry run has reported it.
        return total
    baselines = target.baselines or fit_baselines(target, episode_slots, maker)
    selection = dataset.selection.subset(np.isin(dataset.selection.episode_slot, episode_slots))
    slots, frames = selection.frame_indices()
    for slot in episode_slots:
        part = slice(*np.searchsorted(slots, [slot, slot + 1]))
        weights = None if selection.weights is None else selection.weights[part]
        with suppress(DataError, ConfigError):
            rows = maker.reader.episode(dataset, slot).rows
            measures, warnings, stored = measure_motion(
                target.member.catalog, target.roles, baselines, slot, rows, frames[part]
            )
            found = Measured([measures], warnings, stored)
            for measured in _measure_samples(target, maker, slot, frames[part], weights):
                found.add(measured)
            total.add(found)
    total.episodes = [np.concatenate(total.episodes)] if total.episodes else []
    return total


def _measure_samples(
    target: Target, maker: BlockMaker, slot: int, frames: Ints, weights: Floats | None
) -> Iterator[Measured]:
    """Yields the extremes and moments of an episode's samples, a chunk at a time."""
    member, dataset = target.member, target.member.dataset
    step = max(1, _CHUNK_BYTES // member.catalog.sample_bytes)
    episode, last = int(dataset.episodes.index[slot]), dataset.episodes.length[slot] - 1
    for start in range(0, len(frames), step):
        chunk, found = frames[start : start + step], Measured()
        columns = maker.make(Samples.of_episode(dataset.number, slot, chunk), Report())
        each = np.ones(len(chunk)) if weights is None else weights[start : start + step]
        for name, values in member.numbers(columns).items():
            offsets = dataset.bindings[name].offsets
            rows = np.clip(chunk[:, None] + (0 if offsets is None else offsets), 0, last).ravel()
            steps = values.reshape(len(rows), -1, values.shape[-1])
            counts: np.ndarray = each.repeat(len(rows) // len(chunk))
            if not (dataset.config.transform or member.catalog.streams[name].config.delta):
                # A row has the same value in every window, so it is measured once.
                rows, first, which = np.unique(rows, return_index=True, return_inverse=True)
                steps, counts = steps[first], np.bincount(which, counts)
            extremes, moments = _summarise_steps(steps, counts, episode, rows)
            found.extremes[name] = extremes
            if not target.is_held_out[slot]:
                found.moments[name] = moments
        yield found


def _summarise_steps(
    steps: np.ndarray, counts: Floats, episode: int, rows: Ints
) -> tuple[Extremes, Moments]:
    """Summarises [steps, any, width] values, given how much each step counts, and its row."""
    flat = steps.reshape(-1, steps.shape[-1]).astype(np.float64)
    is_data = np.isfinite(flat)
    flat[~is_data] = np.nan
    at = np.array([np.where(is_data, x, -np.inf).argmax(axis=0) for x in (-flat, flat)])
    places = np.full(at.shape, episode), rows[at // steps.shape[1]]
    weights = counts.repeat(steps.shape[1])[:, None] * is_data
    return Extremes(np.take_along_axis(flat, at, 0), *places), Moments.of(flat, weights)
