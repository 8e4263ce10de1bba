"""Refuses statistics that were computed from another dataset, or with other settings.

Each `_changed_*` function returns None, or the words that follow "The statistics were computed".
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ingest.catalog import DatasetEntry
from ingest.config import Config, DatasetConfig
from ingest.config.fields import absolute
from ingest.config.load import RUN_STATS
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, DataError
from ingest.statistics import provenance
from ingest.statistics.norm_stats import StatsFile
from ingest.statistics.provenance import DatasetRecord

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class StatsTarget:
    """A dataset of a config that is about to be normalised."""

    config: Config
    number: int
    name: str
    dataset: DatasetEntry | None  # None when serving, where the dataset need not exist.

    @property
    def settings(self) -> DatasetConfig:
        return self.config.mixture.datasets[self.number]

    @property
    def path(self) -> str:
        return absolute(self.settings.path)

    @property
    def streams(self) -> list[str]:
        """The streams that are normalised, and those that are subtracted from them."""
        streams = self.config.sample.streams or {}
        names = [name for name, stream in streams.items() if stream.normalize]
        names += [reference for name in names if (reference := streams[name].delta)]
        return [name for name in names if self.dataset is None or name in self.dataset.bindings]


def validate_statistics(
    file: StatsFile, target: StatsTarget, *, warn: bool = True
) -> DatasetRecord | None:
    """Returns the record of this dataset, as configured, or raises a `ConfigError` if it has none.

    A dataset that names a file in its `norm_stats` borrows it on purpose, so only the
    windows and deltas have to agree. A file without a record fits anything. Both give None. With
    `warn`, changes that leave the statistics usable are logged.
    """
    if file.record is None:
        return None
    records = file.record.datasets
    same_path = [record for record in records if record.path == target.path]
    if target.settings.norm_stats and not same_path:
        problems = [_changed_window_or_delta(record, target) for record in records]
    else:
        same_name = [record for record in records if record.name == target.name]
        problems = []
        for record in same_path + same_name or records:
            problem = _changed_setting(record, target) or _changed_dataset(record, target)
            if not (problem := problem or _changed_transform(record, target)):
                for change in _tolerated_changes(records, record, target) if warn else ():
                    logger.warning(
                        "Warning: %s when the statistics in %s were computed. Unless a policy "
                        "depends on those, run `ingest stats CONFIG`.",
                        *(change, file.location),
                    )
                return record
            problems.append(problem)
    if not all(problems):
        return None
    remedy = "Run `ingest stats CONFIG` to compute them again"
    if same_path and f"/{RUN_STATS}/" in file.location:  # `ingest stats` never replaces these.
        remedy = "A run keeps its statistics, so undo that change to resume it. For a new run, "
        remedy += "run `ingest stats CONFIG` and choose another train.run_dir"
    elif target.settings.norm_stats:
        remedy = "Remove this dataset's norm_stats, and run `ingest stats CONFIG`"
    elif not same_path:
        remedy += ". To borrow them on purpose, give that file as this dataset's norm_stats"
    raise ConfigError(
        f"Dataset {target.name!r}: the statistics in {file.location} were computed "
        f"{problems[0] if problems else 'from no dataset'}. {remedy}."
    )


def _changed_window_or_delta(record: DatasetRecord, target: StatsTarget) -> str | None:
    for name in target.streams:
        if name not in record.streams:
            continue
        now = provenance.stream_settings(target.config, target.settings, name)
        for setting, old in ({"poses": "none"} | record.streams[name].settings).items():
            if setting != "rescale" and (new := now.get(setting, "none")) != old:
                return f"with {setting}: {old} for {name!r}, which is now {new}"
    return None


def _changed_setting(record: DatasetRecord, target: StatsTarget) -> str | None:
    of = "" if record.path == target.path else f"from {record.path}, "
    if record.transform != target.settings.transform:
        old, now = record.transform or "none", target.settings.transform or "none"
        return f"{of}with the transform {old}, which is now {now}"
    for name in target.streams:
        if name not in record.streams:
            if target.dataset:
                return f"{of}without this dataset's {name!r}"
            continue
        sources = provenance.source_spellings(target.config, target.settings, name, target.dataset)
        recorded = record.streams[name].sources
        if not (set(sources) & set(recorded) or _is_renamed_copy(record, target)):
            return f"{of}with the source {recorded[0]} for {name!r}, which is now {sources[0]}"
        old = record.streams[name].settings.get("rescale", "none")
        settings = provenance.stream_settings(target.config, target.settings, name)
        if old != (now := settings.get("rescale", "none")):
            return f"{of}with rescale: {old} for {name!r}, which is now {now}"
    return _changed_window_or_delta(record, target)


def _is_renamed_copy(record: DatasetRecord, target: StatsTarget) -> bool:
    """Tells whether the recorded values lie under other keys here, as `prepare` converts them."""
    is_comparable = record.path != target.path and record.streams.keys() >= set(target.streams)
    return is_comparable and bool(_has_recorded_values(record, target))


def _changed_transform(record: DatasetRecord, target: StatsTarget) -> str | None:
    made = provenance.transformed_examples(target.config, target.settings, record.layouts)
    streams = target.config.sample.streams or {}
    if made is None or (not made and streams.keys() - record.layouts.keys()):
        return None  # It may have failed for lack of examples of a new stream.
    for name in target.streams:
        if name in record.streams and (recorded := record.streams[name].transformed):
            old, now = np.array(recorded), np.array(made.get(name, ()))
            # Machines round differently, and a value near 0 may have gone through a larger one.
            limit = 1e-4 * np.abs(old).max(0) + 1e-6 * max(np.abs(old).max(), 1)
            if now.shape != old.shape or (np.abs(now - old) > limit).any():
                return f"when the transform {record.transform} gave other values for {name!r}"
    return None


def _changed_dataset(record: DatasetRecord, target: StatsTarget) -> str | None:
    is_same_path = record.path == target.path
    if is_same_path and _is_of_other_entry(record, target):
        return f"from another selection of the frames of {record.path}"
    is_same = _has_recorded_values(record, target)
    if is_same is None:  # No values can be compared, so names are all there is to go by.
        has_same_end = target.path.rstrip("/").endswith(record.path_end)
        is_moved = record.name == target.name and has_same_end and not target.dataset
        is_same = is_same_path or is_moved
    if is_same:
        return None
    if is_same_path:
        return f"from other values than {record.path} holds now"
    return f"from {record.path}, but this dataset is {target.path}"


def _is_of_other_entry(record: DatasetRecord, target: StatsTarget) -> bool:
    """Tells whether unnamed entries of one path have changed places, or one has taken another's.

    An entry that keeps its place may select other frames, as when a run leaves an episode out.
    """
    if record.selection in (None, provenance.selection_digest(target.settings)):
        return False
    entries = [d for d in target.config.mixture.datasets if absolute(d.path) == target.path]
    digests = [provenance.selection_digest(entry) for entry in entries]
    return record.name != target.name or len(entries) < 2 or record.selection in digests


def _has_recorded_values(record: DatasetRecord, target: StatsTarget) -> bool | None:
    """Returns whether a recorded episode has the same values here, or None if none can be read."""
    dataset, names = target.dataset, target.streams
    if dataset is None or not names:
        return None
    numbers, files = dataset.source.original_numbers(), FileCache(target.config.loader)
    matches = None
    for episode in record.streams[names[0]].digests:
        for episode_slot in np.flatnonzero(numbers == episode).tolist():
            try:
                found = provenance.digests(dataset, episode_slot, names, files)
            except DataError:  # Reading that episode will report it, if it is selected.
                continue
            if all(found[name] == record.streams[name].digests.get(episode) for name in names):
                return True
            matches = False
    return matches


def _tolerated_changes(
    records: list[DatasetRecord], record: DatasetRecord, target: StatsTarget
) -> Iterator[str]:
    """Yields the changes that get only a warning, since a run that resumes needs its old scale."""
    config, dataset = target.config, target.dataset
    if dataset and dataset.selection.frames:
        if (now := dataset.training_frames) != record.frames:
            yield f"Dataset {target.name!r} has {now:,} training frames, but had {record.frames:,}"
        elif record.rules != config.mixture.rules(target.settings) and record.path == target.path:
            yield f"Dataset {target.name!r} had another where, frame_weight or drop_idle"
    if dataset and record is records[0] and _have_other_shares(records, config):
        yield "The datasets had other shares"


def _have_other_shares(records: list[DatasetRecord], config: Config) -> bool:
    datasets = dict(zip(config.mixture.names(), config.mixture.datasets, strict=True))
    if len(records) < 2 or any(record.name not in datasets for record in records):
        return False

    def shares(weights: list[float | None]) -> np.ndarray:
        parts = [r.frames if w is None else w for r, w in zip(records, weights, strict=True)]
        return np.array(parts) / (sum(parts) or 1)

    now = shares([provenance.weight_of(config, datasets[record.name]) for record in records])
    return bool(now.any()) and not np.allclose(now, shares([r.weight for r in records]), atol=1e-3)
