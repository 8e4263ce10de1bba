"""The summary names what really limited a run, and gives only advice that fits it."""

from dataclasses import replace

import pytest

from ingest.training.advice import Period, Setup, diagnose
from ingest.training.summary import SummaryBuilder, format_summary
from tests.support import config_for

SETUP = Setup(frames=1000, spare_cpus=8)
FIRST_PASS = {"frames": 10**6}


def waiting_for(stage, cached, workers=8):
    """Returns the whole and the second half of a run that waits throughout."""
    stage_s = dict.fromkeys(("read", "decode", "values", "cache"), 1.0) | {stage: 9.0}
    late = Period(0.4, 5000, stage_s, cached, workers, max_workers=8)
    return replace(late, samples=10_000), late


@pytest.mark.parametrize(
    ("setup", "stage", "cached", "cause", "words"),
    [
        (FIRST_PASS, "decode", 0.1, "first_pass", "later ones read the cache"),
        ({}, "decode", 0.3, "decoding", "frame_cache_gb"),
        (FIRST_PASS | {"caches_frames": False}, "decode", 0, "decoding", "ingest prepare"),
        ({"has_user_code": True}, "values", 1, "user_code", "hook"),
        ({}, "values", None, "workers", "too slowly"),
        (FIRST_PASS | {"is_remote": True}, "read", 0, "remote_reads", "nearer"),
        ({"is_remote": True}, "read", None, "remote_reads", "cache_dir_gb"),
        (FIRST_PASS | {"is_remote": True}, "read", 1, "cache", "fast disk"),
        ({}, "read", 1, "cache", "fast disk"),
        ({}, "cache", 0, "cache", "fast disk"),
        (FIRST_PASS, "read", 0, "local_reads", "cache_mb"),
        ({"spare_cpus": 0}, "read", 1, "cores", "cpus_per_worker"),
        ({"spare_cpus": 0}, "decode", 0, "cores", "cpus_per_worker"),
    ],
)
def test_a_run_that_waits_to_its_end(setup, stage, cached, cause, words):
    found, advice = diagnose(replace(SETUP, **setup), *waiting_for(stage, cached), steps=100)
    assert found == cause and words in advice
    assert ("nearer" in advice) == (words == "nearer")


@pytest.mark.parametrize(
    ("setting", "workers", "words"),
    [
        (None, 0, "before its decode workers had started"),
        (None, 4, "still growing"),
        (None, 8, "at its limit of 8. Add CPUs"),
        (0, 0, "is 0. Unset it"),
        (2, 2, "is 2. Unset it"),
    ],
)
def test_the_pool(setting, workers, words):
    periods = waiting_for("decode", 0, workers)
    assert words in diagnose(replace(SETUP, decode_workers=setting), *periods, steps=100)[1]


@pytest.mark.parametrize(
    ("waits_until", "cached_from", "limit", "cause"),
    [
        (0, 0, "compute", "model"),
        (100, 0, "data", "start"),
        (100, 100, "data", "first_pass"),
        (500, 0, "data", "cache"),
    ],
)
def test_waits_that_have_ended_are_told_from_those_that_last(
    waits_until, cached_from, limit, cause
):
    builder = SummaryBuilder(1000, SETUP)
    for step in range(1, 501):
        wait_s = 9.0 if step == 1 else 0.5 * (step <= waits_until)
        line = {"step": 1000 + step, "loss": 1.0, "samples": 4, "datasets": {"a": 4}, "skipped": 0}
        line |= {"step_s": 1.0, "stage_s": {"read": 2.0, "decode": 1.0}}
        line |= {"frames": 4, "cached_frames": 4 * (step > cached_from)}
        line |= {"workers": 2, "max_workers": 2}
        builder.add([line | {"rank": 0, "wait_s": 0.0}, line | {"rank": 1, "wait_s": wait_s}])
    summary = builder.summary()
    assert (summary["limit"], summary["cause"]) == (limit, cause)
    assert (summary["samples_per_s"], summary["first_batch_s"]) == (8, 9)
    assert summary["waiting"] == pytest.approx(0.5 * max(waits_until - 1, 0) / 499)
    assert summary["longest_wait_s"] == 0.5 * bool(waits_until)
    assert ("limit of 4. Raise loader.memory_gb" in summary["advice"]) == (cause == "cache")
    assert summary["stage_s"] == {"read": 2000, "decode": 1000}
    assert f"{limit}. {summary['advice']}" in format_summary(summary | {"run_dir": "r"})


@pytest.mark.parametrize(("path", "is_remote"), [("/data/a", False), ("s3://bucket/a", True)])
def test_the_setup_follows_the_config(path, is_remote):
    config = config_for(path, None, "sample.hook=tests.plugins:scale_action", frame_cache_gb=0)
    setup = Setup.of(config, {"frames": 7, "datasets": [{"path": path}]}, 3)
    assert setup == Setup(7, 3, None, is_remote, has_user_code=True, caches_frames=False)
