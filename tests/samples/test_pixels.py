"""Pixels of one channel, or of more than 8 bits, keep their values or are refused."""

import numpy as np
import pytest
from torchcodec.decoders import VideoDecoder

import ingest
from tests.support import (
    DEPTH,
    TOP,
    assert_shows_its_row,
    config_for,
    edit_json,
    ffmpeg,
    ffmpeg_over,
    in_order,
    video_file,
    with_images,
    write_marked,
)

MILLIMETRES = (
    400 + 10 * np.arange(96) + np.arange(32)[:, None] + np.arange(4)[:, None, None]
).astype("u2")
METRES = (MILLIMETRES / 1024).astype("f4")
MARKED = {"is_depth_map": True}


@pytest.fixture
def root(tmp_path):
    return write_marked(tmp_path / "d", [4])


@pytest.mark.parametrize(
    ("frames", "kind", "declared", "expected"),
    [
        (MILLIMETRES, "png", {}, MILLIMETRES),
        (MILLIMETRES, "png", {"shape": [1, 32, 96], "info": MARKED}, MILLIMETRES),
        (MILLIMETRES, "png", {"shape": [32, 96]}, MILLIMETRES),
        (MILLIMETRES + 40000, "tiff", {"info": MARKED | {"depth_unit": "mm"}}, MILLIMETRES + 40000),
        (METRES, "tiff", {"info": MARKED | {"depth_unit": "m"}}, METRES * 1000),
        (METRES, "tiff", {"info": MARKED}, METRES * 1000),
        (METRES, "tiff", {"info": MARKED | {"depth_unit": "mm"}}, METRES),
        (METRES, "tiff", {}, METRES),
        (MILLIMETRES.astype("u1"), "png", {}, MILLIMETRES % 256),
    ],
)
def test_images_of_one_channel(root, tmp_path, frames, kind, declared, expected):
    with_images(root, DEPTH, frames, kind, **declared)
    config = config_for(root)
    prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
    for found in (in_order(config), in_order(prepared)):
        assert found[DEPTH].dtype == np.float32
        np.testing.assert_array_equal(found[DEPTH], expected[:, None])
    assert ingest.check(root).usable


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_depth_images_that_are_declared_as_rgb(root, kind):
    with_images(root, DEPTH, MILLIMETRES, kind, shape=[32, 96, 3])
    with pytest.raises(ingest.DataError, match=f"pixels: {{{DEPTH}: one_channel}}"):
        in_order(config_for(root))
    found = in_order(config_for({"path": root, "pixels": {DEPTH: "one_channel"}}))
    np.testing.assert_array_equal(found[DEPTH][:, 0], MILLIMETRES)


def test_a_fourth_channel_is_not_dropped_in_silence(root):
    with_images(root, DEPTH, np.full((4, 32, 96, 4), 7, "u1"), "png", shape=[32, 96, 4])
    assert ingest.describe(config_for(root))["datasets"][0]["left_out"] == [DEPTH]
    with pytest.raises(ingest.ConfigError, match=r"4 channels.*rgb8"):
        in_order(config_for(root, {DEPTH: {}}))
    found = in_order(config_for({"path": root, "pixels": {DEPTH: "rgb8"}}, {DEPTH: {}}))
    np.testing.assert_array_equal(found[DEPTH], np.full((4, 3, 32, 96), 7))


def declare_channels(root, channels):
    edit_json(
        root / "meta/info.json", lambda i: i["features"][TOP].update(shape=[32, 96, channels])
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("pixel_format", ["gray", "gray10le", "gray12le"])
def test_videos_of_one_channel(root, tmp_path, each_decoder, pixel_format, channels):
    stored = MILLIMETRES.astype("u1") if pixel_format == "gray" else MILLIMETRES % 1024
    stored.tofile(tmp_path / "raw")
    source = ["-f", "rawvideo", "-pix_fmt", pixel_format, "-s", "96x32", "-r", 30, "-i"]
    lossless = ["-c:v", "libx265", "-x265-params", "lossless=1:log-level=none"]
    ffmpeg(*source, tmp_path / "raw", *lossless, video_file(root))
    declare_channels(root, channels)
    (verdict,) = ingest.check(root).datasets
    is_refused = channels == 3 and pixel_format != "gray"
    assert verdict.fix == ({"pixels": {TOP: "one_channel"}} if is_refused else {})
    config = config_for({"path": root, **verdict.fix})
    if channels == 1 or is_refused:
        prepared = ingest.load_config(ingest.prepare(config, tmp_path / "out")["config"])
        for found in (in_order(config), in_order(prepared)):
            np.testing.assert_array_equal(found[TOP], stored[:, None])


def test_colour_that_is_declared_with_one_channel(root, each_decoder):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=96x32:r=30", "-frames:v", 4, video_file(root))
    declare_channels(root, 1)
    with pytest.raises(ingest.DataError, match=f"in colour.*pixels: {{{TOP}: rgb8}}"):
        in_order(config_for(root))


@pytest.mark.parametrize(
    "options",
    [
        ["-pix_fmt", "yuv420p10le"],
        ["-pix_fmt", "yuv444p12le", "-c:v", "libx265", "-x265-params", "log-level=none"],
        ["-pix_fmt", "yuv420p10le", "-c:v", "libaom-av1", "-cpu-used", 8],
        ["-pix_fmt", "yuv422p10le", "-c:v", "prores", "-f", "mov"],
    ],
    ids=["h264", "hevc", "av1", "prores"],
)
def test_deep_colour_gives_8_bit_rgb(root, each_decoder, options):
    source = ["-f", "lavfi", "-i", "testsrc2=s=96x32:r=30", "-frames:v", 4]
    ffmpeg(*source, *options, video_file(root))
    assert ingest.check(root).usable
    found = in_order(config_for(root))[TOP]
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, VideoDecoder(video_file(root))[:])


@pytest.mark.parametrize(
    "options",
    [["-c:v", "libx264"], ["-c:v", "libx264", "-f", "avi"], ["-c:v", "ffv1", "-f", "matroska"]],
    ids=["h264", "h264 in avi", "ffv1"],
)
def test_deep_grey_that_is_declared_as_rgb_is_refused(root, each_decoder, options):
    ffmpeg_over(video_file(root), "-pix_fmt", "gray10le", *options)
    with pytest.raises(ingest.DataError, match=f"gray, of 10 bits.*pixels: {{{TOP}: one_channel}}"):
        in_order(config_for(root))


def test_pixels_must_name_a_camera(root):
    with pytest.raises(ingest.ConfigError, match=f"Did you mean '{TOP}'"):
        ingest.describe(config_for({"path": root, "pixels": {"observation.image.top": "rgb8"}}))


@pytest.mark.parametrize(
    ("options", "on_gpu"),
    [(["libx264", "-pix_fmt", "yuv420p"], {("h264", "yuv420p", 32, 96)}), (["libx264rgb"], set())],
)
def test_torchcodec_on_a_gpu_gets_the_pixel_format_and_no_rgb_video(
    tmp_path, monkeypatch, options, on_gpu
):
    """The CPU stands in for the GPU. Without these three facts, torchcodec would not use NVDEC."""
    from torchcodec import decoders

    root = write_marked(tmp_path / "d", [12])
    ffmpeg_over(video_file(root), "-c:v", *options)
    opened, decoder, converter = set(), decoders.VideoPacketDecoder, decoders.ColorConverter

    def on_cpu(told, device):
        if device == "cuda":
            opened.add((told.codec, told.pixel_format, told.height, told.width))
        return decoder(told, "cpu")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(decoders, "VideoPacketDecoder", on_cpu)
    monkeypatch.setattr(decoders, "ColorConverter", lambda device: converter("cpu"))
    assert_shows_its_row(in_order(config_for(root, {TOP: {}}, decode_device="cuda")))
    assert opened == on_gpu
