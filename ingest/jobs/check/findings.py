"""Merges the faults that episodes share into findings of one line each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ingest.errors import abridged, counted
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.topics import topic_notes
from ingest.jobs.faults import Fault

# What differs between the messages of one fault in two episodes: paths, and lists of numbers.
_PARTICULARS = re.compile(r"\S*/\S*|(?:-?(?:\d[\d.]*(?:e[+-]?\d+)?|\bnan\b|\binf\b)(?:, ?)?)+")
_TIMING_CAUSES = {
    "uneven": "the rows are unevenly spaced, with steps up to {:.3g} s off 1/fps.",
    "start": "the timestamps start at up to {:.3g} s, and not at 0.",
    "order": "the timestamps repeat, or go back by up to {:.3g} s.",
}
_TIMING_SETTINGS = "tolerance_s", "skip_timestamp_check", "align"
_MAX_PEAKS = 4


@dataclass(frozen=True)
class Finding:
    """A dataset's faults, or its warnings, that have one cause."""

    is_fault: bool
    faults: list[Fault]
    worst: Fault
    episodes: list[int]  # Empty if it concerns the dataset as a whole.
    where: str  # The episodes, in a few words.
    message: str

    @property
    def line(self) -> str:
        where = f"{self.where}, " if self.where else ""
        return f"{'' if self.is_fault else 'warning: '}{where}{self.worst.kind}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        level = "fault" if self.is_fault else "warning"
        found = {"level": level, "kind": self.worst.kind, "episodes": self.episodes}
        return found | {"message": self.message, "line": self.line}


def group_faults(report: DatasetReport, fps: float | None) -> list[Finding]:
    """Returns a dataset's findings, with its faults before its warnings."""
    groups: dict[tuple[Any, ...], list[Fault]] = {}
    for is_fault, faults in ((True, report.faults), (False, report.warnings)):
        for f in faults:
            cause = f.message if f.episode is None else f.cause or _PARTICULARS.sub("#", f.message)
            groups.setdefault((is_fault, f.kind, f.key, f.stream, cause), []).append(f)
    return [_finding(report, fps, key[0], faults) for key, faults in groups.items()]


def notes(report: DatasetReport) -> list[str]:
    """Returns lines for the topics, for what never changes, and for the largest values."""
    constant = [
        f"all of {name!r}"
        if len(found["dimensions"]) == found["width"]
        else f"{name!r} in dimension{'s' * (len(found['dimensions']) > 1)} "
        + spans(found["dimensions"])
        for name, found in report.constant.items()
    ]
    peaks = {name: peak for name, (peak, *_) in report.largest_normalised.items()}
    shown = sorted(peaks, key=lambda name: -abs(peaks[name]["value"]))[:_MAX_PEAKS]
    largest = [
        f"{name!r} {'about ' * peak['is_estimate']}{peak['value']:.3g}"
        f"{'' if peak['normalize'] else ' as a z-score'}, in episode {peak['episode']}, frame "
        f"{peak['frame']}, {peak['label']}"
        for name, peak in peaks.items()
        if name in shown
    ]
    if smaller := len(peaks) - len(shown):
        largest.append(f"no larger in {counted(smaller, 'other stream')}")
    listed = {"never changes": constant, "largest normalised value": largest}
    lines = [f"{title}: {'; '.join(parts)}" for title, parts in listed.items() if parts]
    return [*topic_notes(report), *lines]


def spans(numbers: Sequence[int], limit: int = 8) -> str:
    """Lists sorted numbers briefly, as in: 0–3, 7, 8, …"""
    parts: list[object] = []
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1)[:limit] + 1):
        parts += [f"{run[0]}–{run[-1]}"] if len(run) > 2 else run.tolist()
    return abridged(parts, limit)


def _finding(
    report: DatasetReport, fps: float | None, is_fault: bool, faults: list[Fault]
) -> Finding:
    episodes = sorted({fault.episode for fault in faults if fault.episode is not None})
    worst = max(faults, key=lambda fault: fault.size)
    where, message = f"episode {episodes[0]}" if episodes else "", worst.message
    if len(episodes) > 1:
        where = f"{len(episodes):,} episodes ({spans(episodes)})"
        where = f"all {len(episodes):,} episodes" if len(episodes) == report.episodes else where
        message = f"{'worst' if worst.size else 'as'} in episode {worst.episode}: {message}"
    if worst.kind == "timestamps" and worst.cause and fps:
        example = f"In episode {worst.episode}, {worst.message}"
        remedy = _timing_remedy(report.fix, episodes) if report.fixable else None
        message = f"{_timing_cause(worst.cause, [f.size for f in faults], fps)} {remedy or example}"
    return Finding(is_fault, faults, worst, episodes, where, message)


def _timing_cause(cause: str, sizes: list[float], fps: float) -> str:
    if cause != "rate":
        text = _TIMING_CAUSES[cause].format(max(sizes, key=abs))
        return text.replace("up to ", "") if cause == "start" and np.ptp(sizes) < 1e-6 else text
    low, usual, high = np.quantile(sizes, [0, 0.5, 1])
    digits = 3 if abs(usual / fps - 1) > 0.01 else 4
    rate = f"{low:.3g} to {high:.3g}" if high > 1.05 * low else f"{usual:.{digits}g}"
    return f"recorded at {rate} fps, declared {fps:g}."


def _timing_remedy(fix: Mapping[str, Any], episodes: list[int]) -> str | None:
    """Names the suggested settings that let these episodes pass, if there are any."""
    settings = [f"{key}: {str(fix[key]).lower()}" for key in _TIMING_SETTINGS if key in fix]
    if not settings or not set(episodes).isdisjoint(fix.get("exclude_episodes", ())):
        return None
    return f"{'They pass' if len(episodes) > 1 else 'It passes'} with {' and '.join(settings)}."
