"""Makes a live robot's observations from its stamped messages, as a bag's rows are made."""

import bisect
import threading
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ingest.datasets.sync import SECOND, latest_messages
from ingest.errors import ConfigError, DataError, did_you_mean
from ingest.samples.serving.streams import as_array

# While no row is asked for, so much of each key's newest messages is kept.
_KEPT_BYTES, _MESSAGE_BYTES = 256 << 20, 4096


class _Messages:
    """Those of one key, or of one joint, in the order of their stamps."""

    def __init__(self) -> None:
        self.stamps: list[int] = []
        self.values: list[Any] = []

    def add(self, stamp: int, value: Any, most: int) -> None:
        at = bisect.bisect_right(self.stamps, stamp)
        self.stamps.insert(at, stamp)
        self.values.insert(at, value)
        self.forget(max(0, len(self.stamps) - most))

    def forget(self, count: int) -> None:
        del self.stamps[:count], self.values[:count]


class Synchronizer:
    """Takes each key's latest message at a time, never a later one, and refuses one that is old.

    A policy's or a session's `synchronizer()` makes one with training's limits and joints. It is
    thread-safe, so subscribers' callbacks may call `add`.

    Args:
        max_age_s: For each key of an observation, how old its message may be. None sets no limit.
        names: For keys that hold named values such as joints, the names in training's order.
        optional: Keys that are None in an observation until they have had a message.
    """

    def __init__(
        self,
        max_age_s: Mapping[str, float | None],
        names: Mapping[str, Sequence[str]] | None = None,
        optional: Collection[str] = (),
    ) -> None:
        self.max_age_s, self._optional = dict(max_age_s), set(optional)
        self._names = {key: tuple(some) for key, some in (names or {}).items()}
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forgets all messages. Call it if the clock starts again, as a simulator's may."""
        with self._lock:
            self._last_time: int | None = None
            self._messages: dict[str, dict[str | None, _Messages]] = {
                key: {name: _Messages() for name in self._names.get(key) or (None,)}
                for key in self.max_age_s
            }

    def add(self, key: str, value: Any, stamp_ns: int, names: Sequence[str] | None = None) -> None:
        """Adds a copy of one message's value. Messages may come in any order.

        Args:
            key: As the dataset stores it, such as `/joint_states.position`.
            value: As for an observation.
            stamp_ns: The sensor's stamp or, if it has none, the time of receipt on the same clock.
            names: Those of the joints in `value`, which may be any of them, in any order.

        Raises:
            ConfigError: The key is unknown, the stamp is no integer, or the names do not fit.
        """
        if key not in self.max_age_s:
            raise ConfigError(f"The policy takes no {key!r}. {did_you_mean(key, self.max_age_s)}")
        stamp = _nanoseconds(stamp_ns, "stamp_ns")
        value = value if isinstance(value, str) else np.array(as_array(value))
        parts = self._by_name(key, value, names)
        most = max(2, _KEPT_BYTES // (getattr(value, "nbytes", 0) + _MESSAGE_BYTES))
        with self._lock:
            for name, messages in self._messages[key].items():
                if name in parts:
                    messages.add(stamp, parts[name], most)

    def row(self, time_ns: int) -> dict[str, Any]:
        """Makes the observation at a time, and forgets the messages that no later one can take.

        Args:
            time_ns: On the clock of the stamps, and no earlier than that of the last call.

        Returns:
            Each key's value, for a call of the policy.

        Raises:
            DataError: A key's latest message is too old, or it has had none. Later rows still work.
            ConfigError: The time is no integer, or goes back.
        """
        time = _nanoseconds(time_ns, "time_ns")
        with self._lock:
            if self._last_time is not None and time < self._last_time:
                raise ConfigError(
                    f"time_ns goes back by {(self._last_time - time) / SECOND:.3g} s. If the clock "
                    "has started again, call `reset` first."
                )
            self._last_time = time
            return {key: self._value(key, time) for key in self.max_age_s}

    def _by_name(self, key: str, value: Any, names: Sequence[str] | None) -> dict[str | None, Any]:
        if not (known := self._names.get(key)):
            if names is not None:
                raise ConfigError(f"{key!r} had no names in training. Pass it without them.")
            return {None: value}
        listed, values = list(known if names is None else names), np.atleast_1d(value)
        if values.shape != (len(listed),) or len(set(listed)) < len(listed):
            raise ConfigError(
                f"{key!r} has the shape {list(values.shape)}, for the names {listed}. Pass one "
                "value for each name, and each name once."
            )
        return dict(zip(listed, values, strict=True))

    def _value(self, key: str, time: int) -> Any:
        parts = self._messages[key]
        if key in self._optional and not any(messages.stamps for messages in parts.values()):
            return None
        values = [self._latest(key, name, messages, time) for name, messages in parts.items()]
        if None not in parts:
            return np.array(values)
        return values[0] if isinstance(values[0], str) else values[0].copy()

    def _latest(self, key: str, name: str | None, messages: _Messages, time: int) -> Any:
        what, limit = repr(key) if name is None else f"{name!r} of {key!r}", self.max_age_s[key]
        if not messages.stamps:
            raise DataError(f"{what} has had no message. Wait for one, or check the sensor.")
        found = latest_messages(np.array(messages.stamps), np.array([time]), limit)
        messages.forget(int(found.message[0]))
        if found.is_stale[0]:
            age_s = found.age[0] / SECOND
            problem = f"is {age_s:.4g} s old, and max_age_s allows {limit} s"
            problem = f"is stamped {-age_s:.4g} s after time_ns" if age_s < 0 else problem
            raise DataError(
                f"The nearest message of {what} {problem}. Check the sensor, and that its stamps "
                "are on the clock of time_ns."
            )
        return messages.values[0]


def _nanoseconds(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or abs(int(value)) >= 2**62:
        raise ConfigError(f"{name} is {value!r}. Pass whole nanoseconds, as time.time_ns() gives.")
    return int(value)
