"""Evaluates a dataset's `where` and `frame_weight` on its frames."""

from collections.abc import Mapping
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.catalog.bindings import Names
from ingest.catalog.curation import engine
from ingest.catalog.curation.engine import Expression
from ingest.catalog.curation.scope import FRAMES, ROW, TASK, Scope
from ingest.errors import ConfigError
from ingest.formats.info import ID_COLUMNS
from ingest.sources.extras import Extras
from ingest.sources.source import DatasetSource

WHERE, WEIGHT = "where", "frame_weight"
Columns = dict[str, NDArray[Any]]


class Evaluator:
    """Refuses a faulty expression as it is built, before any row has been read."""

    def __init__(
        self, source: DatasetSource, names: Names, extras: Extras, texts: Mapping[str, str]
    ) -> None:
        self._engine = engine.connect()
        self._expressions = {k: Expression.parse(self._engine, k, v) for k, v in texts.items()}
        self.scope = Scope(source, names, extras, list(self._expressions.values()))
        self.tables = self.scope.whole_tables()
        for name, table in self.tables.items():
            self._engine.register(name, table)
        no_rows = {
            key: np.zeros((0, *feature.shape), object if feature.dtype == "str" else feature.dtype)
            for key, feature in self.scope.features.items()
        }
        no_rows |= {key: np.zeros(0, np.int64) for key in ID_COLUMNS}
        no_rows |= {"timestamp": np.zeros(0, np.float32), TASK: np.zeros(0, object)}
        self._engine.register(FRAMES, self.scope.table(no_rows))
        for expression in self._expressions.values():
            self._check_type(expression)

    def close(self) -> None:
        self._engine.close()

    def evaluate(self, frames: pa.Table) -> Columns:
        """By setting, each frame's result. A weight that is NULL is NaN."""
        frames = frames.set_column(0, ROW, pa.array(np.arange(frames.num_rows)))
        self._engine.register(FRAMES, frames)
        found, where = {}, self._expressions.get(WHERE)
        matches = f"coalesce({where.sql}::BOOLEAN, false)" if where else "true"
        if where:
            found[WHERE] = self._each_row(where, matches, frames.num_rows)
        if weight := self._expressions.get(WEIGHT):
            # A frame that is filtered out need have no weight, and may not even allow one.
            sql = f"coalesce(CASE WHEN {matches} THEN {weight.sql}::DOUBLE END, 'NaN'::DOUBLE)"
            found[WEIGHT] = self._each_row(weight, sql, frames.num_rows)
        return found

    def _each_row(self, expression: Expression, sql: str, count: int) -> NDArray[Any]:
        result = self._run(expression, sql)
        rows, values = (column.to_numpy() for column in result.columns)
        if not np.array_equal(np.bincount(rows, minlength=count), np.ones(count)):
            raise ConfigError(f"{expression.setting} has to give one value for each frame.")
        in_order = np.empty_like(values)
        in_order[rows] = values
        return in_order

    def _check_type(self, expression: Expression) -> None:
        kind, types = self._run(expression, expression.sql).schema.types[1], pa.types
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
        if not (is_number or types.is_boolean(kind) or types.is_null(kind)):
            wanted = "true or false" if expression.setting == WHERE else "a number"
            raise ConfigError(
                f"{expression.setting} gives {kind}, and has to give {wanted} for each frame. "
                "Compare or convert it. Lists count from 1."
            )

    def _run(self, expression: Expression, sql: str) -> pa.Table:
        try:
            return self._engine.sql(f'SELECT "{ROW}", {sql} FROM {FRAMES}').to_arrow_table()
        except duckdb.Error as error:
            setting, reason = expression.setting, engine.reason_of(error)
            if isinstance(error, duckdb.PermissionException):
                reason = "it may read no file or URL. Give that in tables"
            elif ROW in reason:
                reason = "it has an aggregate. Add OVER (), or OVER (PARTITION BY episode_index)"
            raise ConfigError(
                self.scope.explain(setting, reason) or f"{setting} cannot be evaluated: {reason}."
            ) from None
