"""The rule that turns stamped messages into rows, for recordings and for a live robot alike.

A row takes each topic's latest message, and never a later one. With a limit of 0.1 s:

    messages at  0.00  0.09        0.33
    rows at      0.0   0.1   0.2   0.3   0.4
    message      0     1     1     1     2
    age          0     0.01  0.11  0.21  0.07     The rows at 0.2 and 0.3 are stale.

Times are integer nanoseconds, since a float64 of seconds since 1970 is exact only to 0.2 µs.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ingest.arrays import Flags, Ints
from ingest.datasets.file_cache import FileCache

SECOND = 10**9
# Times this close are one instant, since stamps were often float seconds or whole microseconds.
ROUNDING_NS = 1000
# Without a setting, a message may be this many of its topic's usual intervals old, so one may be
# dropped. The bounds forgive a fast topic a short pause, and keep a rare one from passing as slow.
_INTERVALS, _LEAST_AGE_S, _MOST_AGE_S = 2.5, 0.1, 2.5


@dataclass(frozen=True)
class Latest:
    """The message that each row takes."""

    message: Ints  # Its index. A row that comes before all messages has the earliest one's.
    age: Ints  # Negative in such a row.
    is_stale: Flags  # True in such a row too.


def latest_messages(stamps: Ints, times: Ints, max_age_s: float | None) -> Latest:
    """Pairs the rows at `times` with some messages, whose `stamps` may be in any order.

    Of messages with one stamp, the last one counts. A `max_age_s` of None sets no limit.
    """
    order = np.argsort(stamps, kind="stable")
    reached = np.searchsorted(stamps[order], times + ROUNDING_NS, "right")
    message = order[np.maximum(reached - 1, 0)]
    age = times - stamps[message]
    age = np.where(reached > 0, np.maximum(age, 0), age)
    limit = np.inf if max_age_s is None else np.rint(max_age_s * SECOND) + ROUNDING_NS
    return Latest(message, age, (age < 0) | (age > limit))


def row_count(start: int, stop: int, fps: float) -> int:
    """Returns how many rows at `fps` lie from `start` to `stop`, both included."""
    return max(0, int((stop - start) * Fraction(fps) // SECOND) + 1)


def row_times(start: int, count: int, fps: float) -> Ints:
    """Returns the rows' times, rounded up so that a row reaches a stamp of the same instant."""
    return start + np.ceil(np.arange(count) * float(SECOND) / fps).astype(np.int64)


def usual_interval(stamps: Ints) -> int | None:
    """Returns the median time between messages, or None if all have one stamp."""
    steps = np.diff(np.unique(stamps))
    return int(np.median(steps.astype(np.float64))) if len(steps) else None


def automatic_max_age_s(interval_s: float | None) -> float:
    """Returns what `max_age_s: null` means for a topic with this usual interval."""
    wanted = min(max(_INTERVALS * (interval_s or 0.0), _LEAST_AGE_S), _MOST_AGE_S)
    return float(f"{wanted:.2g}")


def configured_max_age_s(
    setting: float | Mapping[str, float] | None, key: str, is_text: bool
) -> float | None:
    """Returns the limit that `max_age_s` gives a feature, by its key or its topic, if any.

    A single number does not apply to text, which is published when it changes.
    """
    if not isinstance(setting, Mapping):
        return None if is_text else setting
    names = [name for name in setting if key == name or key.startswith(f"{name}.")]
    return setting[max(names, key=len)] if names else None


@dataclass(frozen=True)
class Timing:
    """How one feature's messages came in one episode. Split joints count as the slowest one."""

    clock: str  # "stamp" or "log time".
    stamps: Ints  # Ascending and distinct.
    out_of_order: int  # How many messages came after one with a later stamp.
    delay: int | None  # The median time from the stamp to the log, if the stamps are used.
    rows: Latest


class SyncedSource(ABC):
    """A source whose rows are made by this rule."""

    max_ages: Mapping[str, float]  # The limit in force, in seconds, by the key of a feature.

    @abstractmethod
    def topics(self) -> dict[str, list[str]]:
        """Returns the keys of each topic's features."""

    @abstractmethod
    def timing(self, files: FileCache, episode_slot: int, key: str) -> Timing:
        """Returns the times of a feature's messages, and their ages at the rows."""
