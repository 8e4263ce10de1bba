"""What the names in a dataset's expressions stand for, and the table in which they are evaluated.

That table is `frames`. It has only the columns that are named. A name with a dot in it, such as
`labels.success`, becomes a field of a struct, so the query itself joins nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.catalog.bindings import FeatureResolver
from ingest.catalog.curation.expression import EPISODES, FRAMES, ROW, Expression
from ingest.datasets.extras import Extras
from ingest.datasets.features import ID_COLUMNS, Feature
from ingest.datasets.parquet import to_column
from ingest.datasets.source import DatasetSource
from ingest.errors import ConfigError, nearest

TASK = "task"
Path = tuple[str, ...]


@dataclass(frozen=True)
class _Column:
    table: str  # FRAMES, EPISODES or a side table's name.
    name: str


class Scope:
    def __init__(
        self,
        source: DatasetSource,
        names: FeatureResolver,
        extras: Extras,
        expressions: list[Expression],
    ) -> None:
        self._source, self._names, self._extras = source, names, extras
        self.features: dict[str, Feature] = {}  # What has to be read of each episode's rows.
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
        sides = [name for name in self._side_names(bool(used - {FRAMES})) if name.lower() in used]
        tables = {name: self._extras.table(name).contents(self._extras.files) for name in sides}
        return tables | ({EPISODES: self._episodes} if EPISODES in used else {})

    def table_names(self) -> list[str]:
        return [FRAMES, EPISODES, *self._side_names()]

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

    def table(self, values: Mapping[str, NDArray[Any]]) -> pa.Table:
        """`values` has some frames' `features`, standard columns and task."""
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
        """A message of our own if the engine's `reason` is about a name or a table's cell."""
        for path in self._unknown.get(setting, ()):
            if any(f'"{step}"' in reason.lower() for step in map(str.lower, path)):
                name = ".".join(path)
                return (
                    f"{setting} uses the column {name!r}, which it does not have. "
                    f"{nearest(name, self._known())} Text goes in single quotes."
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
            found = self._of_frames(name)
            if not (found and prefers_frames):
                found += self._of_tables(name, only_declared=bool(found))
            if len(found) > 1:
                choices = " or ".join(f"{column.table}.{name}" for column in found)
                raise ConfigError(f"{setting} uses {name!r}, which may be {choices}. Write which.")
            if found:
                self._columns[tuple(step.lower() for step in path[:count])] = found[0]
                return True
        return False

    def _of_frames(self, name: str) -> list[_Column]:
        if name.lower() == TASK:
            return [_Column(FRAMES, TASK)]
        feature = self._names.of_frames(_spelling(name, self._names.known()) or name)
        return [] if feature is None else self._use(name, feature)

    def _use(self, name: str, feature: Feature) -> list[_Column]:
        if feature.kind not in ("number", "string"):
            raise ConfigError(
                f"An expression uses {name!r}, which is neither numbers nor text. Put what it is "
                "to tell in a side table."
            )
        self.features[feature.key] = feature
        return [_Column(FRAMES, feature.key)]

    def _of_tables(self, name: str, only_declared: bool) -> list[_Column]:
        """Tables that the user has not named count only if nothing else has such a column."""
        if name.lower() in (*ID_COLUMNS, "timestamp", TASK):
            return []
        declared = list(self._source.config.tables)
        found = self._matches(name, declared, declared)
        if found or only_declared:
            return found
        others = [EPISODES, *(table for table in self._side_names() if table not in declared)]
        found = self._matches(name, others, []) or self._matches(name, [], others)
        return found or self._undeclared(name)

    def _undeclared(self, name: str) -> list[_Column]:
        """Returns a stored column that meta/info.json lacks. Any other of its name comes first."""
        feature = self._names.inferred(_spelling(name, self._extras.undeclared()) or name)
        return [] if feature is None else self._use(name, feature)

    def _matches(self, name: str, as_prefix: list[str], as_owner: list[str]) -> list[_Column]:
        for table in as_prefix:
            prefix = f"{table.lower()}."
            if name.lower().startswith(prefix) and (
                column := _spelling(name[len(prefix) :], self._columns_of(table))
            ):
                return [_Column(table, column)]
        spellings = {table: _spelling(name, self._columns_of(table)) for table in as_owner}
        return [_Column(table, column) for table, column in spellings.items() if column]

    def _side_names(self, are_wanted: bool = True) -> list[str]:
        names = self._extras.table_names() if are_wanted else []
        return [name for name in names if name.lower() not in (FRAMES, EPISODES)]

    def _columns_of(self, table: str) -> list[str]:
        return self._episodes.column_names if table == EPISODES else self._extras.columns_of(table)

    def _known(self) -> list[str]:
        tables = [EPISODES, *self._side_names()]
        columns = [(table, name) for table in tables for name in self._columns_of(table)]
        plain = [name for _, name in columns if "/" not in name]
        dotted = [f"{table}.{name}" for table, name in columns if "/" not in name]
        return list({TASK, *self._names.known(), *self._extras.names(), *plain, *dotted})

    @cached_property
    def _episodes(self) -> pa.Table:
        """One row for each of the source's episodes, in their order."""
        facts = self._source.episode_facts()
        _, firsts = np.unique(facts["episode_index"].to_numpy(), return_index=True)
        return facts.take(firsts)

    def _values(self, column: _Column, values: Mapping[str, NDArray[Any]]) -> pa.Array:
        if column.table == FRAMES:
            return to_column(values[column.name])
        if column.table == EPISODES:
            slots = np.searchsorted(self._source.episodes.index, values["episode_index"])
            return self._episodes[column.name].take(slots).combine_chunks()
        table = self._extras.table(column.table)
        return table.join(self._extras.files, column.name, values).combine_chunks()


def _spelling(name: str, known: Iterable[str]) -> str | None:
    """SQL does not tell capitals from small letters."""
    alike = [other for other in known if other.lower() == name.lower()]
    return name if name in alike else next(iter(alike), None)


def _struct(node: Any) -> pa.Array:
    if not isinstance(node, dict):
        return node
    return pa.StructArray.from_arrays([_struct(child) for child in node.values()], list(node))
