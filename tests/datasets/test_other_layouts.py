"""Whole datasets in another form, place, version or encoding: read, or named with a remedy."""

import gzip
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ingest
from tests.support import (
    TOP,
    config_for,
    data_file,
    edit_json,
    episode_table,
    in_order,
    video_file,
    write_marked,
)

V2, V3 = "v2.1", "v3.0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    files = {"episodes_per_data_file": 2, "episodes_per_video_file": 2}
    return {
        version: write_marked(
            tmp_path_factory.mktemp("o") / "d", [4, 6, 5], version=version, **files
        )
        for version in (V2, V3)
    }


def entries_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def stored_as(old, new, write=None):
    """Replaces a table by one of another name, or by what `write` makes of its entries."""

    def change(root):
        entries, path = entries_of(root / old), root / new
        (root / old).unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(entries), path)
        else:
            path.write_text(write(entries) if write else "\n".join(map(json.dumps, entries)))

    return change


def encoded(encoding):
    def change(root):
        for path in root.glob("meta/*.json*"):
            path.write_bytes(path.read_text().encode(encoding))

    return change


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda stored: stored.update(changes))


def edited(name, change):
    return lambda root: (root / name).write_bytes(change((root / name).read_bytes()))


def moved(old, new):
    return lambda root: (root / old).rename(root / new)


def with_stale_lines(root):
    info(codebase_version=V2)(root)
    (root / "meta/episodes.jsonl").write_text('{"episode_index": 0, "length": 4}\n')


def numbered_by_file(root):
    for path in root.glob("data/*/*"):
        path.rename(root / f"data/{int(path.stem[-6:])}.parquet")
    info(data_path="data/{file_index}.parquet")(root)


TABLE, LINES = "meta/episodes/chunk-000/file-000.parquet", "meta/episodes.jsonl"
READ = {
    "episodes in one file": (V3, stored_as(TABLE, "meta/episodes.parquet")),
    "v3 episodes as lines": (V3, stored_as(TABLE, LINES)),
    "v2 episodes as parquet": (V2, stored_as(LINES, "meta/episodes.parquet")),
    "episodes as a list": (V2, stored_as(LINES, "meta/episodes.json", json.dumps)),
    "indented entries": (
        V2,
        stored_as(LINES, LINES, lambda stored: "\n".join(json.dumps(e, indent=2) for e in stored)),
    ),
    "v2 tasks as parquet": (V2, stored_as("meta/tasks.jsonl", "meta/tasks.parquet")),
    "tasks in a folder": (V3, stored_as("meta/tasks.parquet", "meta/tasks/chunk-0/file.parquet")),
    "a capital V": (V3, info(codebase_version="V3.0")),
    "v2 declared as v3": (V2, info(codebase_version=V3)),
    "v2 with a file_index": (V2, numbered_by_file),
    "v3 declared as v2": (V3, info(codebase_version=V2)),
    "v3 declared as v2, with its old table": (V3, with_stale_lines),
    **{name: (V2, encoded(name)) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


RULE = "mixture.where=episodes.length > 4"


@pytest.fixture(scope="module")
def expected(originals, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    return {v: in_order(config_for(originals[v], None, RULE, cache_dir=cache)) for v in originals}


@pytest.mark.parametrize(("version", "change"), READ.values(), ids=READ)
def test_other_forms_give_the_same_samples(originals, expected, tmp_path, version, change):
    change(root := shutil.copytree(originals[version], tmp_path / "d"))
    assert len(expected[version]["index"]) == 11
    np.testing.assert_equal(in_order(config_for(root, None, RULE)), expected[version])


def as_v1(root):
    (root / "meta").rename(root / "meta_data")


def unrecorded(root):
    info(total_episodes=0, total_frames=0)(root)
    for path in [*root.iterdir(), *root.glob("meta/*")]:
        if path.name not in ("meta", "info.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def as_feather(root):
    pyarrow.feather.write_feather(pq.read_table(data_file(root)), data_file(root))


def as_csv(root):
    table = pq.read_table(episode_table(root), columns=["episode_index", "length"])
    pyarrow.csv.write_csv(table, episode_table(root))


def as_matroska(root):
    video_file(root).rename(video_file(root).with_suffix(".mkv"))


def packed(folder, kind):
    def change(root):
        shutil.make_archive(root / folder, kind, root / folder)
        shutil.rmtree(root / folder)

    return change


def nested(root):
    (root / "train").mkdir()
    (root / "data").rename(root / "train/data")


NAMED = {
    "no version": (V3, info(codebase_version=None), "is None, not v2.0, v2.1 or v3.0"),
    "meta/ renamed": (V3, moved("meta", "metadata"), "Rename metadata/ to meta/"),
    "videos/ renamed": (V2, moved("videos", "video"), "Rename video/ to videos/"),
    "data/ further down": (V3, nested, "Rename train/data/ to data/"),
    "meta/ packed": (V3, packed("meta", "zip"), "meta.zip. Unpack it"),
    "videos/ packed": (V3, packed("videos", "gztar"), "videos.tar.gz. Unpack it"),
    "a chunk packed": (V2, packed("data/chunk-000", "tar"), "chunk-000.tar. Unpack it"),
    "a table misnamed": (V3, moved("meta/tasks.parquet", "meta/task.parquet"), "task.parquet is"),
    "v1": (V2, as_v1, "meta_data/.*v1.*convert_dataset_v1_to_v2"),
    "v1 declared": (V2, info(codebase_version="v1.6"), "v1.6.*convert_dataset_v1_to_v2"),
    "a later version": (V3, info(codebase_version="v4.0"), "v4.0.*upgrade ingest"),
    "info at the top": (V2, moved("meta/info.json", "info.json"), "Move that .* into meta/"),
    "table at the top": (V2, moved(LINES, "episodes.jsonl"), "Move it to meta/episodes.jsonl"),
    "table as CSV": (V2, moved(LINES, "meta/episodes.csv"), "episodes.csv is not in a form"),
    "CSV named parquet": (V3, as_csv, "holds CSV data.*Convert it to parquet"),
    "feather named parquet": (V3, as_feather, "holds Arrow IPC data"),
    "compressed": (V2, edited(LINES, gzip.compress), "gzip.*Unpack it"),
    "Latin-1": (
        V2,
        edited("meta/tasks.jsonl", lambda stored: stored.replace(b"task 1", b"caf\xe9")),
        "tasks.jsonl is not UTF-8: line 2.*iconv",
    ),
    "a trailing comma": (
        V3,
        edited("meta/info.json", lambda stored: stored.rstrip()[:-1] + b",}"),
        r"info.json is not valid JSON at line \d+",
    ),
    "an entry without a number": (
        V2,
        edited(LINES, lambda stored: stored.replace(b'"episode_index": 1', b'"id": 1')),
        "without a whole number as its episode_index, from line 2",
    ),
    "nothing recorded in v2": (V2, unrecorded, "Nothing is recorded"),
    "nothing recorded in v3": (V3, unrecorded, "Nothing is recorded"),
    "an empty table": (V2, edited(LINES, lambda stored: b""), "Nothing is recorded"),
    "the data path of v2": (
        V3,
        info(data_path="data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"),
        "there is data/chunk-000/file-000.parquet, which does not fit data_path",
    ),
    "the data path of v3": (
        V2,
        info(codebase_version=V3, data_path="data/chunk-{chunk_index:03d}/{file_index}.parquet"),
        "by episode_index as in v2",
    ),
    "another camera folder": (
        V3,
        moved(f"videos/{TOP}", "videos/top"),
        "there is videos/top/.*does not fit video_path",
    ),
    "another extension": (V3, as_matroska, r"there is \S*file-000.mkv"),
    "parquet declared as Lance": (V3, info(storage_format="lance"), "remove storage_format"),
    "Lance declared as parquet": (V3, moved("data", "frames.lance"), 'storage_format to "lance"'),
}


@pytest.mark.parametrize(("version", "change", "message"), NAMED.values(), ids=NAMED)
def test_the_message_says_what_is_there(originals, tmp_path, version, change, message):
    change(root := shutil.copytree(originals[version], tmp_path / "d"))
    with pytest.raises(ingest.DataError, match=message) as error:
        in_order(config_for(root))
    assert not re.search("(?i)restore|download|set path", str(error.value))


@pytest.mark.parametrize("given", ["", "a", "a/d/meta", "a/d/meta/info.json", "a/d/data/chunk-000"])
def test_the_error_for_a_parent_or_child_path_names_the_dataset(originals, tmp_path, given):
    root = shutil.copytree(originals[V3], tmp_path / "a/d")
    with pytest.raises(ingest.DataError, match=f"Set path to {re.escape(str(root))}\\.$"):
        ingest.describe(config_for(tmp_path / given))


@pytest.mark.parametrize(
    ("stored", "given", "message"),
    [
        ("d.tar.gz", "d.tar.gz", "is an archive. Unpack it"),
        ("episode_0.npz", "", "in no built-in format.*EpisodeSource"),
        ("bag_0.db3", "", "another storage than plain MCAP. Convert it"),
        ("d.tfrecord-00000-of-00001", "", "must also hold features.json"),
        (".hidden", "", "The folder is empty"),
        (".hidden", "lerobot/pusht", "Nothing exists at that path.*hf://lerobot/pusht"),
        ("lerobot", "lerobot/pusht", "hf://lerobot/pusht"),
        ("run.yaml", "run.ymal", r"Did you mean .*run.yaml"),
    ],
)
def test_a_path_to_something_else(tmp_path, stored, given, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / stored).touch()
    with pytest.raises(ingest.DataError, match=message):
        ingest.describe(config_for(tmp_path / given))


@pytest.mark.parametrize(
    "name", [LINES, "meta/tasks.jsonl", "data/chunk-000/episode_000001.parquet"]
)
def test_a_file_that_is_really_lost_is_to_be_downloaded(originals, tmp_path, name):
    root = shutil.copytree(originals[V2], tmp_path / "d")
    (root / name).unlink()
    with pytest.raises(ingest.DataError, match=f"{name}.* is missing.*download"):
        in_order(config_for(root))
