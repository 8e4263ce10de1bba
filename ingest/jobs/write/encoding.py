"""Encodes video and data files."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import IO, Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ingest.config.secrets import scrubbed
from ingest.datasets import timestamps
from ingest.datasets.parquet import to_column
from ingest.errors import DataError, SetupError
from ingest.storage.atomic import atomic_write
from ingest.storage.files import Store

TOLERANCE_S = 1e-4
_MAX_TIMESCALE = 10**7  # A video's ticks per second, which are the numerator of its rate.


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


class VideoWriter:
    """Encodes RGB frames into an MP4 file, one at a time. Call `finish`, and always `close`."""

    def __init__(self, file: str | IO[bytes], fps: float, encoding: Encoding) -> None:
        self._encoding, self.frames = encoding, 0
        options = {"g": encoding.gop, "crf": encoding.crf, **encoding.options}
        with self._translate_errors():
            self._container = av.open(file, "w", format="mp4")
            stream: Any = self._container.add_stream(
                encoding.codec,
                _rate(fps),
                {key: str(value) for key, value in options.items() if value is not None},
            )
            stream.pix_fmt = encoding.pixel_format
        self.stream = stream

    def add(self, frame: NDArray[np.uint8]) -> list[Any]:
        """Encodes an [H, W, 3] frame. Returns the packets that are ready, and have been written."""
        with self._translate_errors():
            if not self.frames:
                self.stream.height, self.stream.width = frame.shape[:2]
                # Under root, SVT-AV1 gives real-time priority to the thread that opens it, for
                # good. The caller's thread and its child processes would starve the machine.
                with ThreadPoolExecutor(1) as opener:
                    opener.submit(self._container.start_encoding).result()
            self.frames += 1
            # The encoder may hold on to the pixels, which the caller may overwrite.
            return self._write(av.VideoFrame.from_ndarray(np.array(frame, order="C"), "rgb24"))

    def finish(self) -> list[Any]:
        """Completes the file, and returns its last packets."""
        with self._translate_errors():
            packets = self._write(None)
            self._container.close()
        return packets

    def close(self) -> None:
        self._container.close()

    def _write(self, frame: av.VideoFrame | None) -> list[Any]:
        packets: list[Any] = self.stream.encode(frame)
        self._container.mux(packets)
        return packets

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # The disk is at fault, and not the encoder.
            raise
        except (ValueError, TypeError, av.FFmpegError) as error:
            raise SetupError(
                f"Cannot encode with {self._encoding.codec} "
                f"({str(error).strip().splitlines()[0]}). Choose an encoder of PyAV, such as "
                "libx264, libx265 or libsvtav1, and check its options. Frames in 4:2:0 need even "
                'sides, so give others pixel_format="yuv444p".'
            ) from None


def _rate(fps: float) -> Fraction:
    """Returns `fps` as a fraction that MP4 holds, so that frames do not drift from their rows."""
    simple = Fraction(fps).limit_denominator(1001)  # Some encoders take only small numbers.
    if math.isclose(simple, fps, rel_tol=1e-8):
        return simple
    return Fraction(fps).limit_denominator(max(1, int(_MAX_TIMESCALE / max(fps, 1))))


def embed_images(files: Iterable[bytes]) -> pa.Array:
    """Returns a column of image files, as LeRobot embeds them."""
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    return pa.array([{"bytes": content} for content in files], kind)


def episode_table(columns: Mapping[str, Any], fps: float) -> pa.Table:
    """Returns an episode's columns as a table. Raises if its timestamps do not fit `fps`."""
    seconds = np.asarray(columns["timestamp"], np.float64)
    if step := timestamps.worst_step(seconds, fps, TOLERANCE_S) or timestamps.worst(
        seconds, np.arange(len(seconds)) / fps, TOLERANCE_S + timestamps.rounding(seconds)
    ):
        raise DataError(
            f"row {step.row} has the timestamp {step.found:.6f} s where {step.expected:.6f} s was "
            f"expected, {step.size:.4g} s off (the limit is {TOLERANCE_S:g}). Resample the episode "
            f"to {fps:g} fps."
        )
    return pa.table(
        {k: to_column(v) if isinstance(v, np.ndarray) else v for k, v in columns.items()}
    )


def encode_rows(episodes: Sequence[Mapping[str, Any]], fps: float) -> bytes:
    """Encodes episodes' columns as a Parquet file, with a row group for each episode."""
    tables = [episode_table(columns, fps) for columns in episodes]
    # The episodes of a dataset that is being copied may be stored at different precisions.
    schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    return encode_tables([table.cast(schema) for table in tables])


@contextmanager
def new_file(store: Store, name: str) -> Iterator[IO[bytes]]:
    """Opens a file to write in order, which appears under its name when the `with` block ends."""
    with writing(store, name), atomic_write(store.path(name), store.filesystem) as file:
        yield file


@contextmanager
def writing(store: Store, name: str = "") -> Iterator[None]:
    """Raises the errors of a disk or of object storage as a `SetupError`."""
    try:
        yield
    except OSError as error:
        reason = scrubbed(error, {"storage_options": store.options})
        raise SetupError(
            f"Cannot write {store.label(name)}: {reason}. Choose a place that is writable and has "
            "room."
        ) from None


def encode_tables(tables: Sequence[pa.Table]) -> bytes:
    """Encodes tables of one schema as a Parquet file, with a row group for each."""
    with pq.ParquetWriter(buffer := io.BytesIO(), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table, row_group_size=table.num_rows)
    return buffer.getvalue()
