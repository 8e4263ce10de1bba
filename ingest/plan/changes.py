"""Carries a cohort's progress over a change of its frames or weights.

Passes that are complete stay so, and those not yet begun take the new frames' order. Each pass that
is under way is finished by a `Remainder`. That can be as large as the dataset's list of frames, so
the data state keeps only the `Change`s, from which each start of the run builds it again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ingest.catalog import Catalog
from ingest.errors import ConfigError
from ingest.plan.cohorts import Cohort
from ingest.plan.frame_sets import as_selection, frame_set, pack_frames, unpack_frames, weights_of
from ingest.plan.ranges import Ranges, as_pairs
from ingest.plan.records import possible_selections
from ingest.plan.remainder import Remainder, UnfinishedPass, pass_size
from ingest.plan.state import Change, DatasetState, SelectionRecord

_DIFFERENCE_BYTES = 64 << 10  # For all datasets in one change, unless their records are larger.
_MAX_WEIGHTED_CHANGES = 16  # In one cycle. Each start evaluates the rules of all of them.


class Changes:
    """Records and replays the changes of a catalog's cohorts."""

    def __init__(self, catalog: Catalog, seed: int) -> None:
        self._catalog, self._seed = catalog, seed

    def is_weighted(self, cohort: Cohort) -> bool:
        return self._catalog.follows_frame_weights and cohort.selection.is_weighted

    def without_finished(self, cohort: Cohort) -> Cohort:
        """Forgets the changes whose passes are over, by the cohort's consumed draws."""
        changes = cohort.state.changes
        if not changes:
            return cohort
        passes = self._unfinished(cohort, Ranges(cohort.state.consumed), self.is_weighted(cohort))
        return _with_state(cohort, changes=_needed(changes, passes))

    def carry_over(
        self, before: Cohort, was_weighted: bool, record: SelectionRecord, after: Cohort
    ) -> tuple[Cohort, list[Remainder]]:
        """Returns `after` with the progress of `before`, and the remainders of its passes.

        `record` is what selected the frames of `before`. They lack weights if those are lost.
        """
        is_weighted, consumed = self.is_weighted(after), Ranges(before.state.consumed)
        old, new = _draws_per_pass(before, was_weighted), _draws_per_pass(after, is_weighted)
        unfinished = self._unfinished(before, consumed, was_weighted)
        changes = _needed(before.state.changes, unfinished)
        passes = _begun(consumed, old, unfinished)
        can_carry = not (is_weighted or was_weighted) or (
            is_weighted == was_weighted
            and len(changes) < _MAX_WEIGHTED_CHANGES
            and keeps_weights(before, after)
        )
        if passes and can_carry:
            selection = before.selection if is_weighted else before.selection.without_weights()
            change = Change(
                before=record if is_weighted else self._shorter(before, after, record),
                fingerprint=selection.fingerprint(self._catalog.datasets[after.dataset].episodes),
                consumed=as_pairs(consumed),
                passes=sorted(passes),
                is_endless=self._catalog.config.loader.passes is None,
                is_weighted=is_weighted,
            )
            after = _with_state(after, changes=[*changes, change])
            if remainders := self._replay(after, passes, before):
                starts, stops = consumed.pairs.T
                complete = Ranges(np.stack([-(-starts // old), stops // old], axis=1))
                begun = complete | Ranges.of(change.passes)
                # Without frames, the one draw that stands for a pass is still to come.
                rest = [(r.start - (not after.selection.frames), r.stop) for r in remainders]
                consumed = Ranges(begun.pairs * new) - Ranges(rest)
                return _with_state(after, consumed=as_pairs(consumed)), remainders
        # Other weights are to apply at once, so only the number of passes carries over.
        scaled = consumed if old == new else Ranges([0, len(consumed) * new // old])
        return _with_state(after, consumed=as_pairs(scaled), changes=[]), []

    def remainders(self, cohort: Cohort) -> list[Remainder]:
        """Returns the remainders of the passes that are not over, by the consumed draws."""
        passes = self._unfinished(cohort, Ranges(cohort.state.consumed), self.is_weighted(cohort))
        return self._replay(cohort, passes) or []

    def _unfinished(self, cohort: Cohort, consumed: Ranges, is_weighted: bool) -> set[int]:
        """Returns the passes of the last change that have draws left, or that none has followed."""
        changes, size = cohort.state.changes, _draws_per_pass(cohort, is_weighted)
        if not changes or changes[-1].is_weighted != is_weighted:
            return set()
        return {
            number
            for number in changes[-1].passes
            if consumed.end <= (number + 1) * size
            or not consumed.covers(number * size, (number + 1) * size)
        }

    def _shorter(
        self, before: Cohort, after: Cohort, record: SelectionRecord
    ) -> str | SelectionRecord:
        """Returns `Change.before`. The difference is preferred, as it needs no rule evaluated."""
        room = max(_DIFFERENCE_BYTES // len(self._catalog.datasets), len(record.model_dump_json()))
        difference = frame_set(before.selection) ^ frame_set(after.selection)
        episodes = self._catalog.datasets[after.dataset].episodes
        packed = pack_frames(difference, episodes, uses_lengths=False)
        return packed if len(packed) <= room else record

    def _replay(
        self, cohort: Cohort, passes: set[int], last: Cohort | None = None
    ) -> list[Remainder] | None:
        """Follows these passes through the cohort's changes. Returns None if old weights are lost.

        `last` is the cohort before the last change, if the caller has it.
        """
        changes = _needed(cohort.state.changes, passes)
        versions = [cohort, last] if last else [cohort]
        for change in changes[::-1][len(versions) - 1 :]:
            if (earlier := self._undo(change, versions[-1])) is None:
                return None
            versions.append(earlier)
        versions.reverse()
        shuffle, followed = self._catalog.config.loader.shuffle, {}
        for change, before, after in zip(changes, versions, versions[1:], strict=False):
            for number in passes.intersection(change.passes):
                if number not in followed:
                    followed[number] = UnfinishedPass(
                        before, number, self._seed, shuffle, change.is_weighted
                    )
                followed[number].deliver(Ranges(change.consumed))
                followed[number].change(after, change.is_endless)
        return [each.remainder() for each in followed.values()]

    def _undo(self, change: Change, after: Cohort) -> Cohort | None:
        """Returns the cohort as it was before a change, or None if its weights are lost."""
        dataset = self._catalog.datasets[after.dataset]
        if isinstance(change.before, str):
            if (difference := unpack_frames(change.before, dataset.episodes)) is not None:
                return replace(
                    after, selection=as_selection(frame_set(after.selection) ^ difference)
                )
        else:
            for selection in possible_selections(self._catalog, dataset, change.before):
                numbers = dataset.episodes.index[selection.episode_slot]
                own = selection.subset(
                    (after.start <= numbers) & (numbers < (after.state.end or 0))
                )
                own = own if change.is_weighted else own.without_weights()
                if own.fingerprint(dataset.episodes) == change.fingerprint:
                    return replace(after, selection=own)
        if change.is_weighted:
            return None
        raise ConfigError(
            f"Dataset {dataset.name!r} has changed since the data state was saved: it is still in "
            "a pass that began with other frames, and their episodes or side tables are gone or "
            "differ. Restore those until the pass is over, or give it a new name to start it "
            "afresh while the others carry on."
        )


def _draws_per_pass(cohort: Cohort, is_weighted: bool) -> int:
    """Returns `pass_size`, but 1 for a cohort without frames, so that its passes still count."""
    return max(pass_size(cohort, is_weighted), 1)


def _begun(consumed: Ranges, size: int, unfinished: set[int]) -> set[int]:
    """Returns the passes that are under way. The latest counts if complete, as frames may join."""
    edges = consumed.pairs.ravel()
    passes = unfinished | set((edges[edges % size > 0] // size).tolist())
    latest = (consumed.end - 1) // size
    return passes | {latest} if latest > max(passes, default=-1) else passes


def _needed(changes: Sequence[Change], passes: set[int]) -> list[Change]:
    """Returns the changes that took place during these passes."""
    return [change for change in changes if passes.intersection(change.passes)]


def keeps_weights(before: Cohort, after: Cohort) -> bool:
    """Tells whether frames have only left, and the others' weights keep their proportions."""
    then, now = weights_of(before.selection, frame_set(after.selection)), after.selection.weights
    if then is None or now is None:
        return False
    return bool(np.allclose(then / then.max(), now / now.max(), rtol=1e-9, atol=0))


def _with_state(cohort: Cohort, **changes: object) -> Cohort:
    state: DatasetState = cohort.state.model_copy(update=changes)
    return replace(cohort, state=state)
