"""Matches a dataset with its saved progress, though it may have grown or select other frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.selection import Selection
from ingest.datasets.sync import SyncedSource
from ingest.errors import ConfigError
from ingest.plan import migration, records
from ingest.plan.cohorts import Cohort, are_as_saved, new_cohort, split_as_saved, split_by_episode
from ingest.plan.frame_sets import frame_set
from ingest.plan.state import DataState, GopRuns, SelectionRecord


@dataclass(frozen=True)
class Earlier:
    """A dataset as it was when a state was saved."""

    record: SelectionRecord
    selection: Selection  # It lacks the weights if those can no longer be computed.
    cohorts: list[Cohort]


@dataclass(frozen=True)
class Match:
    """A dataset's cohorts now. Their states' progress is still as it was saved."""

    cohorts: list[Cohort]
    added_episodes: int = 0
    record: SelectionRecord | None = None  # What selected the frames of `before`.
    before: dict[str, Cohort] = field(default_factory=dict)  # Those whose order has changed.


def match(
    catalog: Catalog, dataset: DatasetEntry, gop_runs: GopRuns, saved: DataState | None
) -> Match:
    """Returns a dataset's cohorts, and raises if its files or its split have changed.

    `gop_runs` applies to a new cohort. A saved one keeps its own, which determine its order.
    """
    record = saved.selections.get(dataset.name) if saved else None
    if record and catalog.split != "all":
        records.require_same_sides(record, dataset)
    if saved is None or dataset.name not in saved.datasets:
        return Match([new_cohort(dataset, 0, dataset.selection, gop_runs)])
    cohorts, added = split_as_saved(dataset, dataset.selection, saved)
    is_growth = not added.frames or not split_by_episode(dataset, added, cohorts[-1:])[0][0].frames
    if record is None:  # Then even frames of the last saved episode may form a new cohort.
        is_growth |= cohorts[-1].state.rules == migration.rules_of(catalog, dataset)
    before = {}
    if not (is_growth and are_as_saved(dataset, cohorts)):
        earlier = earlier_frames(catalog, dataset, saved)
        parts, added = split_by_episode(dataset, dataset.selection, earlier.cohorts)
        record, cohorts = earlier.record, []
        for old, selection in zip(earlier.cohorts, parts, strict=True):
            state = old.state.model_copy(
                update={"fingerprint": selection.fingerprint(dataset.episodes)}
            )
            cohorts.append(replace(old, selection=selection, state=state))
            if _has_other_order(catalog, old, cohorts[-1]):
                before[old.name] = old
    if added.frames:
        cohorts.append(new_cohort(dataset, len(cohorts), added, gop_runs))
    return Match(cohorts, len(added.episode_slots), record, before)


def earlier_frames(catalog: Catalog, dataset: DatasetEntry, saved: DataState) -> Earlier:
    """Selects the frames that a dataset had when the state was saved, or raises if it cannot."""
    known = saved.selections.get(dataset.name)
    rules = known.rules if known else saved.datasets[dataset.name].rules
    guesses: Iterable[SelectionRecord] = (
        [known] if known else migration.possible_records(catalog, dataset, rules)
    )
    for record in guesses:
        may_reweigh = record.inputs != records.inputs_digest(catalog, dataset)
        frames_only = None
        for selection in records.possible_selections(catalog, dataset, record):
            plain = selection.without_weights()
            for each in (selection, plain) if may_reweigh else (selection,):
                cohorts, rest = split_as_saved(dataset, each, saved)
                if not (known and rest.frames) and are_as_saved(dataset, cohorts):
                    return Earlier(record, each, cohorts)
            is_lost = may_reweigh or selection.weights is None
            if is_lost and plain.fingerprint(dataset.episodes) == record.unweighted:
                frames_only = Earlier(record, plain, split_as_saved(dataset, plain, saved)[0])
        if frames_only:
            return frames_only
    raise _mismatch_error(catalog, dataset, known)


def saved_selection(catalog: Catalog, dataset: DatasetEntry, saved: DataState) -> Selection:
    """Returns the frames and weights that a dataset of the saved phase had, or raises."""
    cohorts, _ = split_as_saved(dataset, selection := dataset.selection, saved)
    if not are_as_saved(dataset, cohorts):
        earlier = earlier_frames(catalog, dataset, saved)
        cohorts, selection = earlier.cohorts, earlier.selection
        if catalog.follows_frame_weights and not are_as_saved(dataset, cohorts):
            raise ConfigError(
                f"Dataset {dataset.name!r} has other frame weights than when the data state was "
                "saved, so its samples cannot be found again. Restore its side tables."
            )
    return (
        selection.split_after(sum(c.selection.frames for c in cohorts))[0] if cohorts else selection
    )


def _has_other_order(catalog: Catalog, before: Cohort, after: Cohort) -> bool:
    if len(frame_set(before.selection) ^ frame_set(after.selection)):
        return True
    return catalog.follows_frame_weights and before.state.fingerprint != after.state.fingerprint


def _mismatch_error(
    catalog: Catalog, dataset: DatasetEntry, record: SelectionRecord | None
) -> ConfigError:
    cause, advice = "its episodes or their lengths differ", ""
    if dataset.episodes.identities is not None:
        cause += ", or files were renamed, or added before others in their order"
    if isinstance(dataset.source, SyncedSource):
        advice = " A bag's rows also depend on its fps, max_age_s and format_args. Set those back."
    inputs = records.inputs_digest(catalog, dataset)
    if rules := record.rules if record else catalog.config.mixture.rules(dataset.config):
        cause += f", or the values that {' and '.join(rules)} go by"
    if record is None:
        advice += (
            " If only its settings have changed, resume with the old ones until the next "
            "checkpoint: this state is of an earlier release, which did not record them."
        )
        if catalog.config.mixture.validation_fraction and dataset.config.grew_at:
            advice += " If it has only grown, set its grew_at to [the first new episode's number]."
    elif record.frames is None and record.inputs not in ("", inputs):
        return ConfigError(
            f"Dataset {dataset.name!r} has changed since the data state was saved: its side tables "
            "or frame_ranges differ, and the frames that they selected were too many for the state "
            "to list. Restore them, and make the change with where and an additional table."
        )
    return ConfigError(
        f"Dataset {dataset.name!r} has changed since the data state was saved: {cause}. Restore "
        "its files, and leave episodes out with exclude_episodes. Or give it a new name to start "
        f"it afresh while the others carry on.{advice}"
    )
