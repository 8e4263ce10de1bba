"""NaN is missing, as NULL is, and a frame without a score gets no weight by accident."""

import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.curation.idle import moving_rows
from ingest.config.curation import DropIdle
from tests.catalog.curation.support import config_with

pytestmark = pytest.mark.usefixtures("shared_database")
SCORE = np.float32([0.5, 1, 2, 4, np.nan, np.nan, 3, -1])  # Two episodes of four frames.
SCORED = [0, 1, 2, 3, 6, 7]
EPISODE, ROW = np.divmod(np.arange(8), 4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has SCORE as a column, in a list, and in side tables with NaNs and with missing rows."""
    root, action = tmp_path_factory.mktemp("missing") / "d", np.stack([ROW, SCORE], 1, dtype="f4")
    episodes = [
        {"score": SCORE[rows], "action": action[rows]} for rows in np.split(np.arange(8), 2)
    ]
    ingest.write_dataset(root, episodes, 30, version="v2.1")
    table = pa.table({"episode_index": EPISODE, "frame_index": ROW, "value": SCORE})
    (root / "scores").mkdir()
    pq.write_table(table, root / "scores/nans.parquet")
    pq.write_table(table.take(SCORED), root / "scores/gaps.parquet")
    path = root / "meta/episodes.jsonl"
    lines = zip(path.read_text().splitlines(), [1.0, np.nan], strict=True)
    path.write_text("".join(json.dumps(json.loads(x) | {"grade": g}) + "\n" for x, g in lines))
    return root


def weights(root, **rules):
    """Each selected frame's weight, by its number in the dataset."""
    selection = open_catalog(config_with(root, {"action": {}}, **rules)).datasets[0].selection
    slots, rows = selection.frame_indices()
    found = np.ones(len(rows)) if selection.weights is None else selection.weights
    return dict(zip((4 * slots + rows).tolist(), found.tolist(), strict=True))


SOURCES = ["score", "action[2]", "nans.value", "gaps.value", "(score * 2 / 2)"]


@pytest.mark.parametrize("x", SOURCES)
def test_the_advantage_recipe_leaves_out_frames_without_a_score(root, x):
    rules = {"where": f"{x} > quantile_cont({x}, 0.3) OVER ()"}
    found = weights(root, frame_weight=f"least(exp({x}), 20)", **rules)
    best = np.flatnonzero(np.nanquantile(SCORE, 0.3) < SCORE)
    assert found == pytest.approx({at: min(np.exp(SCORE[at]), 20) for at in best})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("{x} > 2.5", [3, 6]),
        ("NOT {x} < 2.5", [3, 6]),
        ("{x} <> 1", [0, 2, 3, 6, 7]),
        ("{x} NOT BETWEEN 0 AND 3", [3, 7]),
        ("{x} NOT IN (1, 2)", [0, 3, 6, 7]),
        ("{x}", SCORED),
        ("least({x}, 20) > 2.5", [3, 6]),
        ("greatest({x}, 0) < 1", [0, 7]),
        ("list_min([{x}, 20]) > 2.5", [3, 6]),
        ("NOT isinf({x})", SCORED),
        ("CASE WHEN {x} > 2.5 THEN true ELSE false END", [3, 6]),
        ("{x} IS NOT NULL AND if({x} < 2.5, false, true)", [3, 6]),
        ("CASE WHEN {x} < 2.5 THEN false WHEN {x} IS NULL THEN true ELSE true END", [3, 4, 5, 6]),
        ("avg(CASE WHEN {x} > 2.5 THEN 1 ELSE 0 END) OVER () = 2 / 8", list(range(8))),
        ("{x} IS NULL", [4, 5]),
        ("coalesce({x}, -5) < -2", [4, 5]),
        ("isnan({x})", [4, 5]),
        ("NOT isnan({x})", SCORED),
        ("isfinite({x})", SCORED),
        ("NOT isfinite({x})", [4, 5]),
        ("{x} <> 'NaN'::FLOAT", SCORED),
        ("NOT bool_or(isnan({x})) OVER (PARTITION BY episode_index)", [0, 1, 2, 3]),
        ("{x} = max({x}) OVER (PARTITION BY episode_index)", [3, 6]),
        ("{x} > (SELECT avg({x}) FROM frames)", [2, 3, 6]),
        ("percent_rank() OVER (ORDER BY {x}) > 0.7", [3, 6]),
        ("row_number() OVER (ORDER BY {x} DESC) <= 2", [3, 6]),
        ("index IN (SELECT index FROM frames ORDER BY {x} DESC LIMIT 2)", [3, 6]),
        ("index IN (SELECT i FROM (SELECT index i, {x} FROM frames ORDER BY 2 DESC LIMIT 1))", [3]),
    ],
)
@pytest.mark.parametrize("x", ["score", "action[2]", "gaps.value"])
def test_where_takes_nan_as_it_takes_null(root, x, where, expected):
    assert list(weights(root, where=where.format(x=x))) == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("grade > 0", [0, 1, 2, 3]),
        ("episode_index IN (SELECT episode_index FROM episodes WHERE grade > 0)", [0, 1, 2, 3]),
        ("frame_index / frame_index > 0", [1, 2, 3, 5, 6, 7]),
        ("NOT isnan(list_sum(action))", SCORED),
        ("list_max(action) > 3.5", [3]),
        ("len(list_filter(action, lambda x: isnan(x))) = 0", SCORED),
        ("len([x FOR x IN action IF x > 3.5]) > 0", [3]),
        ("isfinite(sum(score) OVER (PARTITION BY episode_index))", [0, 1, 2, 3]),
    ],
)
def test_nan_in_lists_in_episodes_and_from_arithmetic(root, where, expected):
    assert list(weights(root, where=where)) == expected


@pytest.mark.parametrize(
    "weight",
    [
        "least(exp({x}), 20)",
        "greatest({x}, 0.1)",
        "least(greatest({x}, 0), 100)",
        "CASE WHEN {x} > 1 THEN 4 ELSE 1 END",
        "CASE WHEN {x} > 1 THEN 4 WHEN frame_index >= 0 THEN 2 END",
        "CASE {x} WHEN 1 THEN 4 ELSE 1 END",
        "if({x} > 1, 4, 1)",
        "1 + ({x} > 1)::INT",
        "2 + sign({x})",
        "list_min([exp({x}), 20])",
        "rank() OVER (ORDER BY {x})",
        "coalesce(frame_index, 0) + least(abs({x}), 20)",
        "CASE WHEN {x} > 1 THEN 4 WHEN frame_index IS NULL THEN 0 ELSE 1 END",
    ],
)
@pytest.mark.parametrize("x", ["score", "gaps.value"])
def test_a_weight_that_depends_on_a_missing_value_is_refused(root, x, weight):
    with pytest.raises(ingest.ConfigError, match=r"episode 1, row 0, .* 2 frames.*coalesce"):
        weights(root, frame_weight=weight.format(x=x))


@pytest.mark.parametrize(
    "where", ["CASE WHEN {x} < 0 THEN false ELSE true END", "if({x} < 0, 0, 1) = 1"]
)
@pytest.mark.parametrize("x", ["score", "gaps.value"])
def test_else_may_not_keep_a_frame_without_a_score(root, x, where):
    with pytest.raises(ingest.ConfigError, match=r"only because a null or NaN .* IS NULL"):
        weights(root, where=where.format(x=x))


@pytest.mark.parametrize("text", ["0,1.5\n1,NaN", "0,1.5\n1,", '0,"1,5"\n1,nan', "0, 1.5\n1, NaN "])
def test_a_csv_may_mark_a_missing_score(root, tmp_path, text):
    (file := tmp_path / "t.csv").write_text(f"episode_index,rating\n{text}\n")
    assert list(weights(root, tables={"t": str(file)}, where="rating > 1")) == [0, 1, 2, 3]


def test_a_nan_from_arithmetic_gets_no_weight(root):
    with pytest.raises(ingest.ConfigError, match="episode 0, row 0"):
        weights(root, frame_weight="least(frame_index / frame_index, 20)")


@pytest.mark.parametrize(
    "weight",
    [
        "coalesce(least(exp({x}), 20), 7)",
        "least(coalesce({x}, 7), 20) + ({x} IS NOT NULL)::INT * 2",
        "CASE WHEN isnan({x}) THEN 7 ELSE greatest({x}, 1) END",
        "CASE WHEN isfinite({x}) THEN greatest({x}, 1) ELSE 7 END",
        "CASE WHEN {x} > 1 THEN 4 WHEN {x} IS NULL THEN 7 ELSE 1 END",
        "CASE WHEN ({x} > 1) IS TRUE THEN 4 ELSE 7 END",
        "CASE WHEN episode_index = 1 THEN 7 ELSE least({x}, 2) END",
    ],
)
@pytest.mark.parametrize("x", ["score", "gaps.value"])
def test_a_weight_may_say_what_a_missing_value_gets(root, x, weight):
    found = weights(root, frame_weight=weight.format(x=x))
    assert (len(found), found[4], found[5]) == (8, 7, 7)


@pytest.mark.parametrize(
    "weight",
    [
        "least(exp(score), 20) + greatest(frame_index, 2, 1.5)",
        "(-2) ** 2 + 1e-3 * score - -1 + 7 // 2 + index % 3",
        "score * 1. + .10 * score + 1e0 / 3 + 2.50 + quantile_cont(score, 3e-1) OVER ()",
        "1 + 0.1234567890123456789012345678901234567890 * score + 2147483648 % 7 + 1_000",
        "len('it''s \\ \"x\" -- ü') + (task NOT ILIKE 'a!%' ESCAPE '!')::INT + 2 ** -1",
        "1 + (score = 0.5)::INT + (task LIKE '%')::INT + (action[1] IN (1, 3))::INT",
        "1 + list_sum(action[1:2]) + list_distance(action, [0, 1]) + len(action)",
        "CASE frame_index WHEN 0 THEN 2 WHEN 1 THEN 3 ELSE nullif(score, 9) END",
        "1 + sum(score) FILTER (frame_index <> 1) OVER (ORDER BY index RANGE 1 PRECEDING)",
        "lag(score, 1, 9) OVER (ORDER BY index) + ntile(2) OVER (ORDER BY score DESC)",
        "(quantile_cont(score, [0.25, 1 / 2]) OVER ())[2] + count(*) OVER ()",
        "(SELECT sum(n) FROM (SELECT index // 2, count(*) n FROM frames GROUP BY index // 2))",
        "(SELECT max(s) FROM (SELECT index % 2, sum(score) s FROM frames GROUP BY ALL))",
        "(SELECT DISTINCT score + 1 FROM frames ORDER BY score + 1 DESC LIMIT 1)",
        "(SELECT score FROM frames UNION SELECT 0.1 ORDER BY score DESC LIMIT 1)",
        "(SELECT sum(v) FROM (SELECT unnest(action) v FROM frames))",
        "(SELECT count(DISTINCT action) + arg_max(index, score) + geomean(score) FROM frames)",
        "1 + (action = action)::INT + {'a': score}.a + list_reduce(action, lambda a, b: a + b)",
        "1 + hash(episode_index, score) % 10 + (least('b', task) = '')::INT + score.abs()",
        "1 + (DATE '2020-01-01' + INTERVAL (frame_index) DAY > '2020-01-02')::INT",
        "1 + len(list_filter([action, action], lambda v: v = action))",
    ],
)
def test_without_missing_values_a_weight_is_what_duckdb_gives(root, weight):
    action = pa.FixedSizeListArray.from_arrays(np.stack([ROW, SCORE], 1, dtype="f4").ravel(), 2)
    columns = {"score": SCORE, "action": action, "frame_index": ROW, "index": np.arange(8)}
    with duckdb.cursor() as connection:
        table = pa.table(columns | {"episode_index": EPISODE, "task": [""] * 8})
        connection.register("frames", table.slice(0, 4))
        expected = connection.sql(f"SELECT index, ({weight})::DOUBLE FROM frames").fetchall()
    assert weights(root, frame_weight=weight, episodes=[0]) == dict(expected)


def test_a_nan_is_no_movement():
    values = np.stack([np.clip(np.arange(60.0), 0, 30), np.full(60, np.nan)], axis=1)
    found = moving_rows(values, DropIdle(stream="action", trim_end=0), np.array([60]))
    assert np.flatnonzero(found).tolist() == list(range(31))
