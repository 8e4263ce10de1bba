"""Applies the user's `map_sample` function, as the last step of making a block."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values

Sample = dict[str, Any]
MapSample = Callable[[Sample], Mapping[str, Any]]
_KEPT_COLUMNS = "position", "dataset_index"  # Progress and the statistics of a run rely on these.


def map_samples(function: MapSample, columns: Values) -> Values:
    """Calls `function` on each row of `columns`, and stacks the results into new columns.

    Raises:
        ConfigError: The results differ in their keys, shapes or types, and cannot be batched.
    """
    count, mapped = len(columns["position"]), Values()
    for row in range(count):
        result = function({name: column[row] for name, column in columns.items()})
        arrays = {name: _as_array(name, value) for name, value in result.items()}
        if row == 0:
            mapped = {name: np.empty((count, *a.shape), a.dtype) for name, a in arrays.items()}
        if mismatched := sorted(arrays.keys() ^ mapped.keys()):
            raise ConfigError(
                f"Only some samples have {mismatched} after their transforms. Give all one."
            )
        for name, array in arrays.items():
            column = mapped[name]
            if (array.shape, array.dtype) != (column.shape[1:], column.dtype):
                raise ConfigError(
                    f"After their transforms, {name} is {column.dtype} {list(column.shape[1:])} in "
                    f"one sample and {array.dtype} {list(array.shape)} in another, so they cannot "
                    "be batched. Give it one type and shape."
                )
            column[row, ...] = array
    return mapped | {name: columns[name] for name in _KEPT_COLUMNS}


def _as_array(name: str, value: Any) -> np.ndarray:
    """Converts a result's value to an array, with dtype object for text."""
    array = np.asarray(value)
    if array.dtype.kind == "O" and not all(isinstance(entry, str) for entry in array.flat):
        raise ConfigError(
            f"After a sample's transforms, {name} is a {type(value).__name__}, which cannot be "
            "batched. Make it an array, a number or text."
        )
    return array.astype(object) if array.dtype.kind == "U" else array
