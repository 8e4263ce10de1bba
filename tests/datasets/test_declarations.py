"""Features that meta/info.json declares oddly, or not at all."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from tests.datasets.test_lance import as_lance
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    edit_json,
    in_order,
    marked_frames,
    with_images,
    write_marked,
)


def declare(root, key, declaration):
    edit_json(root / "meta/info.json", lambda info: info["features"].update({key: declaration}))


def store(root, key, value):
    """Adds a column, whose value in each row is `value(index)`."""
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        column = pa.array([value(index) for index in table["index"].to_pylist()])
        pq.write_table(table.append_column(key, column), path)
    return root


def numbers(tmp_path, version="v3.0"):
    return write_marked(tmp_path / "d", [4, 3], cameras=(), version=version)


SIDES = {"height": 32, "width": 96, "channels": 3}


@pytest.mark.parametrize("names", list(itertools.permutations(SIDES)), ids="-".join)
def test_names_give_the_order_of_a_cameras_axes(tmp_path, names):
    root = write_marked(tmp_path / "d", [4], version="v2.1")
    declare(root, TOP, {"dtype": "video", "shape": [SIDES[n] for n in names], "names": names})
    found = in_order(config_for(root))
    assert found[TOP].shape == (4, 3, 32, 96)
    assert_shows_its_row(found)


@pytest.mark.parametrize("dtype", ["video", "image"])
@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ([96, 32, 3], [["Width", "Height", "channel"]]),
        ([32, 96, 3], ["width", "height", "channels"]),
        ([32, 96, 3], ["channels", "width", "height"]),
        ([3, 32, 96], ["height", "width", "channels"]),
        ([None, None, 3], None),
        (None, None),
    ],
)
def test_the_pictures_settle_a_shape_that_is_in_doubt(tmp_path, dtype, shape, names):
    root = write_marked(tmp_path / "d", [4], cameras=[TOP] if dtype == "video" else [])
    if dtype == "image":
        with_images(root, TOP, marked_frames(0, 4), "png")
    declare(root, TOP, {"dtype": dtype, "shape": shape, "names": names})
    found = in_order(config_for(root))
    assert found[TOP].shape == (4, 3, 32, 96)
    assert_shows_its_row(found)


ODD = [
    *(
        {"dtype": "float32", "shape": shape}
        for shape in ([None, 3], [-1, 3], ["N", 3], "(N, 3)", None, [[2, 3]], {"n": 3}, [1e999])
    ),
    *({"dtype": dtype, "shape": [2, 3]} for dtype in (None, "point_cloud", "interval", ["a"])),
    {"dtype": "float32"},
    {"shape": [2, 3]},
    {},
    None,
    "points",
]
ODD_CAMERAS = [
    {"dtype": "video", "shape": [None, None, 3]},
    {"dtype": "image"},
    {"dtype": "video", "shape": [8, 8, 3], "info": "h264"},
    {"dtype": "video", "shape": [8, 8, 1], "info": {"is_depth_map": 1, "video.shift": None}},
]


@pytest.mark.parametrize("declaration", ODD + ODD_CAMERAS, ids=json.dumps)
def test_an_unused_malformed_feature_is_ignored(tmp_path, declaration):
    root = store(numbers(tmp_path), "extra", lambda index: [[0.5, 1, 2]] * (index + 1))
    declare(root, "extra", declaration)
    assert in_order(config_for(root, {"action": {}}))["index"].tolist() == list(range(7))
    assert in_order(config_for(root))["index"].tolist() == list(range(7))
    assert ingest.describe(config_for(root))["datasets"][0]["left_out"] == ["extra"]
    with pytest.raises(ingest.ConfigError, match=r"'extra' has the type .* cannot be delivered"):
        in_order(config_for(root, {"extra": {}}))


@pytest.mark.parametrize("declaration", [ODD[0], {"dtype": "float32"}, None], ids=json.dumps)
def test_a_stream_gets_a_malformed_feature_as_it_is_stored(tmp_path, declaration):
    root = store(numbers(tmp_path), "extra", lambda index: [[index, 0.5, 2]] * 2)
    declare(root, "extra", declaration)
    found = in_order(config_for(root, {"extra": {}}))
    assert found["extra"].tolist() == [[[index, 0.5, 2]] * 2 for index in range(7)]


def test_a_scalar_and_the_standard_columns_need_no_shape(tmp_path):
    root = store(numbers(tmp_path), "reward", float)
    declare(root, "reward", {"dtype": "float32"})
    declare(root, "timestamp", {"dtype": None, "shape": [None]})
    found = in_order(config_for(root))
    assert found["reward"].tolist() == list(range(7)) and found["timestamp"].shape == (7,)


def test_a_malformed_entry_of_modality_json_affects_only_its_name(tmp_path):
    root = numbers(tmp_path)
    content = {"state": {"frame": {"start": 1, "end": 2}, "odd": {"start": 0}}, "video": None}
    (root / "meta/modality.json").write_text(json.dumps(content))
    found = in_order(config_for(root, {"x": {"source": "state.frame"}}))
    assert found["x"].ravel().tolist() == [0, 1, 2, 3, 0, 1, 2]
    with pytest.raises(ingest.DataError, match=r"modality.json .* state.odd: it lacks 'end'"):
        in_order(config_for(root, {"x": {"source": "state.odd"}}))


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0", "lance"])
def test_streams_and_rules_get_undeclared_columns(tmp_path, version):
    root = write_marked(tmp_path / "d", [4, 3], version=version.replace("lance", "v3.0"))
    columns = {
        "arm.gripper": lambda index: [index / 2],
        "pair": lambda index: [index, -index],
        "done": lambda index: index > 4,
        "note": str,
    }
    for key, value in columns.items():
        store(root, key, value)
    root = as_lance(root, tmp_path / "e") if version == "lance" else root
    found = in_order(config_for(root, {key: {} for key in columns}))
    assert found["arm.gripper"].tolist() == [index / 2 for index in range(7)]
    assert found["arm.gripper"].dtype == np.float32
    for key in ("pair", "done", "note"):
        assert found[key].tolist() == list(map(columns[key], range(7)))
    kept = in_order(config_for(root, {"action": {}}, "mixture.where=arm.gripper > 1 AND NOT done"))
    assert kept["index"].tolist() == [3, 4]


def test_an_undeclared_column_can_be_renamed_and_is_offered(tmp_path):
    root = store(numbers(tmp_path), "gripper", float)
    found = in_order(config_for({"path": root, "rename": {"gripper": "hand"}}, {"hand": {}}))
    assert found["hand"].tolist() == list(range(7))
    with pytest.raises(ingest.ConfigError, match="Did you mean 'gripper'"):
        in_order(config_for(root, {"griper": {}}))


def test_an_undeclared_camera_of_images(tmp_path):
    root = write_marked(tmp_path / "d", [4], cameras=())
    with_images(root, TOP, marked_frames(0, 4), "png")
    edit_json(root / "meta/info.json", lambda info: info["features"].pop(TOP))
    assert_shows_its_row(in_order(config_for(root, {TOP: {}})))


def test_the_error_for_an_undeclared_video_gives_its_declaration(tmp_path):
    root = write_marked(tmp_path / "d", [4])
    edit_json(root / "meta/info.json", lambda info: info["features"].pop(TOP))
    with pytest.raises(ingest.ConfigError, match=r'videos are stored.*\{"dtype": "video"\}'):
        in_order(config_for(root, {TOP: {}}))
    declare(root, TOP, {"dtype": "video"})
    assert_shows_its_row(in_order(config_for(root, {TOP: {}})))


def test_a_side_table_keeps_its_name_from_an_undeclared_column(tmp_path):
    root = store(numbers(tmp_path), "good", lambda index: index < 4)
    (root / "labels.csv").write_text("episode_index,good\n0,false\n1,true\n")
    dataset = {"path": root, "tables": {"labels": "labels.csv"}, "where": "good"}
    assert in_order(config_for(dataset))["index"].tolist() == [4, 5, 6]


def test_modality_json_may_name_an_undeclared_column(tmp_path):
    root = store(numbers(tmp_path), "pair", lambda index: [0, index])
    entry = {"original_key": "pair", "start": 1, "end": 2}
    (root / "meta/modality.json").write_text(json.dumps({"state": {"second": entry}}))
    found = in_order(config_for(root, {"x": {"source": "state.second"}}))
    assert found["x"].ravel().tolist() == list(range(7))
