"""Counts the frames at the ends of an episode that start no sample, given the bound streams."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ingest.catalog.bindings import Binding


class Margins(NamedTuple):
    """Numbers of frames at the start and at the end of each episode."""

    first: int = 0
    last: int = 0


def lag_margins(lags: Collection[int]) -> Margins:
    """Counts the rows for which a late or an early camera has no frame."""
    return Margins(-min([0, *lags]), max([0, *lags]))


def window_margins(bindings: Collection[Binding], lags: Mapping[str, int]) -> Margins:
    """Counts the frames for which a window of these streams would have padding.

    `lags` is by stored key. A camera's window is also padded at the rows that its lag leaves
    without a frame. With the offsets [-1, 0, 2] and a lag of 1, the margins are 1 and 3:

        row            0 1 2 3 4 5 6
        has a frame    y y y y y y .
        whole window   . y y y . . .
    """
    firsts, lasts = [0], [0]
    for binding in bindings:
        if binding.offsets is not None:
            lag = lag_margins([lags.get(binding.feature.key, 0)])
            firsts.append(lag.first - int(binding.offsets.min()))
            lasts.append(lag.last + int(binding.offsets.max()))
    return Margins(max(firsts), max(lasts))
