"""One task of `prepare`: writes a data file, a video for each camera, and a record of them."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

import numpy as np
import PIL.Image
import pyarrow as pa

from ingest.datasets.features import Feature
from ingest.datasets.pictures import Picture
from ingest.datasets.videos import video_files_of
from ingest.errors import DataError
from ingest.jobs.prepare.frames import Camera, FrameReader
from ingest.jobs.prepare.layout import Layout
from ingest.jobs.prepare.video import GOP, MeasuredVideo, better_crf, choose_crf
from ingest.jobs.write import statistics
from ingest.jobs.write.encoding import embed_images, encode_rows, new_file, writing
from ingest.jobs.write.meta import Entry, file_name
from ingest.samples.cameras import pixels
from ingest.storage.files import Store

_TRIED_GOPS = 8  # So many GOPs from across a part are encoded first, to choose its CRF.
_COPY_BYTES = 16 << 20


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
        self._frames, self._fps = FrameReader(layout.catalog), layout.dataset.info.fps
        self._record: dict[str, Any] = {"files": {}, "errors": {}, "episodes": [], "warnings": {}}
        self._camera_statistics: dict[int, statistics.Statistics] = {s: {} for s in self._slots}

    def write(self) -> None:
        layout, number, fps = self._layout, self._number, self._fps
        lengths = self._dataset.episodes.length[self._slots]
        # Spare frames fill each episode's last GOP, so that the next one starts on a keyframe.
        starts = np.append(0, np.cumsum(lengths + -lengths % GOP))
        tables = list(self._tables())
        with self._put(file_name("v3.0", number)) as file:
            file.write(encode_rows(tables, fps))
        crfs = self._choose_crfs()
        while crfs:
            crfs = self._write_videos(crfs)
        for at, (slot, table) in enumerate(zip(self._slots, tables, strict=True)):
            videos = {c.key: (number, int(starts[at]) / fps) for c in layout.colour_cameras}
            videos |= {c.key: self._locate_depth(c, slot) for c in layout.depth_videos}
            tasks = [self._dataset.tasks[n] for n in dict.fromkeys(table["task_index"].tolist())]
            measured = statistics.of_columns(table) | self._camera_statistics[slot]
            measured |= {c.key: self._depth_statistics(c, slot) for c in layout.depth_cameras}
            entry = Entry(len(table["index"]), tasks, number, videos, measured)
            self._record["episodes"].append(vars(entry))
        self._copy_depth_videos()
        layout.out.write(record_name(number), json.dumps(self._record).encode())

    @contextmanager
    def _put(self, name: str) -> Iterator[IO[bytes]]:
        with new_file(self._layout.out, name) as file:
            yield file
            self._record["files"][name] = file.tell()

    def _choose_crfs(self) -> dict[str, int]:
        """Returns each colour camera's CRF by its key, from trials on a few GOPs."""
        lengths = self._dataset.episodes.length[self._slots].tolist()
        gops = [
            (s, n, at) for s, n in zip(self._slots, lengths, strict=True) for at in range(0, n, GOP)
        ]
        picks = np.unique((2 * np.arange(_TRIED_GOPS) + 1) * len(gops) // (2 * _TRIED_GOPS))
        crfs = {}
        for camera in self._layout.colour_cameras:
            frames: list[np.ndarray] = []
            for slot, length, first in (gops[pick] for pick in picks):
                rows = np.minimum(first + np.arange(GOP), length - 1)
                frames.extend(self._frames.read(camera, slot, rows))
            crfs[camera.key] = choose_crf(frames, self._fps, self._layout.min_psnr)
        return crfs

    def _write_videos(self, crfs: dict[str, int]) -> dict[str, int]:
        """Encodes some colour cameras. Returns the CRFs to try next for those that fell short."""
        cameras = [camera for camera in self._layout.colour_cameras if camera.key in crfs]
        with writing(Store(tempfile.gettempdir())), ExitStack() as stack:
            # The muxer seeks, which object storage cannot.
            files = {key: stack.enter_context(tempfile.TemporaryFile()) for key in crfs}
            videos = {
                key: stack.enter_context(closing(MeasuredVideo(files[key], self._fps, crf)))
                for key, crf in crfs.items()
            }
            for slot in self._slots:
                self._encode_episode(slot, cameras, videos)
            again = {}
            for key, video in videos.items():
                if video.finish() < self._layout.min_psnr:
                    again[key] = better_crf(video)
                    continue
                files[key].seek(0)
                with self._put(file_name("v3.0", self._number, key)) as file:
                    shutil.copyfileobj(files[key], file, _COPY_BYTES)
                self._record["errors"][key] = video.error
        return again

    def _encode_episode(
        self, slot: int, cameras: list[Camera], videos: dict[str, MeasuredVideo]
    ) -> None:
        """Adds an episode to the videos, a chunk at a time, and measures its statistics."""
        length = int(self._dataset.episodes.length[slot])
        step, spare = statistics.sampling_step(length), -length % GOP * (slot != self._slots[-1])
        sampled: dict[str, list[np.ndarray]] = {camera.key: [] for camera in cameras}
        for rows in self._frames.chunks(np.arange(length)):
            for camera in cameras:
                frames = self._frames.read(camera, slot, rows)
                videos[camera.key].add(frames)
                if rows[-1] == length - 1:
                    videos[camera.key].add([frames[-1]] * spare)
                sampled[camera.key].append(statistics.some_pixels(frames)[rows % step == 0])
        for key, parts in sampled.items():
            measured = statistics.of_camera(np.concatenate(parts), length, 255)
            self._camera_statistics[slot][key] = measured

    def _depth_statistics(self, camera: Camera, slot: int) -> dict[str, list[Any]]:
        length = int(self._dataset.episodes.length[slot])
        chunks = self._frames.chunks(np.arange(0, length, statistics.sampling_step(length)))
        parts = [statistics.some_pixels(self._frames.read(camera, slot, c)).copy() for c in chunks]
        scale = self._statistics_scale(self._dataset.features[camera.source_key], slot)
        return statistics.of_camera(np.concatenate(parts), length, scale)

    def _statistics_scale(self, feature: Feature, slot: int) -> float:
        """Returns the divisor that gives a depth map its stored unit, and other cameras 0..1."""
        if not feature.is_depth_map:
            return 255.0
        unit = feature.depth_unit
        if feature.is_image:
            (first,) = self._frames.pictures(feature.key, slot, np.zeros(1, np.int64))
            unit = pixels.depth_unit(first, feature)
        return 1000.0 if unit == "m" else 1.0

    def _tables(self) -> Iterator[dict[str, Any]]:
        """Yields each episode's columns, renumbered for the prepared dataset."""
        layout, dataset = self._layout, self._dataset
        first = int(dataset.episodes.length[self._earlier_slots].sum())
        task_numbers = {text: number for number, text in enumerate(dataset.tasks)}
        for episode, slot in enumerate(self._slots, len(self._earlier_slots)):
            found, frame = self._frames.episode(slot), np.arange(dataset.episodes.length[slot])
            rows = found.rows
            if found.warning:
                text = f"{found.warning} `ingest check` lists all such episodes."
                warning = f"{self._frames.label(slot)}: {text}"
                self._record["warnings"].setdefault(dataset.name, warning)
            for key in rows.absent:
                try:
                    rows.require_values(key, frame)
                except DataError:
                    raise DataError(
                        f"{self._frames.label(slot)}: the side table of {key!r} lacks some of its "
                        "frames, and a prepared dataset has a value in every row. Add them, or "
                        "exclude the episode."
                    ) from None
            columns: dict[str, Any] = {k: c.values(rows) for k, c in layout.columns.by_key.items()}
            columns |= layout.stale.values(found.faults, len(frame), layout.columns.by_key)
            for camera in layout.depth_images:
                chunks = self._frames.chunks(frame)
                pictures = (self._frames.pictures(camera.source_key, slot, c) for c in chunks)
                embedded = [embed_images(map(_depth_file, some)) for some in pictures]
                columns[camera.key] = pa.chunked_array(embedded)
            yield columns | {
                "timestamp": (frame / dataset.info.fps).astype(np.float32),
                "frame_index": frame,
                "episode_index": np.full(len(frame), episode),
                "index": first + frame,
                "task_index": np.array([task_numbers[text] for text in rows.tasks]),
            }
            first += len(frame)

    def _locate_depth(self, camera: Camera, slot: int) -> tuple[int, float]:
        """Returns the number of an episode's depth video among the copies, and its start in s."""
        dataset, files, key = self._dataset, self._frames.files, camera.source_key
        found = video_files_of(dataset.source).locate(files, slot, key)
        video, frames = found.video, self._frames.episode(slot).frames[key]
        seconds = video.track.frame_pts[found.frames.start + frames] / video.track.timescale
        times = dataset.source.footage(files, slot, dataset.features[key]).times
        off_s = np.abs(seconds - seconds[0] - np.arange(len(seconds)) / self._fps).max()
        if off_s > 1e-4 + (times.rounding if times else 0.0):
            raise DataError(
                f"{self._frames.label(slot)}: the depth video {key!r} is not one frame per row at "
                f"{self._fps:g} fps, so it cannot be copied. Leave out that stream or that episode."
            )
        return self._layout.depth_files[camera.key][video.file.name], float(seconds[0])

    def _copy_depth_videos(self) -> None:
        """Copies the depth videos that no earlier part uses, unchanged so that they stay exact."""
        for camera in self._layout.depth_videos:
            source, key = video_files_of(self._dataset.source), camera.source_key
            earlier = {source.video_place(slot, key).name for slot in self._earlier_slots}
            for name in {source.video_place(slot, key).name for slot in self._slots} - earlier:
                video, number = source.open_video(name), self._layout.depth_files[camera.key][name]
                with self._put(file_name("v3.0", number, camera.key)) as file:
                    for offset in range(0, video.size, _COPY_BYTES):
                        file.write(video.read(offset, _COPY_BYTES))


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
