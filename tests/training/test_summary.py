"""The summary's figures, against lines of metrics whose right answers are known."""

import io
import json
import time
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from ingest.training.advice import Setup
from ingest.training.progress import follow_status
from ingest.training.summary import SummaryBuilder, format_summary


def summary_of(steps, ranks=1, resumed=0, change=lambda step, rank: {}):
    """Step n has the loss n. The first takes 9 s, and each other one 0.5 s, with 1 ms a sample."""
    builder = SummaryBuilder(resumed, Setup(frames=1000, spare_cpus=8))
    for step in range(1, steps + 1):
        line = {"step": resumed + step, "loss": float(step), "samples": 4, "datasets": {"a": 4}}
        line |= dict.fromkeys(("skipped", "frames", "cached_frames", "workers", "max_workers"), 0)
        times = (9.0, 8.0, 7.0) if step == 1 else (0.5, 0.0, 0.004)
        line |= {"step_s": times[0], "wait_s": times[1], "stage_s": {"values": times[2]}}
        builder.add([line | {"rank": rank} | change(step, rank) for rank in range(ranks)])
    summary = json.loads(json.dumps(builder.summary())) | {"run_dir": "run"}
    return summary, format_summary(summary)


@pytest.mark.parametrize("resumed", [0, 1000])
@pytest.mark.parametrize("ranks", [1, 32])
@pytest.mark.parametrize(
    ("steps", "first", "last"),
    [(2, 1, 2), (5, 1.5, 4.5), (20, 5.5, 15.5), (41, 10.5, 31.5), (100, 10.5, 90.5)],
)
def test_the_figures_hold_for_any_length_and_number_of_ranks(steps, first, last, ranks, resumed):
    summary, text = summary_of(steps, ranks, resumed)
    assert (summary["first_loss"], summary["last_loss"]) == (first, last)
    assert f"{first:g} -> {last:g}" in text
    assert (summary["samples"], summary["samples_per_s"]) == (4 * ranks * steps, 8 * ranks)
    assert summary["stage_ms"] == {"values": pytest.approx(1)} and "values 1.000" in text
    assert summary["limit"] == ("compute" if steps >= 10 else "unknown")


def test_one_step_prints_no_trend_speed_or_waits():
    summary, text = summary_of(1, resumed=7)
    assert summary["samples_per_s"] is summary["waiting"] is None and summary["cause"] == "short"
    assert "loss     1\n" in text and not any(s in text for s in ("samples/s", "waits", "stages"))


def test_validation_is_no_part_of_the_speed_and_says_when_it_ran():
    validated = {"validation_loss": 0.25, "validation_s": 30.0, "step_s": 30.5}
    summary, text = summary_of(12, change=lambda step, _: validated if step == 10 else {})
    assert summary["samples_per_s"] == 8 and "validation 0.25 at step 10" in text


def test_ranks_count_by_their_samples():
    small = {"loss": 100.0, "samples": 1, "datasets": {"a": 1}}
    summary, _ = summary_of(2, ranks=2, change=lambda _, rank: small if rank else {})
    assert (summary["first_loss"], summary["samples_per_s"]) == ((4 + 100) / 5, 10)


def test_datasets_that_are_not_listed_are_counted():
    _, text = summary_of(10, change=lambda step, _: {"datasets": {f"d{step}": 4}})
    assert "d8 10.0% and 2 more" in text


def test_a_log_file_gets_no_rate_that_includes_the_start_or_the_shutdown(monkeypatch):
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    status = {"stage": "Training", "step": 200, "loss": 0.5, "first_batch_at": time.time()}
    run_dir = SimpleNamespace(read=lambda name: json.dumps(status))
    with tqdm(total=200, unit="step") as bar, follow_status(bar, run_dir, 0):
        pass
    *_, during, closing = log.getvalue().strip().split("\r")
    assert "?step/s" in during and closing.strip().endswith("200/200, loss=0.5000")
