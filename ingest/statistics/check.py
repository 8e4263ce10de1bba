"""Refuses statistics that were computed from another dataset, or with other settings."""

import logging
from dataclasses import dataclass

import numpy as np

from ingest.catalog import DatasetEntry
from ingest.config import Config, DatasetConfig
from ingest.config.fields import absolute
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, DataError
from ingest.statistics import provenance
from ingest.statistics.norm_stats import StatsFile
from ingest.statistics.provenance import DatasetRecord

logger = logging.getLogger("ingest")


@dataclass(frozen=True)
class StatsUser:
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


def require_fitting(file: StatsFile, user: StatsUser) -> DatasetRecord | None:
    """Returns the record of this dataset, as configured, or raises a `ConfigError` if it has none.

    A dataset that names a file in its own `norm_stats` borrows it on purpose, so then only the
    windows and deltas have to agree. A file without a record fits anything. Both give None.
    """
    if file.record is None:
        return None
    records = file.record.datasets
    same_path = [record for record in records if record.path == user.path]
    if user.settings.norm_stats and not same_path:
        problems = [_changed_window_or_delta(record, user) for record in records]
    else:
        same_name = [record for record in records if record.name == user.name]
        problems = []
        for record in same_path + same_name or records:
            problem = _changed_setting(record, user) or _other_dataset(record, user)
            if not (problem := problem or _changed_transform(record, user)):
                _warn_of_other_frames(file, record, user)
                if user.dataset and record is records[0]:
                    _warn_of_other_shares(file, records, user.config)
                return record
            problems.append(problem)
    if not all(problems):
        return None
    mend = "Run `ingest stats CONFIG` to compute them again"
    if user.settings.norm_stats:
        mend = "Remove this dataset's norm_stats, and run `ingest stats CONFIG`"
    elif not same_path:
        mend += ". To borrow them on purpose, give that file as this dataset's norm_stats"
    raise ConfigError(
        f"Dataset {user.name!r}: the statistics in {file.location} were computed "
        f"{problems[0] if problems else 'from no dataset'}. {mend}."
    )


def _changed_window_or_delta(record: DatasetRecord, user: StatsUser) -> str | None:
    for name in user.streams:
        if name not in record.streams:
            continue
        now = provenance.stream_settings(user.config, user.settings, name)
        for setting, then in ({"poses": "none"} | record.streams[name].settings).items():
            if setting != "rescale" and (new := now.get(setting, "none")) != then:
                return f"with {setting}: {then} for {name!r}, which is now {new}"
    return None


def _changed_setting(record: DatasetRecord, user: StatsUser) -> str | None:
    of = "" if record.path == user.path else f"from {record.path}, "
    if record.transform != user.settings.transform:
        then, now = record.transform or "none", user.settings.transform or "none"
        return f"{of}with the transform {then}, which is now {now}"
    for name in user.streams:
        if name not in record.streams:
            if user.dataset:
                return f"{of}without this dataset's {name!r}"
            continue
        sources = provenance.source_spellings(user.config, user.settings, name, user.dataset)
        if not set(sources) & set(recorded := record.streams[name].sources):
            return f"{of}with the source {recorded[0]} for {name!r}, which is now {sources[0]}"
        then = record.streams[name].settings.get("rescale", "none")
        now = provenance.stream_settings(user.config, user.settings, name).get("rescale", "none")
        if then != now:
            return f"{of}with rescale: {then} for {name!r}, which is now {now}"
    return _changed_window_or_delta(record, user)


def _changed_transform(record: DatasetRecord, user: StatsUser) -> str | None:
    made = provenance.transformed_examples(user.config, user.settings, record.layouts)
    streams = user.config.sample.streams or {}
    if made is None or (not made and streams.keys() - record.layouts.keys()):
        return None  # It may have failed for lack of examples of a new stream.
    for name in user.streams:
        if name in record.streams and (recorded := record.streams[name].transformed):
            then, now = np.array(recorded), np.array(made.get(name, ()))
            # Machines round unlike, and a value near 0 may have gone through a larger one.
            limit = 1e-4 * np.abs(then).max(0) + 1e-6 * max(np.abs(then).max(), 1)
            if now.shape != then.shape or (np.abs(now - then) > limit).any():
                return f"when the transform {record.transform} gave other values for {name!r}"
    return None


def _other_dataset(record: DatasetRecord, user: StatsUser) -> str | None:
    is_same_path = record.path == user.path
    if is_same_path and record.selection not in (None, provenance.selection_digest(user.settings)):
        return f"from another selection of the frames of {record.path}"
    is_same = _has_recorded_values(record, user)
    if is_same is None:  # No values can be compared, so names are all there is to go by.
        has_same_end = user.path.rstrip("/").endswith(record.path_end)
        is_same = is_same_path or (record.name == user.name and has_same_end and not user.dataset)
    if is_same:
        return None
    if is_same_path:
        return f"from other values than {record.path} holds now"
    return f"from {record.path}, but this dataset is {user.path}"


def _has_recorded_values(record: DatasetRecord, user: StatsUser) -> bool | None:
    """Whether a recorded episode has the same values here. None if none of them can be read."""
    dataset, names = user.dataset, user.streams
    if dataset is None or not names:
        return None
    numbers, files = provenance.original_numbers(dataset), FileCache(user.config.loader)
    verdict = None
    for episode in record.streams[names[0]].digests:
        for episode_slot in np.flatnonzero(numbers == episode).tolist():
            try:
                found = provenance.digests(dataset, episode_slot, names, files)
            except DataError:  # Reading that episode will report it, if it is selected.
                continue
            if all(found[name] == record.streams[name].digests.get(episode) for name in names):
                return True
            verdict = False
    return verdict


def _warn_of_other_shares(file: StatsFile, records: list[DatasetRecord], config: Config) -> None:
    datasets = dict(zip(config.mixture.names(), config.mixture.datasets, strict=True))

    def shares(weights: list[float | None]) -> np.ndarray:
        own = [r.frames if w is None else w for r, w in zip(records, weights, strict=True)]
        return np.array(own) / (sum(own) or 1)

    if len(records) > 1 and all(record.name in datasets for record in records):
        now = shares([provenance.weight_of(config, datasets[record.name]) for record in records])
        if now.any() and not np.allclose(now, shares([r.weight for r in records]), atol=1e-3):
            logger.warning(
                "Warning: The datasets had other shares when the statistics in %s were computed. "
                "Unless a policy depends on those, run `ingest stats CONFIG`.",
                file.location,
            )


def _warn_of_other_frames(file: StatsFile, record: DatasetRecord, user: StatsUser) -> None:
    """It is no error, since a run that goes on with more or fewer episodes needs its old scale."""
    if user.dataset is None or not user.dataset.selection.frames:
        return
    frames = user.dataset.training_frames
    if frames != record.frames:
        logger.warning(
            "Warning: Dataset %r has %s training frames, but had %s when the statistics in %s "
            "were computed. Unless a policy depends on those, run `ingest stats CONFIG`.",
            *(user.name, f"{frames:,}", f"{record.frames:,}", file.location),
        )
    elif record.rules != user.config.mixture.rules(user.settings) and record.path == user.path:
        logger.warning(
            "Warning: Dataset %r had another where, frame_weight or drop_idle when the statistics "
            "in %s were computed. Unless a policy depends on those, run `ingest stats CONFIG`.",
            *(user.name, file.location),
        )
