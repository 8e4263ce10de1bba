"""Combines the mixer and the frame order into a plan, from the start or from a saved state."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog
from ingest.catalog.parallel import for_each_dataset
from ingest.errors import ConfigError
from ingest.hashing import Keys, hash64
from ingest.plan import migration, sizes
from ingest.plan.changes import Changes
from ingest.plan.cohorts import Cohort
from ingest.plan.deal import Deal, Numbering
from ingest.plan.division import divide
from ingest.plan.frame_sets import place
from ingest.plan.layout import Layout, Ranks, choose_layout
from ingest.plan.matching import Match, match
from ingest.plan.mixer import MixSpec
from ingest.plan.notice import describe_changes, describe_shards
from ingest.plan.order import FrameOrder
from ingest.plan.placement import Holding, holding
from ingest.plan.ranges import Ranges
from ingest.plan.records import record_selections
from ingest.plan.remainder import Remainder
from ingest.plan.state import VERSION, DataState, Digests, HubCommit, SelectionRecord
from ingest.plan.weighted import WeightedOrder


@dataclass(frozen=True)
class Samples:
    """The samples to make. Each array has one entry per sample."""

    position: Ints
    dataset: Ints
    episode_slot: Ints  # An index into the dataset's episode table.
    frame: Ints  # Counts from the episode's start.
    seed: int = 0  # The epoch's seed.

    def keys(self) -> Keys:
        """Returns a seed for each sample's random choices, the same whenever it is made again."""
        return hash64(self.seed, self.position, self.dataset, self.episode_slot, self.frame)

    def __len__(self) -> int:
        return len(self.position)

    @classmethod
    def of_episode(cls, dataset: int, episode_slot: int, frames: Ints) -> "Samples":
        """Returns these frames of one episode. Each one's position is its frame number."""
        same = np.zeros_like(frames)
        return cls(frames, same + dataset, same + episode_slot, frames)


class Plan:
    """Maps the positions of one epoch to samples."""

    def __init__(
        self,
        catalog: Catalog,
        gops: Sequence[int],
        saved: DataState | None = None,
        epoch: int = 0,
        statistics: Digests | None = None,
        new_phase: bool = False,
        selections: dict[str, SelectionRecord] | None = None,
        like: DataState | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """Plans `epoch` from its start, or the rest of the epoch that was `saved`.

        Args:
            gops: For each dataset, how many consecutive frames are cheap to read together.
            statistics: Digests of the normalisation statistics, for the data state.
            new_phase: Renumbers the remaining samples, even if the mixture has not changed.
            selections: Those of another state that was planned from this catalog.
            like: A state of an earlier epoch, whose shards and ranks are kept.
            ranks: Those who will read it. None keeps those of `saved` or `like`.
        """
        if saved:
            epoch, saved = saved.epoch, migration.upgrade_fingerprints(catalog, saved)
        seed = epoch_seed(catalog, epoch)
        matches = _match_datasets(catalog, gops, saved, seed)
        self._depth = max(c.state.gop_runs.length for found in matches for c in found.cohorts)
        self._layout = layout = choose_layout(catalog, self._depth, saved or like, ranks)
        self.shards = layout.shards or 1
        if self.shards > 1:
            matches = divide(catalog, matches, self.shards, layout.depth)
        cohorts = [cohort for found in matches for cohort in found.cohorts]
        selections = selections or record_selections(catalog, saved.selections if saved else {})
        state = _fresh_state(catalog, cohorts, layout, epoch, statistics or {}, selections)
        self._remainders: dict[int, list[Remainder]] = {}
        if saved:
            state, self._remainders = _resume(catalog, matches, state, saved, new_phase)
        self._mixer = state.mixer()
        self.total = self._mixer.total  # None when endless.
        self.grid_size = self._mixer.grid_size if state.mix.depth > 1 else 1
        if ranks or not state.deal:  # A state of only some ranks needs its saved blocks.
            state = state.with_deal(self._deal(catalog, layout))
        self.state, self.numbering = state, Numbering(state.deal, self.total)
        notices = describe_changes(catalog, matches, selections), describe_shards(catalog, state)
        self.notice = "\n".join(filter(None, notices)) or None  # For the user.
        self._done = Ranges(state.done)
        self._dataset_of_cohort = np.array([cohort.dataset for cohort in cohorts])
        self._order = FrameOrder(cohorts, seed)
        self._weighted = {
            number: WeightedOrder(cohort, seed)
            for number, cohort in enumerate(cohorts)
            if cohort.selection.is_weighted and catalog.follows_frame_weights
        }
        self._first_index = np.append(0, np.cumsum(state.mix.frames))
        self.frames = int(self._first_index[-1])

    def samples(self, start: int, stop: int) -> Samples:
        """Returns the samples at the dealt positions start..stop-1, less those delivered."""
        dealt = np.arange(start, stop if self.total is None else min(stop, self.total))
        return self.at(np.sort(self.numbering.positions(dealt[~self._done.contains(dealt)])))

    def suits(self, catalog: Catalog, saved: DataState | None, ranks: Ranks) -> bool:
        """Tells whether planning `saved` for these ranks would give this very plan."""
        layout = choose_layout(catalog, self._depth, saved, ranks)
        return (layout, self._deal(catalog, layout)) == (self._layout, self.state.deal)

    def holding(self, ranks: Sequence[int]) -> Holding:
        """Returns the parts of the frames that these ranks get."""
        deal = self.state.deal
        return holding(deal.columns, ranks, self.shards) if deal else ((0.0, 1.0, 1.0),)

    def at(self, offsets: Ints) -> Samples:
        """Returns the samples at these ascending positions, counted from the phase's start."""
        cohort, draw = self._mixer.draws(offsets)
        find = self._order.shuffled if self.state.mix.shuffle else self._order.stored
        episode_slot, frame = find(cohort, draw)
        for number in self._weighted.keys() & np.unique(cohort).tolist() if self._weighted else ():
            is_weighted = cohort == number
            frames = self._weighted[number].frames(draw[is_weighted])
            episode_slot[is_weighted], frame[is_weighted] = self._order.stored(
                cohort[is_weighted], frames
            )
        for number in self._remainders.keys() & set(cohort.tolist()) if self._remainders else ():
            for rest in self._remainders[number]:
                is_in = (cohort == number) & (rest.start <= draw) & (draw < rest.stop)
                if is_in.any():
                    episode_slot[is_in], frame[is_in] = place(rest.frames(draw[is_in]))
        position, dataset = offsets + self.state.first_position, self._dataset_of_cohort[cohort]
        return Samples(position, dataset, episode_slot, frame, self.state.mix.seed)

    def without(self, done: Ranges) -> "Plan":
        """Returns a plan with the same state, whose `samples` also skips these positions."""
        plan: Plan = copy.copy(self)
        plan._done = self._done | done
        return plan

    def indexed(self, start: int, indices: Ints, seed: int = 0) -> Samples:
        """Returns the samples of a sampler's indices, at the positions from `start` on.

        An index counts the selected frames of all datasets, in the config's order.
        """
        cohort = np.searchsorted(self._first_index, indices, "right") - 1
        found = self._order.stored(cohort, indices - self._first_index[cohort])
        return Samples(
            start + np.arange(len(indices)), self._dataset_of_cohort[cohort], *found, seed
        )

    def _deal(self, catalog: Catalog, layout: Layout) -> Deal | None:
        if not layout.owned:
            return None
        ranks = len(layout.owned)
        size = sizes.block_size(catalog, max(1, self.grid_size // ranks), self.total, ranks)
        return Deal(size, layout.owned)


def epoch_seed(catalog: Catalog, epoch: int) -> int:
    """Returns an epoch's seed. Epoch 0 uses `loader.seed` itself."""
    seed = catalog.config.loader.seed
    return int(hash64(seed, epoch)[0] >> np.uint64(1)) if epoch else seed


def _match_datasets(
    catalog: Catalog, gops: Sequence[int], saved: DataState | None, seed: int
) -> list[Match]:
    """Returns each dataset's cohorts, and raises if the saved state has another order."""
    loader, runs = catalog.config.loader, list(sizes.gop_runs(catalog, gops))
    if saved is None:
        return [match(catalog, *each, None) for each in zip(catalog.datasets, runs, strict=True)]
    if (saved.mix.seed, saved.mix.shuffle) != (seed, loader.shuffle):
        # A later epoch's seed is a hash of the setting, so the old setting cannot be shown.
        seed_then = "another loader.seed" if saved.epoch else f"loader.seed: {saved.mix.seed}"
        shuffle_then = f"loader.shuffle: {str(saved.mix.shuffle).lower()}"
        raise ConfigError(
            f"The saved data state has {shuffle_then if saved.mix.seed == seed else seed_then}. "
            "Set it back to resume, or start a new run."
        )
    return for_each_dataset(
        catalog.config, lambda n: match(catalog, catalog.datasets[n], runs[n], saved)
    )


def _fresh_state(
    catalog: Catalog,
    cohorts: list[Cohort],
    layout: Layout,
    epoch: int,
    statistics: Digests,
    selections: dict[str, SelectionRecord],
) -> DataState:
    """Returns the state of an epoch in which nothing has been delivered."""
    loader, datasets = catalog.config.loader, {cohort.name: cohort.state for cohort in cohorts}
    frames = tuple(cohort.selection.frames for cohort in cohorts)
    weights = _cohort_weights(catalog, cohorts)
    if loader.passes:
        weights = tuple(n if weight else 0 for n, weight in zip(frames, weights, strict=True))
    spec = MixSpec(
        frames=frames,
        weights=weights,
        passes=loader.passes,
        shuffle=loader.shuffle,
        seed=epoch_seed(catalog, epoch),
        lanes=layout.lanes,
        depth=layout.depth,
        shards=layout.shards,
        columns=layout.columns,
    )
    commits = {
        dataset.name: HubCommit(path=dataset.store.location, commit=dataset.store.commit)
        for dataset in catalog.datasets
        if dataset.store.commit
    }
    return DataState(
        version=VERSION,
        selections=selections,
        datasets=datasets,
        names=list(datasets),
        mix=spec,
        epoch=epoch,
        commits=commits,
        statistics=statistics,
        grew_at=migration.split_to_save(catalog),
    )


def _resume(
    catalog: Catalog, matches: list[Match], fresh: DataState, saved: DataState, new_phase: bool
) -> tuple[DataState, dict[int, list[Remainder]]]:
    """Continues the saved phase if the mixture is unchanged, and otherwise starts a new one.

    Returns the state, and by cohort the remainders of the passes in which its frames have changed.
    """
    mix = replace(fresh.mix, changes=saved.mix.changes + any(found.before for found in matches))
    is_same_phase = (saved.names, saved.mix) == (fresh.names, mix) and not new_phase
    has_changes = any(state.changes for state in fresh.datasets.values())
    ended = saved.end_phase() if has_changes or not is_same_phase else saved.datasets
    changes, remainders = Changes(catalog, mix.seed), {}
    followed_weights = saved.mix.passes is None and mix.shuffle and catalog.split != "validation"

    def with_progress(cohort: Cohort) -> Cohort:
        consumed = ended.get(cohort.name, cohort.state).consumed
        return replace(cohort, state=cohort.state.model_copy(update={"consumed": consumed}))

    datasets = dict(saved.datasets if is_same_phase else ended)
    for number, (found, cohort) in enumerate((m, c) for m in matches for c in m.cohorts):
        if before := found.before.get(cohort.name):
            assert found.record is not None
            unweighted = before.selection.without_weights()
            episodes = catalog.datasets[cohort.dataset].episodes
            has_weights = unweighted.fingerprint(episodes) != before.state.fingerprint
            cohort, remainders[number] = changes.carry_over(
                with_progress(before), followed_weights and has_weights, found.record, cohort
            )
        else:
            if cohort.state.changes:
                remainders[number] = changes.remainders(with_progress(cohort))
            if not is_same_phase:  # Within a phase, ranks with unlike progress must agree.
                cohort = changes.without_finished(with_progress(cohort))
        datasets[cohort.name] = cohort.state.model_copy(update={"rules": {}, "frames": None})
    update = {
        "datasets": datasets,
        "mix": mix,
        "first_position": saved.first_position
        + (0 if is_same_phase else saved.done_positions().end),
        "done": saved.done if is_same_phase else [],
        "deal": saved.deal if is_same_phase else None,
        "commits": saved.commits | fresh.commits,
        "grew_at": saved.grew_at | fresh.grew_at,
        "statistics": _merge_statistics(saved.statistics, fresh.statistics),
    }
    return fresh.model_copy(update=update), {n: rest for n, rest in remainders.items() if rest}


def _merge_statistics(saved: Digests, now: Digests) -> Digests:
    """Merges the digests, and raises if any statistics differ from the saved ones."""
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


def _cohort_weights(catalog: Catalog, cohorts: list[Cohort]) -> tuple[int, ...]:
    """Divides each dataset's weight among its cohorts, in proportion to their frames' weights.

    The results are scaled to integers, with which the mixer computes exactly.
    """
    dataset_weights, weights = catalog.weights, []
    for cohort in cohorts:
        selection, whole = cohort.selection, catalog.datasets[cohort.dataset].selection
        if selection.frames == whole.frames:
            fraction = 1.0
        elif catalog.follows_frame_weights:
            fraction = selection.total_weight / whole.total_weight
        else:
            fraction = selection.frames / whole.frames
        weights.append(dataset_weights[cohort.dataset] * fraction)
    if not (largest := max(weights)):
        raise ConfigError("Every dataset that has frames has weight 0. Raise one's weight.")
    return tuple(round(weight / largest * 2**48) for weight in weights)
