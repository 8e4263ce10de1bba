"""How often `check --sync` finds what is planted in the real recordings, and what is not there."""

import argparse
import itertools
import tempfile
from collections import Counter

import numpy as np

import ingest
from tests.bench import workloads
from tests.jobs.check.pictures import planting
from tests.jobs.check.pictures.planting import REAL, STATE, WRIST, findings
from tests.support import TOP, config_for


def checked(episodes, fps):
    """Encodes the episodes again, and returns the verdict of the picture checks."""
    with tempfile.TemporaryDirectory() as folder:
        ingest.write_dataset(folder, episodes, fps, encoding=ingest.Encoding(crf=23))
        return ingest.check(config_for(folder, decode_workers=0), sync=True).datasets[0]


def answers(verdict):
    """Returns the lag in frames by camera and episode. None stands for the whole dataset."""
    return {
        (key, result.get("episode")): result["frames"]
        for key, lag in verdict.camera_lag.items()
        for result in (lag, *lag["episodes"])
    }


def shifts(name, episodes, fps):
    """Plants lags. An untouched episode without an answer is compared with its dataset's."""
    base = checked(episodes, fps)
    exact = {key: lag["exact_frames"] for key, lag in base.camera_lag.items()}
    print(name, "untouched:", findings(base), exact)
    counts, before = Counter(), answers(base)
    for shift in {*range(-5, 6)} - {0}:
        moved = episodes
        for key in base.camera_lag:
            moved = [planting.late(episode, shift, key) for episode in moved]
        verdict = checked(moved, fps)
        counts.update(kind for _, kind in findings(verdict))
        for (key, episode), frames in answers(verdict).items():
            kind, was = "dataset" if episode is None else "episode", before[key, episode]
            was = before[key, None] if was is None else was
            outcome = "told only when shifted" if was is None else was + shift == frames
            counts[kind, "untold" if frames is None else outcome] += 1
    return counts


def other_joints(name, episodes, fps):
    counts = Counter()
    for turn in range(1, len(episodes)):
        others = episodes[turn:] + episodes[:turn]
        verdict = checked(list(map(planting.with_joints_of, episodes, others)), fps)
        for (_, episode), frames in answers(verdict).items():
            counts["dataset" if episode is None else "episode", frames is not None] += 1
        counts.update(kind for _, kind in findings(verdict))
    return counts


def freezes(name, episodes, fps):
    """Plants freezes, each at a random row after which the picture changes more than usual."""
    random, counts = np.random.default_rng(0), Counter()
    for seconds, _ in itertools.product((0.6, 1, 3), range(max(2, 6 // len(episodes)))):
        rows, planted = round(seconds * fps), []
        for episode in episodes:
            frames = episode[TOP][:, ::4, ::4].astype(float)
            change = np.abs(frames[rows:] - frames[:-rows]).mean(axis=(1, 2, 3))
            start = random.choice(np.flatnonzero(change > np.median(change)))
            planted.append(planting.frozen(episode, start, start + rows))
        found = {e for e, kind in findings(checked(planted, fps)) if kind == "frozen"}
        counts[seconds, "found"] += len(found)
        counts[seconds, "missed"] += len(episodes) - len(found)
    return counts


def drifts(name, episodes, fps):
    """Plants a lag that grows from zero to five frames."""
    slopes = [np.linspace(0, 5, len(episode[STATE])).round().astype(int) for episode in episodes]
    found = findings(checked(list(map(planting.late, episodes, slopes)), fps))
    return Counter(kind for _, kind in found) + Counter(planted=len(episodes))


def swaps(name, episodes, fps):
    """Swaps two cameras. piper's episode is cut into four, and the others' camera into two."""
    if name == "piper":
        starts = range(0, 300, 75)
        episodes = [{k: v[at : at + 75] for k, v in episodes[0].items()} for at in starts]
    else:
        episodes = [e | {TOP: e[TOP][:, :, :64], WRIST: e[TOP][:, :, 64:]} for e in episodes]
    counts = Counter(("untouched", kind) for _, kind in findings(checked(episodes, fps)))
    for number, episode in enumerate(episodes):
        planted = [*episodes[:number], planting.swapped(episode), *episodes[number + 1 :]]
        found = [e for e, kind in findings(checked(planted, fps)) if kind == "swapped"]
        counts["found" if number in found else "missed"] += 1
        counts["false"] += len(set(found) - {number})
    return counts


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (shifts, other_joints, freezes, drifts, swaps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--datasets", nargs="+", choices=REAL, default=list(REAL))
    arguments = parser.parse_args()
    for name in arguments.datasets:
        episodes = planting.real_episodes(workloads.footage().parent, name)
        for trial in arguments.trials:
            print(name, trial, dict(trials[trial](name, episodes, REAL[name][0])), flush=True)
