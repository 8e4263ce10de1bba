"""With the frame cache, a node decodes a GOP once, and gives what it gives without the cache."""

import multiprocessing
import os
import shutil
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import ingest
from ingest.samples.cameras import decoding, schedule
from ingest.samples.maker import BlockCancelled, BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.video.packets import ClipDecoder
from tests.support import (
    TOP,
    config_for,
    ffmpeg_over,
    joined,
    video_file,
    with_images,
    write_marked,
)
from tests.video.test_damage import X264, X265, damage

LENGTHS, GOP = [30, 7, 35], 24  # The second GOP has frames of all three episodes.
FRAMES = sum(LENGTHS)
CODECS = {
    "b-frames": f"{X264}:bframes=3",
    "open gop": f"{X264}:bframes=3:open-gop=1",
    "hevc open gop": f"{X265}:open-gop=1:bframes=4",
}
PLAIN = {TOP: {}}
MIXED = {TOP: {}, "small": {"source": TOP, "size": [20, 20], "offsets": [-5, 0, 2]}}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """Datasets of one video file, by codec. That of AV1 has GOPs of 2."""
    folder = tmp_path_factory.mktemp("gops")
    found = {"av1": write_marked(folder / "av1", LENGTHS)}
    for number, (name, options) in enumerate(CODECS.items()):
        found[name] = shutil.copytree(found["av1"], folder / str(number))
        ffmpeg_over(video_file(found[name]), "-g", GOP, "-c:v", *options.split())
    return found


@pytest.fixture
def work(monkeypatch):
    """Counts the `packets` that PyAV is given to decode, and the frames that are `drawn`."""
    counts, frames, fit_into = Counter(), ClipDecoder.frames, decoding.fit_into
    lock = threading.Lock()

    def counted_frames(decoder, clip):
        with lock:
            counts["packets"] += len(clip.packets)
        return frames(decoder, clip)

    def counted_fit(*arguments):
        with lock:
            counts["drawn"] += 1
        fit_into(*arguments)

    monkeypatch.setattr(ClipDecoder, "frames", counted_frames)
    monkeypatch.setattr(decoding, "fit_into", counted_fit)
    return counts


class Worker:
    def __init__(self, config, *overrides, threads=1):
        pipeline = Pipeline(ingest.parse_config(config, list(overrides)))
        self.plan, self.skipped = pipeline.plan, []
        self.maker = BlockMaker(
            pipeline.catalog, pipeline.transforms, uses_caches=True, threads=threads
        )

    def make(self, indices, **options):
        """Makes one block of the samples with these indices, which are also their positions."""
        samples, report = self.plan.indexed(0, np.array(indices), 0), Report()
        samples.position[:] = indices
        block = self.maker.make(samples, report, **options)
        self.skipped += [skipped.positions for skipped in report.skipped]
        return block

    def shuffled_pass(self, size=5, seed=0):
        order = np.random.default_rng(seed).permutation(self.plan.frames)
        return joined(self.make(order[at : at + size]) for at in range(0, len(order), size))


def uncached(config):
    return Worker(config, "loader.frame_cache_gb=0")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("codec", ["av1", *CODECS])
def test_a_pass_decodes_and_resizes_each_frame_once(roots, work, codec, threads):
    config = config_for(roots[codec], MIXED)
    found = (worker := Worker(config, threads=threads)).shuffled_pass()
    worker.maker.close()
    assert work["drawn"] == 2 * FRAMES
    # An open GOP is reached through the one before it.
    assert work["packets"] <= (2 * FRAMES if "open" in codec else FRAMES)
    np.testing.assert_equal(found, uncached(config).shuffled_pass())


def test_both_decoders_keep_what_they_would_decode(roots, each_decoder, work):
    config = config_for({"path": roots["b-frames"], "camera_lag": {TOP: 2}}, PLAIN)
    found = Worker(config).shuffled_pass()
    assert work["drawn"] == FRAMES - 2 * len(LENGTHS)
    np.testing.assert_equal(found, uncached(config).shuffled_pass())


def test_clips_and_streams_of_one_size_share_their_frames(roots, work):
    clip = {"source": TOP, "size": [20, 20], "offsets": list(range(0, 16, 2))}
    config = config_for(roots["av1"], {"clip": clip, "now": {"source": TOP, "size": [20, 20]}})
    found = Worker(config).shuffled_pass()
    assert work == {"packets": FRAMES, "drawn": FRAMES}
    np.testing.assert_equal(found, uncached(config).shuffled_pass())


def test_only_frames_that_a_sample_can_show_are_kept(roots, work):
    entry = {
        "path": roots["b-frames"],
        "episodes": [0, 2],
        "frame_ranges": {0: [[26, 28]], 2: [[3, 5]]},
    }
    worker = Worker(config_for(entry, {TOP: {"offsets": [0, 3]}}))
    worker.make([0])
    assert work["drawn"] == len({26, 27, 29}) + len({3, 4, 6, 7})
    work.clear()
    worker.shuffled_pass()
    assert not work


@pytest.mark.parametrize(
    ("override", "keeps_gops"), [("loader.frame_cache_gb=0.00001", True), ("loader.seed=0", False)]
)
def test_no_more_is_decoded_than_is_needed_if_nothing_is_to_be_kept(
    roots, work, override, keeps_gops
):
    config = config_for(roots["b-frames"], PLAIN)
    uncached(config).make([2, 50])
    expected = work.copy()
    work.clear()
    Worker(config, override).make([2, 50], keeps_gops=keeps_gops)
    assert work == expected and work["drawn"] == 2


def test_a_dataset_keeps_gops_once_it_is_read_at_length(roots, work, monkeypatch):
    monkeypatch.setattr("ingest.samples.indexed._BROWSED_SAMPLES", 2)
    samples = ingest.dataset(config_for(roots["b-frames"], PLAIN))
    samples.__getitems__([0, 1])
    assert work["drawn"] == 2
    assert samples[2]["frame_index"] == 2 and work["drawn"] == GOP


def test_a_gop_of_stale_frames_is_replaced_whole(roots, tmp_path, work):
    config = config_for(root := shutil.copytree(roots["b-frames"], tmp_path / "d"), PLAIN)
    Worker(config).shuffled_pass()
    os.utime(video_file(root), (1, 1))
    work.clear()
    Worker(config).shuffled_pass()
    assert work == {"packets": FRAMES, "drawn": FRAMES}


@pytest.mark.parametrize("codec", ["b-frames", "hevc open gop"])
@pytest.mark.parametrize("packet", [GOP - 2, GOP + 9, GOP + 12])
def test_damage_skips_the_same_samples_as_without_the_cache(roots, tmp_path, codec, packet):
    root = shutil.copytree(roots[codec], tmp_path / "d")
    damage(video_file(root), packet, lambda data: bytes(len(data)))
    config = config_for(
        [root, {"path": roots["av1"], "name": "intact"}], PLAIN, "mixture.on_error=skip"
    )
    cached, plain = Worker(config), uncached(config)
    for index in np.random.default_rng(0).permutation(2 * GOP + 4):
        np.testing.assert_equal(cached.make([index]), plain.make([index]))
    assert cached.skipped == plain.skipped and 0 < len(plain.skipped) < 2 * GOP


def test_a_frame_that_is_not_finite_is_not_cached(tmp_path, work):
    root, frames = write_marked(tmp_path / "d", [3], cameras=()), np.ones((3, 8, 8), "f4")
    frames[1, 0, 0] = np.nan
    with_images(root, TOP, frames, "tiff")
    worker = Worker(config_for(root, PLAIN))
    for drawn in (3, 4):
        with pytest.raises(ingest.DataError, match="NaN or infinite"):
            worker.make([0, 1, 2])
        assert work["drawn"] == drawn


def pause_in_first_clip(monkeypatch, pause):
    """Calls `pause` in the first task, when it has its claim and has cached nothing."""
    draw, is_first = decoding.CameraDecoder.draw, threading.Lock()

    def paused(*arguments):
        if is_first.acquire(blocking=False):
            pause()
        draw(*arguments)

    monkeypatch.setattr(decoding.CameraDecoder, "draw", paused)


def test_a_second_worker_does_its_other_gops_and_then_waits(roots, work, monkeypatch):
    config, found = config_for(roots["b-frames"], PLAIN), []
    monkeypatch.setattr(schedule, "_PATIENCE_S", 600)
    second, is_waiting = Worker(config), threading.Event()

    def is_wanted():
        if work["drawn"]:
            is_waiting.set()
        return True

    thread = threading.Thread(
        target=lambda: found.append(second.make([1, 60], is_wanted=is_wanted))
    )

    def pause():
        thread.start()
        assert is_waiting.wait(60) and work["drawn"] == GOP

    pause_in_first_clip(monkeypatch, pause)
    Worker(config).make([5])
    thread.join()
    assert work == {"packets": 2 * GOP, "drawn": 2 * GOP}
    np.testing.assert_equal(found, [uncached(config).make([1, 60])])


def test_two_processes_decode_each_gop_once(roots, work, monkeypatch):
    config, fork = config_for(roots["b-frames"], PLAIN), multiprocessing.get_context("fork")
    monkeypatch.setattr(schedule, "_PATIENCE_S", 600)
    workers, start, results = [Worker(config), Worker(config)], fork.Barrier(2), fork.Queue()

    def run():
        start.wait(60)
        results.put((workers[1].shuffled_pass(), work))

    (other := fork.Process(target=run, daemon=True)).start()
    start.wait(60)
    ours, (theirs, their_work) = workers[0].shuffled_pass(), results.get(timeout=60)
    other.join()
    assert work + their_work == {"packets": FRAMES, "drawn": FRAMES}
    np.testing.assert_equal([ours, theirs], 2 * [uncached(config).shuffled_pass()])


@pytest.mark.parametrize(("stop", "patience_s"), [(signal.SIGKILL, 600), (signal.SIGSTOP, 0.05)])
def test_a_killed_or_suspended_worker_holds_nobody_up(roots, monkeypatch, stop, patience_s):
    config = config_for(roots["b-frames"], PLAIN)
    monkeypatch.setattr(schedule, "_PATIENCE_S", patience_s)
    monkeypatch.setattr(schedule, "_PATIENCE_PER_FRAME_S", 0)

    def run():
        pause_in_first_clip(monkeypatch, lambda: os.kill(os.getpid(), stop))
        Worker(config).make([5])

    (holder := multiprocessing.get_context("fork").Process(target=run)).start()
    try:
        ended = os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert ended.si_status == stop
        np.testing.assert_equal(Worker(config).make([1]), uncached(config).make([1]))
    finally:
        holder.kill()
        holder.join()


def test_closing_ends_the_threads_and_cancels_the_block(roots):
    worker, before = Worker(config_for(roots["av1"], PLAIN), threads=3), set(threading.enumerate())
    worker.make(range(20))
    started = set(threading.enumerate()) - before
    worker.maker.close()
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)
    with pytest.raises(BlockCancelled):
        worker.make(range(20, 40))
