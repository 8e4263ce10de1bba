"""The graph on a real Ray."""

import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import ray
import torch
import uv
from torch.utils.data import DistributedSampler

import ingest
from ingest.graph.coordinator import get_coordinator
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    joined,
    local_batches,
    marked_episode,
    samples,
    saved,
    wait_until,
    with_entry,
)

pytestmark = pytest.mark.usefixtures("cluster", "workers_only")


def take(batches, count):
    return joined(itertools.islice(batches, count))


def small(root, *overrides, **loader):
    return config_for(root, NUMBERS, *overrides, **{"decode_workers": 1} | loader)


def workers():
    """The pool's processes, found among this process's own descendants."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            found += [child] if "ReadAndDecode" in " ".join(child.cmdline()) else []
        except psutil.Error:
            continue
    return found


@contextmanager
def all_cpus_held():
    holder = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        # Ray never gets back the CPUs of a group that is removed while it is being placed.
        assert holder.wait(60)
        wait_until(lambda: not ray.available_resources().get("CPU"))
        yield
    finally:
        ray.util.remove_placement_group(holder)


def test_batches_are_the_planned_samples_as_tensors_even_on_a_full_cluster(marked):
    streams = NUMBERS | {TOP: {}, "past": {"source": TOP, "offsets": [-3, 0], "size": [16, 16]}}
    config = config_for(marked, streams, passes=1, decode_workers=1)
    dataset = ingest.stream(config)
    with all_cpus_held():
        batches = list(ingest.batches(dataset, config))
    assert [len(batch["task"]) for batch in batches] == [32] * 9 + [12]
    first, described = batches[0], ingest.describe(config)
    assert set(first) == set(described["shapes"])
    assert isinstance(first["task"], list)
    for key in set(first) - {"task"}:
        assert first[key].shape == (32, *described["shapes"][key])
        assert first[key].dtype == getattr(torch, described["dtypes"][key])
    found = joined(batches)
    order = np.argsort(found["position"])
    np.testing.assert_equal({key: values[order] for key, values in found.items()}, samples(config))
    assert_shows_its_row(found)
    first[TOP].zero_()  # The trainer owns its batch.


def test_an_endless_stream_is_an_ordinary_dataset_at_its_defaults(marked):
    dataset = ingest.stream(config_for(marked, NUMBERS, block_size=64))
    dataset = dataset.map(lambda row: row | {"twice": 2 * row["index"]})
    dataset = dataset.filter(lambda row: row["episode_index"] == 2)
    rows = dataset.select_columns(["twice", "actions"]).take(2)
    assert [(row["twice"], row["actions"][0, 0]) for row in rows] == [(202, 2)] * 2


def test_a_union_has_all_of_both_and_no_data_state(marked):
    first, second = (
        small(marked, passes=1),
        small({"path": marked, "episodes": [0, 1]}, passes=2, seed=1),
    )
    union = ingest.stream(first).union(ingest.stream(second))
    batches = ingest.batches(union, first, format="numpy")
    assert np.bincount(joined(batches)["index"]).tolist() == [3] * 101 + [1] * 199
    with pytest.raises(ingest.ConfigError, match="as union"):
        batches.state_dict()


def test_a_mapped_stream_resumes_and_counts_its_skips(damaged):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    config = small(damaged, "mixture.on_error=skip", passes=1, shuffle=False, block_size=16)
    dataset = ingest.stream(config).map_batches(
        lambda batch: batch | {"one": batch["index"] * 0 + 1}
    )
    assert "one" in dataset.schema().names  # This runs the graph once before.
    batches = ingest.batches(dataset, config, format="numpy")
    before = take(batches, 3)
    state = batches.state_dict()
    assert len(joined(batches)["one"]) == 240 - 96
    assert batches.stats.skipped == {"marked": 60} and batches.state_dict()["done"] == [[0, 300]]
    resumed = joined(local_batches(config, state))
    assert sorted([*before["index"], *resumed["index"]]) == [*range(41), *range(101, 300)]


def tokens_and_blocks():
    """Returns how many tokens the newest graph has emitted, and how many blocks it has started."""

    def count(coordinator):
        *_, newest = (t for c in coordinator._channels.values() for t in c.trackers.values())
        return newest._tokens_issued, newest._next_block

    return ray.get(get_coordinator().__ray_call__.remote(count))


def count_block_statistics():
    gc.collect()
    return sum(type(value).__name__ == "BlockStats" for value in gc.get_objects())


def test_one_pool_serves_every_pass_is_bounded_and_ends_with_the_iterator(marked, monkeypatch):
    monkeypatch.setattr("ingest.graph.stats_leak._KEPT_BLOCKS", 8)
    hook, before = "sample.hook=tests.plugins:note_worker", count_block_statistics()
    streams = {"action": {"horizon": 100, "pad_to": 10}}  # Blocks of 128 KB.
    config = config_for(marked, streams, hook, block_size=32, decode_workers=2)
    batches = ingest.batches(ingest.stream(config), config, format="numpy")
    found = take(batches, 150)
    assert len(set(found["position"])) == 150 * 32
    pids = set(found["pid"].tolist())
    while len(pids) < 2:  # The second worker may start late.
        pids.update(next(batches)["pid"].tolist())
    for number in range(5):
        assert sorted(found["index"][found["position"] // 300 == number]) == list(range(300))
    assert set(batches.stats.stage_s) == {"plan", "read", "values", "pack"}

    def has_paused():
        counts = tokens_and_blocks()
        time.sleep(1)
        return counts == tokens_and_blocks()

    wait_until(has_paused, 30)
    tokens, blocks = tokens_and_blocks()
    assert tokens < blocks + 1000 and blocks < batches.stats.samples / 32 + 50
    assert 0 < count_block_statistics() - before < 50  # Untrimmed, there are two for each block.
    assert set(take(batches, 60)["pid"].tolist()) <= pids
    del batches
    gc.collect()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 30)


@pytest.mark.parametrize("strict", [False, True])
def test_a_slow_block_holds_back_others_only_in_strict_order(tmp_path, strict):
    release = tmp_path / "gate"
    ingest.write_dataset(tmp_path / "d", [marked_episode(0, 64) | {"task": str(release)}], 30)
    loader = {"passes": 4, "block_size": 32, "strict_batch_order": strict, "decode_workers": 1}
    config = config_for(
        tmp_path / "d", {"action": {}}, "sample.hook=tests.plugins:wait_at_gate", **loader
    )
    batches = ingest.batches(ingest.stream(config), config)
    if strict:
        wait_until((tmp_path / "gate-passed-by").exists)
        release.touch()
        assert joined(batches)["position"].tolist() == list(range(256))
    else:
        assert sorted(take(batches, 7)["position"]) == list(range(32, 256))
        release.touch()
        assert joined(batches)["position"].tolist() == list(range(32))


def test_blocks_that_are_large_for_the_object_store_keep_coming(marked):
    streams = {"action": {"horizon": 100, "pad_to": 100}}
    config = config_for(marked, streams, block_size=72, decode_workers=1)  # Blocks of 2.9 MB.
    context = ray.data.DataContext.get_current().copy()
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=10_000_000
    )
    with ray.data.DataContext.current(context):
        dataset = ingest.stream(config)
    with ingest.batches(dataset, config) as batches:
        assert sum(len(batch["task"]) for batch in itertools.islice(batches, 24)) == 24 * 32


class Endless:
    def __iter__(self):
        return (7 * i % 300 for i in itertools.count())


def test_samplers_are_followed_as_given(marked):
    datasets = [{"path": marked, "episodes": [3], "weight": 0}, {"path": marked, "weight": 1}]
    config = config_for(datasets, NUMBERS, batch_size=8, decode_workers=0)
    stored = np.array([*range(102, 139), *range(300)])
    sampler = DistributedSampler(range(337), num_replicas=2, rank=1, seed=3)
    sampler.set_epoch(2)
    found = joined(ingest.batches(ingest.stream(config, sampler=sampler), config))
    assert found["index"].tolist() == stored[list(sampler)].tolist()
    assert found["dataset_index"].tolist() == [int(i >= 37) for i in sampler]
    # Two workers finish their blocks out of order. There are more than one read task's worth.
    hook = "sample.hook=tests.plugins:dawdle"
    config = small(marked, hook, block_size=16, decode_workers=2)
    with ingest.batches(ingest.stream(config, sampler=Endless()), config) as batches:
        assert take(batches, 40)["index"].tolist() == list(itertools.islice(Endless(), 1280))


def test_a_killed_worker_loses_and_doubles_nothing(marked):
    wait_until(lambda: not workers(), 30)
    config = config_for(
        marked,
        NUMBERS,
        "sample.hook=tests.plugins:dawdle",
        passes=6,
        block_size=48,
        decode_workers=2,
    )
    with local_batches(config) as batches:
        before = take(batches, 4)
        state = json.loads(json.dumps(batches.state_dict()))
    batches = ingest.batches(ingest.stream(config, state=state), config)
    middle = take(batches, 1)
    os.kill(workers()[0].pid, signal.SIGKILL)
    found = joined([before, middle, *batches])
    assert sorted(found["position"]) == list(range(1800))
    assert set(np.bincount(found["index"])) == {6}


def test_a_cluster_that_is_too_small_is_refused(marked, monkeypatch):
    # A Ray that we started ourselves may be oversubscribed. This one stands for a joined cluster.
    monkeypatch.setattr("ingest.graph.cluster.start._managed_job", None)
    cpus = int(ray.cluster_resources()["CPU"])
    message = f"needs {cpus + 1} CPUs, one per worker, but the cluster has {cpus}"
    with pytest.raises(ingest.SetupError, match=message):
        ingest.stream(config_for(marked, decode_workers=cpus + 1))
    with pytest.raises(ingest.SetupError, match="no GPU is free"):
        ingest.stream(config_for(marked, decode_device="cuda"))


def test_a_bad_runtime_env_is_a_plain_error(marked):
    with pytest.raises(ingest.ConfigError, match=r"^loader.runtime_env: .*'pip'"):
        ingest.stream(config_for(marked, runtime_env={"pip": 3}))
    config = config_for(marked, NUMBERS, runtime_env={"conda": "no-such-environment"})
    for run in (
        lambda: next(ingest.batches(ingest.stream(config), config)),
        lambda: ingest.check(config),
    ):
        with pytest.raises(ingest.SetupError, match=r"^Ray cannot build [^\n]*(?i:conda)[^\n]*$"):
            run()


def test_a_script_under_uv_needs_no_decoder_and_shows_only_our_error(marked, damaged, tmp_path):
    edit_column(data_file(damaged), "timestamp", with_entry(46, 9.0))
    loader = {"runtime_env": {"env_vars": {"FLAVOUR": "own"}}, "decode_workers": 1}
    config = config_for(marked, None, "sample.hook=tests.plugins:note_environment", **loader)
    script = f"""
import sys
sys.modules['torchcodec'] = sys.modules['av'] = None
import ray  # Ray reads its settings now, before ingest can set any.
import ingest
config = ingest.load_config(sys.argv[1])
batch = next(iter(running := ingest.loader(config)))
print('RESULT', batch['flavour'][0], batch['{TOP}'].dtype)
print('JOB', dict(ray.get_runtime_context().runtime_env))
changes = ['mixture.datasets.0.path={damaged}', 'sample.streams={{action: {{}}}}']
config = ingest.parse_config(config, changes)
list(ingest.batches(ingest.stream(config), config))
"""
    uv_run = [uv.find_uv_bin(), "run", "--no-project", "--offline", "--python", sys.executable]
    line = [*uv_run, "python", "-c", script, saved(config, tmp_path)]
    result = subprocess.run(line, capture_output=True, text=True)
    assert "JOB {}" in result.stdout, result.stderr  # Ray's uv hook would set `py_executable`.
    assert "RESULT own torch.uint8" in result.stdout
    assert result.stderr.count("Traceback") == 1 and "ray::" not in result.stderr, result.stderr
    assert "DataError: Dataset 'marked', episode 1: row" in result.stderr
    assert "ray.kill" not in result.stderr and "constructor arguments" not in result.stderr
