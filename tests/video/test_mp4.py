"""Our index of an MP4 against FFmpeg's own scan of it."""

import shutil
import struct
from fractions import Fraction

import av
import pytest

import ingest
from ingest.storage.files import File, Store
from ingest.video.containers import read_track
from tests.datasets.test_inputs import ENCODINGS
from tests.support import (
    assert_shows_its_row,
    config_for,
    ffmpeg,
    samples,
    video_file,
    write_marked,
)


def assert_agrees_with_ffmpeg(path):
    track = read_track(File(Store(str(path.parent)), path.name))
    with av.open(path) as container:
        video = container.streams.video[0]
        assert video.time_base == Fraction(1, track.timescale), path
        # FFmpeg marks as discarded the packets that are decoded and not shown.
        shown = [p for p in container.demux(video) if p.size and not p.is_discard]
        theirs = sorted((p.pts, p.pos, p.size, p.is_keyframe) for p in shown)
    packets = track.frame_packet
    is_key = track.packet_entry[packets] == packets
    ours = track.frame_pts, track.packet_offset[packets], track.packet_size[packets], is_key
    assert list(zip(*(column.tolist() for column in ours), strict=True)) == theirs, path


def end_edit_at(path, milliseconds):
    content = bytearray(path.read_bytes())
    struct.pack_into(">I", content, content.rindex(b"elst") + 12, milliseconds)
    path.write_bytes(content)


def repackings(path):
    """Returns copies of a video whose packets are the same, and whose index is not."""
    (listed := path.with_name("list.txt")).write_text(f"file {path.name}\n" * 2)
    line = ["-i", path, "-ss", "0.2", "-i", path, "-f", "lavfi", "-i", "sine=d=2"]
    line += ["-f", "concat", "-i", listed]
    outputs = [
        "-map 0 -movflags faststart",
        "-map 0 -video_track_timescale 1000",
        "-map 0 -output_ts_offset 0.5",
        "-map 0 -use_editlist 0",
        "-map 1",  # It starts 0.2 s in.
        "-map 2:a -map 0:v",  # Sound is its first track.
        "-map 3",  # It is joined with itself.
    ]
    copies = [path.with_name(f"repacked-{number}.mp4") for number in range(len(outputs))]
    for options, copy in zip(outputs, copies, strict=True):
        line += [*options.split(), "-c:v", "copy", copy]
    ffmpeg(*line)
    for end in (500, 501, 1300, 5000):
        copies.append(shutil.copy(path, path.with_name(f"ends-at-{end}.mp4")))
        end_edit_at(copies[-1], end)
    return copies


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda e: f"{e.codec}-{e.gop}")
def test_generated_videos(tmp_path, encoding):
    original = video_file(write_marked(tmp_path / "d", [40], encoding=encoding))
    for path in (original, *repackings(original)):
        assert_agrees_with_ffmpeg(path)


def test_every_shared_video(data):
    paths = sorted(data.rglob("*.mp4"))
    assert len(paths) > 30
    for path in paths:
        assert_agrees_with_ffmpeg(path)


def test_frames_past_the_end_of_an_edit_list_do_not_count(tmp_path):
    root = write_marked(tmp_path / "d", [15], version="v2.1")
    video_file(write_marked(tmp_path / "e", [30], version="v2.1")).replace(video_file(root))
    end_edit_at(video_file(root), 500)
    assert_shows_its_row(samples(config_for({"path": root, "align": "row"})))


def test_an_edit_list_that_hides_frames_which_the_rows_need(tmp_path):
    root = write_marked(tmp_path / "d", [31], version="v2.1", encoding=ingest.Encoding(gop=5))
    end_edit_at(video_file(root), 1000)
    assert_shows_its_row(samples(config_for(root)))
