"""Matches a dataset with its saved progress, also if it has grown since.

The mix treats the episodes that were added between two starts of a run as a dataset of their own,
a *part*. So the earlier ones keep their order and their progress, and the later ones start theirs.
"""

import logging
from collections import Counter
from dataclasses import dataclass

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.curation.migration import float32_fingerprint
from ingest.catalog.selection import Selection
from ingest.errors import ConfigError
from ingest.plan.order import Runs
from ingest.plan.state import DatasetState, DataState

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class Part:
    name: str
    dataset: int  # Its number in the config.
    selection: Selection
    state: DatasetState


def parts_of(
    catalog: Catalog, dataset: DatasetEntry, runs: Runs, saved: DataState | None
) -> list[Part]:
    """`runs` is for new parts. One that was saved keeps its own, which decide its frames' order."""
    rules = catalog.config.mixture.rules(dataset.config)
    if dataset.camera_lag:
        rules["camera_lag"] = str(dict(sorted(dataset.camera_lag.items())))
    parts: list[Part] = []
    rest = dataset.selection
    while saved and (known := saved.datasets.get(name := _name(dataset, len(parts)))):
        frames = saved.frames_of(name)
        own, rest = rest.split_after(rest.frames if frames is None else frames)
        has_other_rules = known.rules != rules
        is_same = own.fingerprint(dataset.episodes) == known.fingerprint
        if not (is_same or has_other_rules):
            is_same = float32_fingerprint(catalog, dataset, own) == known.fingerprint
        is_last = _name(dataset, len(parts) + 1) not in saved.datasets
        if not is_same or (is_last and rest.frames and has_other_rules):
            raise _changed(dataset, known.rules, rules, catalog)
        parts.append(Part(name, dataset.number, own, known))
    if parts and rest.frames:
        count = len(rest.episode_slots)
        logger.info("Dataset %r has grown by %d episodes, which join the mix.", dataset.name, count)
    if rest.frames or not parts:
        fingerprint, phase = rest.fingerprint(dataset.episodes), _phase(dataset, runs.gop)
        state = DatasetState(fingerprint=fingerprint, runs=runs, rules=rules, phase=phase)
        parts.append(Part(_name(dataset, len(parts)), dataset.number, rest, state))
    return parts


def _name(dataset: DatasetEntry, number: int) -> str:
    return f"{dataset.name} (added episodes {number})" if number else dataset.name


def _phase(dataset: DatasetEntry, gop: int) -> int:
    """The lag that most cameras have, within a GOP. Runs then share those cameras' GOPs."""
    phases = Counter(dataset.camera_lag.get(key, 0) % gop for key in dataset.episodes.videos)
    return max(sorted(phases), key=phases.__getitem__, default=0)


def _changed(
    dataset: DatasetEntry, then: dict[str, str], now: dict[str, str], catalog: Catalog
) -> ConfigError:
    changes = [
        f"its {rule} was {then.get(rule, 'not set')}, and is now {now.get(rule, 'not set')}"
        for rule in sorted(then.keys() | now.keys())
        if then.get(rule) != now.get(rule)
    ]
    cause = "its selected episodes or their lengths differ"
    if now:
        cause += f", or the values that {' and '.join(now)} go by"
    advice = "To pass over faulty episodes, use mixture.on_error: skip."
    if catalog.config.mixture.validation_fraction and dataset.config.grew_at:
        advice += " If it has only grown, set its grew_at to [the first new episode's number]."
    return ConfigError(
        f"Dataset {dataset.name!r} has changed since the data state was saved: "
        f"{'; '.join(changes) or cause}. Restore it, or give it a new name to start it afresh "
        f"while the others carry on. {'' if changes else advice}".rstrip()
    )
