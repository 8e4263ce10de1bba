"""Writes data and video files, each in one piece. Rows are checked before they are written."""

import importlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ingest.datasets import timestamps
from ingest.datasets.parquet import to_column
from ingest.errors import DataError, SetupError

TOLERANCE_S = 1e-4


@dataclass(frozen=True)
class Encoding:
    """FFmpeg's names. With `gop` 1 every frame decodes alone."""

    codec: str = "libx264"
    gop: int = 2
    crf: float | None = 18
    pixel_format: str = "yuv420p"
    options: Mapping[str, Any] = field(default_factory=dict)


def encode_video(frames: Iterable[torch.Tensor], fps: float, encoding: Encoding) -> bytes:
    """An MP4 of `frames`, which come in chunks of uint8 [N, 3, H, W]."""
    # PyAV's wheel has the usual encoders. Others, such as libaom, come with the system's FFmpeg.
    encode = _with_pyav if encoding.codec in av.codecs_available else _with_torchcodec
    try:
        encode(frames, fps, encoding, buffer := io.BytesIO())
    except (RuntimeError, av.FFmpegError) as error:
        raise SetupError(
            f"Cannot encode with {encoding.codec} ({str(error).strip().splitlines()[0]}). "
            "Check the codec's name and options. Frames in 4:2:0 need even sides."
        ) from None
    return buffer.getvalue()


def _with_pyav(
    frames: Iterable[torch.Tensor], fps: float, encoding: Encoding, out: io.BytesIO
) -> None:
    options = {"g": encoding.gop, "crf": encoding.crf, **encoding.options}
    with av.open(out, "w", format="mp4") as container:
        video: Any = container.add_stream(
            encoding.codec,
            Fraction(fps).limit_denominator(1001),
            {key: str(value) for key, value in options.items() if value is not None},
        )
        for number, frame in enumerate(frame for chunk in frames for frame in chunk):
            if number == 0:
                video.pix_fmt, (video.height, video.width) = encoding.pixel_format, frame.shape[1:]
            pixels = frame.permute(1, 2, 0).contiguous().numpy()
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(video.encode())


def _with_torchcodec(
    frames: Iterable[torch.Tensor], fps: float, encoding: Encoding, out: io.BytesIO
) -> None:
    importlib.import_module("ingest.video.torchcodec_decoder")  # It says what to install.
    from torchcodec.encoders import Encoder

    encoder, video = Encoder(), None
    for chunk in frames:
        if video is None:
            video = encoder.add_video(
                height=chunk.shape[2],
                width=chunk.shape[3],
                frame_rate=fps,
                codec=encoding.codec,
                pixel_format=encoding.pixel_format,
                crf=encoding.crf,
                extra_options={"g": encoding.gop, **encoding.options},
            )
            encoder.open_file_like(out, format="mp4")
        video.add_frames(chunk)
    encoder.close()


def encode_rows(episodes: Sequence[Mapping[str, Any]], fps: float) -> bytes:
    """A parquet file with a row group for each episode, whose timestamps must be in sync."""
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
        tables.append(pa.table({name: _to_arrow(column) for name, column in columns.items()}))
    sink = pa.BufferOutputStream()
    # The episodes of a dataset that is being copied may be stored at unlike precisions.
    schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    with pq.ParquetWriter(sink, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema), row_group_size=table.num_rows)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _to_arrow(column: Any) -> pa.Array:
    return to_column(column) if isinstance(column, np.ndarray) else column
