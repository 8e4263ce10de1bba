"""Exact quantiles of a prepared dataset's numbers, from two passes over its data files."""

from collections.abc import Mapping

from ingest.arrays import Ints
from ingest.datasets.parquet import ParquetFile, to_array
from ingest.jobs.prepare.layout import Layout
from ingest.jobs.write.meta import file_name
from ingest.jobs.write.statistics import LEVELS, Statistics, as_vectors
from ingest.statistics.quantiles import Counts, Search
from ingest.storage.files import File


def exact_quantiles(layout: Layout) -> Statistics:
    """Of the features that hold numbers. One data file is in memory at a time."""
    widths = {key: (feature.shape or (1,))[-1] for key, feature in layout.numbers.items()}
    searches = {
        key: Search(counts, widths[key], LEVELS) for key, counts in _count(layout, None).items()
    }
    fine = _count(layout, {key: search.bins for key, search in searches.items()})
    return {
        key: {level: values.tolist() for level, values in search.finish(fine[key]).items()}
        for key, search in searches.items()
    }


def _count(layout: Layout, bins: Mapping[str, Ints] | None) -> dict[str, Counts]:
    totals: dict[str, Counts] = {}
    for number in range(len(layout.parts)) if layout.numbers else ():
        table = ParquetFile(File(layout.out, file_name("v3.0", number))).read(list(layout.numbers))
        for key, feature in layout.numbers.items():
            counts = Counts.of(
                as_vectors(to_array(table[key], feature)), bins[key] if bins else None
            )
            totals[key] = totals[key] + counts if key in totals else counts
    return totals
