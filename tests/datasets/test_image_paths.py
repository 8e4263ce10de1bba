"""Cameras whose column has the paths of image files."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import ingest
from ingest.storage.files import Store
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    edit_json,
    in_order,
    marked_frames,
    read_marks,
    wait_until,
    with_entry,
    write_marked,
)

FIRST = "images/top/0/0.png"


def entry(name, content=None):
    return {"bytes": content, "path": name}


def with_paths(root, form=lambda root, name: entry(name), version="v3.0"):
    """Writes two episodes. `form` makes the column's value for an image file."""
    write_marked(root, [4, 3], cameras=(), version=version)
    for path in root.glob("data/*/*.parquet"):
        table, values = pq.read_table(path), []
        for row in table.to_pylist():
            episode, frame = row["episode_index"], row["frame_index"]
            name = f"images/top/{episode}/{frame}.png"
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(marked_frames(episode, frame + 1)[frame]).save(root / name)
            values.append(form(root, name))
        pq.write_table(table.append_column(TOP, pa.array(values)), path)
    camera = {TOP: {"dtype": "image", "shape": [32, 96, 3]}}
    edit_json(root / "meta/info.json", lambda info: info["features"].update(camera))
    return root


FORMS = {
    "struct": lambda root, name: entry(name),
    "text": lambda root, name: name,
    "backslashes": lambda root, name: entry(name.replace("/", "\\")),
    "absolute": lambda root, name: entry(str(root / name)),
    "some embedded": lambda root, name: (
        entry("/elsewhere.png", (root / name).read_bytes()) if "1.png" in name else entry(name)
    ),
}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_images_are_read_from_their_paths(tmp_path, form, version):
    found = in_order(config_for(with_paths(tmp_path / "d", form, version)))
    assert len(found["index"]) == 7
    assert_shows_its_row(found)


@pytest.mark.parametrize("form", ["struct", "some embedded"])
def test_images_follow_their_rows_when_those_are_stored_out_of_order(tmp_path, form):
    path = data_file(root := with_paths(tmp_path / "d", FORMS[form]))
    pq.write_table(pq.read_table(path).take([6, 2, 4, 0, 3, 5, 1]), path)
    assert_shows_its_row(in_order(config_for(root)))


@pytest.mark.parametrize("path", ["../out.png", "images/../../out.png", "{}/out.png", "C:\\a.png"])
def test_a_path_cannot_lead_outside_the_dataset(tmp_path, path):
    root = with_paths(tmp_path / "d")
    shutil.copy(root / FIRST, tmp_path / "out.png")
    edit_column(data_file(root), TOP, with_entry(0, entry(path.format(tmp_path))))
    with pytest.raises(ingest.DataError, match=r"episode 0: .*outside the dataset"):
        in_order(config_for(root))


@pytest.mark.parametrize("name", [FIRST, "images"])
def test_a_symbolic_link_cannot_lead_outside_the_dataset(tmp_path, name):
    root = with_paths(tmp_path / "d")
    (root / name).symlink_to((root / name).rename(tmp_path / "d-outside"))
    with pytest.raises(ingest.DataError, match="symbolic link leads outside the dataset"):
        in_order(config_for(root))


def test_images_are_read_through_the_links_of_the_hubs_cache(tmp_path):
    root = with_paths(tmp_path / "snapshots/commit")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in root.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    (tmp_path / "link").symlink_to(root)
    assert_shows_its_row(in_order(config_for(tmp_path / "link")))


def test_check_finds_a_missing_image_and_prepare_reads_the_rest(tmp_path):
    root = with_paths(tmp_path / "d")
    (root / "images/top/1/1.png").unlink()
    (verdict,) = ingest.check(root).datasets
    assert verdict.fix == {"exclude_episodes": [1]} and "1/1.png" in verdict.faults[0].message
    made = ingest.prepare(config_for({"path": root, **verdict.fix}), tmp_path / "out")
    assert_shows_its_row(in_order(ingest.load_config(made["config"])))


def first_mark(dataset):
    config = config_for(dataset, frame_cache_gb=0.1)
    return read_marks(in_order(config, reuses_cache=True)[TOP][0]).tolist()


def test_the_frame_cache_notices_a_changed_image(tmp_path):
    root = with_paths(tmp_path / "d")
    assert first_mark(root) == [0, 0, 0]
    status = (root / FIRST).stat()
    shutil.copyfile(root / "images/top/1/2.png", root / FIRST)
    os.utime(root / FIRST, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert first_mark(root) == [2, 1, 0]


def test_images_are_read_from_s3(tmp_path, s3):
    root = with_paths(tmp_path / "d")
    shutil.copytree(root, s3.root / "pictures/d")
    store = Store("s3://pictures/d", s3.options())
    wait_until(lambda: len(store.files_under("")) == len(Store(str(root)).files_under("")))
    dataset = {"path": store.location, "storage_options": s3.options()}
    found = in_order(config_for(dataset), reuses_cache=True)
    np.testing.assert_array_equal(found[TOP], in_order(config_for(root))[TOP])
    store.write(FIRST, (root / "images/top/1/2.png").read_bytes())
    assert first_mark(dataset) == [2, 1, 0]
