"""A config joined with its datasets' metadata: which frames and which features make samples."""

from ingest.catalog.bindings import Binding
from ingest.catalog.build import Catalog, DatasetEntry, open_catalog, open_dataset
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
