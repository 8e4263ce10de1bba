"""Encodes video and data files in memory."""

import io
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.codec.codec import UnknownCodecError
from numpy.typing import NDArray

from ingest.datasets import timestamps
from ingest.datasets.parquet import to_column
from ingest.errors import DataError, SetupError

TOLERANCE_S = 1e-4


@dataclass(frozen=True)
class Encoding:
    """How `write_dataset` encodes video, in FFmpeg's terms.

    Args:
        codec: An encoder that PyAV has, such as libx264, libx264rgb, libx265 or libsvtav1.
        gop: The distance between keyframes. With 1, every frame decodes alone.
        crf: The constant rate factor, where lower is better. None leaves it to the encoder.
        pixel_format: The stored pixel format.
        options: Further options of the encoder.
    """

    codec: str = "libx264"
    gop: int = 2
    crf: float | None = 18
    pixel_format: str = "yuv420p"
    options: Mapping[str, Any] = field(default_factory=dict)


def encode_video(frames: Iterable[NDArray[np.uint8]], fps: float, encoding: Encoding) -> bytes:
    """Encodes RGB frames, each [H, W, 3], as an MP4 file."""
    options = {"g": encoding.gop, "crf": encoding.crf, **encoding.options}
    try:
        with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
            video: Any = container.add_stream(
                encoding.codec,
                Fraction(fps).limit_denominator(1001),
                {key: str(value) for key, value in options.items() if value is not None},
            )
            video.pix_fmt = encoding.pixel_format
            for number, frame in enumerate(frames):
                if number == 0:
                    video.height, video.width = frame.shape[:2]
                    # Under root, SVT-AV1 gives real-time priority to the thread that opens it, for
                    # good. The caller's thread and its child processes would starve the machine.
                    with ThreadPoolExecutor(1) as opener:
                        opener.submit(container.start_encoding).result()
                pixels = np.ascontiguousarray(frame)
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(video.encode())
    except (UnknownCodecError, av.FFmpegError) as error:
        raise SetupError(
            f"Cannot encode with {encoding.codec} ({str(error).strip().splitlines()[0]}). Choose "
            "an encoder of PyAV, such as libx264, libx265 or libsvtav1, and check its options. "
            "Frames in 4:2:0 need even sides."
        ) from None
    return buffer.getvalue()


def embed_images(files: Iterable[bytes]) -> pa.Array:
    """Returns a column of image files, as LeRobot embeds them."""
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    return pa.array([{"bytes": content} for content in files], kind)


def encode_rows(episodes: Sequence[Mapping[str, Any]], fps: float) -> bytes:
    """Encodes episodes' columns as a Parquet file, with a row group for each episode.

    Raises a `DataError` if an episode's timestamps do not fit `fps`.
    """
    tables = []
    for columns in episodes:
        seconds = np.asarray(columns["timestamp"], np.float64)
        if step := timestamps.worst_step(seconds, fps, TOLERANCE_S) or timestamps.worst(
            seconds, np.arange(len(seconds)) / fps, TOLERANCE_S + timestamps.rounding(seconds)
        ):
            raise DataError(
                f"Episode {columns['episode_index'][0]}: row {step.row} has the timestamp "
                f"{step.found:.6f} s where {step.expected:.6f} s was expected, {step.size:.4g} s "
                f"off (the limit is {TOLERANCE_S:g}). Resample the episode to {fps:g} fps."
            )
        arrays = {k: to_column(v) if isinstance(v, np.ndarray) else v for k, v in columns.items()}
        tables.append(pa.table(arrays))
    # The episodes of a dataset that is being copied may be stored at different precisions.
    schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    return encode_tables([table.cast(schema) for table in tables])


def encode_tables(tables: Sequence[pa.Table]) -> bytes:
    """Encodes tables of one schema as a Parquet file, with a row group for each."""
    with pq.ParquetWriter(buffer := io.BytesIO(), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table, row_group_size=table.num_rows)
    return buffer.getvalue()
