"""Matches a dataset with its saved progress, even if it has grown since.

The episodes that were added between two starts of a run form a *cohort*, which is mixed as if it
were a separate dataset. So the earlier episodes keep their order and their progress.
"""

import logging
from collections import Counter
from dataclasses import dataclass

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.selection import Selection
from ingest.errors import ConfigError
from ingest.plan.state import DatasetState, DataState, GopRuns

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class Cohort:
    name: str  # Its key in `DataState.datasets`.
    dataset: int  # The dataset's number in the config.
    selection: Selection
    state: DatasetState


def split_into_cohorts(
    catalog: Catalog, dataset: DatasetEntry, gop_runs: GopRuns, saved: DataState | None
) -> list[Cohort]:
    """Returns a dataset's cohorts, and raises if the frames of a saved one have changed.

    `gop_runs` applies to a new cohort. A saved one keeps its own, which determine its order.
    """
    rules = rules_of(catalog, dataset)
    cohorts, added = match_saved_cohorts(dataset, saved) if saved else ([], dataset.selection)
    for cohort in cohorts:
        if cohort.selection.fingerprint(dataset.episodes) != cohort.state.fingerprint:
            raise _mismatch_error(catalog, dataset, cohort.state.rules, rules)
    if cohorts and added.frames:
        if cohorts[-1].state.rules != rules:  # The new frames may come from a looser rule.
            raise _mismatch_error(catalog, dataset, cohorts[-1].state.rules, rules)
        count = len(added.episode_slots)
        logger.info("Dataset %r has grown by %d episodes, which join the mix.", dataset.name, count)
    if added.frames or not cohorts:
        state = DatasetState(
            fingerprint=added.fingerprint(dataset.episodes),
            gop_runs=gop_runs,
            rules=rules,
            gop_offset=_gop_offset(dataset, gop_runs.gop),
        )
        cohorts.append(Cohort(_cohort_name(dataset, len(cohorts)), dataset.number, added, state))
    return cohorts


def match_saved_cohorts(dataset: DatasetEntry, saved: DataState) -> tuple[list[Cohort], Selection]:
    """Gives each saved cohort as many frames as it had. Returns them, and the frames left over."""
    cohorts: list[Cohort] = []
    rest = dataset.selection
    while (name := _cohort_name(dataset, len(cohorts))) in saved.datasets:
        frames = saved.frames_of(name)
        selection, rest = rest.split_after(rest.frames if frames is None else frames)
        cohorts.append(Cohort(name, dataset.number, selection, saved.datasets[name]))
    return cohorts, rest


def rules_of(catalog: Catalog, dataset: DatasetEntry) -> dict[str, str]:
    """Returns the settings that `DatasetState.rules` records."""
    rules = catalog.config.mixture.rules(dataset.config)
    if dataset.camera_lag:
        rules["camera_lag"] = str(dict(sorted(dataset.camera_lag.items())))
    if any(margins := dataset.window_margins):
        rules["whole_windows"] = f"{margins.first} frames back and {margins.last} ahead"
    return rules


def _cohort_name(dataset: DatasetEntry, number: int) -> str:
    return f"{dataset.name} (added episodes {number})" if number else dataset.name


def _gop_offset(dataset: DatasetEntry, gop: int) -> int:
    """Returns the most common camera lag, modulo the GOP, so that GOP runs suit most cameras."""
    videos = [key for key, camera in dataset.cameras.items() if camera.is_video]
    offsets = Counter(dataset.camera_lag.get(key, 0) % gop for key in videos)
    return max(sorted(offsets), key=offsets.__getitem__, default=0)


def _mismatch_error(
    catalog: Catalog, dataset: DatasetEntry, then: dict[str, str], now: dict[str, str]
) -> ConfigError:
    """Returns the error for a dataset that has changed, given its saved and current rules."""
    changes = [
        f"its {rule} was {then.get(rule, 'not set')}, and is now {now.get(rule, 'not set')}"
        for rule in sorted(then.keys() | now.keys())
        if then.get(rule) != now.get(rule)
    ]
    cause = "its selected episodes or their lengths differ"
    if by_content := catalog.config.mixture.rules(dataset.config):
        cause += f", or the values that {' and '.join(by_content)} go by"
    advice = "To pass over faulty episodes, use mixture.on_error: skip."
    if catalog.config.mixture.validation_fraction and dataset.config.grew_at:
        advice += " If it has only grown, set its grew_at to [the first new episode's number]."
    return ConfigError(
        f"Dataset {dataset.name!r} has changed since the data state was saved: "
        f"{'; '.join(changes) or cause}. Restore it, or give it a new name to start it afresh "
        f"while the others carry on. {'' if changes else advice}".rstrip()
    )
