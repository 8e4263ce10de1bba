"""How often `check --sync` finds what is planted in the real recordings, and what is not there."""

import argparse
import itertools
import tempfile
from collections import Counter
from unittest import mock

import numpy as np

import ingest
from tests.bench import workloads
from tests.jobs.check.pictures import planting
from tests.jobs.check.pictures.planting import REAL, STATE, WRIST, findings
from tests.support import TOP, run_here


def checked(episodes, fps):
    """The verdict on these episodes, once they have been encoded again."""
    with tempfile.TemporaryDirectory() as folder:
        ingest.write_dataset(folder, episodes, fps, encoding=ingest.Encoding(crf=23))
        return ingest.check(folder, sync=True).datasets[0]


def answers(verdict):
    """The lag in frames by camera and episode, where None stands for the whole dataset."""
    return {
        (key, own.get("episode")): own["frames"]
        for key, lag in verdict.camera_lag.items()
        for own in (lag, *lag["episodes"])
    }


def shifts(name, episodes, fps):
    """An episode that gives no answer when it is untouched is held to its dataset's."""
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
    """Each starts at a random one of the rows after which the picture changes more than usual."""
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
    """From no added lag to five frames."""
    slopes = [np.linspace(0, 5, len(episode[STATE])).round().astype(int) for episode in episodes]
    found = findings(checked(list(map(planting.late, episodes, slopes)), fps))
    return Counter(kind for _, kind in found) + Counter(planted=len(episodes))


def swaps(name, episodes, fps):
    """piper's one episode is cut into four. The others' two cameras are their one's two halves."""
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
    for module in ("scan", "pictures.run"):
        mock.patch(f"ingest.jobs.check.{module}.run_tasks", run_here).start()
    for name in arguments.datasets:
        episodes = planting.real_episodes(workloads.footage().parent, name)
        for trial in arguments.trials:
            print(name, trial, dict(trials[trial](name, episodes, REAL[name][0])), flush=True)
