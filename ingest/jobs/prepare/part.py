"""One task of `prepare`: a data file, a video file per camera, and last a record of them."""

import io
import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, cast

import av
import numpy as np
import PIL.Image
import pyarrow as pa

from ingest.arrays import Ints
from ingest.datasets.features import Feature
from ingest.datasets.pictures import Picture
from ingest.datasets.videos import video_files_of
from ingest.errors import ConfigError, DataError
from ingest.jobs.prepare.layout import GOP, Camera, Layout
from ingest.jobs.write import statistics
from ingest.jobs.write.encoding import Encoding, encode_rows, encode_video
from ingest.jobs.write.meta import file_name
from ingest.plan.plan import Samples
from ingest.samples.cameras import pixels
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.samples.report import Report

_CRF_LADDER = (23, 19, 15, 10, 0)
_CHUNK_BYTES = 256 << 20


def record_name(number: int) -> str:
    return f".prepare/part-{number:06d}.json"


def write_part(layout: Layout, number: int) -> dict[str, Any]:
    source, episode_slots = layout.source, layout.parts[number]
    fps, lengths = source.info.fps, source.episodes.length[episode_slots]
    maker = BlockMaker(layout.catalog, {source.number: ValueTransforms.unchanged(source.name)})
    # Spare frames fill each episode's last GOP, so that the next one starts on a keyframe.
    starts = np.append(0, np.cumsum(lengths + -lengths % GOP))
    record: dict[str, Any] = {"files": {}, "errors": {}, "episodes": []}
    report, measured = Report(), []

    def put(name: str, content: bytes) -> None:
        layout.out.write(name, content)
        record["files"][name] = len(content)

    with ExitStack() as stack:
        # On disk, since an episode may be longer than memory.
        spools = {
            camera.key: np.memmap(
                stack.enter_context(tempfile.TemporaryFile()),
                np.uint8,
                shape=(starts[-2] + lengths[-1], 3, *camera.size),
            )
            for camera in layout.distinct_cameras
        }
        for episode_slot, start, stop in zip(episode_slots, starts, starts[1:], strict=False):
            own = {key: spool[start:stop] for key, spool in spools.items()}
            measured.append(_decode_episode(layout, maker, episode_slot, own, report))
        for key, spool in spools.items():
            video, error = _encode(spool, fps, layout.min_psnr)
            put(file_name("v3.0", number, key), video)
            record["errors"][key] = error

    tables = list(_tables(layout, maker, number))
    put(file_name("v3.0", number), encode_rows(tables, fps))
    for episode_slot, start, table, cameras in zip(
        episode_slots, starts, tables, measured, strict=False
    ):
        videos = dict.fromkeys(spools, (number, int(start) / fps))
        videos |= {
            key: _depth_place(layout, maker, key, episode_slot) for key in layout.depth_files
        }
        tasks = [layout.tasks[task] for task in dict.fromkeys(table["task_index"].tolist())]
        entry = {
            "length": len(table["index"]),
            "tasks": tasks,
            "data_file": number,
            "videos": videos,
            "statistics": statistics.of_columns(table) | cameras,
        }
        record["episodes"].append(entry)
    for key, name in _first_depth_files(layout, number):
        file = video_files_of(source.source).open_video(name)
        put(file_name("v3.0", layout.depth_files[key][name], key), file.read(0, file.size))
    record["warnings"] = report.warnings
    layout.out.write(record_name(number), json.dumps(record).encode())
    return record


def _decode_episode(
    layout: Layout,
    maker: BlockMaker,
    episode_slot: int,
    spools: dict[str, np.ndarray],
    report: Report,
) -> statistics.Statistics:
    """Fills the spools with an episode's colour frames, and returns all its cameras' statistics."""
    source = layout.source
    length = int(source.episodes.length[episode_slot])
    chunk = max(1, _CHUNK_BYTES // layout.catalog.sample_bytes)
    step = statistics.sampling_step(length)
    depth: dict[str, list[np.ndarray]] = {key: [] for key in layout.depth_cameras}
    for start in range(0, length, chunk):
        frames = np.arange(start, min(start + chunk, length))
        columns = maker.make(Samples.of_episode(source.number, episode_slot, frames), report)
        for camera in layout.distinct_cameras:
            spools[camera.key][frames] = _unpadded(columns[camera.stream], camera, layout)
        for key, camera in layout.depth_cameras.items():
            rows, across = camera.box
            depth[key].append(columns[camera.stream][frames % step == 0][:, :, rows, across])
    measured = {}
    for key, spool in spools.items():
        spool[length:] = spool[length - 1]
        measured[key] = statistics.of_camera(spool[:length:step], length, 255)
    for key, sampled in depth.items():
        scale = _statistics_scale(source.features[key], maker, layout, episode_slot)
        measured[key] = statistics.of_camera(np.concatenate(sampled), length, scale)
    return measured


def _statistics_scale(
    feature: Feature, maker: BlockMaker, layout: Layout, episode_slot: int
) -> float:
    """LeRobot keeps a depth map's statistics in its stored unit, and other cameras' in 0..1."""
    if not feature.is_depth_map:
        return 255.0
    unit = feature.depth_unit
    if feature.is_image:
        (first,) = _pictures(layout, maker, feature.key, episode_slot, np.zeros(1, np.int64))
        unit = pixels.depth_unit(first, feature)
    return 1000.0 if unit == "m" else 1.0


def _unpadded(frames: np.ndarray, camera: Camera, layout: Layout) -> np.ndarray:
    rows, across = camera.box
    inner = frames[:, :, rows, across]
    if np.count_nonzero(inner[0]) != np.count_nonzero(frames[0]):
        raise DataError(
            f"Dataset {layout.source.name!r}: the frames of {camera.key!r} have another shape than "
            f"{layout.source.info.declared_in} declares. Correct it there."
        )
    return inner


def _encode(frames: np.ndarray, fps: float, min_psnr: float) -> tuple[bytes, list[float]]:
    """The smallest encoding on the ladder that is good enough, and its squared error and size."""
    hwc = frames.transpose(0, 2, 3, 1)
    for crf in _CRF_LADDER:
        options = {
            "preset": "veryfast",
            "tune": "psnr,fastdecode",
            "bf": 0,
            "sc_threshold": 0,
            "threads": 1,
        }
        video = encode_video(hwc, fps, Encoding("libx264rgb", GOP, crf, "rgb24", options))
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
    return 10 * math.log10(255**2 / max(squared_error / values, 1e-5))


def _tables(layout: Layout, maker: BlockMaker, number: int) -> Iterator[dict[str, Any]]:
    source = layout.source
    before = [episode_slot for part in layout.parts[:number] for episode_slot in part]
    first = int(source.episodes.length[before].sum())
    numbers = {text: new for new, text in enumerate(layout.tasks)}
    for episode, episode_slot in enumerate(layout.parts[number], len(before)):
        rows = maker.reader.episode(source, episode_slot).rows
        values = rows.values
        frame = np.arange(source.episodes.length[episode_slot])
        for key in rows.absent:
            try:
                rows.require_values(key, frame)
            except DataError:
                raise DataError(
                    f"Dataset {source.name!r}, episode {source.episodes.index[episode_slot]}: the "
                    f"side table of {key!r} lacks some of its frames, and a prepared dataset has "
                    "a value in every row. Add them, or exclude the episode."
                ) from None
        images = {
            key: _embedded(_pictures(layout, maker, key, episode_slot, frame))
            for key in layout.depth_images
        }
        yield (
            {key: values[key] for key in layout.tables}
            | images
            | {
                "timestamp": (frame / source.info.fps).astype(np.float32),
                "frame_index": frame,
                "episode_index": np.full(len(frame), episode),
                "index": first + frame,
                "task_index": np.array([numbers[text] for text in rows.tasks]),
            }
        )
        first += len(frame)


def _pictures(
    layout: Layout, maker: BlockMaker, key: str, episode_slot: int, frames: Ints
) -> list[Picture]:
    """Reads frames of a camera that is no video, as they are stored."""
    dataset = layout.source
    found = dataset.source.pictures(maker.reader.files, episode_slot, dataset.features[key], frames)
    return cast(list[Picture], found)


def _embedded(pictures: list[Picture]) -> pa.Array:
    """Returns depth pictures as a column of image files, as LeRobot embeds them."""
    content = pa.array(map(_depth_file, pictures), pa.binary())
    return pa.StructArray.from_arrays(
        [content, pa.nulls(len(pictures), pa.string())], ["bytes", "path"]
    )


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


def _depth_place(
    layout: Layout, maker: BlockMaker, key: str, episode_slot: int
) -> tuple[int, float]:
    """Depth is lossless, and its files are copied as they are."""
    source = layout.source
    files = maker.reader.files
    found = video_files_of(source.source).locate(files, episode_slot, key)
    video, frames = found.video, maker.reader.episode(source, episode_slot).frames[key]
    seconds = video.track.frame_pts[found.frames.start + frames] / video.track.timescale
    times = source.source.footage(files, episode_slot, source.features[key]).times
    off_s = np.abs(seconds - seconds[0] - np.arange(len(seconds)) / source.info.fps).max()
    if off_s > 1e-4 + (times.rounding if times else 0.0):
        raise DataError(
            f"Dataset {source.name!r}, episode "
            f"{source.episodes.index[episode_slot]}: the depth video "
            f"{key!r} is not one frame per row at {source.info.fps:g} fps, so it cannot be copied. "
            "Leave out that stream or that episode."
        )
    return layout.depth_files[key][video.file.name], float(seconds[0])


def _first_depth_files(layout: Layout, number: int) -> Iterator[tuple[str, str]]:
    for key in layout.depth_files:
        place = video_files_of(layout.source.source).video_place
        earlier = {place(slot, key).name for part in layout.parts[:number] for slot in part}
        names = {place(slot, key).name for slot in layout.parts[number]}
        yield from ((key, name) for name in names - earlier)
