"""Measures the numbers that a prepared dataset's data files hold, for its metadata."""

from collections.abc import Mapping

from ingest.arrays import Ints
from ingest.datasets.parquet import ParquetFile, to_stored_array
from ingest.jobs.prepare.layout import Layout
from ingest.jobs.write.meta import file_name
from ingest.jobs.write.statistics import LEVELS, Statistics, as_vectors
from ingest.statistics.quantiles import Histogram, QuantileSearch
from ingest.storage.files import File


def measure_numbers(layout: Layout) -> tuple[Statistics, dict[str, str]]:
    """Returns each feature's exact quantiles, and its dtype where that is wider than planned.

    A source may declare float32 and store float64, so only the written files show the dtype. It
    takes two passes, with one data file in memory at a time.
    """
    widths = {key: (feature.shape or (1,))[-1] for key, feature in layout.numbers.items()}
    coarse, dtypes = _count(layout, None)
    searches = {key: QuantileSearch(counts, widths[key], LEVELS) for key, counts in coarse.items()}
    fine, _ = _count(layout, {key: search.bins for key, search in searches.items()})
    quantiles = {
        key: {level: values.tolist() for level, values in search.finish(fine[key]).items()}
        for key, search in searches.items()
    }
    return quantiles, dtypes


def _count(
    layout: Layout, bins: Mapping[str, Ints] | None
) -> tuple[dict[str, Histogram], dict[str, str]]:
    totals: dict[str, Histogram] = {}
    dtypes = {}
    for number in range(len(layout.parts)) if layout.numbers else ():
        table = ParquetFile(File(layout.out, file_name("v3.0", number))).read(list(layout.numbers))
        for key, feature in layout.numbers.items():
            values = to_stored_array(table[key], feature)
            if values.dtype != feature.dtype:
                dtypes[key] = values.dtype.name
            counts = Histogram.of(as_vectors(values), bins[key] if bins else None)
            totals[key] = totals[key] + counts if key in totals else counts
    return totals, dtypes
