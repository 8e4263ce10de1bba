"""Runs a user's transform or hook when serving, where some of what it reads does not exist.

A hook may read `actions`, which are yet to be predicted. It then gets a placeholder, and is run
again with another one. Whatever differs between the two results depends on the missing value.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ingest.errors import ConfigError

Sample = dict[str, Any]
_TOLERANCE = 1e-4  # Of a round trip, relative to a dimension's largest value.


@dataclass(frozen=True)
class Placeholder:
    name: str
    keys: Collection[str]  # Those of the value and of its masks.
    make: Callable[[int], Sample]  # Other values for the trials 0 and 1.
    is_predicted: bool = False


class PlaceholderCall:
    """Calls `step` on copies of `values`, plus each placeholder whose key raised a `KeyError`."""

    def __init__(
        self,
        step: Callable[[Sample], Sample],
        values: Mapping[str, Any],
        placeholders: Collection[Placeholder],
        what: str,
    ) -> None:
        self._step, self._values, self._what = step, dict(values), what
        self._used: list[Placeholder] = []
        unused = {key: p for p in placeholders if p.name not in values for key in p.keys}
        while True:
            try:
                self.first = self._run()
                return
            except Exception as error:
                key = str(error.args[0]) if isinstance(error, KeyError) and error.args else ""
                if key not in unused or unused[key] in self._used:
                    self._raise(error)
                self._used.append(unused[key])

    def result(self, inputs: Collection[str]) -> Sample:
        """Returns the step's result, less the placeholders and the targets made from them.

        Raises:
            ConfigError: One of `inputs` depends on a predicted stream, or any value depends on
                something else that is missing.
        """
        left_out = {key for used in self._used for key in used.keys}
        for used in self._used:
            try:
                changed = _differing_keys(self.first, self._run(used)) - left_out
            except Exception as error:
                self._raise(error)
            if changed:  # A hook may also draw random numbers.
                changed -= self.random_keys()
            if wrong := sorted(changed & set(inputs) if used.is_predicted else changed):
                raise ConfigError(
                    f"{self._what} makes {wrong[0]!r} from {used.name!r}, which the observation "
                    f"lacks. Pass {used.name!r} in it."
                )
            left_out |= changed
        return {key: value for key, value in self.first.items() if key not in left_out}

    def random_keys(self) -> set[str]:
        """Runs the step again on the same values, and returns the keys that come out otherwise."""
        return _differing_keys(self.first, self._run())

    def _run(self, varied: Placeholder | None = None) -> Sample:
        values = copy.deepcopy(self._values)  # The step may write into its arrays.
        for used in self._used:
            values |= used.make(int(used is varied))
        return self._step(values)

    def _raise(self, error: Exception) -> NoReturn:
        if not self._used or isinstance(error, ConfigError):
            raise error
        names = [used.name for used in self._used]
        raise ConfigError(
            f"{self._what} reads {names}, which the observation lacks, and fails on dummy "
            f"values ({error!r}). Pass them, or let it do without."
        ) from error


def are_equal(one: Any, other: Any) -> bool:
    """Compares shapes and values, with NaN equal to itself."""
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def are_close(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compares two arrays, allowing for the rounding of another machine or of a round trip."""
    if found.shape != expected.shape:
        return False
    size = np.abs(expected.astype(np.float64))
    of_dimension = size.max(axis=tuple(range(max(size.ndim - 1, 1))))
    # The second term is for a value near 0 that went through a larger one, as with an offset.
    limit = _TOLERANCE * of_dimension + 1e-5 * max(size.max(), 1)
    return bool((np.abs(found - expected.astype(np.float64)) <= limit).all())


def _differing_keys(one: Sample, other: Sample) -> set[str]:
    return {key for key in one if key not in other or not are_equal(one[key], other[key])}
