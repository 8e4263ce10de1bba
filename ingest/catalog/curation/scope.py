"""Resolves the names in a dataset's expressions, and builds the table that they are evaluated on.

That table is `frames`. It has only the columns that are named. A name with a dot in it, such as
`labels.success`, becomes a field of a struct, so the query itself joins nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.catalog.curation.expression import EPISODES, FRAMES, ROW, Expression
from ingest.catalog.resolver import FeatureResolver
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.parquet import to_column
from ingest.datasets.source import DatasetSource
from ingest.errors import ConfigError, did_you_mean

TASK = "task"
Path = tuple[str, ...]
Columns = dict[str, NDArray[Any]]  # By name, with one entry for each frame.


def stale_key(key: str) -> str:
    """Returns the name in `Columns` of the flags of the rows in which a feature is NULL."""
    return f"ingest stale {key}"


@dataclass(frozen=True)
class _Column:
    table: str  # FRAMES, EPISODES or a side table's name.
    name: str


class Scope:
    """The columns and tables that a dataset's expressions use."""

    def __init__(
        self, source: DatasetSource, resolver: FeatureResolver, expressions: list[Expression]
    ) -> None:
        self._source, self._resolver, self._extras = source, resolver, resolver.extras
        self.features: dict[str, Feature] = {}  # The features that have to be read, by key.
        self._columns: dict[Path, _Column] = {}
        self._unknown: dict[str, list[Path]] = {}  # By setting. A lambda's parameter is here too.
        self._subqueried = {name for expression in expressions for name in expression.tables}
        for expression in expressions:
            for path in map(tuple, expression.columns):
                if not self._resolve(path, expression):
                    self._unknown.setdefault(expression.setting, []).append(path)
        if FRAMES in self._subqueried:  # A NATURAL JOIN uses the keys without naming them.
            self._columns |= {(key,): _Column(FRAMES, key) for key in ID_COLUMNS[:2]}
        self.needs_all_rows = FRAMES in self._subqueried or any(e.has_window for e in expressions)

    @property
    def uses_tasks(self) -> bool:
        return _Column(FRAMES, TASK) in self._columns.values()

    @cached_property
    def whole_tables(self) -> dict[str, pa.Table]:
        """The other tables that the expressions use in any way, by name."""
        used = {column.table.lower() for column in self._columns.values()} | self._subqueried
        names = self._side_table_names() if used - {FRAMES} else []  # Listing them reads storage.
        sides = [name for name in names if name.lower() in used]
        tables = {name: self._extras.table(name).contents(self._extras.files) for name in sides}
        return tables | ({EPISODES: self._episodes} if EPISODES in used else {})

    def table_names(self) -> list[str]:
        return [FRAMES, EPISODES, *self._side_table_names()]

    def unknown_names(self, setting: str) -> set[str]:
        """Returns the names in an expression that are no column's, in lower case."""
        return {".".join(path).lower() for path in self._unknown.get(setting, ())}

    def empty_table(self) -> pa.Table:
        """Returns `frames` without rows, for checking an expression's types."""
        values = {
            key: np.zeros((0, *feature.shape), object if feature.dtype == "str" else feature.dtype)
            for key, feature in self.features.items()
        }
        values |= {key: np.zeros(0, np.int64) for key in ID_COLUMNS}
        values |= {"timestamp": np.zeros(0, np.float32), TASK: np.zeros(0, object)}
        return self.table(values)

    def table(self, values: Columns) -> pa.Table:
        """Builds `frames` from some frames' `features`, standard columns and tasks."""
        tree: dict[str, Any] = {}
        for path, column in sorted(self._columns.items(), key=lambda item: len(item[0])):
            branch = tree
            for step in path[:-1]:
                branch = branch.setdefault(step, {})
                if not isinstance(branch, dict):
                    raise ConfigError(
                        f"An expression uses {step} both as a column and as the start of "
                        f"{'.'.join(path)}. Put the longer name in double quotes."
                    )
            branch[path[-1]] = self._values(column, values)
        count = len(values["episode_index"])
        return pa.table({ROW: np.arange(count)} | {k: _struct(v) for k, v in tree.items()})

    def explain(self, setting: str, reason: str) -> str | None:
        """Returns a clearer message if DuckDB's `reason` is about a name or a table's cell."""
        for path in self._unknown.get(setting, ()):
            if any(f'"{step}"' in reason.lower() for step in map(str.lower, path)):
                name = ".".join(path)
                return (
                    f"{setting} uses the column {name!r}, which it does not have. "
                    f"{did_you_mean(name, self._all_column_names())} Text goes in single quotes."
                )
        for table in self._extras.opened.values() if "VARCHAR" in reason else ():
            for sentence in table.text_column_warnings(self._extras.files):
                return f"{setting} cannot be evaluated: {reason}. Note that {sentence}"
        return None

    def _resolve(self, given: Path, expression: Expression) -> bool:
        setting, table = expression.setting, given[0].lower()
        is_qualified = len(given) > 1 and table in (FRAMES, *expression.aliases)
        if is_qualified and self._add(given[1:], setting, prefers_frames=True):
            return True
        return self._add(given, setting, prefers_frames=False)

    def _add(self, path: Path, setting: str, prefers_frames: bool) -> bool:
        """Adds the column that `path` starts with to `frames`. Returns False if there is none."""
        for count in range(len(path), 0, -1):  # What follows the name may be a field of its value.
            name = ".".join(path[:count])
            found = self._find_in_frames(name)
            if not (found and prefers_frames):
                found += self._find_in_tables(name, only_declared=bool(found))
            if len(found) > 1:
                choices = " or ".join(f"{column.table}.{name}" for column in found)
                raise ConfigError(f"{setting} uses {name!r}, which may be {choices}. Write which.")
            if found:
                self._columns[tuple(step.lower() for step in path[:count])] = found[0]
                return True
        return False

    def _find_in_frames(self, name: str) -> list[_Column]:
        if name.lower() == TASK:
            return [_Column(FRAMES, TASK)]
        spelling = _match_ignoring_case(name, self._resolver.names()) or name
        return self._use_feature(name, self._resolver.frame_column(spelling))

    def _use_feature(self, name: str, feature: Feature | None) -> list[_Column]:
        """Adds a feature to those that are read, and returns its column if there is one."""
        if feature is None:
            return []
        if feature.kind not in ("number", "string"):
            raise ConfigError(
                f"An expression uses {name!r}, which is neither numbers nor text. Put what it is "
                "to tell in a side table."
            )
        self.features[feature.key] = feature
        return [_Column(FRAMES, feature.key)]

    def _find_in_tables(self, name: str, only_declared: bool) -> list[_Column]:
        """Finds a column in the tables. Those that the config lists take precedence."""
        if name.lower() in (*ID_COLUMNS, "timestamp", TASK):
            return []
        declared = list(self._source.config.tables)
        found = self._matches(name, declared, declared)
        if found or only_declared:
            return found
        others = [EPISODES, *(table for table in self._side_table_names() if table not in declared)]
        if found := self._matches(name, others, []) or self._matches(name, [], others):
            return found
        # The last resort is a stored column that the metadata does not declare.
        spelling = _match_ignoring_case(name, self._extras.undeclared()) or name
        return self._use_feature(name, self._resolver.inferred(spelling))

    def _matches(self, name: str, qualified: list[str], unqualified: list[str]) -> list[_Column]:
        """Finds `name` as table.column in the `qualified` tables, or as a column of the others."""
        for table in qualified:
            prefix = f"{table.lower()}."
            if name.lower().startswith(prefix) and (
                column := _match_ignoring_case(name[len(prefix) :], self._columns_of(table))
            ):
                return [_Column(table, column)]
        spellings = {
            table: _match_ignoring_case(name, self._columns_of(table)) for table in unqualified
        }
        return [_Column(table, column) for table, column in spellings.items() if column]

    def _side_table_names(self) -> list[str]:
        return [n for n in self._extras.table_names() if n.lower() not in (FRAMES, EPISODES)]

    def _columns_of(self, table: str) -> list[str]:
        return self._episodes.column_names if table == EPISODES else self._extras.columns_of(table)

    def _all_column_names(self) -> list[str]:
        tables = [EPISODES, *self._side_table_names()]
        columns = [(table, name) for table in tables for name in self._columns_of(table)]
        plain = [name for _, name in columns if "/" not in name]
        dotted = [f"{table}.{name}" for table, name in columns if "/" not in name]
        return list({TASK, *self._resolver.names(), *self._extras.names(), *plain, *dotted})

    @cached_property
    def _episodes(self) -> pa.Table:
        """One row for each of the source's episodes, in their order."""
        facts = self._source.episode_facts()
        _, firsts = np.unique(facts["episode_index"].to_numpy(), return_index=True)
        return facts.take(firsts)

    def _values(self, column: _Column, values: Columns) -> pa.Array:
        if column.table == FRAMES:
            stored, is_stale = to_column(values[column.name]), values.get(stale_key(column.name))
            if is_stale is None or not is_stale.any():
                return stored
            return stored.take(pa.array(np.arange(len(stored)), mask=is_stale))
        if column.table == EPISODES:
            slots = np.searchsorted(self._source.episodes.index, values["episode_index"])
            return self._episodes[column.name].take(slots).combine_chunks()
        table = self._extras.table(column.table)
        return table.join(self._extras.files, column.name, values).combine_chunks()


def _match_ignoring_case(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that equals `name` in SQL, preferring an exact match."""
    matches = [other for other in known if other.lower() == name.lower()]
    return name if name in matches else next(iter(matches), None)


def _struct(node: Any) -> pa.Array:
    if not isinstance(node, dict):
        return node
    return pa.StructArray.from_arrays([_struct(child) for child in node.values()], list(node))
