"""The last step of a block: a function of the user's that makes each sample into another."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ingest.errors import ConfigError
from ingest.samples.numbers.transforms import Values

Sample = dict[str, Any]
MapSample = Callable[[Sample], Mapping[str, Any]]
_KEPT = "position", "dataset_index"  # Progress and the statistics of a run rely on these.


def map_samples(function: MapSample, columns: Values) -> Values:
    """The function's results as columns."""
    count, mapped = len(columns["position"]), Values()
    for row in range(count):
        result = function({name: column[row] for name, column in columns.items()})
        arrays = {name: _as_array(name, value) for name, value in result.items()}
        if row == 0:
            mapped = {name: np.empty((count, *a.shape), a.dtype) for name, a in arrays.items()}
        if odd := sorted(arrays.keys() ^ mapped.keys()):
            raise ConfigError(f"Only some samples have {odd} after their transforms. Give all one.")
        for name, array in arrays.items():
            column = mapped[name]
            if (array.shape, array.dtype) != (column.shape[1:], column.dtype):
                raise ConfigError(
                    f"After their transforms, {name} is {column.dtype} {list(column.shape[1:])} in "
                    f"one sample and {array.dtype} {list(array.shape)} in another, so they cannot "
                    "be batched. Give it one type and shape."
                )
            column[row, ...] = array
    return mapped | {name: columns[name] for name in _KEPT}


def _as_array(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind == "O" and not all(isinstance(entry, str) for entry in array.flat):
        raise ConfigError(
            f"After a sample's transforms, {name} is a {type(value).__name__}, which cannot be "
            "batched. Make it an array, a number or text."
        )
    return array.astype(object) if array.dtype.kind == "U" else array
