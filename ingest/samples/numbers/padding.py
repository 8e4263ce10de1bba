"""Pads a stream's last axis to its `pad_to`, alike in training and in serving."""

import numpy as np

from ingest.catalog.streams import check_width
from ingest.config import StreamConfig


def padded(
    values: np.ndarray, name: str, stream: StreamConfig, dataset: str
) -> tuple[np.ndarray, np.ndarray]:
    """Pads values that have a batch axis with zeros. Returns them and a mask of the real dims."""
    assert stream.pad_to is not None
    leading_axes = 1 if stream.window is None else 2
    if values.ndim == leading_axes:  # A scalar stream is one wide.
        values = values[..., None]
    width = values.shape[-1]
    check_width(name, dataset, width, stream.pad_to)
    result = np.zeros((*values.shape[:-1], stream.pad_to), values.dtype)
    result[..., :width] = values
    return result, np.arange(stream.pad_to) < width
