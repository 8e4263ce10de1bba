"""Opens a mixture: binds its streams to stored features, and selects and weights its frames.

In: a `Config`, and each dataset's metadata through `ingest.datasets`. Out: a `Catalog`, or an error
for whatever cannot work, before any worker starts.

    build             Opens the datasets, using `parallel`. `catalog` has the resulting types.
    resolver          Finds a stream's features in one dataset. `bindings` has the result.
    streams           Gives each stream one shape and type across the mixture.
    dimension_order   Refuses dimensions that are in different orders, by their `dimension_names`.
    poses             Pairs a stream's poses with those of its `delta`.
    selection         Selects frames, with the validation `split` and the rules of `curation`.
    reselect          Selects the frames that earlier settings did, for a run that resumes.
    margins           Counts the frames that `camera_lag` and `whole_windows` leave out.
    probe             Checks that the files are there, and measures their GOPs.
    stream_layout     Records the streams' shapes for serving.
"""

from ingest.catalog.bindings import Binding
from ingest.catalog.build import open_catalog, open_dataset
from ingest.catalog.catalog import Catalog, DatasetEntry
from ingest.catalog.selection import Split
from ingest.catalog.streams import Column, StreamSpec

__all__ = [
    "Binding",
    "Catalog",
    "Column",
    "DatasetEntry",
    "Split",
    "StreamSpec",
    "open_catalog",
    "open_dataset",
]
