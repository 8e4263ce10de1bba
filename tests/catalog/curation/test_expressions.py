import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.plan.plan import Plan
from tests.catalog.curation.support import LENGTHS, config_with, frames_where, kept, pairs
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    command_here,
    config_for,
    data_file,
    edit_column,
    in_order,
    samples,
    saved,
)


@pytest.mark.parametrize(
    ("where", "is_kept"),
    [
        ("intervention", lambda e, row: 10 <= row < 15),
        ('"observation.state"[2] >= 33', lambda e, row: row >= 33),
        ("observation.state[1] = 2", lambda e, row: e == 2),
        ("task LIKE '% 1' -- a comment", lambda e, row: (e + row // 30) % 3 == 1),
        ("length > 45 AND timestamp < 0.11", lambda e, row: e in (1, 3) and row < 4),
        ("episodes.length - FRAME_INDEX <= 2", lambda e, row: LENGTHS[e] - row <= 2),
        ("list_contains(tasks, 'task 0')", lambda e, row: e != 1),
        ("CASE WHEN episode_index = 1 THEN true END", lambda e, row: e == 1),
        ("list_sum(list_transform(action[:2], lambda x: x * 2)) = 4", lambda e, row: e + row == 2),
        (
            "frame_index = max(frame_index) OVER (PARTITION BY episode_index)",
            lambda e, row: row == LENGTHS[e] - 1,
        ),
        ("length > (SELECT avg(length) FROM episodes)", lambda e, row: e in (1, 3)),
        ("frame_index > (SELECT max(frame_index) - 3 FROM frames)", lambda e, row: row > 56),
    ],
)
@pytest.mark.usefixtures("shared_database")
def test_where_keeps_the_frames_it_is_true_for(labelled, monkeypatch, where, is_kept):
    monkeypatch.setattr("ingest.catalog.curation.rules._CHUNK_FRAMES", 70)
    assert kept(labelled, where=where) == frames_where(is_kept)


def test_windows_see_the_frames_that_are_filtered_out(labelled):
    streams = NUMBERS | {TOP: {}}
    found = in_order(config_with(labelled, streams, where="frame_index % 7 = 1"))
    assert pairs(found) == frames_where(lambda e, row: row % 7 == 1)
    np.testing.assert_array_equal(found["actions"][0, :, 1], [1, 2, 3, 4])
    assert_shows_its_row(found)


def test_a_datasets_expression_replaces_the_mixtures(labelled):
    entries = [{"path": labelled}, {"path": labelled, "where": "intervention"}]
    entries.append({"path": labelled, "where": True})
    described = ingest.describe(config_for(entries, NUMBERS, "mixture.where=episode_index = 0"))
    assert [d["frames"] for d in described["datasets"]] == [40, 20, 185]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"where": "intervension"}, "where uses the column 'intervension'.*'intervention'"),
        ({"where": "task = cube"}, "'cube'.*single quotes"),
        ({"where": "frame_index < 0"}, "where is true for none"),
        ({"where": "task"}, "true or false"),
        ({"where": "true; DROP TABLE frames"}, "not one SQL expression"),
        ({"where": "true FROM frames"}, "not one SQL expression"),
        ({"where": "true) OR (false"}, "not one SQL expression"),
        ({"where": "random() < 0.5"}, r"random\(\).*hash"),
        ({"where": "now() > '2020-01-01'"}, r"now\(\)"),
        ({"where": "avg(frame_index) > 3"}, "OVER"),
        ({"where": "unnest(action) > 0"}, "one value for each frame"),
        ({"where": f'"{TOP}" IS NULL'}, "neither numbers nor text"),
        ({"frame_weight": "action"}, "a number"),
        ({"frame_weight": "0"}, "frame_weight is zero for all"),
        ({"frame_weight": "3 - frame_index"}, "negative in episode 0, row 4"),
        ({"frame_weight": "nullif(episode_index, 2)"}, "null or NaN in episode 2, row 0"),
        ({"frame_weight": "1 / frame_index"}, "(infinite|null or NaN) in episode 0, row 0"),
    ],
)
@pytest.mark.usefixtures("shared_database")
def test_a_faulty_expression_is_refused_by_name(labelled, settings, words):
    with pytest.raises(ingest.ConfigError, match=f"Dataset 'labelled': .*{words}"):
        kept(labelled, **settings)


def test_a_frame_that_is_filtered_out_needs_no_weight(labelled):
    found = kept(labelled, where="frame_index > 1", frame_weight="ln(frame_index)")
    assert found == frames_where(lambda e, row: row > 1)


@pytest.mark.parametrize("table", ["read_csv('{}')", "'{}'", "read_text('{}')", "glob('{}')"])
def test_an_expression_reads_no_file(labelled, tmp_path, table):
    (file := tmp_path / "other.csv").write_text("a\n1\n")
    with pytest.raises(ingest.ConfigError, match=r"where .*no file"):
        kept(labelled, where=f"EXISTS (SELECT 1 FROM {table.format(file)})")


def test_names_and_paths_stay_text(labelled, tmp_path):
    root, odd = shutil.copytree(labelled, tmp_path / 'it\'s "here"; --'), "a \"b'); --"
    table = pa.table({"episode_index": [0, 1, 2, 3], odd: [0, 1, 0, 0]})
    pq.write_table(table, root / "*'.parquet")
    quoted = odd.replace('"', '""')
    found = kept(root, tables={odd: "*'.parquet"}, where=f'"{quoted}"."{quoted}" = 1')
    assert found == frames_where(lambda e, row: e == 1)


def test_rule_results_are_cached_until_the_rows_change(labelled, tmp_path, monkeypatch):
    root = shutil.copytree(labelled, tmp_path / "copy")
    shutil.rmtree(root / "videos")
    before = kept(root, where="intervention")
    with monkeypatch.context() as patch:
        patch.setattr("ingest.catalog.curation.rules.read_many_rows", None)
        assert kept(root, where="intervention") == before
    edit_column(data_file(root), "intervention", lambda values: [False] * len(values))
    assert kept(root, where="intervention") == [frame for frame in before if frame[0] > 1]


def test_rows_that_are_stored_out_of_order_get_the_right_results(labelled, tmp_path):
    root = shutil.copytree(labelled, tmp_path / "copy")
    table = pq.read_table(data_file(root))
    pq.write_table(table.take(np.r_[39:-1:-1, 40:100]), data_file(root), row_group_size=50)
    edit_column(data_file(root, 1), "index", None)
    assert kept(root, where="action[2] = 11") == frames_where(lambda e, row: row == 11)


def test_an_episode_that_the_rules_cannot_read(labelled, tmp_path):
    root = shutil.copytree(labelled, tmp_path / "copy")
    data_file(root, 1).write_bytes(b"")
    with pytest.raises(ingest.DataError, match=r"episode 2: .*exclude_episodes"):
        kept(root, where="intervention")
    config = config_with(root, NUMBERS, "mixture.on_error=skip", where="intervention")
    assert ingest.describe(config)["datasets"][0]["dropped"] == {"unreadable": 85, "where": 90}


@pytest.mark.parametrize("gop", [1, 2, 10, 250])
def test_frames_come_as_often_as_their_weights_say(labelled, gop):
    weight = (
        "CASE WHEN intervention THEN 4 WHEN frame_index = 3 THEN 0 ELSE 0.5 + episode_index END"
    )
    entries = [{"path": labelled, "frame_weight": weight, "weight": 3}]
    entries.append({"path": labelled, "weight": 1})
    found = Plan(open_catalog(config_for(entries, NUMBERS)), [gop, gop]).samples(0, 133_333)
    is_weighted = found.dataset == 0
    assert is_weighted.mean() == pytest.approx(0.75, abs=0.002)
    episode, row = np.array(frames_where(lambda e, row: True)).T
    weights = np.where(row // 5 == 2, 4, np.where(row == 3, 0, 0.5 + episode))
    counts = Counter(zip(found.episode_slot[is_weighted], found.frame[is_weighted], strict=True))
    shares = (
        np.array([counts[frame] for frame in zip(episode, row, strict=True)]) / is_weighted.sum()
    )
    for value in np.unique(weights):
        expected = weights[weights == value].sum() / weights.sum()
        assert shares[weights == value].sum() == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(shares, weights / weights.sum(), rtol=0.25)


def test_weighted_samples_show_their_rows(labelled):
    config = config_with(labelled, {TOP: {}}, frame_weight="1 + 8 * intervention::INT")
    assert_shows_its_row(found := samples(config, 384))
    assert np.mean(found["frame_index"] // 5 == 2) == pytest.approx(180 / 345, abs=0.05)


def test_a_finite_stream_says_that_it_has_each_frame_alike(labelled, caplog):
    config = config_with(labelled, NUMBERS, "loader.passes=1", frame_weight="episode_index")
    assert pairs(in_order(config)) == frames_where(lambda e, row: e > 0)
    assert set(ingest.dataset(config).frame_weights().round(2)) == {0.52, 1.04, 1.55}
    assert "frame_weight only leaves out" in caplog.text


def test_statistics_are_of_what_is_sampled(labelled, tmp_path):
    config = config_with(labelled, where="frame_index < 20", frame_weight="1 + episode_index")
    found = ingest.stats(config, tmp_path)["groups"]["labelled"]["norm_stats"]["state"]
    drawn = np.array([f for f in frames_where(lambda e, row: row < 20) for _ in range(1 + f[0])])
    np.testing.assert_allclose(found["mean"][:2], drawn.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(found["std"][:2], drawn.std(axis=0), rtol=1e-4)
    assert (found["q01"][:2], found["q99"][:2]) == ([0, 0], [3, 19])


def test_a_prepared_dataset_keeps_the_rules_results(labelled, tmp_path):
    rules = {"where": "episode_index > 0 AND NOT intervention", "frame_weight": "episode_index"}
    config = config_with(labelled, NUMBERS | {TOP: {}}, **rules)
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    np.testing.assert_array_equal(in_order(prepared)["actions"], in_order(config)["actions"])
    weights = [ingest.dataset(each).frame_weights() for each in (prepared, config)]
    np.testing.assert_allclose(*weights)


def test_describe_prints_what_each_rule_drops(labelled, tmp_path):
    rules = {"where": "episode_index < 2", "frame_weight": "intervention", "drop_first": 1}
    path = saved(config_with(labelled, NUMBERS, "train.steps=10", **rules), tmp_path)
    (found,) = json.loads(command_here("describe", path, "--json").stdout)["datasets"]
    assert found["ranges_of"]["frames"] == found["frames"]
    assert found["dropped"] == {"drop_first": 4, "where": 83, "frame_weight": 88}
    assert (found["frames"], found["share"], found["times_seen"]["mean"]) == (10, 1, 32)
    text = " ".join(command_here("describe", path).stdout.split())
    assert "dropped by where 83 44.9%" in text and "seen 32.00 times" in text


def test_an_episode_of_any_dataset_is_plotted(labelled):
    entries = [labelled, {"path": labelled, "name": "few", "where": "intervention"}]
    figure = ingest.plots.curation(config_for(entries, {TOP: {}}), "few", episode=2)
    assert figure.get_suptitle() == "few, episode 2: 5 of 35 frames kept" and len(figure.axes) == 7


def test_a_renamed_column_goes_by_its_new_name(labelled):
    found = kept(labelled, rename={"intervention": "human"}, where="human")
    assert found == frames_where(lambda e, row: row // 5 == 2)
