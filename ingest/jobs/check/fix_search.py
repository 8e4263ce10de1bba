"""Finds each dataset's faults, and tries fixes, round by round, until its episodes pass."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ingest.catalog import Catalog, DatasetEntry, open_dataset
from ingest.catalog.build import join_datasets
from ingest.catalog.parallel import for_each_dataset
from ingest.config import Config
from ingest.datasets.choose import listed_lengths, open_store
from ingest.errors import ConfigError, DataError, IngestError
from ingest.jobs.check import fixes
from ingest.jobs.check.dataset_report import DatasetReport, with_fixes
from ingest.jobs.faults import Fault, find_faults

_CORRECT_SETTING = "Correct the setting that its fault names."
_SHARED = "To use this dataset, repair {}, or remove that from the streams of the whole mixture."
_ROUNDS = 8  # Each round fixes one kind of fault, which may have hidden another.


class FixSearch:
    """A search for the settings that make datasets pass while keeping the most data.

    A dataset's settings go into its report's `fix`. The streams' go into `sample_fix`, which starts
    with the fixes of the mismatches.
    """

    def __init__(
        self, config: Config, sample_fix: dict[str, Any], reports: list[DatasetReport], deep: bool
    ) -> None:
        self._config, self.sample_fix, self._reports, self._deep = config, sample_fix, reports, deep
        self._catalogs: dict[int, Catalog] = {}
        self.entries: dict[str, DatasetEntry] = {}  # By name, before any episode's fault is fixed.
        # By dataset number: the stored features that fail in all episodes, and in at least half.
        self.unusable: dict[int, set[str]] = {}
        self.unreliable: dict[int, set[str]] = {}

    def run(self) -> None:
        """Applies fixes and checks again until none is left, then excludes what still fails."""
        opened = for_each_dataset(self._config, self._open_first)
        self._catalogs = {number: catalog for number, catalog in enumerate(opened) if catalog}
        self.entries = {dataset.name: dataset for dataset in self.datasets()}
        scans, faults = find_faults(self._catalogs.values(), self._config.loader, self._deep), {}
        for number, scan in scans.items():
            report = self._reports[number]
            report.faults += scan.faults
            report.warnings += scan.warnings
            faults[number] = [fault for fault in scan.faults if fault.episode is not None]
            if faults[number] != scan.faults:
                report.fixable, report.advice = False, _CORRECT_SETTING
        for _ in range(_ROUNDS):
            untried = [n for n, left in faults.items() if left and self._reports[n].fixable]
            changed = [number for number in untried if self._apply_next_fix(number, faults[number])]
            if not changed:
                break
            faults |= self._recheck(changed, faults)
        for number, left in faults.items():
            self._exclude_episodes(number, left)

    def datasets(self) -> list[DatasetEntry]:
        """Returns the datasets, each as it was last opened."""
        return [catalog.datasets[0] for catalog in self._catalogs.values()]

    def fixed_datasets(self) -> list[DatasetEntry]:
        """Opens the datasets with all their fixes, leaving out those that still fail."""

        def reopen(number: int) -> DatasetEntry | None:
            report = self._reports[number]
            if number not in self._catalogs:
                return None
            try:
                is_current = not (report.fix or self.sample_fix)
                (dataset,) = (self._catalogs[number] if is_current else self._open(number)).datasets
            except IngestError:  # Its faults say why.
                return None
            return dataset.with_streams(dataset.bindings.keys() - report.drop_streams)

        return [dataset for dataset in for_each_dataset(self._config, reopen) if dataset]

    def _open(self, number: int) -> Catalog:
        """Opens one dataset alone, with the fixes so far."""
        report = self._reports[number]
        fixed = with_fixes(self._config, self.sample_fix, {number: report})
        # A faulty episode must not stop the curation rules, since the scan lists it with the rest.
        lenient = fixed.replace({"mixture.on_error": "skip", "mixture.max_skipped_episodes": 2**31})
        try:
            dataset = open_dataset(lenient, number, report.name, "all")
        except DataError:
            dataset = open_dataset(fixed, number, report.name, "all", applies_rules=False)
        return join_datasets(fixed, [dataset], partial=True)

    def _open_first(self, number: int) -> Catalog | None:
        """Opens a dataset and records its size, retrying with the settings that an error suggests.

        Returns None if no setting helps.
        """
        report = self._reports[number]
        try:
            catalog = self._open(number)
        except IngestError as error:
            report.add_fault(str(error), error.settings)
            if (fix := report.fix | dict(error.settings)) != report.fix:
                report.fix = fix
                return self._open_first(number)
            report.fixable = False
            report.advice = _CORRECT_SETTING if isinstance(error, ConfigError) else None
            with suppress(IngestError):  # The episode table may be readable all the same.
                lengths = listed_lengths(open_store(self._config, number))
                report.episodes, report.frames = len(lengths), int(lengths.sum())
            return None
        (dataset,) = catalog.datasets
        if slots := dataset.episodes.skipped_slots:
            damaged = {int(dataset.episodes.index[s]): dataset.episodes.faults[s] for s in slots}
            report.faults += [Fault(n, "metadata", message) for n, message in damaged.items()]
            report.fix["exclude_episodes"] = sorted({*damaged, *dataset.config.exclude_episodes})
            return self._open_first(number)
        report.episodes = len(dataset.selection.episode_slots)
        report.frames = dataset.selection.frames
        report.warnings = [Fault(None, "metadata", warning) for warning in dataset.warnings]
        return catalog

    def _apply_next_fix(self, number: int, faults: list[Fault]) -> bool:
        """Applies the mildest fix that is left, and returns whether there was one."""
        catalog, report = self._catalogs[number], self._reports[number]
        (dataset,) = catalog.datasets
        before = dict(report.fix)
        report.fix |= fixes.relaxed_settings(dataset, faults)
        for name, dims in fixes.unwrapped_dims(faults).items():
            self._set_delta_dims(number, name, dims)
        is_alone = len(self._config.mixture.datasets) == 1
        changes = {
            name: self._streams()[name] | settings
            for name, settings in fixes.stream_settings(catalog, faults, is_alone).items()
            if not any(name in entry.poses for entry in self._config.mixture.datasets)
            and not catalog.streams[name].config.poses
        }
        if changes:
            self._set_streams(self._streams() | changes)
        if changes or report.fix != before:
            return True
        self.unreliable[number] = unreliable = fixes.failing_features(dataset, faults, 0.5)
        unusable = fixes.failing_features(dataset, faults)
        if is_alone and not self._config.sample.streams:  # The user did not ask for these streams.
            unusable |= fixes.optional_features(dataset, unreliable - unusable)
        if unusable:
            return self._drop_streams(number, unusable)
        report.fix |= fixes.frame_exclusions(dataset, faults)
        return report.fix != before

    def _recheck(
        self, numbers: list[int], old: Mapping[int, list[Fault]]
    ) -> dict[int, list[Fault]]:
        """Checks the datasets again, and returns the faults that are left."""
        opened = {}
        for number in numbers:
            report = self._reports[number]
            try:
                opened[number] = self._open(number)
            except IngestError as error:  # The config may rule out a kind of stream, for example.
                report.add_fault(str(error))
                report.fixable = False
                report.advice = _CORRECT_SETTING if isinstance(error, ConfigError) else None
        self._catalogs |= opened
        # Only decoding every frame again shows whether a decoding fault is fixed.
        deep = self._deep and any(f.kind == "decode" for number in opened for f in old[number])
        scans, left = find_faults(opened.values(), self._config.loader, deep, "Trying settings"), {}
        for number, scan in scans.items():
            features = opened[number].datasets[0].features
            # A fault that needs the user's choice stays, even if these settings hide it.
            choices = [f for f in old[number] if f.needs_choice and f.key in (None, *features)]
            left[number] = scan.faults + [f for f in choices if f not in scan.faults]
            warnings = self._reports[number].warnings  # A fault may have hidden a black camera.
            known = {(w.episode, w.key) for w in warnings if w.kind == "black"}
            warnings += [
                w for w in scan.warnings if w.kind == "black" and (w.episode, w.key) not in known
            ]
            listed = {(f.episode, f.kind) for f in self._reports[number].faults}
            self._reports[number].faults += [
                fault
                for fault in scan.faults
                if fault.kind == "values" and (fault.episode, fault.kind) not in listed
            ]
        return left

    def _exclude_episodes(self, number: int, faults: list[Fault]) -> None:
        report, (dataset,) = self._reports[number], self._catalogs[number].datasets
        if faulty := {fault.episode for fault in faults if fault.episode is not None}:
            report.fix["exclude_episodes"] = sorted({*faulty, *dataset.config.exclude_episodes})
            report.fixable &= len(faulty) < len(dataset.selection.episode_slots)

    def _set_delta_dims(self, number: int, stream: str, dims: list[int]) -> None:
        """Sets `delta_dims` in all datasets of the same robot, so a dimension keeps one meaning."""
        (dataset,) = self._catalogs[number].datasets
        for other in self.datasets():
            if fixes.is_same_robot(dataset, other, stream):
                report = self._reports[other.number]
                given = report.setting(other.config, "delta_dims")
                kept = [dim for dim in dims if dim in given.get(stream, dims)]
                report.fix["delta_dims"] = given | {stream: kept}

    def _drop_streams(self, number: int, unusable: set[str]) -> bool:
        """Removes the streams of unusable features if nothing needs them. Returns `fixable`."""
        report, (dataset,) = self._reports[number], self._catalogs[number].datasets
        self.unusable.setdefault(number, set()).update(unusable)
        names = [
            n for n, b in dataset.bindings.items() if unusable & {p.feature.key for p in b.parts}
        ]
        report.drop_streams += names
        entry, streams = dataset.config, self._streams()
        needed = {*entry.sources, *entry.delta_dims, *entry.poses, *entry.rescale}
        needed |= {stream.get("delta", "") for name, stream in streams.items() if name not in names}
        needed |= {entry.drop_idle.stream} if entry.drop_idle else set()
        if len(names) == len(dataset.bindings):
            report.fixable = False
        elif len(self._config.mixture.datasets) > 1 or needed & set(names):
            report.fixable = False
            report.advice = _SHARED.format(" and ".join(map(repr, names)))
        else:
            self._set_streams({name: streams[name] for name in streams if name not in names})
        return report.fixable

    def _streams(self) -> dict[str, dict[str, Any]]:
        """Returns `sample.streams` with the fixes so far, listing all if the config lists none."""
        given = self._config.sample.model_dump(mode="json", exclude_unset=True) | self.sample_fix
        return given.get("streams") or {
            name: {} for dataset in self.datasets() for name in dataset.bindings
        }

    def _set_streams(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self.sample_fix["streams"] = {
            name: {key: value for key, value in settings.items() if value is not None}
            for name, settings in streams.items()
        }
