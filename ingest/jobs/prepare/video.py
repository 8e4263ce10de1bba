"""Encodes a prepared camera's video, and decodes it again as it goes to measure its quality."""

import io
import math
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from typing import IO, Any

import av
import numpy as np

from ingest.errors import ConfigError
from ingest.jobs.write.encoding import Encoding, VideoWriter

GOP = 4  # The longest GOP that the loader draws whole, so that it decodes no frame in vain.
_CRF_LADDER = (23, 19, 15, 10, 0)
_X264_OPTIONS = {
    "preset": "veryfast",
    "tune": "psnr,fastdecode",
    "bf": 0,
    "sc_threshold": 0,
    "threads": 1,
}


class MeasuredVideo:
    """Writes a video. It holds only the frames that the encoder has yet to give back."""

    def __init__(self, file: IO[bytes], fps: float, crf: int) -> None:
        self.crf = crf
        self.error = [0.0, 0.0]  # The summed squared error, and the number of values.
        encoding = Encoding("libx264rgb", GOP, crf, "rgb24", _X264_OPTIONS)
        self._writer = VideoWriter(file, fps, encoding)
        self._decoder: Any = av.CodecContext.create("h264", "r")
        self._decoder.thread_count = 1
        self._waiting = deque[np.ndarray]()

    def add(self, frames: Iterable[np.ndarray]) -> None:
        """Encodes [3, H, W] frames."""
        for frame in frames:
            self._waiting.append(frame.copy())
            packets = self._writer.add(frame.transpose(1, 2, 0))
            if self._writer.frames == 1:
                self._decoder.extradata = self._writer.stream.codec_context.extradata
            self._compare(packets)

    def finish(self) -> float:
        """Completes the file, and returns its PSNR."""
        self._compare([*self._writer.finish(), None])
        assert not self._waiting
        return psnr(*self.error)

    def close(self) -> None:
        self._writer.close()

    def _compare(self, packets: list[Any]) -> None:
        for decoded in (frame for packet in packets for frame in self._decoder.decode(packet)):
            found = decoded.to_ndarray().transpose(2, 0, 1)  # Planar RGB needs no conversion.
            difference = found.astype(np.float32) - self._waiting.popleft()
            self.error[0] += float(np.square(difference, out=difference).sum())
            self.error[1] += difference.size


def choose_crf(frames: list[np.ndarray], fps: float, min_psnr: float) -> int:
    """Returns the highest CRF at which these frames reach `min_psnr`, or else the lowest."""
    for crf in _CRF_LADDER[:-1]:
        with closing(MeasuredVideo(io.BytesIO(), fps, crf)) as video:
            video.add(frames)
            if video.finish() >= min_psnr:
                return crf
    return _CRF_LADDER[-1]


def better_crf(video: MeasuredVideo) -> int:
    """Returns the next CRF to try, after a video that was not good enough."""
    if video.crf == _CRF_LADDER[-1]:
        reached = psnr(*video.error)
        raise ConfigError(f"The best encoding reaches {reached:.1f} dB. Lower --min-psnr to that.")
    return _CRF_LADDER[_CRF_LADDER.index(video.crf) + 1]


def psnr(squared_error: float, values: float) -> float:
    """Returns the PSNR in dB of so many 8-bit `values`, given their summed squared error."""
    return 10 * math.log10(255**2 / max(squared_error / values, 1e-5))
