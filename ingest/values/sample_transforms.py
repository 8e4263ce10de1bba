"""Runs `sample.transforms` on a block, with random numbers that depend on each sample alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ingest.config.curation import TransformCall, transform_name
from ingest.config.imports import import_callable
from ingest.errors import ConfigError, IngestError
from ingest.hashing import Keys, hash64
from ingest.values.transforms import Values

_SETTING = "sample.transforms"
_KEPT = "position", "dataset_index", "episode_index"  # Progress is told by these.


class SampleGenerators:
    """A NumPy generator for each sample of a batch. `rng[i]` is the i-th sample's own.

    It also has a generator's methods. `rng.uniform(0, 1)` gives one number for each sample, and
    `rng.normal(size=values.shape)` fills each sample's row from that sample's generator.
    """

    def __init__(self, keys: Keys) -> None:
        self._keys, self._made = keys.tolist(), dict[int, np.random.Generator]()

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, sample: int) -> np.random.Generator:
        key = self._keys[sample]
        if key not in self._made:
            self._made[key] = np.random.default_rng(key)
        return self._made[key]

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(name)

        def draw(*arguments: Any, **named: Any) -> np.ndarray:
            given = inspect.signature(getattr(self[0], name)).bind(*arguments, **named).arguments
            if (size := given.get("size")) is not None:
                count, *rest = np.atleast_1d(size).tolist()
                if count != len(self):
                    raise ConfigError(
                        f"A transform asked for random numbers of size {size}, but has {len(self)} "
                        "samples. Start the size with len(rng), or draw from rng[i]."
                    )
                given["size"] = tuple(rest) or None
            return np.stack([getattr(self[at], name)(**given) for at in range(len(self))])

        return draw


class SampleTransforms:
    """In validation and in serving, only a transform's `for_validation` runs, if it has one."""

    def __init__(self, settings: Sequence[Any], is_training: bool = True) -> None:
        self._is_training = is_training
        self._steps = [(transform_name(setting), _built(setting)) for setting in settings]

    def __call__(self, columns: Values, keys: Keys) -> Values:
        kept = {name: columns[name].copy() for name in _KEPT if name in columns}
        for number, (name, transform) in enumerate(self._steps if len(keys) else ()):
            if self._is_training:
                result = transform(dict(columns), SampleGenerators(hash64(keys, number)))
            elif hasattr(transform, "for_validation"):
                result = transform.for_validation(dict(columns))
            else:
                continue
            columns = _as_columns(name, result, columns, len(keys))
        return columns | kept


def _built(setting: Any) -> Any:
    if isinstance(setting, str) and setting.startswith("<"):
        raise ConfigError(
            f"{_SETTING} had {setting[1:-1]}, which a file cannot hold. Put it into the config "
            "again, or give an import path."
        )
    call = TransformCall(call=setting) if isinstance(setting, str) else setting
    if not isinstance(call, TransformCall):
        return setting
    found = import_callable(call.call, _SETTING)
    if isinstance(setting, str) and not isinstance(found, type):
        return found
    try:
        return found(**call.args)
    except IngestError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot build {_SETTING} {call.call!r}: {error}. Correct its args."
        ) from None


def _as_columns(name: str, result: Any, given: Values, count: int) -> Values:
    if missing := given.keys() - (result.keys() if isinstance(result, Mapping) else set()):
        raise ConfigError(
            f"{_SETTING} {name!r} did not return {sorted(missing)}. Return the whole dict."
        )
    columns = {key: np.asarray(value) for key, value in result.items()}
    for key, column in columns.items():
        if column.shape[:1] != (count,):
            raise ConfigError(
                f"{_SETTING} {name!r} made {key!r} of shape {list(column.shape)} from {count} "
                "samples. Keep the first axis, which counts the samples."
            )
    return {k: c.astype(object) if c.dtype.kind == "U" else c for k, c in columns.items()}
