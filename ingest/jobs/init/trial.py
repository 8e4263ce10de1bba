"""Drafts a config and checks it, again and again, until every dataset that is left passes."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ingest.catalog import DatasetEntry
from ingest.catalog.parallel import for_each_dataset
from ingest.config import Config, DatasetConfig, parse_config
from ingest.config.load import given_settings
from ingest.datasets.recordings.source import UnknownRateError
from ingest.errors import ConfigError, DataError, IngestError, StorageError, abridged
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.findings import group_faults
from ingest.jobs.check.guesses.probe import costly_cameras
from ingest.jobs.check.mismatches import with_sources
from ingest.jobs.check.missing_streams import Inventory, read_inventory
from ingest.jobs.check.run import check
from ingest.jobs.faults import Fault
from ingest.jobs.init.draft import Draft, inline
from ingest.jobs.init.recordings import Asker
from ingest.jobs.init.streams import draft_streams
from ingest.jobs.init.survey import ACTIONS, STATE, Survey, survey

_TIMING = "tolerance_s", "align", "skip_timestamp_check"
_ANY_RATE = 10


class Trial:
    """A search for a config that passes. `overrides` change the guessed `sample` section."""

    def __init__(self, base: Config, overrides: Sequence[str], asker: Asker | None) -> None:
        self._asker = asker
        self._base, self._overrides, self._names = base, overrides, base.mixture.names()
        self.left_out: dict[str, str] = {}  # By dataset name: the reason.
        self.reports: dict[str, DatasetReport] = {}  # The last one of each dataset.
        self._checked: dict[str, str] = {}  # By dataset name: how its report's trial read it.
        self._stream_fixes: dict[str, dict[str, Any]] = {}
        self._surveys: dict[str, Survey] = {}
        self._entries: dict[str, DatasetEntry] = {}
        # By the number of a dataset whose rate is a guess: its layout's usual one, if there is one.
        self._usual_rates: dict[int, Any] = {}

    def run(self) -> Draft:
        """Returns the draft with the settings that `check` found necessary.

        Raises:
            ConfigError: No dataset is usable.
        """
        surveys = for_each_dataset(self._base, self._survey)
        if unrated := dict(sorted(self._usual_rates.items())):
            self._choose_rates(unrated)
            surveys = for_each_dataset(
                self._base, lambda n: self._survey(n) if n in unrated else surveys[n]
            )
        self._surveys = {found.name: found for found in surveys if found}
        while True:
            self._leave_out_other_shapes()
            draft = self._draft()
            self._check(draft.config)
            passed = [self._judge(draft.config, name) for name in list(self._surveys)]
            if all(passed):
                break
        draft.set_datasets({name: self.reports[name].fix for name in self._surveys})
        for name, found in self._surveys.items():
            _explain_fixes(draft, self.reports[name], found.inventory.info.fps)
            if (number := found.inventory.number) in self._usual_rates:
                why = "fits them" if self._usual_rates[number] else "is only a placeholder"
                text = f"Guess: its files state no rate, and {found.inventory.info.fps:g} {why}."
                draft.notify(name, "fps", f"{text} Set fps if its rows should have another.")
        for stream in self._stream_fixes.keys() & (draft.config.sample.streams or {}).keys():
            for key, value in self._stream_fixes[stream].items():
                draft.config = draft.config.replace({("sample", "streams", stream, key): value})
                draft.comments["streams", stream, key] = ["`ingest check` found this necessary."]
        return draft

    def opened(self) -> list[DatasetEntry]:
        """Returns the datasets that passed, as `check` opened them before it fixed anything."""
        return [self._entries[name] for name in self._surveys]

    def _survey(self, number: int) -> Survey | None:
        name, path = self._names[number], self._base.mixture.datasets[number].path
        try:
            inventory = read_inventory(self._base, number, DatasetReport(name, path))
            inventory.is_rate_unknown = self._usual_rates.get(number, True) is None
            return survey(inventory)
        except StorageError:
            raise
        except UnknownRateError as error:
            self._usual_rates[number] = error.settings.get("fps")
            return None
        except IngestError as error:
            self.left_out[name] = _with_override(str(error), number)
            return None

    def _choose_rates(self, usual_rates: dict[int, Any]) -> None:
        """Sets `fps` on these datasets: as the user answers, or else as a guess."""
        rates = {}
        for number, usual in usual_rates.items():
            if answer := self._asker and self._asker.fps(self._names[number], usual):
                del self._usual_rates[number]
            rates[f"mixture.datasets.{number}.fps"] = answer or usual or _ANY_RATE
        self._base = self._base.replace(rates)

    def _leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = reason
        del self._surveys[name]

    def _leave_out_other_shapes(self) -> None:
        """Leaves out the datasets whose numbers have other axes than most, as no padding helps."""
        for stream in (ACTIONS, STATE):
            shapes = {
                name: found.inventory.binding_of(found.vectors[stream][0]).shape
                for name, found in self._surveys.items()
                if found.vectors[stream]
            }
            counts = Counter(shape[:-1] for shape in shapes.values())
            usual = max(sorted(counts), key=counts.__getitem__, default=())
            for name, shape in shapes.items():
                if shape[:-1] != usual:
                    reason = f"Its {stream} stream has the shape {list(shape)}, which cannot be "
                    self._leave_out(name, f"{reason}padded to the others'. Train on it separately.")

    def _draft(self) -> Draft:
        if not self._surveys:
            reasons = [f"{n}: {self.left_out[n]}" for n in self._names]
            more = [f"and {len(reasons) - 20:,} more."] if reasons[20:] else []
            lead = "No dataset can be trained on, so no config was written."
            raise ConfigError("\n  ".join([lead, *reasons[:20], *more]))
        draft = draft_streams(self._base, list(self._surveys.values()))
        guessed, draft.config = draft.config, parse_config(draft.config, self._overrides)
        changed = _changes(guessed, draft.config)
        for stream, settings in changed.items():
            for key in settings:
                draft.comments.pop(("streams", stream, key), None)
        if guessed.sample.fps != draft.config.sample.fps:
            draft.comments.pop(("sample", "fps"))
            draft.comments.pop(("streams", ACTIONS, "horizon"), None)
        return draft

    def _check(self, config: Config) -> None:
        """Checks the datasets that are read in another way than when they were last checked."""
        readings = {d.name or "": _reading(config, d) for d in config.mixture.datasets}
        names = {name for name in readings if self._checked.get(name) != readings[name]}
        if not names:
            return
        entries = [entry for entry in config.mixture.datasets if entry.name in names]
        tried = config.replace({"mixture.datasets": entries, "mixture.validation_fraction": 0})
        found = check(tried)
        self.reports |= {report.name: report for report in found.datasets}
        self._checked |= readings
        self._entries |= found.entries
        fixed = tried.replace({f"sample.{key}": value for key, value in found.sample_fix.items()})
        for stream, settings in _changes(tried, fixed).items():
            self._stream_fixes.setdefault(stream, {}).update(settings)

    def _judge(self, config: Config, name: str) -> bool:
        """Returns whether a dataset passed. If not, it loses its faulty features or is left out."""
        report, inventory = self.reports[name], self._surveys[name].inventory
        black = _black_cameras(report)
        failed = _failed_features(config, report, inventory) | {f.key for f in black if f.key}
        failed -= {*inventory.rejected}
        if report.fixable and not (report.drop_streams or failed):
            return True
        faults = [fault for fault in report.faults if not fault.settings] or report.faults
        faults = [*faults, *black]
        if failed:
            inventory.probe.faults |= {f.key: f.message for f in faults[::-1] if f.key in failed}
            with suppress(DataError):  # The fault that `check` found says more.
                rejected = {*inventory.rejected, *failed}
                self._surveys[name] = survey(replace(inventory, rejected=rejected))
                del self._checked[name]
                return False
        reason = _first_of(faults) if faults else report.advice or ""
        needs_choice = any(fault.needs_choice for fault in faults)
        self._leave_out(name, _with_override(reason, inventory.number, needs_choice))
        return False


def _with_override(reason: str, number: int, needs_choice: bool = False) -> str:
    """Adds how to give the setting that a reason asks for, since there is no config to edit."""
    if not (needs_choice or "format_args" in reason):
        return reason
    key = "KEY" if needs_choice else "format_args.KEY"
    return f"{reason} `ingest init` takes it as mixture.datasets.{number}.{key}=VALUE."


def _failed_features(config: Config, report: DatasetReport, inventory: Inventory) -> set[str]:
    """Returns the stored features that fail in all episodes, and cameras that fail in too many."""
    lost: dict[str, set[int]] = {}
    for fault in report.faults:
        is_whole = not (fault.settings or fault.needs_choice or fault.rows)
        if fault.key and fault.episode is not None and is_whole:
            lost.setdefault(fault.key, set()).add(fault.episode)
    if not lost:
        return set()
    bindings = with_sources(inventory, config.sample.streams or {}).bindings
    dropped = [bindings[stream] for stream in report.drop_streams if stream in bindings]
    failed = {part.feature.key for binding in dropped for part in binding.parts}
    # Only their number matters, so the episodes without a fault get numbers of their own.
    faulty = set[int]().union(*lost.values())
    episodes = faulty | set(range(len(faulty) - report.episodes, 0))
    cameras = [b.feature.key for b in bindings.values() if b.feature.is_camera]
    failed |= costly_cameras({key: episodes - lost.get(key, set()) for key in cameras})
    return failed & lost.keys()


def _black_cameras(report: DatasetReport) -> list[Fault]:
    """Returns a warning for each camera that is black in every decoded frame of every episode."""
    found: dict[str | None, list[Fault]] = {}
    for warning in report.warnings:
        if warning.kind == "black" and warning.size == 1:
            found.setdefault(warning.key, []).append(warning)
    return [ws[0] for ws in found.values() if len({w.episode for w in ws}) == report.episodes]


def _reading(config: Config, entry: DatasetConfig) -> str:
    """Returns text for all that a dataset's faults depend on."""
    streams = config.sample.streams or {}
    used = {name: (repr(config.sources_of(entry, name)), s.window) for name, s in streams.items()}
    return json.dumps([used, config.sample.fps, entry.rename])


def _changes(before: Config, after: Config) -> dict[str, dict[str, Any]]:
    """Returns, by stream, the settings that differ. One that was removed is None."""
    old, new = (given_settings(config)["sample"]["streams"] or {} for config in (before, after))
    changes = {}
    for name in old.keys() & new.keys():
        was, now = old[name], new[name]
        changes[name] = {key: now.get(key) for key in was | now if now.get(key) != was.get(key)}
    return changes


def _first_of(faults: Sequence[Fault]) -> str:
    """Returns the first fault's message, and the number of the others."""
    where = "" if faults[0].episode is None else f"In episode {faults[0].episode}, "
    more = f" `ingest check` lists {len(faults) - 1:,} more." if faults[1:] else ""
    # The dataset's number in a trial need not be its number in the config.
    message = re.sub(r" on mixture\.datasets\.\d+", "", faults[0].message)
    return f"{where}{message}{more}"


def _explain_fixes(draft: Draft, report: DatasetReport, fps: float) -> None:
    """Comments on each setting that `check` added, with a fault that calls for it."""
    if timing := [key for key in report.fix if key in _TIMING]:
        settings = " and ".join(f"{key}: {inline(report.fix[key])}" for key in timing)
        draft.notify(report.name, timing[0], f"Its timestamps need {settings}.")
        if causes := [f for f in group_faults(report, fps) if f.worst.cause == "rate"]:
            draft.comment(
                ("datasets", report.name, timing[0]), f"In {causes[0].where}: {causes[0].message}"
            )
        elif faults := [fault for fault in report.faults if fault.settings.keys() & {*timing}]:
            draft.comment(("datasets", report.name, timing[0]), _first_of(faults[:1]))
    for key in (key for key in report.fix if key not in (*_TIMING, "pictures")):
        value, faults = report.fix[key], [f for f in report.faults if key in f.settings]
        text = f"It needs {key}: {inline(value)}."
        if key == "exclude_episodes":
            faults = [fault for fault in report.faults if fault.episode == value[0]]
            faults.sort(key=lambda fault: bool(fault.settings))
            text = f"Left out as faulty: {len(value):,} of its episodes ({abridged(value, 8)})."
        elif key in ("frame_ranges", "drop_first", "drop_last"):
            faults, text = [f for f in report.faults if f.rows], f"{key} leaves out faulty frames."
        draft.notify(report.name, key, f"{text} {_first_of(faults[:1])}" if faults else text)
