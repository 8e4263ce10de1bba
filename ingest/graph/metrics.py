"""Publishes each loader's counters through Ray's metrics, for its dashboard and Prometheus.

A thread does that, so it costs the trainer nothing, and a wait shows while it lasts. This module
does not import Ray, and publishes nothing while the process is not connected to it.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ingest.delivery.meter import Meter, monitors

_PERIOD_S = 2.0
# Prometheus gets each name as ray_ingest_NAME, and a counter's with _total at its end.
_COUNTERS = {
    "samples": "Samples that the trainer has taken.",
    "wait_seconds": "Time that the trainer has waited for batches.",
}
_GAUGES = {
    "queue_depth": "Batches that were ready when the trainer last asked for one.",
    "cache_share": "The fraction of the latest camera frames that came from the frame cache.",
    # Ray shows a counter only once it is above 0, and Prometheus would then miss the first skip.
    "skipped_samples": "Samples that the loader has skipped since it started.",
    "decode_workers": "Workers that make this rank's samples.",
}


def enable() -> None:
    """Makes the loaders of this process publish their metrics, from their next start on."""
    if _publishing not in monitors:
        monitors.append(_publishing)


@contextmanager
def _publishing(meter: Meter) -> Iterator[None]:
    """Publishes periodically, and a last time at the context's end."""
    is_over, publisher = threading.Event(), _Publisher(meter)

    def run() -> None:
        while not is_over.wait(_PERIOD_S):
            publisher.publish()
        publisher.publish()

    thread = threading.Thread(target=run, name="ingest-metrics", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        if thread is not threading.current_thread():  # The garbage collector may close a reader.
            thread.join(_PERIOD_S)


class _Publisher:
    """Turns one meter's totals into Ray's increments and gauges."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._published = dict.fromkeys(_COUNTERS, 0.0)
        self._frames = 0, 0
        self._cache_share: dict[str, float] = {}  # It is empty without cameras.
        self._metrics: dict[str, Any] = {}

    def publish(self) -> None:
        # Another thread may be in the middle of importing Ray.
        if not getattr(sys.modules.get("ray"), "is_initialized", bool)():
            return
        meter, metrics = self._meter, self._metrics
        tags = {"rank": str(meter.rank), "split": meter.split}
        if not metrics:
            from ray.util.metrics import Counter, Gauge

            for kind, descriptions in ((Counter, _COUNTERS), (Gauge, _GAUGES)):
                for name, description in descriptions.items():
                    metrics[name] = kind(f"ingest_{name}", description, tuple(tags))
        for name, total in (("samples", meter.samples), ("wait_seconds", meter.wait_s)):
            if (gain := total - self._published[name]) > 0:
                metrics[name].inc(gain, tags)
                self._published[name] = total
        before, self._frames = self._frames, meter.frames
        if made := self._frames[0] - before[0]:
            self._cache_share = {"cache_share": (self._frames[1] - before[1]) / made}
        levels = {
            "queue_depth": meter.queue_depth,
            "skipped_samples": meter.skipped,
            "decode_workers": meter.workers,
        }
        for name, level in (levels | self._cache_share).items():
            metrics[name].set(level, tags)
