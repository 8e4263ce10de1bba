"""Validates the facts of a user's episodes, which become columns of the episode table."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ingest.errors import DataError
from ingest.jobs.write.meta import is_own_column

KEY = "facts"
_PLAIN = "Give a boolean, a number, text or None, or a list of one of those."


def is_plain(kind: pa.DataType) -> bool:
    """Returns whether both Parquet and JSON hold values of a type, and LeRobot reads them."""
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return is_plain(kind.value_type)
    tests = types.is_null, types.is_boolean, types.is_integer, types.is_floating
    return any(test(kind) for test in (*tests, types.is_string, types.is_large_string))


class Facts:
    """Collects each episode's facts. An episode may lack some, but each fact has one type."""

    def __init__(self) -> None:
        self._episodes: list[dict[str, Any]] = []
        self._schema = pa.schema([])

    def add(self, facts: Mapping[Any, Any]) -> None:
        self._episodes.append({name: self._validate(name, value) for name, value in facts.items()})

    def table(self) -> pa.Table:
        try:
            return pa.Table.from_pylist(self._episodes, self._schema)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"A fact mixes floats with integers that they would round ({error}). Give text."
            ) from None

    def _validate(self, name: Any, value: Any) -> Any:
        """Returns a copy of the value in Python's own types, and widens the fact's type to it."""
        if not (isinstance(name, str) and name and name.isprintable()) or is_own_column(name):
            raise DataError(f"the episode table cannot have the fact {name!r}. Rename it.")
        try:
            array = pa.array([value.tolist() if hasattr(value, "tolist") else value])
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise DataError(f"the fact {name!r} cannot be stored ({error}). {_PLAIN}") from None
        if not is_plain(array.type):
            raise DataError(f"the fact {name!r} is of the type {array.type}. {_PLAIN}")
        try:
            schemas = [self._schema, pa.schema({name: array.type})]
            self._schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException:
            raise DataError(
                f"the fact {name!r} is {array.type}, but in earlier episodes it is "
                f"{self._schema.field(name).type}. Give it one type, or None where it is unknown."
            ) from None
        return array[0].as_py()
