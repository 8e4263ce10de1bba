"""Joins side tables, which add columns to a dataset's episodes or to its frames."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.config import limits
from ingest.config.tables import TableConfig
from ingest.datasets.episodes import EpisodeTable
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.parquet import nesting_levels, to_array, to_stored_array
from ingest.datasets.tables.table_files import parse_table, text_column_warning
from ingest.errors import ConfigError, abridged, did_you_mean
from ingest.storage.files import Store, changed_in_use

Columns = Mapping[str, NDArray[Any]]
# The table is sorted by this column: the episode in its high half, and the frame in its low half.
_KEY = "\0key"
_TICKS_PER_S, _SLACK_TICKS = 10_000, 5  # For a table that names its frames by their timestamps.


@dataclass(frozen=True)
class _Loaded:
    table: pa.Table
    keys: Ints
    nbytes: int


@dataclass(frozen=True)
class SideTable:
    """A reference to a table, which pickles. Each node parses the file once, and maps that copy."""

    name: str
    store: Store
    config: TableConfig  # Its path is a name in `store`.
    digest: str  # Of the file, and of the settings by which it is read.
    is_score: bool = False  # LeRobot's scores repeat each frame's `index`, which shows stale ones.

    @classmethod
    def open(
        cls, files: FileCache, name: str, store: Store, config: TableConfig, is_score: bool = False
    ) -> "SideTable":
        """Reads and validates the table, and caches it on this node."""
        content = store.read(config.path, limits.TABLE_BYTES)
        table = cls(name, store, config, _digest(content, config), is_score)
        table._load(files, content)
        return table

    @property
    def label(self) -> str:
        return self.store.label(self.config.path)

    def contents(self, files: FileCache) -> pa.Table:
        """Returns the table, sorted by episode and frame."""
        return self._load(files).table.drop_columns(_KEY)

    def join(self, files: FileCache, column: str, frames: Columns) -> pa.ChunkedArray:
        """Returns a column's value for each frame, or null. `frames` has the standard columns."""
        loaded = self._load(files)
        by = self._frame_column(loaded.table)
        wanted = _keys(frames["episode_index"], frames[by] if by else None, by)
        slack = _SLACK_TICKS if by == "timestamp" else 0
        rows = np.minimum(np.searchsorted(loaded.keys, wanted - slack), len(loaded.keys) - 1)
        is_found = np.abs(loaded.keys[rows] - wanted) <= slack
        if self.is_score and "index" in loaded.table.schema.names:
            stored = loaded.table["index"].take(rows[is_found]).to_numpy()
            if (stored != frames["index"][is_found]).any():
                raise ConfigError(
                    f"{self.label} was made for other episodes than the dataset has now, as its "
                    "column `index` shows. Score the dataset again."
                )
        return loaded.table[column].take(pa.array(rows, mask=~is_found))

    def warnings(self, files: FileCache, episodes: EpisodeTable, episode_slots: Ints) -> list[str]:
        """Returns warnings of rows that are missing for these episodes, or that match none."""
        loaded, found = self._load(files), []
        is_selected = np.isin(np.arange(len(episodes.index)), episode_slots)
        starts = np.searchsorted(loaded.keys, episodes.index << 32)
        counts = np.searchsorted(loaded.keys, (episodes.index + 1) << 32) - starts
        wanted = episodes.length if self._frame_column(loaded.table) else episodes.length > 0
        subject = f"the side table {self.name!r} ({self.label})"
        if len(incomplete := episodes.index[is_selected & (counts < wanted)]):
            found.append(
                f"{subject} has missing rows for {len(incomplete):,} of the episodes: "
                f"{abridged(incomplete, 10)}. Its columns are NULL there."
            )
        if len(longer := episodes.index[is_selected & (counts > wanted)]):
            listed = abridged(longer, 10)
            found.append(f"{subject} has more rows than frames for the episodes {listed}.")
        if counts.sum() < len(loaded.keys):
            listed = abridged(np.setdiff1d(loaded.keys >> 32, episodes.index), 10)
            found.append(f"{subject} has rows for episodes that the dataset lacks: {listed}.")
        return found + self.text_column_warnings(files)

    def text_column_warnings(self, files: FileCache) -> list[str]:
        """Returns a warning for each column of a CSV that looks like numbers but is text."""
        if self.label.lower().endswith((".parquet", ".json")):
            return []
        table = self.contents(files)
        found = (text_column_warning(name, table[name], self.label) for name in table.column_names)
        return list(filter(None, found))

    def feature(self, files: FileCache, column: str) -> "SideFeature":
        """Describes a column as a feature, with the shape and dtype of its values."""
        *lists, values = nesting_levels(self._load(files).table[column])
        shape = [int(pc.max(pc.list_value_length(level)).as_py() or 0) for level in lists]
        types, key = pa.types, f"{self.name}.{column}"
        dims, declared = () if shape == [1] else tuple(shape), {"dtype": str(values.type)}
        if (types.is_string(values.type) or types.is_large_string(values.type)) and not shape:
            return SideFeature(key, "string", (), "str", declared, table=self, column=column)
        tests = {"float32": types.is_floating, "int64": types.is_integer, "bool": types.is_boolean}
        for dtype, is_of_type in tests.items():
            if is_of_type(values.type) and all(dims):
                return SideFeature(key, "number", dims, dtype, declared, table=self, column=column)
        return SideFeature(key, "unsupported", dims, str(values.type), declared)

    def _frame_column(self, table: pa.Table) -> str | None:
        """Returns the column that identifies a row's frame, or None in a table of episodes."""
        if self.label.lower().endswith(".json"):
            return "timestamp"
        return "frame_index" if "frame_index" in table.schema.names else None

    def _load(self, files: FileCache, content: bytes | None = None) -> _Loaded:
        def parse() -> pa.Table:
            stored = content or self.store.read(self.config.path, limits.TABLE_BYTES)
            if _digest(stored, self.config) != self.digest:
                raise ConfigError(str(changed_in_use(self.label)))
            return self._sorted(parse_table(stored, self.label, self.config))

        def load() -> _Loaded:
            table, nbytes = files.cached_table(f"side table 3|{self.digest}", parse)
            return _Loaded(table, table[_KEY].to_numpy(), nbytes)

        return files.memory.get(("side table", self.digest), load)

    def _sorted(self, table: pa.Table) -> pa.Table:
        """Validates the key columns, and returns the table sorted by its new column `_KEY`."""
        names = table.column_names
        if "episode_index" not in names or not table.num_rows:
            lacks = "has no column episode_index" if table.num_rows else "has no rows"
            raise ConfigError(
                f"The side table {self.label} {lacks}. It needs a header with episode_index, and "
                f"with frame_index for a row per frame. {did_you_mean('episode_index', names)}"
            )
        by = self._frame_column(table)
        keys = _keys(self._numbers(table, "episode_index"), by and self._numbers(table, by), by)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        if len(repeated := order[1:][keys[1:] == keys[:-1]]):
            first = table.slice(repeated[0], 1).to_pylist()[0]
            frame = f" and {by} {first[by]}" if by else ""
            raise ConfigError(
                f"The side table {self.label} has doubled keys in {len(repeated):,} of its rows, "
                f"first episode_index {first['episode_index']}{frame}. Keep one row for each"
                + ("." if by else ", or add frame_index if the rows are for frames.")
            )
        return table.take(order).append_column(_KEY, pa.array(keys)).combine_chunks()

    def _numbers(self, table: pa.Table, name: str) -> NDArray[np.float64]:
        """Returns a key column, or raises if a value is no valid index or timestamp."""
        try:
            numbers: NDArray[np.float64] = table[name].cast(pa.float64()).to_numpy()
        except pa.ArrowException as error:
            raise ConfigError(
                f"The side table {self.label} has an {name} that is no number ({error}). "
                "Correct it."
            ) from None
        is_valid = (numbers >= 0) & (numbers < 2**31) & ((numbers % 1 == 0) | (name == "timestamp"))
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise ConfigError(
                f"Row {row + 1} of the side table {self.label} has the {name} "
                f"{table[name][row].as_py()}. Give every row a whole number from 0 up."
            )
        return numbers


@dataclass(frozen=True)
class SideFeature(Feature):
    """A side table's column, as the source of a stream."""

    table: SideTable | None = None
    column: str = ""

    def values(self, files: FileCache, frames: Columns) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns each frame's value, zero where it has none, and the mask of those frames."""
        assert self.table is not None
        column = self.table.join(files, self.column, frames)
        is_absent = column.is_null().to_numpy()
        if self.kind == "string":  # An empty cell is an empty text.
            return to_array(column.cast(pa.string()).fill_null(""), self), np.zeros_like(is_absent)
        if is_absent.all():
            return np.zeros((len(column), *self.shape), self.dtype), is_absent
        present = to_stored_array(column.drop_null(), self)
        values = np.zeros((len(column), *self.shape), present.dtype)
        values[~is_absent] = present
        return values, is_absent


def _digest(content: bytes, config: TableConfig) -> str:
    """Hashes a file and any settings. Prepared datasets have recorded digests of content alone."""
    settings = repr(config.csv_options).encode() if config.csv_options else b""
    return xxhash.xxh3_128_hexdigest(content + settings)


def _keys(episode: NDArray[Any], frame: Any, by: str | None) -> Ints:
    """Packs each episode and frame into one integer. `by` names the frame's column."""
    keys = episode.astype(np.int64) << 32
    if by is None:
        return keys
    ticks = np.rint(frame.astype(np.float64) * _TICKS_PER_S) if by == "timestamp" else frame
    return keys + np.nan_to_num(ticks).astype(np.int64)
