"""One task of `prepare`: writes a data file, a video for each camera, and a record of them."""

import io
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, cast

import av
import numpy as np
import PIL.Image

from ingest.arrays import Ints
from ingest.datasets.features import Feature
from ingest.datasets.pictures import Picture
from ingest.datasets.videos import video_files_of
from ingest.errors import ConfigError, DataError
from ingest.jobs.prepare.layout import GOP, Camera, Layout
from ingest.jobs.write import statistics
from ingest.jobs.write.encoding import Encoding, embed_images, encode_rows, encode_video
from ingest.jobs.write.meta import Entry, file_name
from ingest.plan.plan import Samples
from ingest.samples.cameras import pixels
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.samples.report import Report

_CRF_LADDER = (23, 19, 15, 10, 0)
_X264_OPTIONS = {
    "preset": "veryfast",
    "tune": "psnr,fastdecode",
    "bf": 0,
    "sc_threshold": 0,
    "threads": 1,
}
_CHUNK_BYTES = 256 << 20


def record_name(number: int) -> str:
    return f".prepare/part-{number:06d}.json"


def write_part(layout: Layout, number: int) -> None:
    """Writes one part's files, and lastly its record, which marks it as finished."""
    _PartWriter(layout, number).write()


class _PartWriter:
    def __init__(self, layout: Layout, number: int) -> None:
        self._layout, self._number, self._dataset = layout, number, layout.dataset
        self._slots = layout.parts[number]
        self._earlier_slots = [slot for part in layout.parts[:number] for slot in part]
        unchanged = {self._dataset.number: ValueTransforms(self._dataset.name)}
        self._maker, self._report = BlockMaker(layout.catalog, unchanged), Report()
        self._reader = self._maker.reader
        self._record: dict[str, Any] = {"files": {}, "errors": {}, "episodes": []}

    def write(self) -> None:
        layout, number, fps = self._layout, self._number, self._dataset.info.fps
        lengths = self._dataset.episodes.length[self._slots]
        # Spare frames fill each episode's last GOP, so that the next one starts on a keyframe.
        starts = np.append(0, np.cumsum(lengths + -lengths % GOP))
        camera_statistics = self._write_videos(starts, starts[-2] + lengths[-1])
        tables = list(self._tables())
        self._put(file_name("v3.0", number), encode_rows(tables, fps))
        for at, (slot, table) in enumerate(zip(self._slots, tables, strict=True)):
            videos = {c.key: (number, int(starts[at]) / fps) for c in layout.distinct_cameras}
            videos |= {key: self._locate_depth(key, slot) for key in layout.depth_files}
            tasks = [self._dataset.tasks[n] for n in dict.fromkeys(table["task_index"].tolist())]
            measured = statistics.of_columns(table) | camera_statistics[at]
            entry = Entry(len(table["index"]), tasks, number, videos, measured)
            self._record["episodes"].append(vars(entry))
        self._copy_depth_videos()
        self._record["warnings"] = self._report.warnings
        layout.out.write(record_name(number), json.dumps(self._record).encode())

    def _put(self, name: str, content: bytes) -> None:
        self._layout.out.write(name, content)
        self._record["files"][name] = len(content)

    def _write_videos(self, starts: Ints, frame_count: int) -> list[statistics.Statistics]:
        """Writes each colour camera's video, and returns each episode's camera statistics."""
        with ExitStack() as stack:
            # The frames are spooled to disk, since an episode may not fit in memory.
            spools, measured = {}, []
            for camera in self._layout.distinct_cameras:
                file = stack.enter_context(tempfile.TemporaryFile())
                spools[camera.key] = np.memmap(file, np.uint8, shape=(frame_count, 3, *camera.size))
            for slot, start, stop in zip(self._slots, starts, starts[1:], strict=False):
                views = {key: spool[start:stop] for key, spool in spools.items()}
                measured.append(self._decode_episode(slot, views))
            for key, spool in spools.items():
                video, error = _encode(spool, self._dataset.info.fps, self._layout.min_psnr)
                self._put(file_name("v3.0", self._number, key), video)
                self._record["errors"][key] = error
        return measured

    def _decode_episode(self, slot: int, spools: Mapping[str, np.ndarray]) -> statistics.Statistics:
        """Fills the spools with an episode's colour frames, and returns all cameras' statistics."""
        layout, length = self._layout, int(self._dataset.episodes.length[slot])
        chunk = max(1, _CHUNK_BYTES // layout.catalog.sample_bytes)
        step = statistics.sampling_step(length)
        depth: dict[str, list[np.ndarray]] = {key: [] for key in layout.depth_cameras}
        for start in range(0, length, chunk):
            frames = np.arange(start, min(start + chunk, length))
            samples = Samples.of_episode(self._dataset.number, slot, frames)
            block = self._maker.make(samples, self._report)
            for camera in layout.distinct_cameras:
                spools[camera.key][frames] = self._remove_padding(block[camera.stream], camera)
            for key, camera in layout.depth_cameras.items():
                depth[key].append(block[camera.stream][frames % step == 0][(..., *camera.box)])
        measured = {}
        for key, spool in spools.items():
            spool[length:] = spool[length - 1]
            measured[key] = statistics.of_camera(spool[:length:step], length, 255)
        for key, sampled in depth.items():
            scale = self._statistics_scale(self._dataset.features[key], slot)
            measured[key] = statistics.of_camera(np.concatenate(sampled), length, scale)
        return measured

    def _statistics_scale(self, feature: Feature, slot: int) -> float:
        """Returns the divisor that gives a depth map its stored unit, and other cameras 0..1."""
        if not feature.is_depth_map:
            return 255.0
        unit = feature.depth_unit
        if feature.is_image:
            (first,) = self._read_pictures(feature.key, slot, np.zeros(1, np.int64))
            unit = pixels.depth_unit(first, feature)
        return 1000.0 if unit == "m" else 1.0

    def _remove_padding(self, frames: np.ndarray, camera: Camera) -> np.ndarray:
        inner: np.ndarray = frames[(..., *camera.box)]
        if np.count_nonzero(inner[0]) != np.count_nonzero(frames[0]):
            raise DataError(
                f"Dataset {self._dataset.name!r}: the frames of {camera.key!r} have another shape "
                f"than {self._dataset.info.declared_in} declares. Correct it there."
            )
        return inner

    def _tables(self) -> Iterator[dict[str, Any]]:
        """Yields each episode's columns, renumbered for the prepared dataset."""
        layout, dataset = self._layout, self._dataset
        first = int(dataset.episodes.length[self._earlier_slots].sum())
        task_numbers = {text: number for number, text in enumerate(dataset.tasks)}
        for episode, slot in enumerate(self._slots, len(self._earlier_slots)):
            rows = self._reader.episode(dataset, slot).rows
            frame = np.arange(dataset.episodes.length[slot])
            for key in rows.absent:
                try:
                    rows.require_values(key, frame)
                except DataError:
                    raise DataError(
                        f"Dataset {dataset.name!r}, episode {dataset.episodes.index[slot]}: the "
                        f"side table of {key!r} lacks some of its frames, and a prepared dataset "
                        "has a value in every row. Add them, or exclude the episode."
                    ) from None
            columns: dict[str, Any] = {key: rows.values[key] for key in layout.tables}
            for key in layout.depth_cameras:
                if key not in layout.depth_files:
                    pictures = self._read_pictures(key, slot, frame)
                    columns[key] = embed_images(map(_depth_file, pictures))
            yield columns | {
                "timestamp": (frame / dataset.info.fps).astype(np.float32),
                "frame_index": frame,
                "episode_index": np.full(len(frame), episode),
                "index": first + frame,
                "task_index": np.array([task_numbers[text] for text in rows.tasks]),
            }
            first += len(frame)

    def _read_pictures(self, key: str, slot: int, frames: Ints) -> list[Picture]:
        """Reads frames of a camera that is not a video, as they are stored."""
        source, feature = self._dataset.source, self._dataset.features[key]
        return cast(list[Picture], source.pictures(self._reader.files, slot, feature, frames))

    def _locate_depth(self, key: str, slot: int) -> tuple[int, float]:
        """Returns the number of an episode's depth video among the copies, and its start in s."""
        dataset, files, fps = self._dataset, self._reader.files, self._dataset.info.fps
        found = video_files_of(dataset.source).locate(files, slot, key)
        video, frames = found.video, self._reader.episode(dataset, slot).frames[key]
        seconds = video.track.frame_pts[found.frames.start + frames] / video.track.timescale
        times = dataset.source.footage(files, slot, dataset.features[key]).times
        off_s = np.abs(seconds - seconds[0] - np.arange(len(seconds)) / fps).max()
        if off_s > 1e-4 + (times.rounding if times else 0.0):
            raise DataError(
                f"Dataset {dataset.name!r}, episode {dataset.episodes.index[slot]}: the depth "
                f"video {key!r} is not one frame per row at {fps:g} fps, so it cannot be copied. "
                "Leave out that stream or that episode."
            )
        return self._layout.depth_files[key][video.file.name], float(seconds[0])

    def _copy_depth_videos(self) -> None:
        """Copies the depth videos that no earlier part uses, unchanged so that they stay exact."""
        for key, numbers in self._layout.depth_files.items():
            source = video_files_of(self._dataset.source)
            earlier = {source.video_place(slot, key).name for slot in self._earlier_slots}
            for name in {source.video_place(slot, key).name for slot in self._slots} - earlier:
                file = source.open_video(name)
                self._put(file_name("v3.0", numbers[name], key), file.read(0, file.size))


def _encode(frames: np.ndarray, fps: float, min_psnr: float) -> tuple[bytes, list[float]]:
    """Encodes [N, 3, H, W] frames at the highest CRF that reaches `min_psnr`.

    Returns the video, with its summed squared error and its number of values.
    """
    for crf in _CRF_LADDER:
        encoding = Encoding("libx264rgb", GOP, crf, "rgb24", _X264_OPTIONS)
        video = encode_video(frames.transpose(0, 2, 3, 1), fps, encoding)
        error = _squared_error(video, frames)
        if (reached := psnr(error, frames.size)) >= min_psnr:
            return video, [error, frames.size]
    raise ConfigError(f"The best encoding reaches {reached:.1f} dB. Lower --min-psnr to that.")


def _squared_error(video: bytes, frames: np.ndarray) -> float:
    error = 0.0
    with av.open(io.BytesIO(video), "r") as container:
        for decoded, frame in zip(container.decode(video=0), frames, strict=True):
            found = decoded.to_ndarray().transpose(2, 0, 1)  # Planar RGB needs no conversion.
            error += float(np.square(found.astype(np.float32) - frame).sum())
    return error


def psnr(squared_error: float, values: float) -> float:
    """Returns the PSNR in dB of so many 8-bit `values`, given their summed squared error."""
    return 10 * math.log10(255**2 / max(squared_error / values, 1e-5))


def _depth_file(picture: Picture) -> bytes:
    """Encodes an array without loss: as PNG if that can hold its values, and otherwise as TIFF."""
    if isinstance(picture, bytes):
        return picture
    values, file = picture[..., 0], io.BytesIO()
    if np.can_cast(values.dtype, np.uint16):
        PIL.Image.fromarray(values.astype(np.uint16)).save(file, "PNG")
    else:
        wide = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        PIL.Image.fromarray(wide).save(file, "TIFF")
    return file.getvalue()
