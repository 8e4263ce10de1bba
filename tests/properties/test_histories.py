"""For any config and any history of a run, no frame is lost or repeated, and ranks keep in step."""

import copy
import dataclasses
import itertools
import json
import shutil
from collections import Counter

import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.plan.state_io import read_state
from ingest.samples import memory
from tests.properties.cases import LENGTHS, Draw, with_other_frames
from tests.properties.checks import episodes_of
from tests.support import local_loader


@pytest.fixture(autouse=True)
def small_blocks_can_be_split(monkeypatch):
    monkeypatch.setattr(memory, "_MIN_BLOCK_BYTES", 0)


def with_little_memory(config, samples):
    """Leaves room for the trainer's batches and for blocks of so many samples."""
    plan = memory.plan_memory(open_catalog(config), samples)
    config = config.replace({"loader.memory_gb": (plan.total(0) + 1) / memory.GB})
    assert memory.plan_memory(open_catalog(config), 12).block_size <= samples
    return config


class Job:
    """One start of a run, with a loader for each rank."""

    def __init__(self, draw, case, state):
        self._draw, self._case = draw, case
        world_size, config = draw.choice([1, 2, 3]), case.config
        if draw.random() < 0.3:
            config = with_little_memory(config, draw.choice([2, 5]))
        # The second kind gets its blocks out of order, as from a pool of workers.
        make = draw.choice([ingest.loader, local_loader])
        self.loaders = [
            make(config, rank=rank, world_size=world_size, format="numpy")
            for rank in range(world_size)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state)

    def train(self, steps):
        """Takes so many steps, or with None the rest of the epoch. Returns the samples' places."""
        for _ in range(self._draw.choice([0, 0, 1, 2])):
            if peeked := next(iter(self._draw.choice(self.loaders)), None):
                peeked["state"][:] = 0  # As one who scales a picture to log it.
        each = [list(itertools.islice(loader, steps)) for loader in self.loaders]
        places = self._case.check(itertools.chain(*each))
        assert len(set(map(len, each))) == 1
        return places

    def stop(self):
        states = [json.loads(json.dumps(loader.state_dict())) for loader in self.loaders]
        for loader in self.loaders:
            loader.close()
        return self._draw.choice([states, ingest.merge_states(states)])


def changed(case, draw, young_robots=None):
    """Returns the case with another batch size and other weights, and perhaps as it once was."""
    tree = copy.deepcopy(case.tree)
    tree["loader"]["batch_size"] = draw.choice([3, 4, 8])
    if "passes" not in tree["loader"]:  # A default block holds a hundred passes over these robots.
        tree["loader"]["block_size"] = draw.choice([5, 12])
    for entry in tree["mixture"]["datasets"]:
        if entry.get("weight"):
            entry["weight"] = draw.choice([1, 2, 3])
        if young_robots:
            entry["path"] = str(young_robots / entry["name"])
    return dataclasses.replace(case, tree=tree)


def test_a_run_that_is_stopped_and_changed_gives_each_frame_its_due(case, young_robots, tmp_path):
    """In two of three cases, each start also selects other frames."""
    draw, passes = Draw(case.seed), case.tree["loader"].get("passes")
    seen, state, starts_young = Counter(), None, draw.randrange(3)
    always, weighted = set(case.frequencies()), set()
    for start in range(4):
        is_young, now = start < starts_young, case
        if case.seed % 3:
            tree = with_other_frames(draw, case.tree, tmp_path, missing=int(is_young))
            now = dataclasses.replace(case, tree=tree)
        always &= now.frequencies().keys()
        weighted |= {
            n for n, e in enumerate(now.tree["mixture"]["datasets"]) if "frame_weight" in e
        }
        now = changed(now, draw, young_robots if is_young else None)
        job, frames = Job(draw, now, state), now.frequencies()
        steps = draw.randrange(2, 6) if start < 3 else 8
        if passes:  # Half is left, so that each rank of the next start has some.
            left = sum(passes - seen[place] for place in frames) // (2 * passes)
            steps = min(steps, (left - 3) // (job.loaders[0].batch_size * len(job.loaders)))
        places = job.train(None) if passes and start == 3 else job.train(steps) if steps > 1 else []
        assert set(places) <= frames.keys()
        seen.update(places)
        state = job.stop()
    if passes:  # A frame that joins in the second pass has missed the first.
        assert {seen[place] for place in (frames if passes == 1 else always)} <= {passes}
        assert frames.keys() <= seen.keys() and max(seen.values()) == passes
        return
    # Ending the run with the last pass that it has begun must fill every gap, and repeat nothing.
    parts = [part for part in read_state(state).end_phase().values() if part.consumed]
    tree = copy.deepcopy(now.tree)
    most = max(part.consumed[-1][1] // max(part.frames, 1) + 2 for part in parts)
    tree["loader"]["passes"] = most
    seen.update(Job(draw, dataclasses.replace(case, tree=tree), state).train(None))
    assert frames.keys() <= seen.keys()
    for number in range(len(tree["mixture"]["datasets"])):
        counts = [seen[place] for place in always if place[0] == number]
        assert sum(counts) == most * len(counts) or (case.seed % 3 and number in weighted)
        if number not in weighted or not tree["loader"].get("shuffle", True):
            assert set(counts) <= {most}
            assert all(count <= most for place, count in seen.items() if place[0] == number)


def test_epochs_that_are_stopped_by_length_are_whole(case):
    draw, tree = Draw(case.seed), copy.deepcopy(case.tree)
    tree["loader"] |= {"passes": 1, "batch_size": 3}
    finite, state = dataclasses.replace(case, tree=tree), None
    for _ in range(2):
        job = Job(draw, finite, state)
        for _ in range(2):
            steps = draw.choice([len(job.loaders[0]), None])
            assert Counter(job.train(steps)) == Counter(finite.frequencies().keys())
        state = job.stop()


@pytest.mark.parametrize("seed", range(12))
def test_no_episode_changes_sides(seed, robots, young_robots, tmp_path):
    draw, everything = Draw(seed), set(range(len(LENGTHS["arm"])))
    mixture = {"validation_fraction": draw.uniform(0.05, 0.7), "validation_seed": seed}
    held_out = episodes_of("validation", robots / "arm", mixture)
    assert episodes_of("train", robots / "arm", mixture) == everything - held_out
    assert abs(len(held_out) - mixture["validation_fraction"] * len(everything)) <= 1

    copied = shutil.copytree(robots / "arm", tmp_path / f"copy-{seed}")
    assert episodes_of("validation", copied, mixture) == held_out
    assert episodes_of("validation", young_robots / "arm", mixture) == held_out - {max(everything)}
    some = {0, *draw.sample(sorted(everything), 4)}
    assert episodes_of("train", robots / "arm", mixture, episodes=sorted(some)) == some - held_out
