"""The frame cache gives what decoding gives, whatever happens to its files or to the source."""

import errno
import os
import shutil

import numpy as np
import pytest

import ingest
from ingest.samples.checksums import BEFORE_MAP
from ingest.samples.maker import BlockCancelled, BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report, _announce
from ingest.video.packets import ClipDecoder
from tests.support import (
    TOP,
    assert_shows_its_row,
    config_for,
    in_order,
    joined,
    marked_frames,
    video_file,
    with_images,
    write_marked,
)

STREAMS = {TOP: {}, "window": {"source": TOP, "size": [40, 40], "offsets": [-2, -1, 0]}}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A dataset of two blocks, with episodes that share a video file and one of a single frame."""
    return write_marked(
        tmp_path_factory.mktemp("s") / "d", [21, 1, 30, 18], episodes_per_video_file=3
    )


class Run:
    """One worker, which makes pass after pass."""

    def __init__(self, config, map_sample=None):
        self._pipeline = pipeline = Pipeline(config)
        self._maker = BlockMaker(
            pipeline.catalog, pipeline.transforms, map_sample, uses_caches=True
        )
        self._next = 0

    def next_pass(self, keeps_gops=True):
        """The samples in stored order. `cached` is then the share that came from the cache."""
        plan, blocks, reports = self._pipeline.plan, [], []
        for start in range(self._next, stop := self._next + plan.frames, 64):
            reports.append(Report())
            block = plan.samples(start, min(start + 64, stop))
            blocks.append(self._maker.make(block, reports[-1], keeps_gops=keeps_gops))
        self._next, found = stop, joined(blocks)
        self.cached = sum(r.cached_frames for r in reports) / sum(r.frames for r in reports)
        order = np.argsort(found["index"])
        by_pass = "position", BEFORE_MAP  # The checksum covers the position.
        return {key: values[order] for key, values in found.items() if key not in by_pass}


def decoded(config, map_sample=None):
    return Run(ingest.parse_config(config, ["loader.frame_cache_gb=0"]), map_sample).next_pass()


def frame_files(folder):
    return sorted(path for path in folder.glob("ingest-frames-*/*/*") if path.stat().st_size > 999)


def bytes_below(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("map_sample", [None, dict])
def test_later_passes_and_runs_decode_nothing(small, each_decoder, map_sample, monkeypatch):
    config = config_for(small, STREAMS)
    expected, run = decoded(config, map_sample), Run(config, map_sample)
    np.testing.assert_equal(run.next_pass(), expected)
    monkeypatch.setattr(ClipDecoder, "frames", None)
    for later in (run, Run(config, map_sample)):
        np.testing.assert_equal(later.next_pass(), expected)
        assert later.cached == 1


def test_a_cancelled_block_does_not_corrupt_the_cache(marked):
    run, answers = Run(config := config_for(marked, STREAMS)), iter([True, True, False])
    with pytest.raises(BlockCancelled):
        run._maker.make(run._pipeline.plan.samples(0, 64), Report(), answers.__next__)
    np.testing.assert_equal(run.next_pass(), decoded(config))


def test_a_frame_that_several_windows_want_is_decoded_once(marked, monkeypatch):
    frames, wanted = ClipDecoder.frames, []

    def counted(decoder, clip):
        wanted.extend(pts for _, pts, _ in clip.packets)
        return frames(decoder, clip)

    monkeypatch.setattr(ClipDecoder, "frames", counted)
    ingest.dataset(config_for(marked, STREAMS, frame_cache_gb=0)).__getitems__(range(40))
    assert len(wanted) == len(set(wanted)) == 40


@pytest.mark.parametrize("name", ["rgbd", "tactile", "piper"])
def test_real_cameras_of_every_kind_come_back_bit_for_bit(data, name):
    config = config_for({"path": data / name})
    samples = ingest.dataset(config)
    indices = range(0, len(samples), len(samples) // 5)
    expected = samples.__getitems__(indices)
    assert ingest.cache_usage(config)["frames"]["bytes"]
    np.testing.assert_equal(ingest.dataset(config).__getitems__(indices), expected)


def test_embedded_images_are_cached_too(tmp_path):
    root = write_marked(tmp_path / "d", [20, 30], cameras=())
    frames = np.concatenate([marked_frames(0, 20), marked_frames(1, 30)])
    with_images(root, TOP, frames, "png", shape=[32, 96, 3])
    (run := Run(config_for(root, {TOP: {}}))).next_pass()
    assert_shows_its_row(run.next_pass())
    assert run.cached == 1


@pytest.mark.parametrize(
    "override",
    [
        "sample.streams.small.size=[40, 10]",
        "sample.streams.small.fit=crop",
        "loader.decoder=torchcodec",
    ],
)
def test_other_settings_do_not_share_frames(small, override):
    config = config_for(small, {"small": {"source": TOP, "size": [20, 20]}})
    Run(config).next_pass()
    run = Run(other := ingest.parse_config(config, [override]))
    np.testing.assert_equal(run.next_pass(keeps_gops=False), decoded(other))
    assert run.cached == 0


def test_the_two_layouts_do_not_share_frames(small):
    config = config_for(small, {TOP: {}})
    Run(config).next_pass()
    assert_shows_its_row(Run(config, dict).next_pass())


def blacken(sample):
    sample[TOP][...] = 0
    return sample


def test_what_a_hook_does_to_a_frame_is_not_cached(small):
    Run(config_for(small, {TOP: {}}, f"sample.hook={__name__}:blacken")).next_pass()
    run = Run(config_for(small, {TOP: {}}))
    assert_shows_its_row(run.next_pass())
    assert run.cached == 1


def test_a_video_replaced_by_one_of_the_same_size_and_date_is_decoded_again(tmp_path):
    root = write_marked(tmp_path / "d", [30], cameras=(TOP, "observation.images.wrist"))
    top, wrist = video_file(root, 0), video_file(root, 1)
    size = 8 + max(top.stat().st_size, wrist.stat().st_size)
    for path in (top, wrist):  # A box of padding gives both the same size.
        content = path.read_bytes()
        path.write_bytes((content + (size - len(content)).to_bytes(4, "big") + b"free").ljust(size))
        os.utime(path, (1, 1))
    Run(config := config_for(root, {TOP: {}})).next_pass()
    before = ingest.cache_usage(config)["frames"]["bytes"]
    shutil.copy2(wrist, top)
    assert_shows_its_row((run := Run(config)).next_pass(), camera=1)
    assert_shows_its_row(run.next_pass(), camera=1)
    assert run.cached == 1 and ingest.cache_usage(config)["frames"]["bytes"] == before


def flip_bits(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            content = np.fromfile(path, np.uint8)
            content[10::3001] ^= 1
            content.tofile(path)


def cut_short(folder):
    for path in frame_files(folder):
        os.truncate(path, path.stat().st_size // 2)


def lose_the_pixels(folder):
    """As after a power cut, when the digests had reached the disk and the frames had not."""
    for path in frame_files(folder):
        size = path.stat().st_size
        os.truncate(path, 1100)
        os.truncate(path, size)


def swap_files(folder):
    paths = frame_files(folder)
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt", [flip_bits, cut_short, lose_the_pixels, swap_files, shutil.rmtree]
)
def test_a_cache_that_is_corrupted_during_a_run_recovers(small, cache_dir, corrupt):
    config = config_for(small, STREAMS)
    expected, run = decoded(config), Run(config)
    run.next_pass()
    corrupt(cache_dir)
    np.testing.assert_equal(run.next_pass(), expected)
    assert run.cached < 1
    for _ in range(2):  # A file that was cut short is made anew, and loses its other frames too.
        np.testing.assert_equal(run.next_pass(), expected)
    assert run.cached == 1


@pytest.mark.parametrize("writes_half", [False, True])
def test_a_full_disk_costs_only_speed(small, monkeypatch, writes_half):
    write = os.pwrite

    def full(descriptor, content, offset):
        if not writes_half:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, bytes(content)[: max(16, len(content) // 2)], offset)

    monkeypatch.setattr(os, "pwrite", full)
    run = Run(config_for(small, {TOP: {}}))
    for _ in range(2):
        assert_shows_its_row(run.next_pass())


def test_the_last_of_the_disk_is_left_to_others(marked, cache_dir, monkeypatch):
    nearly_full = shutil.disk_usage(cache_dir)._replace(total=100 << 30, free=4 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert_shows_its_row(Run(config_for(marked, {TOP: {}}, frame_cache_gb=50)).next_pass())
    assert not frame_files(cache_dir)


def test_a_folder_that_cannot_be_used_is_a_warning(marked, tmp_path, caplog):
    _announce.cache_clear()
    (tmp_path / "a file").touch()
    samples = ingest.dataset(config_for(marked, {TOP: {}}, cache_dir=str(tmp_path / "a file")))
    assert samples[3]["frame_index"] == 3
    assert "Frames are not cached" in caplog.text and "loader.cache_dir" in caplog.text


def test_the_default_says_once_where_and_how_much(marked, cache_dir, caplog, monkeypatch):
    _announce.cache_clear()
    disk = shutil.disk_usage(cache_dir)._replace(total=1000 << 30, free=800 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    for _ in range(2):
        ingest.dataset(config_for(marked, {TOP: {}}))[0]
    (line,) = caplog.messages
    assert f"Caching frames in {cache_dir}, up to 200.0 GB (25% of the free disk)" in line


def test_zero_turns_it_off(marked, cache_dir):
    assert_shows_its_row(decoded(config_for(marked, {TOP: {}})))
    assert not list(cache_dir.iterdir())


def test_a_fixed_part_of_what_does_not_fit_is_found_in_every_pass_and_run(tmp_path, cache_dir):
    root, limit = write_marked(tmp_path / "d", [20] * 20), 212 * 32 * 96 * 3
    config = config_for(root, {TOP: {}}, frame_cache_gb=limit / 2**30)
    (run := Run(config)).next_pass()
    kept = frame_files(cache_dir)
    for later in (run, run, Run(config)):
        assert_shows_its_row(later.next_pass())
        assert later.cached == 0.5 and frame_files(cache_dir) == kept
    assert bytes_below(cache_dir) <= limit


def test_a_dataset_is_evicted_only_after_its_run_has_ended(marked, damaged, cache_dir):
    limit = 320 * 32 * 96 * 3
    one, other = (config_for(r, {TOP: {}}, frame_cache_gb=limit / 2**30) for r in (marked, damaged))
    (first := Run(one)).next_pass()
    Run(other).next_pass()
    first.next_pass()
    assert first.cached == 1 and bytes_below(cache_dir) <= limit
    del first
    (second := Run(other)).next_pass()
    assert_shows_its_row(second.next_pass())
    assert second.cached == 1 and bytes_below(cache_dir) <= limit


def test_a_lower_limit_shrinks_it(marked, cache_dir):
    in_order(config_for(marked, {TOP: {}}), reuses_cache=True)
    assert bytes_below(cache_dir) > 2 << 20
    Run(config_for(marked, {TOP: {}}, frame_cache_gb=2**-10)).next_pass()
    assert 0.3 * 2**20 < bytes_below(cache_dir) <= 1 << 20
