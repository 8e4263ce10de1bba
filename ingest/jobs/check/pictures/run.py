"""Runs the picture checks, and adds their lags, warnings and suggestions to the reports."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.config import Config
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check import watching
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.episodes import Fault
from ingest.jobs.check.pictures.lag import Lag, estimate_lag, is_outlier, pool_scores
from ingest.jobs.check.pictures.swaps import find_swaps
from ingest.jobs.check.watching import Watched

_MAX_TASKS = 2000  # For one dataset.


@dataclass(frozen=True)
class Finding:
    """A warning about one episode, with the cameras and rows that show the problem."""

    warning: Fault
    keys: list[str]
    rows: list[int]


@dataclass
class PictureResult:
    """The picture checks' results for one dataset, which the HTML page plots."""

    catalog: Catalog
    episodes: list[Watched]
    lags: dict[str, Lag] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add_finding(self, watched: Watched, kind: str, message: str, *keys: str) -> None:
        """Adds a finding about a whole episode, shown by four evenly spaced rows."""
        rows = np.linspace(watched.rows[0], watched.rows[-1], 6)[1:-1].astype(int).tolist()
        warning = Fault(watched.episode, kind, message, keys[0])
        self.findings.append(Finding(warning, list(keys), rows))


def check_pictures(
    datasets: Mapping[int, DatasetEntry], reports: list[DatasetReport], config: Config, deep: bool
) -> dict[str, PictureResult]:
    """Checks the cameras of `datasets`, which are keyed by number, and updates their reports.

    Returns the results by dataset name.
    """
    results, tasks = {}, []
    for number, dataset in datasets.items():
        if not (keys := watching.camera_keys(dataset)):
            continue
        if not watching.state_keys(dataset):
            lag = Lag(None, reason="there is no observation.state, and no stream named state")
            reports[number].camera_lag = {key: _lag_summary(dataset, key, lag, []) for key in keys}
            continue
        catalog = watching.watching_catalog(config, dataset)
        results[number] = PictureResult(catalog, [])
        chosen = list(watching.rows_to_watch(dataset, deep).items())
        size = max(len(chosen) // _MAX_TASKS, 1)
        for start in range(0, len(chosen), size):
            partition = dict(chosen[start : start + size])
            tasks.append(Task(catalog, partition, sum(map(len, partition.values()))))
    for task, watched in run_tasks(watching.watch, tasks, config.loader, "Watching"):
        results[task.shared.datasets[0].number].episodes += watched
    for number, result in results.items():
        _report_dataset(result, datasets[number], reports[number])
    return {datasets[number].name: result for number, result in results.items()}


def _report_dataset(result: PictureResult, dataset: DatasetEntry, report: DatasetReport) -> None:
    result.episodes.sort(key=lambda watched: watched.episode)
    report.warnings += [Fault(w.episode, "sync", w.problem) for w in result.episodes if w.problem]
    result.episodes = [watched for watched in result.episodes if not watched.problem]
    report.watched_episodes = len(result.episodes)
    _report_outages(result, dataset.info.fps)
    _report_swaps(result, watching.camera_keys(dataset))
    lags = dict(dataset.camera_lag)
    for key in watching.camera_keys(dataset):
        lag = result.lags[key] = _find_lag(result, key, report)
        report.camera_lag[key] = _lag_summary(dataset, key, lag, result.episodes)
        if lag.frames is not None and lag.frames != lags.get(key, 0):
            report.warnings.append(Fault(None, "lag", _describe_lag(dataset, key, lag.frames), key))
            lags[key] = lag.frames
    if lags != dataset.camera_lag:
        rename = dataset.config.rename
        measured = {*lags, *(rename.get(key, key) for key in lags)}
        unused = {k: lag for k, lag in dataset.config.camera_lag.items() if k not in measured}
        report.sync_fix["camera_lag"] = unused | {key: lag for key, lag in lags.items() if lag}
    result.findings.sort(key=lambda finding: finding.warning.episode or 0)
    report.warnings += [finding.warning for finding in result.findings]
    _suggest_exclusions(result, dataset, report)


def _report_outages(result: PictureResult, fps: float) -> None:
    ranges = np.array([watched.joint_ranges for watched in result.episodes])
    for watched, joint_ranges in zip(result.episodes, ranges, strict=True):
        # Within an episode, a parked robot's creeping looks like any other motion.
        if not (joint_ranges > 0.2 * np.median(ranges, axis=0)).any():
            continue
        for key, camera in watched.cameras.items():
            for outage in camera.outages:
                first, last = watched.rows[outage.start], watched.rows[outage.stop - 1]
                message = (
                    f"{key!r} is {outage.kind} from row {first} to row {last} "
                    f"({(last + 1 - first) / fps:.1f} s), while the robot moves."
                )
                around = np.clip(
                    [first - 3, first, last, last + 1], watched.rows[0], watched.rows[-1]
                )
                warning = Fault(watched.episode, outage.kind, message, key)
                result.findings.append(Finding(warning, [key], np.unique(around).tolist()))


def _report_swaps(result: PictureResult, keys: list[str]) -> None:
    for first, second in itertools.combinations(keys, 2):
        valid = {
            watched.episode: watched
            for watched in result.episodes
            if not (watched.cameras[first].outages or watched.cameras[second].outages)
        }
        signatures = {
            number: (watched.cameras[first].signature, watched.cameras[second].signature)
            for number, watched in valid.items()
        }
        for number in find_swaps(signatures):
            message = f"{first!r} and {second!r} each show what the other does in most episodes."
            result.add_finding(valid[number], "swapped", message, first, second)


def _find_lag(result: PictureResult, key: str, report: DatasetReport) -> Lag:
    """Returns a camera's lag in most episodes. Adds a finding for each that differs or drifts."""
    faulty = {finding.warning.episode for finding in result.findings if key in finding.keys}
    valid = [watched for watched in result.episodes if watched.episode not in faulty]
    scored = []
    for watched in valid:
        camera = watched.cameras[key]
        if drift := camera.drift:
            message = f"the lag of {key!r} goes from about {drift[0]} to {drift[1]} frames."
            result.add_finding(watched, "drift", message, key)
        elif camera.scores is not None:
            scored.append((watched, camera.lag, camera.scores))
    if not scored:
        reasons = [watched.cameras[key].lag.reason for watched in valid]
        return Lag(None, reason=next(iter(reasons), "no episode is fit to be measured"))
    estimates = sorted(lag.exact for _, lag, _ in scored if lag.exact is not None)
    overall = estimate_lag(pool_scores([scores for _, _, scores in scored]))
    if not estimates:
        return overall
    usual = (
        estimates[len(estimates) // 2]
        if len(estimates) > 2 or overall.exact is None
        else overall.exact
    )
    outliers = {w.episode: (w, lag) for w, lag, scores in scored if is_outlier(scores, lag, usual)}
    agreeing = len(estimates) - len(outliers)
    if outliers and agreeing <= len(outliers) and (agreeing or overall.exact is None):
        groups: dict[int, list[int]] = {}
        for watched, lag, _ in scored:
            if lag.frames is not None:
                groups.setdefault(lag.frames, []).append(watched.episode)
        listed = "; ".join(
            f"{frames} in episodes {episodes}" for frames, episodes in sorted(groups.items())
        )
        message = (
            f"{key!r} has no lag that most episodes share. In frames, it is {listed}. List the "
            "dataset once for each lag, with its own episodes and camera_lag."
        )
        report.warnings.append(Fault(None, "lag", message, key))
        return Lag(None, min(overall.confidence, 0.4), "the episodes disagree")
    for watched, lag in outliers.values():
        message = (
            f"the lag of {key!r} is {lag.frames} frames, but {Lag(usual).frames} in most episodes."
        )
        result.add_finding(watched, "lag", message, key)
    rest = [scores for watched, _, scores in scored if watched.episode not in outliers]
    return estimate_lag(pool_scores(rest)) if outliers and rest else overall


def _suggest_exclusions(
    result: PictureResult, dataset: DatasetEntry, report: DatasetReport
) -> None:
    faulty = {s.warning.episode for s in result.findings if s.warning.episode is not None}
    if faulty and len(faulty) == len(result.episodes):
        message = (
            "every episode that was watched has a finding, so none is suggested for exclusion. "
            "Leave that camera out of sample.streams, or the stretches out with frame_ranges."
        )
        report.warnings.append(Fault(None, "sync", message))
    elif faulty:
        report.sync_fix["exclude_episodes"] = sorted({*faulty, *dataset.config.exclude_episodes})


def _describe_lag(dataset: DatasetEntry, key: str, frames: int) -> str:
    direction = "behind" if frames > 0 else "ahead of"
    size = f"{abs(frames)} frame{'s' * (abs(frames) > 1)}"
    found = (
        f"{size} ({abs(frames) / dataset.info.fps * 1000:.0f} ms) {direction}"
        if frames
        else "in step with"
    )
    given = (
        f", but its camera_lag is {dataset.camera_lag[key]}" if key in dataset.camera_lag else ""
    )
    return (
        f"{key!r} is {found} the robot's state{given}. Correct that with camera_lag, unless the "
        "robot has the same lag when it runs the policy."
    )


def _lag_summary(
    dataset: DatasetEntry, key: str, lag: Lag, episodes: list[Watched]
) -> dict[str, Any]:
    """Returns a camera's entry in `DatasetReport.camera_lag`."""

    def as_dict(estimate: Lag) -> dict[str, Any]:
        ms = (
            None if estimate.frames is None else round(estimate.frames / dataset.info.fps * 1000, 1)
        )
        size = {"frames": estimate.frames, "ms": ms, "exact_frames": estimate.exact}
        return size | {"confidence": estimate.confidence, "reason": estimate.reason}

    by_episode = [{"episode": w.episode} | as_dict(w.cameras[key].lag) for w in episodes]
    return as_dict(lag) | {"configured": dataset.camera_lag.get(key, 0), "episodes": by_episode}
