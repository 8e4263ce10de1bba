"""Runs `sample.transforms` on a block, with random numbers that depend on each sample alone."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ingest.config.curation import TransformCall, transform_name
from ingest.config.imports import import_callable
from ingest.errors import ConfigError, IngestError
from ingest.hashing import Keys, hash64
from ingest.samples.numbers.transforms import Values, require_keys
from ingest.samples.serving.placeholders import are_equal

_SETTING = "sample.transforms"
_TRIALS = 64  # Enough to catch a change that is made to one sample in ten.
_PROTECTED = "position", "dataset_index", "episode_index"  # Progress tracking relies on these.


class SampleGenerators:
    """A NumPy generator for each sample of a batch. `rng[i]` is that of sample i.

    It also has a generator's methods. `rng.uniform(0, 1)` gives one number for each sample, and
    `rng.normal(size=values.shape)` fills each sample's row from that sample's generator.

    Args:
        keys: Each sample's seed, as an array of integers.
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


class _IsRandom(BaseException):
    """Ends a transform at its first draw. No `except Exception` of the user's may catch it."""


class _NoGenerators(SampleGenerators):
    """Stands in for the generators outside training, to detect a random transform."""

    def __getitem__(self, sample: int) -> np.random.Generator:
        raise _IsRandom


class SampleTransforms:
    """The steps of `sample.transforms`.

    Outside training, a step's `for_validation` runs in its place, and random steps are skipped.
    """

    def __init__(self, settings: Sequence[Any], is_training: bool = True) -> None:
        self._is_training = is_training
        self._steps = [(transform_name(setting), _build_transform(setting)) for setting in settings]
        self._is_random: dict[int, bool] = {}  # By step, once it has run outside training.

    def __call__(self, columns: Values, keys: Keys) -> Values:
        """Runs the steps on a block's columns. `keys` has each sample's seed."""
        kept = {name: columns[name].copy() for name in _PROTECTED if name in columns}
        for number, (name, transform) in enumerate(self._steps if len(keys) else ()):
            if self._is_training:
                result = transform(dict(columns), SampleGenerators(hash64(keys, number)))
            elif hasattr(transform, "for_validation"):
                result = transform.for_validation(dict(columns))
            else:
                result = self._run_unless_random(number, columns, keys)
            columns = _as_columns(name, result, columns, len(keys))
        return columns | kept

    def _run_unless_random(self, number: int, columns: Values, keys: Keys) -> Any:
        """Runs a step, or returns `columns` unchanged if it has ever drawn a random number."""
        if self._is_random.get(number):
            return columns
        name, transform = self._steps[number]

        def run(count: int, shift: int = 0) -> Values:
            given = {key: column[:count].copy() for key, column in columns.items()}
            if "position" in given:  # It may seed a separate generator with this.
                given["position"] += shift
            result = transform(dict(given), _NoGenerators(keys[:count]))
            return _as_columns(name, result, given, count)

        try:
            before = _global_generators()
            result = run(len(keys))
            # torchvision, for one, draws from a global generator. So may another thread, and
            # therefore only results that differ are proof.
            if number not in self._is_random or _global_generators() != before:
                _require_same(result, run(len(keys)))
                first = run(1)
                for trial in range(_TRIALS):
                    _require_same(first, run(1, trial))
        except _IsRandom:
            self._is_random[number] = True
            return columns
        self._is_random.setdefault(number, False)
        return result


def _require_same(one: Values, other: Values) -> None:
    if not all(are_equal(one[key], other.get(key)) for key in one.keys() - _PROTECTED):
        raise _IsRandom


def _global_generators() -> bytes:
    """Returns the states of Python's, NumPy's and torch's global generators."""
    of_torch = None
    if "torch" in sys.modules:
        import torch  # This waits, if another thread is still importing it.

        of_torch = torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def _build_transform(setting: Any) -> Any:
    """Turns an entry of `sample.transforms` into a callable."""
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
    """Validates a transform's result, and converts its values to arrays."""
    require_keys(f"{_SETTING} {name!r}", given, result)
    columns = {key: np.asarray(value) for key, value in result.items()}
    for key, column in columns.items():
        if column.shape[:1] != (count,):
            raise ConfigError(
                f"{_SETTING} {name!r} made {key!r} of shape {list(column.shape)} from {count} "
                "samples. Keep the first axis, which counts the samples."
            )
    return {k: c.astype(object) if c.dtype.kind == "U" else c for k, c in columns.items()}
