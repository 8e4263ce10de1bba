"""Runs a block's stages in order, and applies the error policy."""

import importlib
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from ingest.catalog import Catalog
from ingest.datasets.file_cache import FileCache
from ingest.datasets.row_faults import RowError
from ingest.errors import DataError, SetupError
from ingest.plan.plan import Samples
from ingest.samples.cameras.canvas import Canvases, zero_uncached
from ingest.samples.cameras.scaler import scales_frames
from ingest.samples.cameras.schedule import BlockDecoding
from ingest.samples.cameras.threads import BlockCancelled, BlockThreads
from ingest.samples.checksums import BEFORE_MAP, sample_checksums
from ingest.samples.columns import assemble, paraphrase
from ingest.samples.decode_lock import DecodeLock
from ingest.samples.mapping import MapSample, map_samples
from ingest.samples.numbers.steps import NumberSteps, require_finite_pixels
from ingest.samples.numbers.transforms import Values, ValueTransforms
from ingest.samples.read.frame_cache import FrameCache
from ingest.samples.read.reader import EpisodeSlice, Reader
from ingest.samples.report import Report, SkipCounter, skip_cap
from ingest.samples.sample_transforms import SampleTransforms

if TYPE_CHECKING:
    from ingest.samples.cameras.decoding import CameraDecoder

__all__ = ["BlockCancelled", "BlockMaker"]

logger = logging.getLogger("ingest")


class BlockMaker:
    """Turns the plan's samples into columns. With two threads, one reads while the other decodes.

    `uses_caches` turns on the node's caches of frames and of remote files. A job that reads
    everything once has no use for them. With several `threads`, they share the decoding and the
    cache reads of each block, and `close` ends them. `logs_skips` is off where a consumer logs the
    skips of all its blocks' reports.
    """

    def __init__(
        self,
        catalog: Catalog,
        transforms: Mapping[int, ValueTransforms],
        map_sample: MapSample | None = None,
        *,
        uses_caches: bool = False,
        threads: int = 1,
        logs_skips: bool = True,
    ) -> None:
        self._catalog, self._map_sample = catalog, map_sample
        self._numbers = NumberSteps(catalog, transforms)
        loader = catalog.config.loader
        copied = [dataset.store for dataset in catalog.datasets if uses_caches]
        self._threads = BlockThreads(threads)
        self.reader = Reader(catalog, FileCache(loader, copied), self._threads)
        self._is_training = catalog.split != "validation"
        self._sample_transforms = SampleTransforms(
            catalog.config.sample.transforms, self._is_training
        )
        self._wants_frame_cache = uses_caches and loader.frame_cache_gb != 0
        self._frame_cache: FrameCache | None = None
        self._cache_lock = threading.Lock()
        self._damaged_gops: set[tuple[int, ...]] = set()
        self._skips, self._logs_skips = SkipCounter(skip_cap(catalog)), logs_skips
        self._local = threading.local()
        self.decode_lock = DecodeLock()
        cameras = [name for name, stream in catalog.streams.items() if stream.is_camera]
        self._canvases = Canvases(
            {name: catalog.columns[name] for name in cameras}, map_sample is not None
        )

    def warm_up(self, will_decode: bool) -> None:
        """Imports what blocks will need. It leaves any error for the first block to raise.

        torch is imported only if `will_decode` and some camera has to be scaled. Otherwise the
        first frame that needs it imports it.
        """
        if self._catalog.has_cameras:
            with suppress(SetupError, ImportError):
                self._decoder()
                if will_decode and scales_frames(self._catalog):
                    importlib.import_module("torch")

    def close(self) -> None:
        """Ends the threads, if there are several. A block that is being made is then cancelled."""
        self._threads.close()

    def make(
        self,
        samples: Samples,
        report: Report,
        is_wanted: Callable[[], bool] = lambda: True,
        keeps_gops: bool = True,
    ) -> Values:
        """Returns the samples as columns, in order, less those that `report` lists as skipped.

        1. `read/reader.py` gathers rows, takes what the frame cache has, and reads the pictures of
           the other frames.
        2. `cameras/schedule.py` has those decoded, fitted to their size and cached.
        3. `numbers/steps.py` runs `numbers/transforms.py` on the numbers and checks them, and
           `columns.py` runs the user's hook.
        4. `sample_transforms.py` runs `sample.transforms` on the whole block.
        5. `mapping.py` runs a launcher's function on each sample, if there is one.

        With `keeps_gops`, the other frames of each GOP that is decoded go into the frame cache too.
        Without it the block is made sooner, and later blocks decode those GOPs again.

        Raises:
            BlockCancelled: `is_wanted`, which is called before each clip is decoded, was false.
        """
        decoder = self._decoder() if self._catalog.has_cameras else None
        cache = self._open_frame_cache(decoder, report) if decoder else None
        with report.timing("read"):
            cameras = self._canvases.take(len(samples))
            episode_slices = self.reader.read(samples, cache, cameras, keeps_gops)
            zero_uncached(cameras, episode_slices)
        self._raise_on_faults(episode_slices)
        report.decoder = decoder.name if decoder else None
        report.frames = sum(request.count for s in episode_slices for request in s.requests)
        with self.decode_lock.hold(len(samples)):
            if not is_wanted():
                raise BlockCancelled
            if decoder:
                self._decode(episode_slices, cameras, report, is_wanted)
            with report.timing("values"):
                self._numbers.apply(episode_slices)
                self._raise_on_faults(episode_slices)
                valid = [s for s in episode_slices if not s.error]
                if self._is_training:
                    paraphrase(valid, samples)
                columns = assemble(self._catalog, valid, cameras, samples.position)
                if self._map_sample:
                    columns["episode_row"] = samples.frame
                columns = self._without_skipped(columns, episode_slices, samples, report)
                if self._catalog.config.sample.transforms:
                    is_kept = np.isin(samples.position, columns["position"])
                    columns = self._sample_transforms(columns, samples.keys()[is_kept])
                if self._map_sample:
                    given = {BEFORE_MAP: sample_checksums(columns)} if self._is_training else {}
                    columns = map_samples(self._map_sample, columns) | given
        for episode_slice in valid:
            if text := episode_slice.warning:
                warning = f"{episode_slice.label}: {text} `ingest check` lists all such episodes."
                report.warnings.setdefault(episode_slice.dataset.name, warning)
        return columns

    def _decode(
        self,
        episode_slices: list[EpisodeSlice],
        cameras: Values,
        report: Report,
        is_wanted: Callable[[], bool],
    ) -> None:
        """Decodes the slices into the block and caches their frames, or sets their `error`."""
        decoding = BlockDecoding(cameras, self._decoder, self._frame_cache, self._damaged_gops)
        with report.timing("decode"):
            decoding.run(episode_slices, self._threads, is_wanted)
        if writing_s := decoding.writing_s / self._threads.count:
            report.seconds["decode"] -= writing_s
            report.seconds["cache"] = report.seconds.get("cache", 0.0) + writing_s
        report.cached_frames = sum(episode_slice.cached_frames for episode_slice in episode_slices)
        for episode_slice in (s for s in episode_slices if not s.error):
            try:
                require_finite_pixels(self._catalog.streams, episode_slice, cameras)
            except DataError as error:
                episode_slice.error = error

    def _without_skipped(
        self, columns: Values, episode_slices: list[EpisodeSlice], samples: Samples, report: Report
    ) -> Values:
        """Removes the samples of faulty episodes, and records them in the report."""
        kept = np.ones(len(samples), bool)
        for episode_slice in episode_slices:
            if episode_slice.error:
                kept[episode_slice.block_rows] = False
                skipped = episode_slice.skipped(samples.position)
                if self._skips.add(skipped) and self._logs_skips:
                    logger.warning("Skipping: %s", skipped.reason)
                report.skipped.append(skipped)
        return columns if kept.all() else {name: column[kept] for name, column in columns.items()}

    def _decoder(self) -> "CameraDecoder":
        """Returns this thread's decoder."""
        if not hasattr(self._local, "decoder"):
            # Imported late, since a stream without cameras needs no decoder.
            from ingest.samples.cameras.decoding import CameraDecoder

            self._local.decoder = CameraDecoder(self._catalog.streams, self._catalog.config.loader)
        decoder: CameraDecoder = self._local.decoder
        return decoder

    def _open_frame_cache(self, decoder: "CameraDecoder", report: Report) -> FrameCache | None:
        with self._cache_lock:
            if self._wants_frame_cache and self._frame_cache is None:
                is_channels_last = self._canvases.is_channels_last
                self._frame_cache = FrameCache(self._catalog, decoder.identity, is_channels_last)
                report.announcement = self._frame_cache.announcement
        return self._frame_cache

    def _raise_on_faults(self, episode_slices: list[EpisodeSlice]) -> None:
        """Raises if an episode is faulty, unless `on_error` is `skip`."""
        faulty = [episode_slice for episode_slice in episode_slices if episode_slice.error]
        if faulty and self._catalog.config.mixture.on_error == "fail":
            # The worst one is reported, since the tolerance that it names passes all.
            worst = max(faulty, key=lambda s: getattr(s.error, "deviation_s", 0.0))
            if isinstance(worst.error, RowError):  # It names its own remedies.
                raise DataError(f"{worst.label}: {worst.error}")
            raise DataError(
                f"{worst.label}: {worst.error} To leave the episode out, add it to the dataset's "
                "exclude_episodes, or in a run that is under way set mixture.on_error: skip. "
                "`ingest check` lists every fault."
            )
