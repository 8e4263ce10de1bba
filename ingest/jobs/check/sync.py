"""`check --sync`: from the watched episodes to each camera's lag, the findings and their remedy."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.config import Config
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check import watching
from ingest.jobs.check.episodes import Fault
from ingest.jobs.check.pictures.lag import Lag, differs, lag_of, pooled
from ingest.jobs.check.pictures.swaps import find_swaps
from ingest.jobs.check.verdict import Verdict
from ingest.jobs.check.watching import Watched

_TASKS = 2000  # At most, for one dataset.


@dataclass(frozen=True)
class Sighting:
    """A finding about one episode, with the frames that show it."""

    warning: Fault
    keys: list[str]
    rows: list[int]


@dataclass
class SyncResult:
    """What the page shows of one dataset."""

    catalog: Catalog
    episodes: list[Watched]
    lags: dict[str, Lag] = field(default_factory=dict)
    sightings: list[Sighting] = field(default_factory=list)

    def note(self, watched: Watched, kind: str, message: str, *keys: str) -> None:
        rows = np.linspace(watched.rows[0], watched.rows[-1], 6)[1:-1].astype(int).tolist()
        warning = Fault(watched.episode, kind, message, keys[0])
        self.sightings.append(Sighting(warning, list(keys), rows))


def check_sync(
    datasets: Mapping[int, DatasetEntry], verdicts: list[Verdict], config: Config, deep: bool
) -> dict[str, SyncResult]:
    """Adds to the verdicts of the `datasets`, which are by number."""
    results, tasks = {}, []
    for number, dataset in datasets.items():
        if not (keys := watching.camera_keys(dataset)):
            continue
        if not watching.state_keys(dataset):
            lag = Lag(None, reason="there is no observation.state, and no stream named state")
            verdicts[number].camera_lag = {key: _summary(dataset, key, lag, []) for key in keys}
            continue
        catalog = watching.watching_catalog(config, dataset)
        results[number] = SyncResult(catalog, [])
        chosen = list(watching.rows_to_watch(dataset, deep).items())
        size = max(len(chosen) // _TASKS, 1)
        for start in range(0, len(chosen), size):
            own = dict(chosen[start : start + size])
            tasks.append(Task(catalog, own, sum(map(len, own.values()))))
    for task, watched in run_tasks(watching.watch, tasks, config.loader, "Watching"):
        results[task.shared.datasets[0].number].episodes += watched
    for number, result in results.items():
        _judge(result, datasets[number], verdicts[number])
    return {datasets[number].name: result for number, result in results.items()}


def _judge(result: SyncResult, dataset: DatasetEntry, verdict: Verdict) -> None:
    result.episodes.sort(key=lambda watched: watched.episode)
    verdict.warnings += [Fault(w.episode, "sync", w.problem) for w in result.episodes if w.problem]
    result.episodes = [watched for watched in result.episodes if not watched.problem]
    verdict.watched_episodes = len(result.episodes)
    _find_stills(result, dataset.info.fps)
    _find_swaps(result, watching.camera_keys(dataset))
    lags = dict(dataset.camera_lag)
    for key in watching.camera_keys(dataset):
        lag = result.lags[key] = _find_lag(result, key, verdict)
        verdict.camera_lag[key] = _summary(dataset, key, lag, result.episodes)
        if lag.frames is not None and lag.frames != lags.get(key, 0):
            verdict.warnings.append(Fault(None, "lag", _about_lag(dataset, key, lag.frames), key))
            lags[key] = lag.frames
    if lags != dataset.camera_lag:
        rename = dataset.config.rename
        measured = {*lags, *(rename.get(key, key) for key in lags)}
        unused = {k: lag for k, lag in dataset.config.camera_lag.items() if k not in measured}
        verdict.sync_fix["camera_lag"] = unused | {key: lag for key, lag in lags.items() if lag}
    result.sightings.sort(key=lambda sighting: sighting.warning.episode or 0)
    verdict.warnings += [sighting.warning for sighting in result.sightings]
    _exclude(result, dataset, verdict)


def _find_stills(result: SyncResult, fps: float) -> None:
    ranges = np.array([watched.joint_ranges for watched in result.episodes])
    for watched, own in zip(result.episodes, ranges, strict=True):
        # Within an episode, a parked robot's creeping looks like any other motion.
        if not (own > 0.2 * np.median(ranges, axis=0)).any():
            continue
        for key, observation in watched.cameras.items():
            for still in observation.stills:
                first, last = watched.rows[still.start], watched.rows[still.stop - 1]
                message = (
                    f"{key!r} is {still.kind} from row {first} to row {last} "
                    f"({(last + 1 - first) / fps:.1f} s), while the robot moves."
                )
                around = np.clip(
                    [first - 3, first, last, last + 1], watched.rows[0], watched.rows[-1]
                )
                warning = Fault(watched.episode, still.kind, message, key)
                result.sightings.append(Sighting(warning, [key], np.unique(around).tolist()))


def _find_swaps(result: SyncResult, keys: list[str]) -> None:
    for first, second in itertools.combinations(keys, 2):
        sound = {
            watched.episode: watched
            for watched in result.episodes
            if not (watched.cameras[first].stills or watched.cameras[second].stills)
        }
        signatures = {
            number: (watched.cameras[first].signature, watched.cameras[second].signature)
            for number, watched in sound.items()
        }
        for number in find_swaps(signatures):
            message = f"{first!r} and {second!r} each show what the other does in most episodes."
            result.note(sound[number], "swapped", message, first, second)


def _find_lag(result: SyncResult, key: str, verdict: Verdict) -> Lag:
    """The lag of most episodes. Those that have another, or none that is steady, are noted."""
    faulty = {sighting.warning.episode for sighting in result.sightings if key in sighting.keys}
    sound = [watched for watched in result.episodes if watched.episode not in faulty]
    scored = []
    for watched in sound:
        observation = watched.cameras[key]
        if drift := observation.drift:
            message = f"the lag of {key!r} goes from about {drift[0]} to {drift[1]} frames."
            result.note(watched, "drift", message, key)
        elif observation.scores is not None:
            scored.append((watched, observation.lag, observation.scores))
    if not scored:
        reasons = [watched.cameras[key].lag.reason for watched in sound]
        return Lag(None, reason=next(iter(reasons), "no episode is fit to be measured"))
    told = sorted(lag.exact for _, lag, _ in scored if lag.exact is not None)
    whole = lag_of(pooled([scores for _, _, scores in scored]))
    if not told:
        return whole
    usual = told[len(told) // 2] if len(told) > 2 or whole.exact is None else whole.exact
    odd = {w.episode: (w, lag) for w, lag, scores in scored if differs(scores, lag, usual)}
    agreeing = len(told) - len(odd)
    if odd and agreeing <= len(odd) and (agreeing or whole.exact is None):
        groups: dict[int, list[int]] = {}
        for watched, lag, _ in scored:
            if lag.frames is not None:
                groups.setdefault(lag.frames, []).append(watched.episode)
        listed = "; ".join(f"{frames} in episodes {own}" for frames, own in sorted(groups.items()))
        message = (
            f"{key!r} has no lag that most episodes share. In frames, it is {listed}. List the "
            "dataset once for each lag, with its own episodes and camera_lag."
        )
        verdict.warnings.append(Fault(None, "lag", message, key))
        return Lag(None, min(whole.confidence, 0.4), "the episodes disagree")
    for watched, lag in odd.values():
        message = (
            f"the lag of {key!r} is {lag.frames} frames, but {Lag(usual).frames} in most episodes."
        )
        result.note(watched, "lag", message, key)
    rest = [scores for watched, _, scores in scored if watched.episode not in odd]
    return lag_of(pooled(rest)) if odd and rest else whole


def _exclude(result: SyncResult, dataset: DatasetEntry, verdict: Verdict) -> None:
    faulty = {s.warning.episode for s in result.sightings if s.warning.episode is not None}
    if faulty and len(faulty) == len(result.episodes):
        message = (
            "every episode that was watched has a finding, so none is suggested for exclusion. "
            "Leave that camera out of sample.streams, or the stretches out with frame_ranges."
        )
        verdict.warnings.append(Fault(None, "sync", message))
    elif faulty:
        verdict.sync_fix["exclude_episodes"] = sorted({*faulty, *dataset.config.exclude_episodes})


def _about_lag(dataset: DatasetEntry, key: str, frames: int) -> str:
    how = "behind" if frames > 0 else "ahead of"
    size = f"{abs(frames)} frame{'s' * (abs(frames) > 1)}"
    found = (
        f"{size} ({abs(frames) / dataset.info.fps * 1000:.0f} ms) {how}"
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


def _summary(dataset: DatasetEntry, key: str, lag: Lag, episodes: list[Watched]) -> dict[str, Any]:
    def as_dict(own: Lag) -> dict[str, Any]:
        ms = None if own.frames is None else round(own.frames / dataset.info.fps * 1000, 1)
        told = {"frames": own.frames, "ms": ms, "exact_frames": own.exact}
        return told | {"confidence": own.confidence, "reason": own.reason}

    each = [{"episode": w.episode} | as_dict(w.cameras[key].lag) for w in episodes]
    return as_dict(lag) | {"configured": dataset.camera_lag.get(key, 0), "episodes": each}
