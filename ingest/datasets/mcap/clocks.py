"""Decides which topics' stamps are believed, and the span that a bag's rows cover.

Both depend on the bag alone, and not on the streams. So a row's number means the same everywhere.

A stamp says when a sensor measured, but on the sensor's clock. The log time is later, but all
topics share its clock. So stamps are used if they are a little before their log times:

    log time less stamp            /joints   /camera   Times that are used
    One clock                      0.002     0.08      Both stamps
    A camera that counts uptime    0.002     1.7e9     The joints' stamps, the camera's log times
    A simulator's clock            1.7e9     1.7e9     Both stamps, since they agree with each other
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ingest.arrays import Ints
from ingest.datasets.sync import ROUNDING_NS, SECOND, usual_interval

# A topic's usual delay, in seconds. Beyond the first pair, it is on another clock. Beyond the
# second, that is in doubt.
_POSSIBLE_DELAY_S, _USUAL_DELAY_S = (-0.1, 1.0), (-0.01, 0.25)
_JUMP_S = 1.0
_STUCK_S, _STUCK_MESSAGES = 0.5, 5  # Fewer than so many are merely late.
_REORDERED_S = 0.1
_PERIODIC_MESSAGES = 3
# Rows wait so long for a periodic topic to start, and end with one that stops so much too early.
_START_S, _EDGE_S = 2.0, 0.5
_JITTERED_SHARE, _RATE_TOLERANCE = 0.1, 0.05
_TO_USE_LOG = "To go by log time, list it in format_args: {log_time: [...]}."


class Recorded(NamedTuple):
    """The times of a topic's messages, in the order of the files."""

    log: Ints
    stamp: Ints  # 0 for none.

    def stamped(self) -> "Recorded":
        """Returns the messages that have a stamp, in the order of their log times."""
        order = np.argsort(self.log, kind="stable")
        order = order[self.stamp[order] > 0]
        return Recorded(self.log[order], self.stamp[order])


class Clocks(NamedTuple):
    """How a bag's messages get their times."""

    stamped: tuple[str, ...]  # The topics whose stamps are used.
    # Unless the stamps are on the log's clock: the topic that translates log times to theirs.
    reference: str | None


class Span(NamedTuple):
    start: int  # No row is earlier.
    stop: int  # No row is later.
    last: int  # The time of the last message.
    jittered: Sequence[tuple[int, int]] = ()  # Such topics' first times and usual intervals.

    def first_row(self, fps: float) -> int:
        """Returns the first row's time.

        Rows that keep pace with a topic lie halfway between its messages. If they fell on them,
        jitter would decide whether a row gets its own message or repeats the one before.
        """
        starts = [self.start]
        for first, interval in self.jittered:
            per_row = SECOND / fps / interval
            if any(abs(per_row / count - 1) <= _RATE_TOLERANCE for count in (1, 2, 3)):
                starts.append(first + interval // 2)
        return max(starts)


def choose_clocks(
    topics: Mapping[str, Recorded], sensors: Collection[str], by_log_time: Collection[str]
) -> tuple[Clocks, list[tuple[str, str]]]:
    """Returns the clocks, and what is doubtful about the `sensors`, as (topic, text)."""
    notes, stamped = [], {}
    for name, topic in topics.items():
        if np.diff(topic.log).min(initial=0) < -_JUMP_S * SECOND:
            notes.append((name, "has log times that go back, and is sorted by its times."))
        if name in by_log_time or not len((own := topic.stamped()).log):
            continue
        if _is_stuck(own):
            notes.append((name, "has stamps that stop or jump back, so it goes by log time."))
        else:
            stamped[name] = own
    voters = {n: t for n, t in stamped.items() if n in sensors and len(t.log) >= _PERIODIC_MESSAGES}
    reference = _reference(voters or stamped)
    believed = []
    for name, own in stamped.items():
        delay = _delay_s(own, stamped[reference] if reference else None)
        if delay is None:
            if name in voters:
                notes.append((name, "has stamps on another clock, so it goes by log time."))
            continue
        believed.append(name)
        if not _USUAL_DELAY_S[0] <= delay <= _USUAL_DELAY_S[1]:
            way = "earlier" if delay > 0 else "later"
            text = f"has stamps that are {abs(delay):.2g} s {way} than its log times suggest"
            notes.append((name, f"{text}, and they are believed. {_TO_USE_LOG}"))
        if (np.maximum.accumulate(own.stamp) - own.stamp).max() > _REORDERED_S * SECOND:
            notes.append((name, f"has stamps out of order, and is sorted by them. {_TO_USE_LOG}"))
    for name in topics.keys() - stamped.keys() if reference else ():
        text = f"goes by log time, which is translated to the clock of {reference!r}"
        notes.append((name, f"{text} as if that topic had no delay."))
    return Clocks(tuple(believed), reference), sorted(n for n in notes if n[0] in sensors)


def message_times(topic: Recorded, is_stamped: bool, reference: Recorded | None) -> Ints:
    """Returns the time of each message. One without a stamp goes by its log time."""
    if is_stamped and topic.stamp.all():
        return topic.stamp
    logged = _translated(topic.log, reference and reference.stamped())
    return np.where(topic.stamp > 0, topic.stamp, logged) if is_stamped else logged


def row_span(series: Sequence[tuple[int, Ints]]) -> Span:
    """Returns the span in which the topics that run throughout a bag all have messages.

    Each of `series` has the time of a first message, and those of the usable ones, which for video
    start at a keyframe. A topic that starts much later or stops much earlier is left out of this,
    since it may not be in use. If it is, its rows are stale.
    """
    listed = [(first, np.unique(times)) for first, times in series]
    periodic = [times for _, times in listed if len(times) >= _PERIODIC_MESSAGES]
    if not periodic:
        firsts, last = [int(t[0]) for _, t in listed], max(int(t[-1]) for _, t in listed)
        return Span(max(t for t in firsts if t <= min(firsts) + _EDGE_S * SECOND), last, last)
    # The outermost messages do not count, as a latched one may be hours old.
    begin, end = min(map(_steady_from, periodic)), max(int(t[-2]) for t in periodic)
    middle, starts, jittered = (begin + end) // 2, [], []
    for first, times in listed:
        patience_s = _START_S if len(times) >= _PERIODIC_MESSAGES else _EDGE_S
        if first - begin <= patience_s * SECOND and times[0] <= middle:
            starts.append(int(times[0]))
            if interval := _jittered_interval(times):
                jittered.append((int(times[0]), interval))
    ending = [t for t in periodic if t[-1] >= max(middle, end - round(_EDGE_S * SECOND))]
    stop = min(int(t[-1]) + (usual_interval(t) or 0) - 1 for t in ending)
    return Span(max(starts), stop, max(int(t[-1]) for t in ending), jittered)


def _jittered_interval(times: Ints) -> int | None:
    """Returns a topic's usual interval, unless its stamps are exact, as a simulator's are."""
    if len(times) < _PERIODIC_MESSAGES or not (interval := usual_interval(times)):
        return None
    steps = np.diff(times)
    is_jitter = (np.abs(steps - interval) > 2 * ROUNDING_NS) & (steps < 1.5 * interval)  # No pause.
    return interval if is_jitter.mean() >= _JITTERED_SHARE else None


def _steady_from(times: Ints) -> int:
    """Returns a topic's second time, or the first after a few that had long lain in a buffer."""
    pauses = np.flatnonzero(np.diff(times[: _STUCK_MESSAGES + 1]) > _START_S * SECOND)
    return int(times[pauses.max(initial=0) + 1])


def _reference(topics: Mapping[str, Recorded]) -> str | None:
    """Returns None if some topic is on the log's clock, and else the one that most agree with."""
    if not topics or any(_delay_s(topic, None) is not None for topic in topics.values()):
        return None

    def support(name: str) -> tuple[int, float]:
        found = (_delay_s(topic, topics[name]) for topic in topics.values())
        delays = [delay for delay in found if delay is not None]
        return len(delays), min(delays, default=0.0)

    return max(sorted(topics), key=support)


def _translated(log: Ints, reference: Recorded | None) -> Ints:
    """Converts log times to the clock of the reference's stamps, which may run at another rate."""
    if reference is None:
        return log
    offsets, origin = np.maximum.accumulate(reference.stamp) - reference.log, reference.log[0]
    drift = np.interp(log - origin, reference.log - origin, offsets - offsets[0])
    translated: Ints = log + offsets[0] + np.rint(drift).astype(np.int64)
    return translated


def _delay_s(topic: Recorded, reference: Recorded | None) -> float | None:
    """Returns how long after their stamps messages are usually logged. None for another clock."""
    if reference and not (topic.log[0] < reference.log[-1] and reference.log[0] < topic.log[-1]):
        # A converter may log topic after topic, or all at one time. Then only the stamps tell.
        ends = topic.stamp[[0, -1]] - reference.stamp[[0, -1]]
        if np.abs(ends).max() <= _JUMP_S * SECOND:
            return 0.0
    delays = (_translated(topic.log, reference) - topic.stamp) / SECOND
    usual = float(np.median(delays))
    is_possible = _POSSIBLE_DELAY_S[0] <= usual <= _POSSIBLE_DELAY_S[1]
    return usual if is_possible and delays.min() >= -_JUMP_S else None


def _is_stuck(topic: Recorded) -> bool:
    """Returns whether the stamps stop, or go back, so that later messages would pass as earlier."""
    log, stamp = topic
    if np.ptp(stamp) == 0:
        return len(stamp) > 1 and bool(np.ptp(log) > _REORDERED_S * SECOND)
    highest = np.maximum.accumulate(stamp)
    if (highest - stamp > _JUMP_S * SECOND).sum() >= _STUCK_MESSAGES:
        return True  # One of its publishers is on another clock. Its messages come among the rest.
    behind = (log - log[highest.searchsorted(highest)]) + (highest - stamp) > _STUCK_S * SECOND
    return bool(np.convolve(behind, np.ones(_STUCK_MESSAGES)).max() >= _STUCK_MESSAGES)
