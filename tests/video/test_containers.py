"""Videos that are not plain MP4 files."""

import functools
import itertools
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from torchcodec.decoders import VideoDecoder

import ingest
from ingest.storage.files import File, Store
from ingest.video.containers import read_track
from tests.support import (
    DEPTH,
    TOP,
    assert_shows_its_row,
    config_for,
    edit_json,
    ffmpeg,
    ffmpeg_over,
    in_order,
    samples,
    stacked,
    video_file,
    write_marked,
)

pytestmark = pytest.mark.slow

H264 = "-c:v libx264 -g 9 -x264-params bframes=3:b-adapt=0:scenecut=0"
HEVC = "-c:v libx265 -g 8 -x265-params log-level=none:pools=none:frame-threads=1:b-adapt=0"
FORMS = {
    "fragmented": f"{H264} -movflags frag_keyframe+empty_moov -f mp4",
    "fragments after a moov": f"{H264} -movflags frag_keyframe -f mp4",
    "fragments inside GOPs": f"{H264} -movflags empty_moov+delay_moov -frag_duration 99000 -f mp4",
    "cmaf": f"{HEVC} -movflags cmaf+frag_keyframe -f mp4",
    "matroska": f"{H264} -f matroska",
    "matroska open gop": f"{H264}:open-gop=1 -f matroska",
    "matroska hevc": f"{HEVC} -f matroska",
    "matroska ffv1": "-c:v ffv1 -f matroska",
    "webm vp8": "-c:v libvpx -g 10 -deadline realtime -f webm",
    "webm vp9": "-c:v libvpx-vp9 -g 10 -deadline realtime -live 1 -f webm",
    "webm av1": "-c:v libaom-av1 -g 10 -cpu-used 8 -usage realtime -f webm",
    "avi h264": f"{H264} -f avi",
    "avi copied": "-c:v copy -f avi",
    "avi mpeg4": "-c:v mpeg4 -bf 2 -q:v 2 -f avi",
    "avi mjpeg": "-c:v mjpeg -q:v 2 -f avi",
    "avi raw": "-c:v rawvideo -pix_fmt bgr24 -f avi",
}
EACH_CONTAINER = ["fragmented", "matroska", "webm vp9", "avi h264"]
SOUND = ["-f", "lavfi", "-i", "sine=d=2"]


@pytest.fixture(scope="module")
def written_as(tmp_path_factory):
    """Returns a function that copies a dataset whose videos are in a form. Each is encoded once."""

    @functools.cache
    def encode(forms, fps, version):
        folder = tmp_path_factory.mktemp("forms")
        source = write_marked(folder / "source", (21, 14), fps, version=version)
        for form in forms:
            shutil.copytree(source, folder / form)
        for video in source.rglob("*.mp4"):
            name = video.relative_to(source)
            outputs = [(*FORMS[form].split(), folder / form / name) for form in forms]
            ffmpeg("-i", video, *itertools.chain(*outputs))
        return folder

    def copy(tmp_path, form, fps=30, version="v3.0"):
        forms = tuple(FORMS if fps == 30 else EACH_CONTAINER)
        return shutil.copytree(encode(forms, fps, version) / form, tmp_path / "d")

    return copy


def track_of(path):
    return read_track(File(Store(str(path.parent)), path.name))


@pytest.mark.parametrize("form", FORMS)
def test_each_row_gets_its_frame_alone_and_in_a_block(tmp_path, written_as, each_decoder, form):
    config = config_for(written_as(tmp_path, form), {TOP: {}}, frame_cache_gb=0)
    found, dataset = in_order(config), ingest.dataset(config)
    assert found["index"].tolist() == list(range(35))
    assert_shows_its_row(found)
    assert_shows_its_row(stacked([dataset[at] for at in range(35)]))


@pytest.mark.parametrize(("version", "fps"), [("v3.0", 29.97), ("v3.0", 60), ("v2.1", 29.97)])
@pytest.mark.parametrize("form", EACH_CONTAINER)
def test_other_rates_and_versions(tmp_path, written_as, form, version, fps):
    assert_shows_its_row(samples(config_for(written_as(tmp_path, form, fps=fps, version=version))))


@pytest.mark.parametrize("form", EACH_CONTAINER)
def test_check_and_prepare_under_the_containers_own_suffix(tmp_path, written_as, form):
    root, suffix = written_as(tmp_path, form), "." + FORMS[form].split()[-1]
    video_file(root).rename(video_file(root).with_suffix(suffix))
    edit_json(
        root / "meta/info.json",
        lambda info: info.update(video_path=info["video_path"].replace(".mp4", suffix)),
    )
    report = ingest.check(root, deep=True)
    assert report.usable and not report.datasets[0].warnings
    prepared = ingest.load_config(ingest.prepare(config_for(root), tmp_path / "out")["config"])
    found = in_order(prepared)
    assert len(found[TOP]) == 35
    assert_shows_its_row(found)


def test_an_episode_that_starts_on_an_open_gop_which_repeats_the_setup(tmp_path, each_decoder):
    path = video_file(root := write_marked(tmp_path / "d", [60, 9]))
    ffmpeg_over(path, "-c:v", "libx264", "-x264-params", "open-gop=1:keyint=12", "-f", "avi")
    dataset = ingest.dataset(config_for(root, {TOP: {}}, frame_cache_gb=0))
    assert_shows_its_row(stacked([dataset[at] for at in range(69)]))


def test_vp8_with_hidden_reference_frames(tmp_path, each_decoder):
    path = video_file(root := write_marked(tmp_path / "d", [60, 45]))
    options = ["-c:v", "libvpx", "-auto-alt-ref", 1, "-passlogfile", tmp_path / "log"]
    ffmpeg("-i", path, *options, "-pass", 1, "-f", "null", "-")
    ffmpeg_over(path, *options, "-pass", 2, "-f", "webm")
    assert len(track_of(path).packet_pts) > 105
    assert_shows_its_row(samples(config_for(root)))


def test_prepare_copies_depth_in_matroska(tmp_path):
    stored = np.random.default_rng(0).integers(0, 2**16, (9, 1, 32, 96), np.uint16)
    root = write_marked(tmp_path / "d", [4, 5], cameras=[DEPTH])
    stored.tofile(tmp_path / "raw")
    source = ["-f", "rawvideo", "-pix_fmt", "gray16le", "-s", "96x32", "-r", 30, "-i"]
    ffmpeg(*source, tmp_path / "raw", "-c:v", "ffv1", "-f", "matroska", video_file(root))
    config = config_for({"path": root, "pixels": {DEPTH: "one_channel"}})
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    for found in (in_order(config), in_order(prepared)):
        np.testing.assert_array_equal(found[DEPTH], stored)


@pytest.mark.parametrize("form", EACH_CONTAINER)
def test_a_file_with_sound_that_was_written_to_a_pipe(tmp_path, form):
    path = video_file(root := write_marked(tmp_path / "d", [21, 14]))
    line = ["ffmpeg", "-v", "error", *SOUND, "-i", path, "-map", "0:a", "-map", "1:v"]
    line += ["-vsync", "passthrough", *FORMS[form].split(), "-"]
    path.write_bytes(subprocess.run(line, capture_output=True, check=True).stdout)
    assert_shows_its_row(samples(config_for(root)))


@pytest.mark.parametrize("form", ["matroska", "avi h264"])
def test_padding_after_the_end_is_harmless(tmp_path, written_as, form):
    path = video_file(root := written_as(tmp_path, form))
    path.write_bytes(path.read_bytes() + bytes(500))
    assert_shows_its_row(samples(config_for(root)))


@pytest.mark.parametrize(
    "options",
    [
        "-c:v libvpx-vp9 -colorspace bt709 -color_range pc -f webm",
        "-c:v ffv1 -colorspace bt709 -pix_fmt yuv420p -f matroska",
        "-c:v mjpeg -f avi",
        "-c copy -metadata:s:v rotate=90 -movflags frag_keyframe+empty_moov",
    ],
)
def test_colours_and_rotation_are_ffmpegs(tmp_path, each_decoder, options):
    frames = np.random.default_rng(0).integers(0, 255, (5, 32, 96, 3), np.uint8)
    ingest.write_dataset(
        root := tmp_path / "d", [{TOP: frames}], 30, encoding=ingest.Encoding(gop=1)
    )
    ffmpeg_over(video_file(root), *options.split())
    expected = VideoDecoder(video_file(root))[:].numpy()
    shape = [*expected.shape[2:], 3]
    edit_json(root / "meta/info.json", lambda info: info["features"][TOP].update(shape=shape))
    np.testing.assert_array_equal(in_order(config_for(root))[TOP], expected)


@pytest.mark.parametrize("damage", ["cut short", "zeroed"])
@pytest.mark.parametrize("form", [*EACH_CONTAINER, "avi mjpeg"])
def test_packets_that_the_demuxer_would_skip_are_an_error(tmp_path, written_as, form, damage):
    path = video_file(root := written_as(tmp_path, form))
    content, at = path.read_bytes(), int(track_of(path).packet_offset[18])
    start = content.rindex(b"moof", 0, at) if form == "fragmented" else at - 12
    zeroed = content[:start] + bytes(12) + content[start + 12 :]
    path.write_bytes(content[: at + 3] if damage == "cut short" else zeroed)
    with pytest.raises(ingest.DataError, match=r"file-000\.mp4 is truncated or damaged"):
        samples(config_for({"path": root, "tolerance_s": 9}))


@pytest.mark.parametrize("form", EACH_CONTAINER)
def test_a_store_that_fails_while_a_file_is_indexed_shortens_nothing(tmp_path, monkeypatch, form):
    np.random.default_rng(0).integers(0, 255, (90, 80, 80, 3), np.uint8).tofile(tmp_path / "raw")
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "80x80", "-r", 30, "-i"]
    fast = ["-pix_fmt", "yuv420p", "-crf", 10, "-cpu-used", 8, "-coder", "cavlc"]
    ffmpeg(*source, tmp_path / "raw", *fast, *FORMS[form].split(), path := tmp_path / "video")
    monkeypatch.setattr("ingest.storage.read_ahead._MAX_BYTES", 128 << 10)
    read, sizes, failing = File.read, [], None

    def unreliable(file, offset, count):
        if len(sizes) == failing:
            sizes.append(0)
            raise ingest.StorageError("The store is down.")
        sizes.append(len(data := read(file, offset, count)))
        return data

    monkeypatch.setattr(File, "read", unreliable)
    assert len(track_of(path).frame_pts) == 90
    assert 256 << 10 < path.stat().st_size < sum(sizes) < 6 * path.stat().st_size
    for failing in range(len(sizes)):  # noqa: B007
        sizes.clear()
        with pytest.raises(ingest.StorageError):
            track_of(path)


@pytest.mark.parametrize("container", ["mpegts", "flv", "nut", "h264"])
def test_a_whole_video_in_another_format_gets_advice_that_works(tmp_path, container):
    path = video_file(root := write_marked(tmp_path / "d", [21, 14]))
    ffmpeg("-i", path, "-bf", 0, "-c:v", "libx264", "-f", container, recorded := tmp_path / "video")
    shutil.copy(recorded, path)
    with pytest.raises(ingest.DataError, match="ingest reads MP4") as refusal:
        samples(config_for(root))
    assert not re.search("restore|download|damaged", str(refusal.value), re.I)
    (advice,) = re.findall(r"ffmpeg (.*OUT\.mp4)", str(refusal.value))
    ffmpeg(*({"IN": recorded, "OUT.mp4": path}.get(word, word) for word in shlex.split(advice)))
    assert_shows_its_row(samples(config_for(root)))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    path = video_file(root := write_marked(tmp_path / "d", [5]))
    path.rename(tmp_path / "other.mp4")
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ingest.DataError, match="cannot be read as MP4"):
        samples(config_for(root))


def test_a_file_of_sound_alone_is_not_called_damaged(tmp_path):
    path = video_file(root := write_marked(tmp_path / "d", [5]))
    for container in ("mp4", "matroska"):
        ffmpeg(*SOUND, "-f", container, path)
        with pytest.raises(ingest.DataError, match="has no video track"):
            samples(config_for(root))


def test_the_index_of_a_large_file_is_made_once_per_machine(tmp_path, written_as, monkeypatch):
    monkeypatch.setattr("ingest.datasets.file_cache._LARGE_VIDEO_BYTES", 0)
    root = written_as(tmp_path, "matroska")
    config = config_for(root, cache_dir=tmp_path / "cache", frame_cache_gb=0)
    first = in_order(config)
    monkeypatch.setattr("ingest.datasets.file_cache.read_track", None)
    np.testing.assert_equal(in_order(config), first)
    assert_shows_its_row(first)
