"""Files as they really are: either the right samples, or a message with a remedy."""

import json
import os
import pickle
import shutil
import tempfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchcodec.decoders import VideoDecoder

import ingest
from ingest.storage.files import File, Store
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    data_file,
    edit_column,
    edit_json,
    episode_table,
    ffmpeg_over,
    in_order,
    marked_episode,
    read_marks,
    samples,
    video_file,
    with_entry,
    write_marked,
)

QUIET_X265 = "log-level=none:pools=none:frame-threads=1"
ENCODINGS = [
    ingest.Encoding("libx264", 1),
    ingest.Encoding("libx264", 2),
    ingest.Encoding("libx264", 250, options={"bf": 3, "b_strategy": 0, "sc_threshold": 0}),
    ingest.Encoding(
        "libx264", 9, options={"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
    ),
    ingest.Encoding("libx265", 8, options={"x265-params": f"open-gop=1:b-adapt=0:{QUIET_X265}"}),
    ingest.Encoding("libsvtav1", 6, options={"preset": 10, "svtav1-params": "lp=1"}),
    ingest.Encoding("mpeg4", 12, None, options={"bf": 2, "qmax": 3}),
]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda e: f"{e.codec}-{e.gop}")
@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    version=st.sampled_from(["v2.0", "v2.1", "v3.0"]),
    lengths=st.lists(st.integers(1, 45), min_size=1, max_size=4),
    per_file=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    offsets=st.lists(st.integers(-12, 12), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
def test_every_frame_comes_once_and_shows_its_row(
    encoding, version, lengths, per_file, offsets, seed
):
    if encoding.codec == "libx265":  # It cannot write a file of under three frames.
        lengths = [max(length, 3) for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        files = {"episodes_per_data_file": per_file[0], "episodes_per_video_file": per_file[1]}
        write_marked(folder, lengths, version=version, encoding=encoding, **files)
        streams = {
            TOP: {},
            "past": {"source": TOP, "offsets": offsets},
            "action": {"offsets": offsets},
        }
        config = config_for(folder, streams, seed=seed)
        found, few = (
            in_order(config),
            samples(config_for(folder, {TOP: {}}, seed=seed, run_length=1), 3),
        )
    assert found["index"].tolist() == list(range(sum(lengths)))
    assert_shows_its_row(found)
    np.testing.assert_array_equal(few[TOP], found[TOP][few["index"]])
    reach = found["frame_index"][:, None] + offsets
    clamped = reach.clip(0, np.array(lengths)[found["episode_index"], None] - 1)
    np.testing.assert_array_equal(read_marks(found["past"])[..., 0], clamped)
    np.testing.assert_array_equal(found["action"][..., 1], clamped)
    assert (read_marks(found["past"])[..., 1] == found["episode_index"][:, None]).all()
    for key in ("past_is_pad", "action_is_pad"):
        np.testing.assert_array_equal(found[key], reach != clamped)


def sloppy_info(root):
    def change(info):
        info.update(fps=30.0, total_frames=7, total_episodes=99, splits={"train": "0:1000"})
        info["features"]["action"]["names"] = [["a", "b", "c"]]
        info["features"][TOP] |= {"shape": [3, 32, 96], "names": None}
        del info["features"]["observation.state"]["names"], info["features"]["frame_index"]

    edit_json(root / "meta/info.json", change)


def task_as_column(root):
    path = root / "meta/tasks.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata().take([2, 0, 1]), path)


def stray_files(root):
    shutil.copy(data_file(root), data_file(root).with_name("file-007.parquet"))
    episode_table(root).with_name("._file-000.parquet").write_bytes(b"\0\5")


def other_template(root):
    data_file(root).rename(root / "part 0.parquet")
    edit_json(
        root / "meta/info.json", lambda info: info.update(data_path="part {file_index}.parquet")
    )


def rewritten(change, **options):
    return lambda root: pq.write_table(
        change(pq.read_table(data_file(root))), data_file(root), **options
    )


def without(name):
    return lambda root: edit_column(data_file(root), name, None)


def repacked(*options, before=()):
    return lambda root: ffmpeg_over(video_file(root), *options, before=before)


HARMLESS = {
    "sloppy info": sloppy_info,
    "task as a column": task_as_column,
    "stray files": stray_files,
    "other template": other_template,
    "row groups across episodes": rewritten(lambda t: t, row_group_size=17),
    "no statistics": rewritten(lambda t: t, row_group_size=50, write_statistics=False),
    "rows reversed": rewritten(lambda t: t.take(np.arange(300)[::-1])),
    "a column that extends a name": rewritten(
        lambda t: t.append_column("action.note", pa.array([b"x"] * 300))
    ),
    "plain lists of float64": lambda root: edit_column(
        data_file(root), "action", lambda values: values
    ),
    "scalars in lists": lambda root: edit_column(
        data_file(root), "timestamp", lambda t: pa.array([[x] for x in t])
    ),
    "wrong offsets": lambda root: edit_column(
        episode_table(root), "dataset_from_index", lambda v: v[::-1]
    ),
    **{
        f"no {name}": without(name)
        for name in ("frame_index", "index", "timestamp", "episode_index")
    },
    "index first": repacked("-c", "copy", "-movflags", "faststart"),
    "millisecond clock": repacked("-c", "copy", "-video_track_timescale", "1000"),
    "sound track first": repacked(
        "-map", "0:a", "-map", "1:v", "-c:v", "copy", before=["-f", "lavfi", "-i", "sine=d=4"]
    ),
}


@pytest.fixture(scope="module")
def unchanged(marked):
    return in_order(config_for(marked))


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_harmless_differences_give_the_same_samples(unchanged, damaged, change):
    change(damaged)
    np.testing.assert_equal(in_order(config_for(damaged)), unchanged)


def test_text_as_people_write_it(tmp_path):
    root, task = tmp_path / "mes données {1} 100%", "拿起 le café <b>\u2028"
    episodes = [marked_episode(e, 5) | {"task": task + "!" * e} for e in range(2)]
    ingest.write_dataset(root, episodes, 30, version="v2.1")
    for path in root.glob("meta/*.jsonl"):
        lines = [
            json.dumps(json.loads(x), ensure_ascii=False) for x in path.read_text().splitlines()
        ]
        path.write_bytes(("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"))
    edit_column(data_file(root, 1), "task_index", None)
    assert in_order(config_for(root))["task"].tolist() == [task] * 5 + [task + "!"] * 5


def test_the_writer_overwrites_nothing(damaged, monkeypatch):
    monkeypatch.setenv("HOME", str(damaged.parent))
    with pytest.raises(ingest.ConfigError, match="is not empty"):
        write_marked("~/marked", [3])


def test_every_kind_of_feature(tmp_path):
    episode = {
        "pose": np.arange(48, dtype=np.float64).reshape(3, 4, 4),
        "count": np.int16([[1, 2], [3, 4], [5, 6]]),
        "done": np.array([False, False, True]),
        "note": np.array(["a", "b", "ç"]),
    }
    ingest.write_dataset(tmp_path / "d", [episode], 10)
    found = in_order(config_for(tmp_path / "d", {key: {"horizon": 2} for key in episode}))
    for key, dtype in zip(episode, ["float32", "int64", "bool", "object"], strict=True):
        assert found[key].dtype == dtype
        assert found[key].tolist() == episode[key][[[0, 1], [1, 2], [2, 2]]].tolist()


@pytest.mark.parametrize(
    "options",
    [
        ["-vf", "scale=97:33", "-pix_fmt", "yuv444p"],
        ["-vf", "scale=97:33", "-c:v", "mpeg4"],
        ["-colorspace", "bt709", "-color_range", "pc"],
        ["-colorspace", "bt709"],
        ["-c", "copy", "-metadata:s:v", "rotate=90"],
        ["-c:v", "libvpx-vp9"],
        ["-c:v", "mjpeg"],
    ],
)
def test_odd_videos_decode_as_ffmpeg_does(tmp_path, each_decoder, options):
    frames = np.random.default_rng(0).integers(0, 255, (7, 32, 96, 3), np.uint8)
    ingest.write_dataset(root := tmp_path / "d", [{TOP: frames}], 30)
    ffmpeg_over(video_file(root), *options)
    expected = VideoDecoder(video_file(root))[:].numpy()
    edit_json(
        root / "meta/info.json", lambda i: i["features"][TOP].update(shape=[*expected.shape[2:], 3])
    )
    np.testing.assert_array_equal(in_order(config_for(root))[TOP], expected)


def test_a_video_trimmed_by_an_edit_list(tmp_path):
    root = write_marked(tmp_path / "d", [20], version="v2.1")
    longer = write_marked(tmp_path / "e", [26], version="v2.1", encoding=ingest.Encoding(gop=250))
    ffmpeg_over(video_file(longer), "-c", "copy", before=["-ss", "0.2"])
    shutil.copy(video_file(longer), video_file(root))
    assert read_marks(in_order(config_for(root))[TOP])[:, 0].tolist() == list(range(6, 26))


def replaced(file_of, content):
    return lambda root: file_of(root).write_bytes(content(file_of(root).read_bytes()))


def declared(key, **changes):
    return lambda root: edit_json(
        root / "meta/info.json", lambda i: i["features"][key].update(changes)
    )


def wrong_file(root):
    table = pq.read_table(data_file(root))
    pq.write_table(table.slice(0, 41), data_file(root).with_name("file-001.parquet"))
    edit_column(episode_table(root), "data/file_index", with_entry(3, 1))


def cut_after_its_index(root):
    ffmpeg_over(video_file(root), "-c", "copy", "-movflags", "faststart")
    os.truncate(video_file(root), video_file(root).stat().st_size - 200)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
FAULTS = {
    "wrong file": (wrong_file, r"episode 3: .*file-001\.parquet has no rows of episode 3"),
    "truncated parquet": (
        replaced(data_file, lambda b: b[:-99]),
        r"file-000\.parquet is truncated",
    ),
    "garbled parquet": (
        replaced(data_file, lambda b: b[:4] + bytes(300) + b[304:]),
        r"file-000\.parquet is truncated or damaged",
    ),
    "truncated video": (
        replaced(video_file, lambda b: b[: len(b) // 2]),
        r"file-000\.mp4 is truncated",
    ),
    "video cut after its index": (cut_after_its_index, r"file-000\.mp4 is truncated"),
    "garbled video": (
        replaced(video_file, lambda b: b[:48] + b"\xff" * 2000 + b[2048:]),
        r"file-000\.mp4 (does not decode|is damaged)",
    ),
    "empty video": (replaced(video_file, lambda b: b""), r"file-000\.mp4 is empty"),
    "pointer for a video": (
        replaced(video_file, lambda b: LFS),
        r"file-000\.mp4 is a Git LFS pointer.*git lfs pull",
    ),
    "pointer for data": (
        replaced(data_file, lambda b: LFS),
        r"file-000\.parquet is a Git LFS pointer",
    ),
    "pointer for metadata": (
        replaced(episode_table, lambda b: LFS),
        r"episodes/.*is a Git LFS pointer",
    ),
    "broken info": (
        replaced(lambda root: root / "meta/info.json", lambda b: b[:50]),
        r"info\.json is truncated",
    ),
    "missing video": (
        lambda root: video_file(root).unlink(),
        r"episode \d: .*file-000\.mp4 is missing",
    ),
    "other width": (
        declared("action", shape=[4]),
        r"declared with shape \[4\], but is stored with shape \[3\]",
    ),
    "other frame size": (
        declared(TOP, shape=[64, 96, 3]),
        r"\[3, 64, 96\], but is stored with shape \[3, 32, 96\]",
    ),
    "ragged": (
        lambda root: edit_column(data_file(root), "action", with_entry(3, [1.0])),
        "from 1 to 3 values",
    ),
    "nulls": (
        lambda root: edit_column(data_file(root), "action", with_entry(3, None)),
        "null values",
    ),
    "missing column": (without("action"), "has no column 'action'"),
    "wrong length": (rewritten(lambda t: t.slice(0, 299)), r"63 rows of it.*length 64"),
    "unknown task": (
        lambda root: edit_column(data_file(root), "task_index", with_entry(3, 9)),
        "task_index 9",
    ),
    "pickles": (
        lambda root: edit_column(
            data_file(root), "action", lambda v: [[pickle.dumps(Trap())] * 3] * len(v)
        ),
        "stored as binary.*never unpickled",
    ),
}


@pytest.mark.parametrize(("change", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named(damaged, change, message):
    change(damaged)
    with pytest.raises(ingest.DataError, match=f"Dataset 'marked'.*{message}"):
        samples(config_for(damaged))


def test_a_file_that_is_replaced_in_use_gives_no_frame(damaged):
    file = File(Store(str(damaged)), str(video_file(damaged)))
    shutil.copy(video_file(damaged, 1), video_file(damaged))
    with pytest.raises(ingest.DataError, match="changed while it was in use"):
        file.read(0, 10)


def test_a_missing_decoder_is_never_skipped(damaged, each_decoder):
    path = video_file(damaged)
    path.write_bytes(path.read_bytes().replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC"))
    with pytest.raises(ingest.SetupError, match=f"{each_decoder} has no working cpu decoder"):
        samples(config_for(damaged, None, "mixture.on_error=skip"))


def test_missing_ffmpeg_is_never_skipped(marked, monkeypatch):
    def unloadable(*_):
        raise RuntimeError("Could not load libtorchcodec")

    monkeypatch.setattr("torchcodec.decoders.Demuxer", unloadable)
    with pytest.raises(ingest.SetupError, match=r"Could not load.*install ffmpeg"):
        samples(config_for(marked, None, "mixture.on_error=skip", decoder="torchcodec"))


def test_unused_columns_are_not_read(damaged):
    edit_column(data_file(damaged), "action", lambda values: [b"junk"] * len(values))
    assert len(samples(config_for(damaged, {"observation.state": {}}))["index"]) == 300


@pytest.mark.slow
def test_thousands_of_files_in_bounded_memory_and_handles(tmp_path):
    from ingest.catalog import open_catalog
    from ingest.plan.plan import Plan
    from ingest.samples.maker import BlockMaker
    from ingest.samples.numbers.build import build_transforms
    from ingest.samples.report import Report

    root = write_marked(tmp_path / "d", [1], version="v2.1")
    edit_column(data_file(root), "episode_index", None)
    paths = {"data_path": "{episode_index}.parquet", "video_path": "{episode_index}.mp4"}
    edit_json(root / "meta/info.json", lambda info: info.update(paths))
    for source in (data_file(root), video_file(root)):
        for episode in range(2000):
            os.link(source, root / f"{episode}{source.suffix}")
    lines = (json.dumps({"episode_index": episode, "length": 1}) for episode in range(2000))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    catalog = open_catalog(config_for(root, {TOP: {}}, cache_mb=1))
    maker, process = BlockMaker(catalog, build_transforms(catalog)), psutil.Process()
    handles = process.num_fds()
    found = maker.make(Plan(catalog, [1]).samples(0, 2000), Report())
    assert len(set(found["episode_index"])) == 2000
    assert process.num_fds() <= handles + 2
    assert 0 < maker.reader.files.memory._values.currsize <= 1 << 20


def test_large_files_are_unpacked_once_per_machine(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr("ingest.datasets.lerobot.parquet_source._LARGE_GROUP_BYTES", 0)
    monkeypatch.setattr("ingest.datasets.file_cache._LARGE_VIDEO_BYTES", 0)
    config = config_for(
        damaged, NUMBERS | {TOP: {}}, cache_dir=tmp_path / "cache", frame_cache_gb=0
    )
    first = in_order(config)
    assert_shows_its_row(first)
    with monkeypatch.context() as patch:
        patch.setattr("ingest.datasets.file_cache.read_track", None)
        np.testing.assert_equal(in_order(config), first)
    edit_column(
        data_file(damaged), "observation.state", lambda v: [[x + 1 for x in row] for row in v]
    )
    np.testing.assert_allclose(in_order(config)["state"], first["state"] + 1, atol=1e-6)
    for table in (tmp_path / "cache").iterdir():  # Damage that leaves it a valid Arrow file.
        content = bytearray(table.read_bytes())
        content[len(content) // 2] ^= 0x40
        table.write_bytes(content)
    assert_shows_its_row(again := in_order(config))
    np.testing.assert_allclose(again["state"], first["state"] + 1, atol=1e-6)
    shutil.rmtree(tmp_path / "cache")
    tiny = ingest.parse_config(config, ["loader.cache_dir_gb=1e-9", "sample.streams={action: {}}"])
    assert len(in_order(tiny)["action"]) == 300
    assert not list(tmp_path.glob("cache/*"))
    (tmp_path / "a file").touch()
    assert_shows_its_row(
        in_order(config_for(damaged, {TOP: {}}, cache_dir=str(tmp_path / "a file")))
    )


def test_a_sample_reads_a_small_part_of_its_files(tmp_path, monkeypatch):
    noise = np.random.default_rng(0)
    episode = {TOP: noise.integers(0, 255, (100, 64, 64, 3), np.uint8)}
    episodes = [episode | {"action": noise.normal(size=(100, 300))} for _ in range(20)]
    ingest.write_dataset(root := tmp_path / "d", episodes, 30)
    read, counts = File.read, {".mp4": 0, ".parquet": 0, ".json": 0}

    def counted(file, offset, count):
        counts[os.path.splitext(file.name)[1]] += len(data := read(file, offset, count))
        return data

    monkeypatch.setattr(File, "read", counted)
    samples(config_for(root), 1)
    assert counts[".mp4"] < video_file(root).stat().st_size / 10
    assert counts[".parquet"] < data_file(root).stat().st_size / 5
