"""Scores how far each sample's numbers are from those of the other samples of its step."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ingest.arrays import Ints
from ingest.samples.numbers.transforms import Values

STANDS_OUT = 4.0  # From this score on, a sample is pointed out.
_MIN_SAMPLES = 4  # Fewer have no usual value.
_REFERENCE_SAMPLES = 2048  # The medians of a larger step come from so many.


@dataclass(frozen=True)
class Outlier:
    """A sample's value that is furthest from its dimension's median in the step."""

    score: float  # That distance, divided by the median sample's.
    stream: str
    dimension: int
    value: float

    def __str__(self) -> str:
        far = f", {self.score:,.0f} times as far out as usual" if np.isfinite(self.value) else ""
        return f"{self.stream}[{self.dimension}] reaches {self.value:.4g}{far}"


def number_columns(columns: Values) -> list[str]:
    """Returns the columns of floats that are neither pictures nor clocks."""
    return [
        name
        for name, column in columns.items()
        if column.dtype.kind == "f" and column.size and name != "timestamp"
        if not is_picture(column)
    ]


def is_picture(column: np.ndarray) -> bool:
    """Returns whether a column has the shape [samples, ..., 1 or 3, height, width]."""
    shape = column.shape
    return len(shape) >= 4 and shape[-3] in (1, 3) and min(shape[-2:]) > 4


def is_data(columns: Values, name: str) -> np.ndarray:
    """Returns [samples, width]: which of a stream's dimensions are neither padding nor absent."""
    column = columns[name]
    real = np.ones((len(column), column.shape[-1] if column.ndim > 1 else 1), bool)
    for key, shape in (f"{name}_dim_mask", real.shape), (f"{name}_mask", real.shape[:1]):
        if (mask := columns.get(key)) is not None and mask.shape == shape:
            real &= mask.reshape(len(real), -1).astype(bool)
    return real


def find_outliers(
    batches: Sequence[Values], datasets: Ints, normalised: Collection[str]
) -> list[list[Outlier | None]]:
    """Returns each sample's `Outlier`, by batch. It is None where no numbers can be compared.

    `datasets` has each sample's. Robots have their own units, so only the `normalised` streams are
    compared across datasets.
    """
    sizes = [len(next(iter(batch.values()))) for batch in batches]
    found: list[Outlier | None] = [None] * sum(sizes)
    by_dataset = [np.flatnonzero(datasets == number) for number in np.unique(datasets)]
    for name in number_columns(batches[0]):
        if any(name not in b or b[name].shape[1:] != batches[0][name].shape[1:] for b in batches):
            continue
        real = np.concatenate([is_data(batch, name) for batch in batches])
        values = np.concatenate([batch[name] for batch in batches])
        values = values.reshape(len(real), -1, real.shape[1])
        for rows in [np.arange(len(real))] if name in normalised else by_dataset:
            outliers = _outliers_of(name, values[rows], real[rows, None])
            for row, outlier in zip(rows.tolist(), outliers, strict=True):
                if outlier and outlier.score > getattr(found[row], "score", 0):
                    found[row] = outlier
    ends = np.cumsum(sizes).tolist()
    return [found[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _outliers_of(name: str, values: np.ndarray, real: np.ndarray) -> list[Outlier | None]:
    """Takes [samples, steps, width] values, and [samples, 1, width] flags of the real ones."""
    some = slice(None, None, -(-len(values) // _REFERENCE_SAMPLES))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A dimension may be padding throughout.
        centre = np.nanmedian(np.where(real[some], values[some], np.nan), axis=(0, 1))
        distances = np.where(real, np.abs(values - np.nan_to_num(centre)), 0)
    flat = np.where(np.isnan(distances), np.inf, distances).reshape(len(values), -1)
    at, furthest = flat.argmax(axis=1), flat.max(axis=1)
    finite = furthest[real.any(axis=(1, 2)) & np.isfinite(furthest)]
    # A stream that is constant in most samples, such as a reward, has no usual distance.
    usual = (float(np.median(finite)) if len(finite) >= _MIN_SAMPLES else 0) or np.inf
    extremes = values.reshape(len(values), -1)[np.arange(len(values)), at].tolist()
    return [
        Outlier(far / usual if far < np.inf else far, name, index % values.shape[2], value)
        if far
        else None
        for far, index, value in zip(furthest.tolist(), at.tolist(), extremes, strict=True)
    ]
