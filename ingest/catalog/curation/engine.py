"""Opens DuckDB without access to files, the network or the locale, and lists its functions."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import duckdb

_SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_SETTINGS = "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET lock_configuration = true"
Engine = duckdb.DuckDBPyConnection


def connect(*, is_single_threaded: bool = False) -> Engine:
    """Opens an empty database. On one thread, rows are combined in the same order in every run."""
    engine = duckdb.connect(config=_SANDBOX | ({"threads": 1} if is_single_threaded else {}))
    engine.execute(_SETTINGS)
    return engine


def reason_of(error: Exception) -> str:
    """Returns DuckDB's message, without the query that was built around the expression."""
    return str(error).split("\n")[0].strip().rstrip(".!")


@dataclass(frozen=True)
class Functions:
    """DuckDB's built-in functions, by name."""

    aggregates: frozenset[str]
    volatile: frozenset[str]  # Those whose result may change from one query to the next.
    macros: dict[str, frozenset[str]]  # The words in each one's definition.
    copies: dict[str, int]  # How often each macro repeats an argument.

    def with_macros(self, names: frozenset[str]) -> frozenset[str]:
        """Adds the macros that use one of `names`, directly or through other macros."""
        users = {macro for macro, words in self.macros.items() if words & names}
        return names if users <= names else self.with_macros(names | users)


@functools.cache  # Listing them is slow, and a mixture may have thousands of expressions.
def functions() -> Functions:
    query = """
        SELECT
            function_name,
            bool_or(function_type = 'aggregate'),
            bool_or(stability = 'VOLATILE') OR bool_and(stability <> 'CONSISTENT'),
            max(macro_definition),
            arg_max(parameters, macro_definition)
        FROM duckdb_functions() WHERE function_type NOT LIKE 'table%' GROUP BY function_name
    """
    with connect() as engine:
        rows = engine.execute(query).fetchall()
    macros, copies = {}, {}
    for name, _, _, definition, parameters in rows:
        if definition:
            words = re.findall(r"\w+", re.sub(r"'[^']*'", "", definition.lower()))
            macros[name] = frozenset(words) - set(parameters)
            copies[name] = max([1, *map(words.count, parameters)])
    return Functions(
        frozenset(name for name, is_aggregate, *_ in rows if is_aggregate),
        frozenset(name for name, _, is_volatile, *_ in rows if is_volatile),
        macros,
        copies,
    )
