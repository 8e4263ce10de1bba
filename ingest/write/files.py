"""Writes data and video files, each in one piece. Rows are checked before they are written."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ingest.decode.library import INSTALL_FFMPEG, decoders
from ingest.errors import DataError, SetupError
from ingest.formats import timestamps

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
    decoders()
    from torchcodec.encoders import Encoder

    buffer, encoder, video = io.BytesIO(), None, None
    try:
        for chunk in frames:
            if encoder is None or video is None:
                encoder = Encoder()
                video = encoder.add_video(
                    height=chunk.shape[2],
                    width=chunk.shape[3],
                    frame_rate=fps,
                    codec=encoding.codec,
                    pixel_format=encoding.pixel_format,
                    crf=encoding.crf,
                    extra_options={"g": encoding.gop, **encoding.options},
                )
                encoder.open_file_like(buffer, format="mp4")
            video.add_frames(chunk)
        if encoder is not None:
            encoder.close()
    except RuntimeError as error:
        raise SetupError(
            f"Cannot encode with {encoding.codec} ({str(error).strip().splitlines()[0]}). "
            f"Frames in 4:2:0 need even sides. {INSTALL_FFMPEG}"
        ) from None
    return buffer.getvalue()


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
    with pq.ParquetWriter(sink, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table, row_group_size=table.num_rows)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _to_arrow(column: Any) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    array = pa.array(column.ravel())
    for width in reversed(column.shape[1:] if column.shape[1:] != (1,) else ()):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array
