"""A step's samples come back exactly, whatever the run went through, or else are refused."""

import json
import shutil

import numpy as np
import pytest
import torch

import ingest
from ingest.delivery.sample_log import layout
from tests.jobs.show.support import AUGMENTED, assert_shows, pictures_in, small, train, with_camera
from tests.support import (
    NUMBERS,
    ROOT,
    TOP,
    data_file,
    edit_column,
    ffmpeg_over,
    local_batches,
    local_loader,
    video_file,
    write_marked,
)

HERE = "tests.jobs.show.test_steps"


def test_each_ranks_pictures_and_prompts_come_back_bit_for_bit(marked, tmp_path):
    reworded = {"path": marked, "name": "b", "prompts": {"task 0": ["this", "that"]}}
    config = with_camera([marked, reworded], AUGMENTED)
    seen, _ = train(config, tmp_path, range(1, 4), world_size=2)
    assert any((np.diff(batch["position"]) != 1).any() for step in seen.values() for batch in step)
    for step, batches in seen.items():
        report = assert_shows(tmp_path, step, batches)
    assert [sample["rank"] for sample in report.samples] == [0] * 6 + [1] * 6
    names = [["marked", "b"][index] for batch in batches for index in batch["dataset_index"]]
    assert [sample["dataset"] for sample in report.samples] == names
    shown = pictures_in(report.to_html())
    np.testing.assert_array_equal(shown, np.concatenate([batch[TOP] for batch in batches]))
    assert {"this", "that"} & {task for s in seen.values() for b in s for task in b["task"]}
    assert_shows(tmp_path, 3, batches[1:], ranks=[1])


@pytest.mark.parametrize("passes", [None, 1])
def test_a_step_has_its_last_version_after_crashes_and_changes(
    marked, tmp_path, monkeypatch, passes
):
    monkeypatch.setattr(layout, "PART_LINES", 3)
    config = small({"path": marked, "episodes": [0, 3]}, passes=passes)
    first, states = train(config, tmp_path, range(1, 9), world_size=3)
    second, _ = train(config, tmp_path, range(4, 8), 2, states[3])  # It crashes, and is redone.
    other = {"path": marked, "name": "other", "episodes": [1]}
    mixed = small([{"path": marked, "episodes": [0, 3]}, other], passes=passes, batch_size=5)
    third, states = train(mixed, tmp_path, range(4, 7), 2, states[3])
    assert third[5][0]["position"].tolist() != second[5][0]["position"].tolist()
    with pytest.raises(
        ingest.ConfigError, match=r"has no step 7\. Its sample log has steps 1 to 6"
    ):
        ingest.show(tmp_path, 7)
    last, _ = train(mixed, tmp_path, range(7, 17), 4, states[6])
    for step, batches in (first | third | last).items():
        if step in (1, 3, 4, 6, 7, 8, 16):
            assert_shows(tmp_path, step, batches)


@pytest.mark.parametrize("passes", [None, 1])
def test_steps_before_and_after_frames_were_left_out(marked, tmp_path, passes):
    """Each resume changes the frames, and the last one edits a side table in place."""
    table, run = tmp_path / "marks.csv", tmp_path / "run"
    table.write_text("episode_index,good\n" + "".join(f"{e},1\n" for e in range(7)))
    entry = {"path": marked, "episodes": [0, 1, 3], "tables": {"marks": {"path": str(table)}}}
    seen, changes, state = {}, ["mixture.where=marks.good = 1"], None
    for first, change in [
        (1, "loader.seed=0"),
        (5, "mixture.datasets.0.exclude_episodes=[1]"),
        (9, "mixture.datasets.0.where=frame_index % 3 > 0"),
        (13, "mixture.datasets.0.exclude_episodes=[]"),
        (17, "loader.seed=0"),
    ]:
        if first == 17:
            table.write_text(table.read_text().replace("3,1", "3,0"))
        changes.append(change)
        config = small(entry, *changes, passes=passes)
        steps, states = train(config, run, range(first, first + 5), 2, state)
        seen, state = seen | steps, states[first + 3]
    assert 1 not in np.concatenate([b["episode_index"] for s in range(5, 13) for b in seen[s]])
    for step in (4, 5, 8, 9, 12, 13, 16, 17, 21):
        assert_shows(run, step, seen[step])


def test_skipped_samples_are_in_no_step(damaged, tmp_path):
    edit_column(data_file(damaged), "timestamp", lambda times: [9.0, *times[1:]])
    config = small(damaged, "mixture.on_error=skip", "mixture.max_skipped_episodes=1")
    seen, _ = train(config, run := tmp_path / "run", range(5))
    assert 0 not in np.concatenate([batch["episode_index"] for (batch,) in seen.values()])
    for step, batches in seen.items():
        assert_shows(run, step, batches)


def test_a_run_is_shown_after_it_has_moved_with_its_statistics_and_data(marked, tmp_path):
    data, run = shutil.copytree(marked, tmp_path / "a/data"), tmp_path / "a/run"
    streams = NUMBERS | {"state": NUMBERS["state"] | {"normalize": "zscore"}}
    ingest.stats(config := small(data, f"sample.norm_stats={tmp_path}/stats", streams=streams))
    seen, _ = train(ingest.copy_statistics(config, str(run)), run, [1])
    shutil.rmtree(tmp_path / "stats")
    (tmp_path / "a").rename(tmp_path / "b")
    assert_shows(tmp_path / "b/run", 1, seen[1])
    (tmp_path / "b/data").rename(tmp_path / "renamed")
    with pytest.raises(ingest.IngestError, match=r"(?s)Cannot rebuild step 1.*datasets.N.path="):
        ingest.show(tmp_path / "b/run", 1)
    moved = [f"mixture.datasets.0.path={tmp_path}/renamed"]
    assert_shows(tmp_path / "b/run", 1, seen[1], overrides=moved)


def test_a_dataset_may_grow_but_not_shrink(tmp_path):
    root, run = write_marked(tmp_path / "d", [20, 30, 25], cameras=()), tmp_path / "run"
    seen, _ = train(small(root, "mixture.validation_fraction=0.3"), run, [1])
    for lengths, has_grown in ([20, 30, 25, 9, 11], True), ([20, 30, 24], False), ([20, 30], False):
        shutil.rmtree(root)
        write_marked(root, lengths, cameras=())
        if has_grown:
            assert_shows(run, 1, seen[1])
        else:
            with pytest.raises(ingest.IngestError, match="Cannot rebuild step 1"):
                ingest.show(run, 1, exact=False)


def one_number_changed(root, batch):
    row = int(batch["index"][2]) + 1  # In the window of one sample.
    edit_column(data_file(root), "action", lambda a: [*a[:row], [*a[row][:2], 7.0], *a[row + 1 :]])


def pictures_changed(root, batch):
    for number in range(3):
        ffmpeg_over(video_file(root, number), "-vf", "eq=contrast=0.9", "-qp", 0)


@pytest.mark.parametrize("change", [one_number_changed, pictures_changed])
def test_changed_values_are_refused_unless_asked_for(damaged, tmp_path, change):
    seen, _ = train(with_camera(damaged), run := tmp_path / "run", [1])
    samples = assert_shows(run, 1, seen[1]).samples
    change(damaged, seen[1][0])
    with pytest.raises(ingest.DataError, match=r"other values than they had.*--inexact"):
        ingest.show(run, 1)
    report = ingest.show(run, 1, exact=False)
    assert report.samples == samples and "values differ" in report.notes[0]


def test_other_frames_are_refused_even_if_asked_for(marked, tmp_path):
    train(small(marked), tmp_path, [1])
    (part,) = tmp_path.glob("sample_log/rank-*/*")
    header, entry = map(json.loads, part.read_text().splitlines())
    entry["positions"] = [[200, 206]]
    part.write_text("".join(json.dumps(x, separators=(",", ":")) + "\n" for x in (header, entry)))
    with pytest.raises(ingest.DataError, match="lead to other frames"):
        ingest.show(tmp_path, 1, exact=False)


def noise(values, rng):
    return values | {"state": values["state"] + np.random.default_rng().random()}


def renumbered(sample):
    return sample | {"episode_index": sample["episode_index"] + 100}


@pytest.mark.parametrize(
    ("transform", "note"),
    [(noise, "cannot be drawn again"), (lambda values, rng: noise(values, rng), "Python object")],
)
def test_transforms_that_cannot_be_repeated_are_left_out(marked, tmp_path, transform, note):
    seen, _ = train(small(marked).replace({"sample.transforms": [transform]}), tmp_path, [1])
    report = ingest.show(tmp_path, 1)
    places = np.stack([seen[1][0]["episode_index"], seen[1][0]["frame_index"]], 1)
    np.testing.assert_array_equal(report.batches[0].columns["state"][:, :2], places)
    assert note in report.notes[0] and note in report.to_html()


def test_a_built_in_transform_as_an_object_and_a_hook_are_repeated(marked, tmp_path):
    config = with_camera(marked, f"sample.hook={HERE}:renumbered")
    config = config.replace({"sample.transforms": [ingest.augment.RandomCrop((20, 20))]})
    seen, _ = train(config, tmp_path, [1])
    (shown,) = ingest.show(tmp_path, 1).batches
    np.testing.assert_array_equal(shown.columns[TOP], seen[1][0][TOP])
    assert [s.episode_index + 100 for s in shown.samples] == seen[1][0]["episode_index"].tolist()


def by_threads(values, rng):
    return values | {"state": values["state"] + torch.get_num_threads()}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_result_that_depends_on_torchs_threads_is_repeated(marked, tmp_path, threads):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with ingest.loader(small(marked, f"sample.transforms=[{HERE}:by_threads]")) as loader:
            log, batch = loader.log_samples(tmp_path), next(iter(loader))
            log.record(1)
        torch.set_num_threads(2)
        assert_shows(tmp_path, 1, [batch])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def scaler(config, factor):
    return lambda sample: {"scaled": sample["state"] * factor}


@pytest.mark.parametrize(
    ("replay", "note"),
    [
        ({"call": f"{HERE}:scaler", "args": {"factor": 2}}, None),
        ({"call": f"{HERE}:scaler", "args": {"factor": 3}}, "gives other results"),
        ({"call": "not_installed:scaler"}, "in the trainer's environment"),
        (None, "did not record that function"),
    ],
)
def test_map_sample_is_shown_only_if_it_comes_out_the_same(marked, tmp_path, replay, note):
    with ingest.loader(small(marked), map_sample=scaler(None, 2), format="numpy") as loader:
        log = loader.log_samples(tmp_path, replay=replay)
        batch = next(iter(loader))
        log.record(0)
    assert batch.keys() == {"scaled", "position", "dataset_index"}
    report = ingest.show(tmp_path, 0)
    columns = report.batches[0].columns
    np.testing.assert_array_equal(
        2 * columns["state"] if note else columns["scaled"], batch["scaled"]
    )
    assert note in report.notes[0] if note else not report.notes
    assert [s["frame_index"] for s in report.samples] == (batch["scaled"][:, 1] / 2).tolist()


def test_peeks_accumulation_and_lookahead_do_not_shift_the_steps(marked, tmp_path):
    with local_loader(small(marked)) as loader:
        kept = iter(loader)
        next(kept)
        log, batches = loader.log_samples(tmp_path), iter(loader)
        taken = [next(batches), next(batches)]
        next(iter(loader))
        log.record(1)
        for _ in range(2):
            taken.append(next(batches))
            log.record(2)
        taken += [next(batches), next(batches)]
        log.record(3, batches=1)
        log.record(4, batches=1)
        assert_shows(tmp_path, 4, taken[5:])  # Before the log's thread has written it.
    for step, batches in enumerate([taken[:2], taken[2:4], taken[4:5], taken[5:]], 1):
        assert_shows(tmp_path, step, batches)


def test_a_samplers_epochs_are_shown(marked, tmp_path):
    sampler, seen = [299, 3, 3, 150, 7, 41, 0, 77], []
    with local_loader(with_camera(marked, AUGMENTED), sampler=sampler) as loader:
        log = loader.log_samples(tmp_path)
        next(iter(loader))
        for batch in (batch for _ in range(2) for batch in loader):
            log.record(len(seen))
            seen.append(batch)
    for step, batch in enumerate(seen):
        assert_shows(tmp_path, step, [batch])


def test_a_ray_train_shard_is_shown_and_a_rank_that_lacks_the_step_is_named(marked, tmp_path):
    seen = []
    for rank in range(3):
        with local_batches(small(marked), None, rank, 3) as batches:
            log = batches.log_samples(tmp_path)
            seen.append(next(batches))
            log.record(1)
            if rank < 2:  # The last rank is killed, and the second is at the end of its data.
                rank or next(batches)
                log.record(2)
    assert_shows(tmp_path, 1, seen)
    report = ingest.show(tmp_path, 2)
    assert {sample["rank"] for sample in report.samples} == {0}
    assert "lacks this step for the ranks 2 of 3" in report.notes[0]


def test_a_run_on_object_storage_is_shown_and_holds_no_secret(marked, s3):
    shutil.copytree(marked, s3.root / "shown/marked")
    options = f"mixture.storage_options={json.dumps(s3.options())}"
    seen, _ = train(small("s3://shown/marked", options), "s3://shown/run", [1, 2], world_size=2)
    assert_shows("s3://shown/run", 2, seen[2], overrides=[options])
    files = [path for path in (s3.root / "shown/run").rglob("*") if path.is_file()]
    assert len(files) == 3 and not any("secret_key" in path.read_text() for path in files)


def test_a_version_1_log_is_shown():
    """Its two ranks had the first steps, and then one rank resumed, with a second dataset."""
    run = ROOT / "tests/stored/sample-log-1"
    overrides = [f"mixture.datasets.*.path={ROOT}/tests/stored/prepared-1/d"]
    for step, samples in json.loads((run / "samples.json").read_text()).items():
        report = ingest.show(run, int(step), overrides=overrides)
        assert report.samples == samples and not report.notes
    assert ingest.show(run, overrides=overrides).step == 3
