"""Training on several hosts. All tests look at one run of `Scenario`. `-s` prints its figures."""

import re

import pytest

from tests.hosts.cluster import VARIABLES
from tests.hosts.network import Network
from tests.hosts.scenario import EPISODES, LENGTH, PASS_STEPS, Scenario, by_step

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def run():
    with Network(VARIABLES) as network:
        scenario = Scenario(network)
        try:
            scenario.play()
        finally:
            print(scenario.log, f"Seconds: {scenario.seconds}", sep="\n")
        yield scenario


def frames(history):
    return [sorted((episode, frame) for episode, frame, _ in step) for step in history]


def frames_of(host, history):
    return {(episode, frame) for step in history for episode, frame, on in step if on == host}


def cached_share(run, after, steps=PASS_STEPS):
    lines = [line for line in run.metrics if after < line["step"] <= after + steps]
    return sum(line["cached_frames"] for line in lines) / sum(line["frames"] for line in lines)


def test_each_host_decodes_and_keeps_its_own_frames(run):
    held = [frames_of(host, run.history[: run.shrank_at]) for host in "abc"]
    assert len(set.union(*held)) == sum(map(len, held)) == EPISODES * LENGTH
    assert run.made_on("b") == held[1] >= run.made_on("d")
    shares = [cached_share(run, number * PASS_STEPS) for number in range(3)]
    size = sum(path.stat().st_size for path in run.dataset.rglob("*") if path.is_file())
    print(f"Cached, by pass: {shares}. Fetched {run.fetched / size:.3f} times {size:,} bytes.")
    assert min(shares[1:]) >= 0.95
    assert size <= run.fetched <= 1.3 * size


def test_every_step_has_the_samples_of_a_run_on_one_rank(run):
    """So no sample was lost or repeated in the weights, whatever happened to the hosts."""
    assert len(run.history) >= run.grew_at + PASS_STEPS
    assert frames(run.history) == run.on_one_rank(len(run.history))


def test_a_host_that_is_cut_off_only_delays_the_run(run):
    assert re.findall(r"Starting \d of 3|failed", run.log_after_cut) == ["Starting 3 of 3"]


def test_the_others_keep_their_frames_when_a_host_is_killed_and_one_joins(run):
    shrank, grew = run.shrank_at, run.grew_at
    before, without, after = run.history[:shrank], run.history[shrank:grew], run.history[grew:]
    for stage, hosts in ((before, "abc"), (without, "ac"), (after, "acd")):
        assert {on for step in stage for *_, on in step} == set(hosts)
    for host, other in ("ac", "ca"):
        assert frames_of(host, without).isdisjoint(frames_of(other, before))
    for host, earlier in ("aa", "cc", "db"):
        assert frames_of(host, after) <= frames_of(earlier, before)
    shares = [cached_share(run, step) for step in (shrank, grew)]
    print(f"Cached in the pass after the loss, and after the join: {shares}.")
    assert min(shares) >= 0.6


def test_the_run_tells_what_happened(run):
    assert re.findall(r"Starting \d of 3|failed,|Stopped by SIGTERM", run.log)[:5] == [
        *("Starting 3 of 3", "failed,", "Starting 2 of 3", "Starting 3 of 3", "Stopped by SIGTERM")
    ]
    steps = range(1, len(run.history) + 1)
    ranks = {step: 2 if run.shrank_at < step <= run.grew_at else 3 for step in steps}
    expected = [(step, rank) for step in steps for rank in range(ranks[step])]
    assert [(line["step"], line["rank"]) for line in run.metrics] == expected
    for step in (run.shrank_at, run.shrank_at + 1, run.grew_at + 1):
        listed = sorted((each["episode_index"], each["frame_index"]) for each in run.show(step))
        assert listed == frames(run.history)[step - 1]


def test_torchrun_on_two_hosts_has_those_batches_and_one_data_state(run):
    history = by_step(run.torchrun["history"])
    assert {on for *_, on in history[-1]} == {"a", "b"}
    resumed = run.on_one_rank(5, run.torchrun["state"])
    assert frames(history) + resumed == run.on_one_rank(len(history) + 5)
