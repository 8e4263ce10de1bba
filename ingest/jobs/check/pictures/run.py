"""Runs the picture checks, and adds their lags, warnings and suggestions to the reports."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.config import Config
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.pictures.episodes import (
    EpisodeAnalysis,
    analyse_episodes,
    analysis_catalog,
    camera_keys,
    choose_rows,
    state_keys,
)
from ingest.jobs.check.pictures.lag import Lag, estimate_lag, is_outlier, pool_scores
from ingest.jobs.check.pictures.outages import Outage
from ingest.jobs.check.pictures.swaps import find_swaps
from ingest.jobs.faults import Fault
from ingest.jobs.partitions import estimate_seconds

_MAX_TASKS = 2000  # For one dataset.


@dataclass(frozen=True)
class PictureFinding:
    """A warning about one episode, with the cameras and rows that show the problem."""

    warning: Fault
    keys: list[str]
    rows: list[int]


def check_pictures(
    datasets: Iterable[DatasetEntry], reports: list[DatasetReport], config: Config, deep: bool
) -> "dict[str, PictureResult]":
    """Checks the datasets' cameras, and updates their reports. `config` has their fixes.

    Returns the results by dataset name.
    """
    results, tasks = {}, []
    for dataset in datasets:
        keys, report = camera_keys(dataset), reports[dataset.number]
        if not keys:
            continue
        if not state_keys(dataset):
            lag = Lag(None, reason="there is no observation.state, and no stream named state")
            report.camera_lag = {key: _lag_summary(dataset, key, lag, []) for key in keys}
            continue
        catalog = analysis_catalog(config, dataset)
        results[dataset.name] = PictureResult(dataset, report, catalog)
        chosen = list(choose_rows(dataset, deep).items())
        size = max(len(chosen) // _MAX_TASKS, 1)
        for start in range(0, len(chosen), size):
            partition = dict(chosen[start : start + size])
            frames = sum(map(len, partition.values()))
            seconds = estimate_seconds(catalog.datasets[0], len(partition), frames, frames)
            tasks.append(Task(catalog, partition, frames, seconds))
    for task, episodes in run_tasks(analyse_episodes, tasks, config.loader, "Checking pictures"):
        results[task.shared.datasets[0].name].episodes += episodes
    for result in results.values():
        result.update_report()
    return results


@dataclass
class PictureResult:
    """The picture checks' results for one dataset, which the HTML page plots."""

    dataset: DatasetEntry
    report: DatasetReport
    catalog: Catalog  # The dataset's `analysis_catalog`.
    episodes: list[EpisodeAnalysis] = field(default_factory=list)
    lags: dict[str, Lag] = field(default_factory=dict)
    findings: list[PictureFinding] = field(default_factory=list)

    def update_report(self) -> None:
        """Compares the analysed episodes, and adds lags, warnings and settings to the report."""
        report, episodes = self.report, sorted(self.episodes, key=lambda episode: episode.index)
        report.warnings += [Fault(e.index, "sync", e.problem) for e in episodes if e.problem]
        self.episodes = [episode for episode in episodes if not episode.problem]
        report.watched_episodes = len(self.episodes)
        self._find_outages()
        self._find_swaps()
        self._suggest_lags()
        self.findings.sort(key=lambda finding: finding.warning.episode or 0)
        found = [finding.warning for finding in self.findings]
        # These say more than the scan's warnings of the same black cameras.
        black = {(w.episode, w.kind, w.key) for w in found if w.kind == "black"}
        report.warnings = [w for w in report.warnings if (w.episode, w.kind, w.key) not in black]
        report.warnings += found
        self._suggest_exclusions()

    def unflagged(self, key: str | None = None) -> list[EpisodeAnalysis]:
        """Returns the episodes that have no finding about a camera, or by default about any."""
        flagged = {f.warning.episode for f in self.findings if key in (None, *f.keys)}
        return [episode for episode in self.episodes if episode.index not in flagged]

    def _add_finding(self, episode: EpisodeAnalysis, kind: str, message: str, *keys: str) -> None:
        """Adds a finding about a whole episode, shown by four evenly spaced rows."""
        rows = np.linspace(episode.rows[0], episode.rows[-1], 6)[1:-1].astype(int).tolist()
        warning = Fault(episode.index, kind, message, keys[0])
        self.findings.append(PictureFinding(warning, list(keys), rows))

    def _find_outages(self) -> None:
        ranges = np.array([episode.joint_ranges for episode in self.episodes])
        for episode, joint_ranges in zip(self.episodes, ranges, strict=True):
            # Within an episode, a parked robot's creeping looks like any other motion.
            if not (joint_ranges > 0.2 * np.median(ranges, axis=0)).any():
                continue
            for key, camera in episode.cameras.items():
                for kind in dict.fromkeys(outage.kind for outage in camera.outages):
                    self._add_outages(episode, key, [o for o in camera.outages if o.kind == kind])

    def _add_outages(self, episode: EpisodeAnalysis, key: str, outages: list[Outage]) -> None:
        """Adds one finding for a camera's outages of one kind, shown by the longest."""
        longest = max(outages, key=lambda outage: outage.stop - outage.start)
        rows, kind = episode.rows, longest.kind
        first, last = rows[longest.start], rows[longest.stop - 1]
        seconds = sum(outage.stop - outage.start for outage in outages) / self.dataset.info.fps
        when = f"from row {first} to row {last} ({seconds:.1f} s)"
        if len(outages) > 1:
            when = f"{len(outages)} times ({seconds:.1f} s in all), "
            when += f"longest from row {first} to row {last}"
        message = f"{key!r} is {kind} {when}, while the robot moves."
        around = np.clip([first - 3, first, last, last + 1], rows[0], rows[-1])
        warning = Fault(episode.index, kind, message, key, cause=kind, size=seconds)
        self.findings.append(PictureFinding(warning, [key], np.unique(around).tolist()))

    def _find_swaps(self) -> None:
        for first, second in itertools.combinations(camera_keys(self.dataset), 2):
            signatures = {
                at: (episode.cameras[first].signature, episode.cameras[second].signature)
                for at, episode in enumerate(self.episodes)
                if not (episode.cameras[first].outages or episode.cameras[second].outages)
            }
            message = f"{first!r} and {second!r} each show what the other does in most episodes."
            for at in find_swaps(signatures):
                self._add_finding(self.episodes[at], "swapped", message, first, second)

    def _suggest_lags(self) -> None:
        dataset, report, lags = self.dataset, self.report, dict(self.dataset.camera_lag)
        for key in camera_keys(dataset):
            lag = self.lags[key] = self._find_lag(key)
            report.camera_lag[key] = _lag_summary(dataset, key, lag, self.episodes)
            if lag.frames is not None and lag.frames != lags.get(key, 0):
                message = _describe_lag(dataset, key, lag.frames)
                report.warnings.append(Fault(None, "lag", message, key))
                lags[key] = lag.frames
        if lags != dataset.camera_lag:
            measured = {*lags, *(dataset.config.rename.get(key, key) for key in lags)}
            unused = {k: lag for k, lag in dataset.config.camera_lag.items() if k not in measured}
            report.sync_fix["camera_lag"] = unused | {key: lag for key, lag in lags.items() if lag}

    def _find_lag(self, key: str) -> Lag:
        """Returns a camera's lag in most episodes. Each that differs or drifts gets a finding."""
        valid, scored = self.unflagged(key), []
        for episode in valid:
            camera = episode.cameras[key]
            if drift := camera.drift:
                message = f"the lag of {key!r} goes from about {drift[0]} to {drift[1]} frames."
                self._add_finding(episode, "drift", message, key)
            elif camera.scores is not None:
                scored.append((episode, camera.lag, camera.scores))
        if not scored:
            reasons = [episode.cameras[key].lag.reason for episode in valid]
            return Lag(None, reason=next(iter(reasons), "no episode is fit to be measured"))
        exact = sorted(lag.exact for _, lag, _ in scored if lag.exact is not None)
        overall = estimate_lag(pool_scores([scores for _, _, scores in scored]))
        if not exact:
            return overall
        usual = exact[len(exact) // 2] if len(exact) > 2 or overall.exact is None else overall.exact
        outliers = {e.index: (e, lag) for e, lag, s in scored if is_outlier(s, lag, usual)}
        agreeing = len(exact) - len(outliers)
        if outliers and agreeing <= len(outliers) and (agreeing or overall.exact is None):
            by_lag: dict[int, list[int]] = {}
            for episode, lag, _ in scored:
                if lag.frames is not None:
                    by_lag.setdefault(lag.frames, []).append(episode.index)
            listed = "; ".join(f"{n} in episodes {by_lag[n]}" for n in sorted(by_lag))
            message = (
                f"{key!r} has no lag that most episodes share. In frames, it is {listed}. List the "
                "dataset once for each lag, with its own episodes and camera_lag."
            )
            self.report.warnings.append(Fault(None, "lag", message, key))
            return Lag(None, min(overall.confidence, 0.4), "the episodes disagree")
        for episode, lag in outliers.values():
            message = f"the lag of {key!r} is {lag.frames} frames, but {Lag(usual).frames} "
            self._add_finding(episode, "lag", f"{message}in most episodes.", key)
        rest = [scores for episode, _, scores in scored if episode.index not in outliers]
        return estimate_lag(pool_scores(rest)) if outliers and rest else overall

    def _suggest_exclusions(self) -> None:
        faulty = {f.warning.episode for f in self.findings if f.warning.episode is not None}
        if faulty and len(faulty) == len(self.episodes):
            message = (
                "every episode that was analysed has a finding, so none is suggested for "
                "exclusion. Leave that camera out of sample.streams, or the stretches out with "
                "frame_ranges."
            )
            self.report.warnings.append(Fault(None, "sync", message))
        elif faulty:
            excluded = self.dataset.config.exclude_episodes
            self.report.sync_fix["exclude_episodes"] = sorted({*faulty, *excluded})


def _describe_lag(dataset: DatasetEntry, key: str, frames: int) -> str:
    size, found = abs(frames), "in step with"
    if frames:
        found = f"{size} frame{'s' * (size > 1)} ({size / dataset.info.fps * 1000:.0f} ms) "
        found += "behind" if frames > 0 else "ahead of"
    given = dataset.camera_lag.get(key)
    contrast = "" if given is None else f", but its camera_lag is {given}"
    return (
        f"{key!r} is {found} the robot's state{contrast}. Correct that with camera_lag, unless the "
        "robot has the same lag when it runs the policy."
    )


def _lag_summary(
    dataset: DatasetEntry, key: str, overall: Lag, episodes: list[EpisodeAnalysis]
) -> dict[str, Any]:
    """Returns a camera's entry in `DatasetReport.camera_lag`."""

    def as_dict(lag: Lag) -> dict[str, Any]:
        ms = None if lag.frames is None else round(lag.frames / dataset.info.fps * 1000, 1)
        size = {"frames": lag.frames, "ms": ms, "exact_frames": lag.exact}
        return size | {"confidence": lag.confidence, "reason": lag.reason}

    each = [{"episode": e.index} | as_dict(e.cameras[key].lag) for e in episodes]
    return as_dict(overall) | {"configured": dataset.camera_lag.get(key, 0), "episodes": each}
