"""Finding a spike, the page at any size, and the command."""

import math

import numpy as np
import pandas as pd
import pytest

import ingest
from ingest.jobs.show import page, run
from ingest.jobs.show.outliers import find_outliers
from ingest.jobs.show.spikes import choose_step, steps_to_search
from tests.jobs.show.support import pictures_in, small, train, with_camera
from tests.support import NUMBERS, TOP, command_here, saved

FALLING = [9 / step for step in range(1, 41)]


@pytest.mark.parametrize(
    ("changes", "step", "reason"),
    [
        ({30: 2.0, 35: 1.0}, 30, "worst loss spike: 2, after a median of 0.4.* steps 35 .1."),
        ({40: 2.0}, 40, "worst loss spike"),
        ({9: 99.0, 20: math.nan, 21: math.nan}, 20, "first step whose loss is nan"),
        ({}, 1, "never rose"),
        (dict.fromkeys(range(1, 41), -math.inf), 40, "recorded no loss"),
    ],
)
def test_which_step_is_shown_by_default(changes, step, reason):
    losses = pd.Series(dict(enumerate(FALLING, 1)) | changes)
    assert choose_step(losses)[0] == step
    assert pd.Series([choose_step(losses)[1]]).str.contains(reason).all()
    assert bool(steps_to_search(losses)) == (reason == "never rose")


def test_the_losses_of_ranks_and_steps_that_were_replaced_do_not_count(marked, tmp_path):
    def loss(step, rank):
        return {(2, 2): 4.0, (5, 2): 90.0, (6, 0): 90.0}.get((step, rank), 1.0)

    _, states = train(small(marked), tmp_path, range(1, 7), 3, loss=loss)
    assert ingest.show(tmp_path).step == 5
    train(small(marked), tmp_path, range(4, 6), 2, states[3], lambda *_: 1.0)
    report = ingest.show(tmp_path)
    assert (report.step, report.loss) == (2, 2.0)
    assert report.to_html().index("Rank 2") < report.to_html().index("Rank 0")


def test_padding_and_absent_streams_are_no_outliers():
    values = np.random.default_rng(0).normal(100, 1, (12, 4, 3)).astype(np.float32)
    real, present = np.ones((12, 3), bool), np.arange(12) != 1
    values[0, :, 2], real[0, 2], values[1], values[5, 3, 1], values[7, 0, 0] = 0, 0, 0, 130, np.nan
    reward = np.float32(np.arange(12) == 3)
    batch = {"a": values, "a_dim_mask": real, "a_mask": present, "r": reward}
    (found,) = find_outliers([batch], np.arange(12), ["a", "r"])
    assert [row for row, o in enumerate(found) if o and o.score > 4] == [5, 7]
    assert str(found[5]).startswith("a[1] reaches 130, 1") and str(found[7]) == "a[0] reaches nan"


def test_a_robot_with_larger_units_is_no_outlier():
    values = np.random.default_rng(0).normal(size=(20, 4, 3))
    datasets = np.repeat([0, 1, 2], [13, 5, 2])
    values[datasets > 0] *= 57
    values[2, 0, 0] = 40
    (found,) = find_outliers([{"a": values}], datasets, ())
    assert [row for row, o in enumerate(found) if o and o.score > 4] == [2]


def test_a_fresh_batch_needs_no_statistics_and_keeps_text_as_text(marked, tmp_path):
    text = '<script>alert("x")</script> {{ 7 * 7 }}'
    entry = {"path": marked, "name": "<b>", "prompts": {f"task {n}": [text] for n in range(3)}}
    streams = {
        "<i>": {"source": TOP, "offsets": [-1, 0]},
        "gone": {"size": [8, 8], "optional": True},
    }
    streams |= {"actions": NUMBERS["actions"] | {"normalize": "zscore", "pad_to": 5}}
    config = small(entry, f"sample.norm_stats={tmp_path}/absent", streams=streams)
    out = tmp_path / "new/page.html"
    assert "not normalised" in command_here("show", saved(config, tmp_path), "--out", out).stdout
    html = out.read_text()
    assert html.count("&lt;script&gt;alert(&#34;x&#34;)&lt;/script&gt; {{ 7 * 7 }}") == 6
    assert "<script" not in html and "<i>" not in html and "<b><b>" not in html
    assert html.count("Masked: gone") == 6 and html.count("<path") == 6 * 3
    with ingest.loader(config.replace({"sample.streams.*.normalize": None})) as loader:
        np.testing.assert_array_equal(pictures_in(html), next(iter(loader))["<i>"].flatten(0, 1))


def test_a_large_step_lists_all_and_draws_the_ranks_that_matter(marked, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "MAX_SAMPLES", 12)
    monkeypatch.setattr(page, "_EXACT_BYTES", 1)
    seen, _ = train(with_camera(marked), tmp_path, [1], 5, loss=lambda _, rank: float(rank == 3))
    report = ingest.show(tmp_path, 1)
    frames = [frame for batch in seen[1] for frame in batch["frame_index"]]
    assert [sample["frame_index"] for sample in report.samples] == frames
    decoded = [batch.rank for batch in report.batches if batch.columns]
    assert len(decoded) == 2 and 3 in decoded and "only 2 of its 5 batches" in report.notes[0]
    html = report.to_html()
    assert (len(pictures_in(html)), html.count(", thumbnail<"), html.count(" · frame ")) == (
        1,
        11,
        30,
    )


def test_what_is_no_run_or_no_step_is_refused(marked, tmp_path):
    train(small(marked), tmp_path / "run", [5, 6])
    (tmp_path / "old/checkpoints").mkdir(parents=True)
    for target, arguments, message in [
        (tmp_path / "run", {"step": 4}, "no step 4. Its sample log has steps 5 to 6"),
        (tmp_path / "run", {"ranks": [1]}, "no rank 1"),
        (tmp_path / "old", {}, "has no sample_log"),
        (tmp_path / "typo", {"step": 1}, "There is no .*typo"),
        (marked, {"step": 1}, "Only a run has steps"),
    ]:
        with pytest.raises(ingest.ConfigError, match=message):
            ingest.show(target, **arguments)
