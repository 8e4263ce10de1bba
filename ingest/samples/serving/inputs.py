"""Guards against processing an observation twice, which would give a robot wrong commands."""

import inspect
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from ingest.config.imports import import_callable
from ingest.errors import ConfigError
from ingest.samples.serving.streams import as_array

_HISTORY = 256
_Fingerprint = tuple[str, int]  # A stream's name, and a hash of its value.


class PolicyInputs(dict[str, Any]):
    """A result of `Preprocessor.observation`. It raises if `sample.hook` is run on it again."""

    processed: Collection[_Fingerprint] = ()
    hook: str | None = None
    changed_by_hook: Collection[str] = ()

    def __getitem__(self, key: str) -> Any:
        if self.hook and key in self.changed_by_hook and _is_called_from(self.hook):
            raise ConfigError(
                "Preprocessor.observation has run sample.hook already, and a second call would "
                f"change {key!r} again. Delete your own call, or serve with sample.hook=null."
            )
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # With this override, `dict(inputs)` and `{**inputs}` go through `__getitem__` too.
        return super().__iter__()


class ProcessedValues:
    """Remembers recent results of `Preprocessor.observation`, to tell them from raw values."""

    def __init__(self) -> None:
        self._recent: deque[_Fingerprint] = deque(maxlen=_HISTORY)

    def record(self, raw: Mapping[str, Any], inputs: PolicyInputs) -> None:
        """Remembers the streams of `inputs` that differ from `raw`."""
        from_robot = {_fingerprint(name, value) for name, value in raw.items()}
        inputs.processed = {_fingerprint(name, inputs[name]) for name in raw} - from_robot
        # A value that was once a result, such as zeros, may since have come from the robot.
        kept = [fingerprint for fingerprint in list(self._recent) if fingerprint not in from_robot]
        self._recent = deque([*kept, *inputs.processed], _HISTORY)

    def require_raw(self, observation: Mapping[str, Any]) -> None:
        """Raises a `ConfigError` if the observation has a value that was processed."""
        processed = {*self._recent, *getattr(observation, "processed", ())}
        for name in observation.keys() & {name for name, _ in processed}:
            if _fingerprint(name, observation[name]) in processed:
                raise ConfigError(
                    f"The observation's {name!r} is one that `observation` returned. Pass "
                    "`actions` the raw observation, as the robot gave it."
                )


def _fingerprint(name: str, value: Any) -> _Fingerprint:
    array = as_array(value)
    return name, hash(array.astype(np.float32).tobytes()) if array.dtype.kind in "biuf" else 0


def _is_called_from(path: str) -> bool:
    """Returns whether the function with this import path is on the call stack."""
    function = inspect.unwrap(import_callable(path, "sample.hook"))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None
