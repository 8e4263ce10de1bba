"""Puts the mix and the frame order together, from the start or from a saved state."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.errors import ConfigError
from ingest.hashing import Keys, hash64
from ingest.plan import sizes
from ingest.plan.cohorts import Part, parts_of
from ingest.plan.mixer import MixSpec
from ingest.plan.order import FrameOrder, choose_runs
from ingest.plan.ranges import Ranges
from ingest.plan.state import DataState, Digests, HubCommit
from ingest.plan.weighted import WeightedOrder


@dataclass(frozen=True)
class Samples:
    """Samples to make, elementwise."""

    position: Ints
    dataset: Ints
    episode_slot: Ints  # In the dataset's episode table.
    frame: Ints  # In the episode.
    seed: int = 0  # Of the epoch.

    def keys(self) -> Keys:
        """A seed for each sample's random choices, which is the same whenever it is made again."""
        return hash64(self.seed, self.position, self.dataset, self.episode_slot, self.frame)

    def __len__(self) -> int:
        return len(self.position)

    @classmethod
    def of_episode(cls, dataset: int, episode_slot: int, frames: Ints) -> "Samples":
        same = np.zeros_like(frames)
        return cls(frames, same + dataset, same + episode_slot, frames)


class Plan:
    """Which sample stands at each position of one epoch."""

    def __init__(
        self,
        catalog: Catalog,
        gops: Sequence[int],
        saved: DataState | None = None,
        epoch: int = 0,
        statistics: Digests | None = None,
        new_phase: bool = False,
    ) -> None:
        """Plans `epoch` from its start, or the rest of the epoch that was `saved`.

        Args:
            statistics: Digests of what the samples are normalised with, for the data state.
            new_phase: Numbers the remaining samples anew, even if the mix has not changed.
        """
        epoch = saved.epoch if saved else epoch
        seed = epoch_seed(catalog, epoch)
        parts = _parts(catalog, gops, saved, seed)
        state = _start(catalog, parts, saved, epoch, new_phase)
        kept = _kept_statistics(saved.statistics if saved else {}, statistics or {})
        self.state = state = state.model_copy(update={"statistics": kept})
        self._mixer = state.mixer()
        self._done = Ranges(state.done)
        self._dataset_of_part = np.array([part.dataset for part in parts])
        self._order = FrameOrder(
            state.names,
            [part.selection for part in parts],
            [part.state.runs for part in parts],
            seed,
            [part.state.phase for part in parts],
        )
        self._weighted = {
            number: WeightedOrder(
                part.name, part.selection, part.state.runs, part.state.phase, seed
            )
            for number, part in enumerate(parts)
            if part.selection.is_weighted and catalog.follows_frame_weights
        }
        self._first_index = np.append(0, np.cumsum(state.mix.frames))
        self.frames = int(self._first_index[-1])
        self.total = self._mixer.total  # None when endless.
        self.grid_size = self._mixer.group_size if state.mix.depth > 1 else 1

    def samples(self, start: int, stop: int) -> Samples:
        """The phase's positions start..stop-1, less those that were delivered before."""
        offsets = np.arange(start, stop if self.total is None else min(stop, self.total))
        return self.at(offsets[~self._done.contains(offsets)])

    def at(self, offsets: Ints) -> Samples:
        """The samples at these ascending positions, which count from the start of the phase."""
        part, draw = self._mixer.draws(offsets)
        find = self._order.shuffled if self.state.mix.shuffle else self._order.stored
        episode_slot, frame = find(part, draw)
        for number in self._weighted.keys() & np.unique(part).tolist() if self._weighted else ():
            own = part == number
            frames = self._weighted[number].frames(draw[own])
            episode_slot[own], frame[own] = self._order.stored(part[own], frames)
        position, dataset = offsets + self.state.first_position, self._dataset_of_part[part]
        return Samples(position, dataset, episode_slot, frame, self.state.mix.seed)

    def without(self, done: Ranges) -> "Plan":
        """The same plan and state, in which `samples` also leaves out these positions."""
        plan = copy.copy(self)
        plan._done = self._done | done
        return plan

    def indexed(self, start: int, indices: Ints, seed: int = 0) -> Samples:
        """A sampler's indices, which count the selected frames of all datasets in config order."""
        part = np.searchsorted(self._first_index, indices, "right") - 1
        found = self._order.stored(part, indices - self._first_index[part])
        return Samples(start + np.arange(len(indices)), self._dataset_of_part[part], *found, seed)


def epoch_seed(catalog: Catalog, epoch: int) -> int:
    seed = catalog.config.loader.seed
    return int(hash64(seed, epoch)[0] >> np.uint64(1)) if epoch else seed


def _parts(catalog: Catalog, gops: Sequence[int], saved: DataState | None, seed: int) -> list[Part]:
    loader = catalog.config.loader
    if saved and (saved.mix.seed, saved.mix.shuffle) != (seed, loader.shuffle):
        # A later epoch's seed is derived from the setting, and does not tell what that was.
        seed_then = "another loader.seed" if saved.epoch else f"loader.seed: {saved.mix.seed}"
        shuffle_then = f"loader.shuffle: {str(saved.mix.shuffle).lower()}"
        raise ConfigError(
            f"The saved data state has {shuffle_then if saved.mix.seed == seed else seed_then}. "
            "Set it back to resume, or start a new run."
        )
    parts, longest = [], sizes.longest_run(catalog)
    for dataset, gop in zip(catalog.datasets, gops, strict=True):
        runs = choose_runs(gop, loader.run_length if loader.shuffle else 1, longest)
        parts += parts_of(catalog, dataset, runs, saved)
    return parts


def _start(
    catalog: Catalog, parts: list[Part], saved: DataState | None, epoch: int, new_phase: bool
) -> DataState:
    loader, datasets = catalog.config.loader, {part.name: part.state for part in parts}
    depth = max(state.runs.length for state in datasets.values())
    frames = tuple(part.selection.frames for part in parts)
    weights = _whole_numbers(_weights(catalog, parts))
    if loader.passes:
        weights = tuple(n if weight else 0 for n, weight in zip(frames, weights, strict=True))
    spec = MixSpec(
        frames=frames,
        weights=weights,
        passes=loader.passes,
        shuffle=loader.shuffle,
        seed=epoch_seed(catalog, epoch),
        lanes=sizes.lanes(catalog, depth),
        depth=depth,
    )
    names = list(datasets)
    commits = {
        dataset.name: HubCommit(path=dataset.store.location, commit=dataset.store.commit)
        for dataset in catalog.datasets
        if dataset.store.commit
    }
    grew_at = {
        dataset.name: sorted({*dataset.config.grew_at, int(dataset.episodes.index[-1]) + 1})
        for dataset in catalog.datasets
        if dataset.config.grew_at and len(dataset.episodes.index)
    }
    if saved is None:
        return DataState(
            datasets=datasets, names=names, mix=spec, epoch=epoch, commits=commits, grew_at=grew_at
        )
    commits, grew_at = saved.commits | commits, saved.grew_at | grew_at
    if (saved.names, saved.mix) == (names, spec) and not new_phase:
        return saved.model_copy(update={"commits": commits, "grew_at": grew_at})
    return DataState(
        datasets=datasets | saved.folded(),
        names=names,
        mix=spec,
        epoch=epoch,
        first_position=saved.first_position + Ranges(saved.done).end,
        commits=commits,
        grew_at=grew_at,
    )


def _kept_statistics(saved: Digests, now: Digests) -> Digests:
    """Refuses statistics other than the saved ones, on whose scale the policy was trained."""
    for dataset, streams in now.items():
        for stream, digest in streams.items():
            if saved.get(dataset, {}).get(stream, digest) != digest:
                raise ConfigError(
                    f"Dataset {dataset!r}: {stream!r} is normalised otherwise than when the data "
                    "state was saved, and the policy depends on the old scale. Restore its "
                    "normalize setting and its statistics; ingest.copy_statistics keeps them with "
                    "a run. To change the scale on purpose, delete 'statistics' from the state."
                )
    return saved | now


def _weights(catalog: Catalog, parts: list[Part]) -> list[float]:
    """A dataset's weight is divided among its parts as its frames' weights are."""
    of_datasets, weights = catalog.weights, []
    for part in parts:
        own, whole = part.selection, catalog.datasets[part.dataset].selection
        if own.frames == whole.frames:
            share = 1.0
        elif catalog.follows_frame_weights:
            share = own.total_weight / whole.total_weight
        else:
            share = own.frames / whole.frames
        weights.append(of_datasets[part.dataset] * share)
    return weights


def _whole_numbers(given: list[float]) -> tuple[int, ...]:
    if not (largest := max(given)):
        raise ConfigError("Every dataset that has frames has weight 0. Raise one's weight.")
    return tuple(round(weight / largest * 2**48) for weight in given)
