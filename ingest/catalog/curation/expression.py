"""A parsed `where` or `frame_weight`. It is cached, so that a cache hit never loads DuckDB."""

import functools
import importlib.metadata
from dataclasses import dataclass

WHERE, WEIGHT = "where", "frame_weight"
FRAMES, EPISODES = "frames", "episodes"
ROW = "ingest row"  # The column that numbers the rows, which a window function may reorder.


@dataclass(frozen=True)
class Expression:
    setting: str
    sql: str  # What is run: the user's text, rewritten for missing values and for a fixed order.
    columns: list[list[str]]  # Each name that may be a column's, split at unquoted dots.
    tables: list[str]  # Those that its subqueries read, in lower case.
    aliases: list[str]  # The names in its subqueries that may stand for `frames`, in lower case.
    has_window: bool
    has_subquery: bool


@functools.cache
def engine_version() -> str:
    """Returns DuckDB's version, on which a function such as `hash` may depend."""
    return importlib.metadata.version("duckdb")
