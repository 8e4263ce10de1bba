"""Damage that FFmpeg reports is an error for each frame that it may reach, and for no other."""

import re
import shutil
import subprocess

import av
import numpy as np
import pytest

import ingest
from tests.support import TOP, config_for, ffmpeg, video_file

LENGTH, GOP = 24, 8
X264 = "libx264 -x264-params scenecut=0:b-adapt=0"
X265 = "libx265 -x265-params log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0"
CODECS = {
    "h264": f"{X264}:bframes=0",
    "h264 b-frames": f"{X264}:bframes=3",
    "h264 in matroska": f"{X264}:bframes=3 -f matroska",
    "hevc": f"{X265}:open-gop=0:hash=1",
    "mpeg4": "mpeg4 -q:v 3",
    "av1": "libaom-av1 -cpu-used 8 -usage realtime",
    "mjpeg": "mjpeg -f avi",
    "ffv1": "ffv1 -level 3 -f matroska",
}
INTACT = {
    "open gop": f"{X264}:bframes=3:open-gop=1",
    "b-pyramid": f"{X264}:bframes=7:b-pyramid=normal:ref=8:slices=3:aud=1",
    "intra refresh": f"{X264}:bframes=0:intra-refresh=1",
    "interlaced": f"{X264}:bframes=2:interlaced=1",
    "hevc open gop": f"{X265}:open-gop=1:bframes=4:hash=1",
    "mpeg4 b-frames": "mpeg4 -bf 2",
    "mpeg2 b-frames": "mpeg2video -bf 2 -f matroska",
    "vp9 hidden frames": "libvpx-vp9 -auto-alt-ref 1 -lag-in-frames 8 -cpu-used 4",
}


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """Returns a function that gives a new dataset of one episode, and its undamaged samples."""
    folder = tmp_path_factory.mktemp("encoded")
    ingest.write_dataset(folder / "d", [{TOP: np.zeros((LENGTH, 64, 96, 3), "u1")}], 30)
    forms = [*CODECS.values(), *INTACT.values()]
    videos = {options: folder / f"{number}.mp4" for number, options in enumerate(forms)}
    line = ["-f", "lavfi", "-i", "testsrc2=s=96x64:r=30"]
    for options, path in videos.items():
        line += ["-frames:v", LENGTH, "-g", GOP, "-c:v", *options.split(), path]
    ffmpeg(*line)

    def copy(tmp_path, options):
        root = shutil.copytree(folder / "d", tmp_path / "d")
        shutil.copyfile(videos[options], video_file(root))
        return root, ingest.dataset(config_for(root, frame_cache_gb=0)).__getitems__(range(LENGTH))

    return copy


def each_alone(root, **loader):
    """Returns the frames that are delivered, by number. The others must be named as damaged."""
    dataset, found = ingest.dataset(config_for(root, **loader)), {}
    for at in range(LENGTH):
        try:
            sample = dataset[at]
            found[int(sample["frame_index"])] = sample[TOP]
        except ingest.DataError as error:
            assert re.search(r"episode 0: .*file-000\.mp4 (is damaged|does not decode)", str(error))
    return found


def assert_unchanged(found, clean):
    for sample in clean:
        if (frame := int(sample["frame_index"])) in found:
            np.testing.assert_array_equal(found[frame], sample[TOP], f"frame {frame}")


def damage(path, number, change):
    with av.open(path) as container:
        packet = bytes(list(container.demux(video=0))[number])
    path.write_bytes(path.read_bytes().replace(packet, change(packet)))


def zeroed_end(packet):
    return packet[: len(packet) // 2].ljust(len(packet), b"\0")


def garbled(packet):
    half = len(packet) // 2
    return packet[:half] + b"\xff\xff\0\0" * 8 + packet[half + 32 :]


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_keyframe_spoils_its_gop_alone_and_is_never_cached(
    tmp_path, encoded, each_decoder, codec
):
    root, clean = encoded(tmp_path, CODECS[codec])
    damage(video_file(root), GOP, zeroed_end if codec == "av1" else garbled)
    spoilt = {GOP} if codec == "mjpeg" else set(range(GOP, 2 * GOP))
    for _ in range(2):
        found = each_alone(root)
        assert set(found) == set(range(LENGTH)) - spoilt
        assert_unchanged(found, clean)


@pytest.mark.parametrize("codec", ["h264", "h264 b-frames", "hevc", "mpeg4", "av1"])
@pytest.mark.parametrize("number", [GOP + 1, GOP + 2])
def test_a_zeroed_packet_is_not_skipped(tmp_path, encoded, each_decoder, codec, number):
    root, clean = encoded(tmp_path, CODECS[codec])
    damage(video_file(root), number, lambda packet: bytes(len(packet)))
    found = each_alone(root, frame_cache_gb=0)
    assert {*range(GOP + 1), *range(2 * GOP, LENGTH)} <= set(found) != set(range(LENGTH))
    assert_unchanged(found, clean)


@pytest.mark.slow
def test_no_flipped_byte_that_ffmpeg_reports_changes_a_picture(tmp_path, encoded):
    root, clean = encoded(tmp_path, CODECS["h264 b-frames"])
    path, random, reported = video_file(root), np.random.default_rng(0), 0
    original = path.read_bytes()

    def flipped(packet):
        at = random.integers(len(packet))
        return packet[:at] + bytes([packet[at] ^ 0xFF]) + packet[at + 1 :]

    for number in range(2 * GOP):
        path.write_bytes(original)
        damage(path, number, flipped)
        line = ["ffmpeg", "-v", "error", "-threads", "1", "-i", path, "-f", "null", "-"]
        if subprocess.run(line, capture_output=True).stderr:
            reported += 1
            assert_unchanged(each_alone(root, frame_cache_gb=0), clean)
    assert reported > 3


@pytest.mark.parametrize("form", INTACT)
def test_intact_videos_raise_no_error(tmp_path, encoded, each_decoder, form):
    root, clean = encoded(tmp_path, INTACT[form])
    found = each_alone(root, frame_cache_gb=0)
    assert len(found) == LENGTH
    assert_unchanged(found, clean)


def test_frames_that_were_cached_without_these_checks_are_not_served(
    tmp_path, encoded, monkeypatch
):
    root, _ = encoded(tmp_path, CODECS["h264"])
    with monkeypatch.context() as patch:
        patch.setattr("ingest.samples.cameras.decoding._REVISION", 1)
        patch.setattr("ingest.samples.cameras.decoding.fit_into", lambda out, *_: out.fill(7))
        assert (each_alone(root)[0] == 7).all()
    assert not (each_alone(root)[0] == 7).all()
