"""Evaluates a dataset's `where` and `frame_weight` on its frames."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ingest.catalog.curation import determinism, engine, missing
from ingest.catalog.curation.expression import FRAMES, ROW, WEIGHT, WHERE, Expression
from ingest.catalog.curation.scope import Columns, Scope
from ingest.catalog.parallel import raise_if_cancelled
from ingest.errors import ConfigError, did_you_mean

_POLL_S = 0.05


class Evaluator:
    """Runs queries in a background thread, so the caller can keep reading or be interrupted."""

    def __init__(self, scope: Scope, expressions: Sequence[Expression]) -> None:
        self._scope, self._expressions = scope, {e.setting: e for e in expressions}
        combines_rows = any(e.has_window or e.has_subquery for e in expressions)
        self._engine = engine.connect(is_single_threaded=combines_rows)
        self._engine.execute(missing.MACROS)
        self._set_strict_case(True)
        self._thread = ThreadPoolExecutor(1)
        self._queries: list[Future[Any]] = []

    def close(self) -> None:
        """Stops the query that is running, if any."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        while running := [query for query in self._queries if not query.done()]:
            self._engine.interrupt()  # An interrupt between two queries is lost, so repeat it.
            wait(running, _POLL_S)
        self._engine.close()

    def check(self) -> None:
        """Refuses a faulty expression before any row has been read. Call it first."""
        tables = self._scope.whole_tables
        for setting, expression in self._expressions.items():
            for name in set(expression.tables) - {FRAMES, *map(str.lower, tables)}:
                error = determinism.external_read_error(setting, repr(name))
                raise ConfigError(f"{error} {did_you_mean(name, self._scope.table_names())}")
            for name in determinism.CLOCK_NAMES & self._scope.unknown_names(setting):
                raise determinism.nondeterminism_error(setting, f"uses {name}")
        for name, table in tables.items():
            self._engine.register(name, table)
        self._engine.register(FRAMES, self._scope.empty_table())
        self._queries.append(self._thread.submit(self._check_types))
        self._wait()
        self._queries.clear()

    def submit(self, frames: pa.Table) -> None:
        """Queues frames. It blocks until the last ones are done, so at most two tables are held."""
        self._wait()
        self._queries.append(self._thread.submit(self._evaluate, frames))

    def results(self) -> list[Columns]:
        """Returns each submitted table's results by setting. A missing weight is NaN."""
        self._wait()
        return [query.result() for query in self._queries]

    def _wait(self) -> None:
        for query in self._queries[-1:]:
            while wait([query], _POLL_S).not_done:
                raise_if_cancelled()
            query.result()

    def _evaluate(self, frames: pa.Table) -> Columns:
        frames = frames.set_column(0, ROW, pa.array(np.arange(frames.num_rows)))
        self._engine.register(FRAMES, frames)
        found, where = {}, self._expressions.get(WHERE)
        matches = f"coalesce({where.sql}::BOOLEAN, false)" if where else "true"
        if where:
            found[WHERE] = self._run_per_row(where, matches, frames.num_rows)
            if missing.STRICT_CASE in where.sql:
                self._refuse_ambiguous_else(where, matches, found[WHERE])
        if weight := self._expressions.get(WEIGHT):
            # A frame that is filtered out need have no weight, and may not even allow one.
            sql = f"coalesce(CASE WHEN {matches} THEN {weight.sql}::DOUBLE END, 'NaN'::DOUBLE)"
            found[WEIGHT] = self._run_per_row(weight, sql, frames.num_rows)
        return found

    def _refuse_ambiguous_else(self, where: Expression, sql: str, kept: NDArray[np.bool_]) -> None:
        """Raises if ELSE would keep a frame only because a value is missing."""
        self._set_strict_case(False)
        if (self._run_per_row(where, sql, len(kept)) & ~kept).any():
            raise ConfigError(
                "where would keep some frames only because a null or NaN skips a branch of CASE or "
                "if. Say what they get, as with CASE WHEN score IS NULL THEN false WHEN …"
            )
        self._set_strict_case(True)

    def _set_strict_case(self, is_strict: bool) -> None:
        self._engine.execute(f"CREATE OR REPLACE TEMP MACRO {missing.STRICT_CASE} AS {is_strict}")

    def _run_per_row(self, expression: Expression, sql: str, count: int) -> NDArray[Any]:
        """Runs `sql`, and returns its one value for each frame, in the frames' order."""
        result = self._run(expression, sql)
        rows, values = (column.to_numpy() for column in result.columns)
        if not np.array_equal(np.bincount(rows, minlength=count), np.ones(count)):
            raise ConfigError(f"{expression.setting} has to give one value for each frame.")
        in_order = np.empty_like(values)
        in_order[rows] = values
        return in_order

    def _check_types(self) -> None:
        """Raises unless each expression gives a number or a boolean."""
        for expression in self._expressions.values():
            kind, types = self._run(expression, expression.sql).schema.types[1], pa.types
            is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
            if not (is_number or types.is_boolean(kind) or types.is_null(kind)):
                wanted = "true or false" if expression.setting == WHERE else "a number"
                explanation = None
                if types.is_string(kind):  # The cause may be a stray word in a CSV's column.
                    explanation = self._scope.explain(expression.setting, "it gives VARCHAR")
                raise ConfigError(
                    explanation
                    or f"{expression.setting} gives {kind}, and has to give {wanted} for each "
                    "frame. Compare or convert it. Lists count from 1."
                )

    def _run(self, expression: Expression, sql: str) -> pa.Table:
        """Returns the row numbers and the values of `sql`, or raises a `ConfigError`."""
        try:
            query = f'SELECT "{ROW}", {sql} AS "ingest result" FROM {FRAMES}'
            return self._engine.sql(query).to_arrow_table()
        except duckdb.Error as error:
            setting, reason = expression.setting, engine.reason_of(error)
            if "depth limit" in reason:
                reason = "it is nested too deeply. Use fewer levels of subqueries and functions"
            elif ROW in reason:
                reason = "it has an aggregate. Add OVER (), or OVER (PARTITION BY episode_index)"
            raise ConfigError(
                self._scope.explain(setting, reason) or f"{setting} cannot be evaluated: {reason}."
            ) from None
