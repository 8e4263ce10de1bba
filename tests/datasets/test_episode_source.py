"""Formats of the user's own: image files, arrays and videos, read by episode or by range."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest.catalog import open_catalog
from ingest.catalog.probe import probe_gops
from ingest.datasets.file_cache import FileCache
from ingest.samples.report import Report
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    in_order,
    marked_frames,
    read_marks,
    video_file,
    write_marked,
)

LENGTHS = 9, 14, 1, 11
CALLS = []  # The episode, keys, start and stop of each read.


def as_png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def depth_mm(episode, length):
    """Returns [N, 4, 6], with values that no two pixels of the dataset share."""
    return (1000 * episode + np.arange(length * 24)).reshape(length, 4, 6)


def read_only(frames):
    frames.flags.writeable = False
    return frames


FORMS = {
    "array": lambda frames: frames,
    "png": lambda frames: list(map(as_png, frames)),
    "struct": lambda frames: [{"bytes": as_png(frame), "path": None} for frame in frames],
    "channels first": lambda frames: frames.transpose(0, 3, 1, 2),
    "read-only view": lambda frames: read_only(frames[..., ::-1]),
    "list": list,
}
FAULTY_FORMS = {
    "float": lambda frames: frames / 255,
    "grey": lambda frames: frames[..., 0],
    "rgba": lambda frames: frames[..., [0, 1, 2, 2]],
    "flat": lambda frames: frames.reshape(len(frames), -1),
    "paths": lambda frames: ["a.png"] * len(frames),
    "narrow": lambda frames: frames[:, :, :48],
    "short": lambda frames: frames[1:],
    "absent": lambda frames: None,
}


class Base(ingest.EpisodeSource):
    """Frames show their number, their episode and `camera`. Only episode 1 is ever `faulty`."""

    def __init__(self, *args, camera=0, form="array", faulty=None, depth="uint16"):
        super().__init__(*args)
        self.camera, self.form, self.faulty, self.depth = camera, form, faulty, depth
        self.rows = self.pictures = self.episodes = self.info = "These names are the user's."

    def describe(self):
        features = {
            TOP: {"dtype": "image", "shape": [32, 96, 3]},
            "depth": {"dtype": "image", "shape": [4, 6, 1], "info": {"is_depth_map": True}},
            "action": {"dtype": "float32", "shape": [2]},
            "camera": {"dtype": "int64"},
        }
        return {"fps": 30, "features": features}

    def list_episodes(self):
        for episode, length in reversed(list(enumerate(LENGTHS))):
            yield {"episode_index": episode, "length": length, "task": "push"}

    def version(self, episode_index):
        return "1"

    def stored(self, episode, keys, start=0, stop=None):
        CALLS.append((episode, list(keys), start, stop))
        length, rows = LENGTHS[episode], slice(start, stop)
        form = FAULTY_FORMS[self.faulty] if self.faulty and episode == 1 else FORMS[self.form]
        depth = depth_mm(episode, length)[rows] / (1000 if "float" in self.depth else 1)
        action = np.stack([np.arange(length), np.full(length, self.camera)], 1)
        frames = marked_frames(episode, length, self.camera)[rows]
        return {
            TOP: form(frames) if TOP in keys else None,
            "depth": depth.astype(self.depth),
            "action": action[rows],
            "camera": action[rows, 1],
        }


class ByEpisode(Base):
    def read_episode(self, episode_index, keys):
        return self.stored(episode_index, keys)


class ByRange(Base):
    def read_range(self, episode_index, keys, start, stop):
        return self.stored(episode_index, keys, start, stop)


class Both(ByEpisode, ByRange):
    pass


@pytest.fixture(params=[ByEpisode, ByRange])
def kind(request):
    return request.param


@pytest.fixture
def entry(tmp_path):
    """Makes the config entry of a class with its `format_args`."""
    (tmp_path / "d").mkdir()
    return lambda kind, **args: {
        "path": tmp_path / "d",
        "format": f"{__name__}:{kind.__name__}",
        "format_args": args,
    }


def cached_pass(config):
    """Returns one pass, and the share of its frames that came from the frame cache."""
    found = in_order(config, report=(report := Report()), reuses_cache=True)
    return found, report.cached_frames / report.frames


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_picture_shows_its_row(entry, kind, form):
    found = in_order(config_for(entry(kind, form=form), {TOP: {}, "action": {}}))
    assert len(found["index"]) == sum(LENGTHS)
    assert_shows_its_row(found)
    assert found["action"][:, 0].tolist() == found["frame_index"].tolist()


def test_arrays_are_resized_as_image_files_are(entry, kind):
    streams = {TOP: {"size": [20, 40]}, "crop": {"source": TOP, "size": [9, 9], "fit": "crop"}}
    found = in_order(config_for(entry(kind), streams))
    assert found[TOP].shape[1:] == (3, 20, 40) and found["crop"].any()
    np.testing.assert_equal(found, in_order(config_for(entry(kind, form="png"), streams)))


def test_windows_and_lag_hold_with_and_without_the_frame_cache(entry, kind):
    dataset = entry(kind) | {"camera_lag": {TOP: 2}}
    config = config_for(dataset, {TOP: {"offsets": [-3, 0, 1, 5]}})
    found, _ = cached_pass(config)
    last = np.array(LENGTHS)[found["episode_index"], None] - 1
    window = found["frame_index"][:, None] + [-3, 0, 1, 5]
    marks = read_marks(found[TOP])
    np.testing.assert_array_equal(marks[..., 0], np.clip(window, 0, last - 2) + 2)
    assert (marks[..., 1] == found["episode_index"][:, None]).all()
    np.testing.assert_array_equal(found[f"{TOP}_is_pad"], (window < 0) | (window > last - 2))
    CALLS.clear()
    np.testing.assert_equal(cached_pass(config), (found, 1))
    assert not CALLS


@pytest.mark.parametrize(("kind", "numbers"), [(ByRange, (0, 14)), (Both, (0, None))])
def test_a_sample_reads_only_its_pictures(entry, kind, numbers):
    config = config_for(entry(kind), {TOP: {"offsets": [-4, 0, 1]}, "action": {"horizon": 3}})
    samples = ingest.dataset(config)
    CALLS.clear()
    assert read_marks(samples[9 + 6][TOP]).tolist() == [[2, 1, 0], [6, 1, 0], [7, 1, 0]]
    assert [(1, ["action"], *numbers), (1, [TOP], 2, 3), (1, [TOP], 6, 8)] == CALLS


def test_whole_episodes_are_read_once_and_drawn_in_runs(entry):
    samples = ingest.dataset(config := config_for(entry(ByEpisode), {TOP: {}}, frame_cache_gb=0))
    CALLS.clear()
    assert [read_marks(samples[row][TOP])[0] for row in (3, 0, 8)] == [3, 0, 8]
    assert CALLS == [(0, [TOP], 0, None)]
    assert probe_gops(open_catalog(config)) == [256]
    assert probe_gops(open_catalog(config_for(entry(ByRange), {TOP: {}}))) == [1]


class IgnoresKeys(ByEpisode):
    def read_episode(self, episode_index, keys):
        return self.stored(episode_index, [TOP])


@pytest.mark.parametrize("numbers", [{}, {"action": {}}])
def test_a_source_that_ignores_keys_is_read_once_for_all_streams(entry, numbers):
    config = config_for(entry(IgnoresKeys, form="png"), {TOP: {}, "depth": {}} | numbers)
    CALLS.clear()
    assert_shows_its_row(found := in_order(config))
    assert sorted(episode for episode, *_ in CALLS) == [0, 1, 2, 3]
    np.testing.assert_array_equal(found["depth"][9:23, 0], depth_mm(1, 14))


@pytest.mark.parametrize("faulty", ["float", "short"])
def test_a_fault_in_a_camera_that_was_not_asked_for_is_that_camera_s(entry, faulty):
    config = config_for(entry(IgnoresKeys, faulty=faulty), {TOP: {}, "depth": {}, "action": {}})
    (found,) = ingest.check(config).datasets
    assert [(fault.episode, fault.key) for fault in found.faults] == [(1, TOP)]


class Edited(ByEpisode):
    def version(self, episode_index):
        return Path(self.path, "camera").read_text()

    def read_episode(self, episode_index, keys):
        self.camera = int(self.version(episode_index))
        return super().read_episode(episode_index, keys)


def test_pictures_in_memory_are_not_given_as_those_of_a_newer_version(entry):
    dataset = entry(Edited)
    config = config_for(dataset, {TOP: {}})
    (opened,), files = open_catalog(config).datasets, FileCache(config.loader)
    for camera in 1, 2:
        (dataset["path"] / "camera").write_text(str(camera))
        assert opened.source.footage(files, 0, opened.features[TOP]).version == str(camera)
        (picture,) = opened.source.pictures(files, 0, opened.features[TOP], np.array([3]))
        assert read_marks(picture.transpose(2, 0, 1)).tolist() == [3, 0, camera]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32", "float64"])
def test_depth_arrays_give_millimetres_and_are_prepared(entry, tmp_path, dtype):
    config = config_for(entry(ByRange, depth=dtype), {"depth": {}})
    found = in_order(config)["depth"]
    expected = np.concatenate([depth_mm(*episode) for episode in enumerate(LENGTHS)])[:, None]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    made = ingest.prepare(config, tmp_path / "out")
    np.testing.assert_array_equal(in_order(ingest.load_config(made["config"]))["depth"], found)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        ("float", r"read_\w+\(.*is float64 \[32, 96, 3\]. Give each frame as an array of uint8"),
        ("grey", r"is uint8 \[32, 96\]. Give"),
        ("rgba", r"is uint8 \[32, 96, 4\]. Give"),
        ("flat", r"is uint8 \[9216\]. Give"),
        ("paths", "bytes of a PNG or JPEG"),
        ("narrow", r"stored with shape \[3, 32, 48\]. Correct describe\(\)"),
        ("short", f"gave 13 rows of '{TOP}', but"),
        ("absent", f"gave 0 rows of '{TOP}', but"),
    ],
)
def test_a_wrong_picture_is_refused_or_skipped(entry, kind, faulty, message):
    config = config_for(entry(kind, faulty=faulty), {TOP: {}})
    with pytest.raises(ingest.DataError, match=f"episode 1: .*{message}"):
        in_order(config)
    found = in_order(ingest.parse_config(config, ["mixture.on_error=skip"]))
    assert np.bincount(found["episode_index"]).tolist() == [9, 0, 1, 11]
    assert_shows_its_row(found)


@pytest.mark.parametrize("faulty", ["grey", "rgba"])
def test_rgb8_accepts_grey_and_alpha(entry, faulty):
    dataset = entry(ByRange, faulty=faulty) | {"pixels": {TOP: "rgb8"}}
    assert_shows_its_row(in_order(config_for(dataset, {TOP: {}})))


def test_depth_of_too_wide_a_type_is_refused(entry):
    with pytest.raises(ingest.DataError, match=r"is int64 \[4, 6\]. .* floats, uint8, uint16 or"):
        in_order(config_for(entry(ByRange, depth="int64"), {"depth": {}}))


class Ragged(ByEpisode):
    def read_episode(self, episode_index, keys):
        return {"action": [[1.0]] + [[1.0, 2.0]] * (LENGTHS[episode_index] - 1)}


@pytest.mark.parametrize(
    ("episode", "message"),
    [(0, "read_episode.*Give one array"), (2, r"with shape \[1\]. Correct its shape in describe")],
)
def test_wrong_numbers_are_refused(entry, episode, message):
    with pytest.raises(ingest.DataError, match=f"episode {episode}: .*{message}"):
        in_order(config_for(entry(Ragged) | {"episodes": [episode]}, {"action": {}}))


def test_check_finds_a_faulty_episode_and_prepare_converts_the_rest(entry, kind, tmp_path):
    dataset = entry(kind, camera=5, faulty="float")
    report = ingest.check(config_for(dataset))
    (found,) = report.datasets
    assert found.fix == {"exclude_episodes": [1]} and "is float64" in found.faults[0].message
    config = config_for(dataset | {"exclude_episodes": [1]})
    assert ingest.check(config, deep=True).usable
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    before, after = in_order(config), in_order(prepared)
    np.testing.assert_array_equal(read_marks(after[TOP]), read_marks(before[TOP]))
    np.testing.assert_array_equal(after["action"], before["action"])
    other = config_for(entry(kind, camera=6) | {"exclude_episodes": [1]})
    with pytest.raises(ingest.ConfigError, match="prepared from other data or settings"):
        ingest.prepare(other, tmp_path / "out")


def test_other_arguments_share_no_cached_frames_or_rule_results(entry, kind):
    for camera, frames, share in [(1, 35, 0), (2, 4, 0), (1, 35, 1)]:
        dataset = entry(kind, camera=camera) | {"where": "frame_index = 0 OR camera = 1"}
        found, cached = cached_pass(config_for(dataset, {TOP: {}}))
        assert_shows_its_row(found, camera=camera)
        assert (len(found["index"]), cached) == (frames, share)


def test_one_path_is_mixed_with_two_sets_of_arguments(entry):
    config = config_for([entry(ByRange, camera=1), entry(ByRange, camera=2)], {TOP: {}})
    for _ in range(2):
        found, _ = cached_pass(config)
        assert_shows_its_row(found, camera=found["dataset_index"] + 1)


class Plain(ingest.EpisodeSource):
    describe, list_episodes = Base.describe, Base.list_episodes


class Needy(ByRange):
    def __init__(self, store, config, group):
        super().__init__(store, config)


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        (ByRange, {"camra": 1}, "unexpected keyword argument 'camra'.* takes camera, form, faulty"),
        (Needy, {}, "missing a required argument: 'group'.* takes group"),
        (Plain, {"camera": 1}, "takes no arguments from the config"),
        (Plain, {}, "has neither read_episode nor read_range"),
        (ByRange, {"camera": object()}, "format_args"),
    ],
)
def test_wrong_arguments_are_named(entry, kind, args, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.describe(config_for(entry(kind, **args)))


def test_arguments_need_a_format_and_are_saved_without_secrets(entry, marked):
    with pytest.raises(ingest.ConfigError, match="LeRobot's format takes none"):
        ingest.describe(config_for({"path": marked, "format_args": {"camera": 1}}))
    config = config_for(entry(ByRange, camera=1, api_key="hunter22")).without_secrets()
    assert config.mixture.datasets[0].format_args == {"camera": 1}


def test_it_describes_itself_and_travels_to_workers(entry):
    config = config_for(entry(ByRange, camera=3), {TOP: {"size": [8, 8]}})
    (described,) = ingest.describe(config)["datasets"]
    assert (described["version"], described["warnings"]) == ("custom", [])
    assert described["camera_sizes"] == {TOP: [32, 96], "depth": [4, 6]}
    samples = pickle.loads(pickle.dumps(ingest.dataset(config_for(entry(ByRange, camera=3)))))
    assert read_marks(samples[10][TOP]).tolist() == [1, 1, 3]
    assert len(ingest.plots.frames(config).axes[0].images) == 1


class Unsized(ByRange):
    def describe(self):
        return {"fps": 30, "features": {TOP: {"dtype": "image"}}}


def test_an_undeclared_size_is_read_from_the_arrays(entry):
    assert_shows_its_row(in_order(config_for(entry(Unsized))))


class Videos(ingest.EpisodeSource):
    def describe(self):
        features = {TOP: {"dtype": "video", "shape": [32, 96, 3]}}
        return {"fps": 30, "features": features} | json.loads(Path(self.path, "v").read_text())

    list_episodes = Base.list_episodes

    def read_episode(self, episode_index, keys):
        raise AssertionError("A video is never read through this.")


@pytest.mark.parametrize(
    ("version", "video_path"),
    [
        ("v2.1", "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"),
        ("v2.1", "videos/chunk-{chunk_index:03d}/{camera_key}/episode_{file_index:06d}.mp4"),
        ("v3.0", "videos/{video_key}/chunk-000/file-000.mp4"),
    ],
)
def test_videos_are_found_by_video_path(tmp_path, version, video_path):
    root = write_marked(tmp_path / "d", LENGTHS, version=version)
    (root / "v").write_text(json.dumps({"video_path": video_path}))
    config = config_for({"path": root, "format": f"{__name__}:Videos"})
    assert_shows_its_row(found := in_order(config))
    assert len(found["index"]) == sum(LENGTHS)
    video_file(root).unlink()
    with pytest.raises(ingest.DataError, match=r"mp4 is missing"):
        in_order(config)


@pytest.mark.parametrize(
    ("video_path", "message"),
    [(None, "no video_path"), ("{take}.mp4", "cannot be filled"), ("../a.mp4", "outside the data")],
)
def test_a_wrong_video_path_is_refused(entry, video_path, message):
    dataset = entry(Videos)
    (dataset["path"] / "v").write_text(json.dumps({"video_path": video_path}))
    with pytest.raises(ingest.DataError, match=rf"describe\(\) of Videos.*{message}"):
        ingest.describe(config_for(dataset))
