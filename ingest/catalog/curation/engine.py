"""DuckDB, shut off from files and the network, and what it can tell of an expression."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import duckdb

from ingest.errors import ConfigError

_SHUT_OFF: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "lock_configuration": True,
}
_CLAUSES = "modifiers", "where_clause", "group_expressions", "having", "sample", "qualify"
Engine = duckdb.DuckDBPyConnection


def connect() -> Engine:
    return duckdb.connect(config=_SHUT_OFF)


@dataclass(frozen=True)
class Expression:
    setting: str
    text: str
    columns: list[tuple[str, ...]]  # Each name that may be a column's, split at unquoted dots.
    tables: set[str]  # Those that its subqueries read, in lower case.
    has_window: bool

    @classmethod
    def parse(cls, engine: Engine, setting: str, text: str) -> "Expression":
        query = "SELECT json_serialize_sql(?::VARCHAR)"
        ((answer,),) = engine.execute(query, [f"SELECT {text}\n"]).fetchall()
        tree = json.loads(answer)
        if tree["error"] or not _is_one_expression(tree["statements"]):
            raise ConfigError(
                f"{setting} is not one SQL expression: {tree.get('error_message', text)}. Write "
                "only what would follow WHERE, with text in single quotes."
            )
        nodes = list(_nodes(tree))
        _refuse_chance(setting, {node.get("function_name") for node in nodes})
        return cls(
            setting,
            text,
            [tuple(node["column_names"]) for node in nodes if node.get("class") == "COLUMN_REF"],
            {node["table_name"].lower() for node in nodes if node.get("type") == "BASE_TABLE"},
            any(node.get("class") == "WINDOW" for node in nodes),
        )

    @property
    def sql(self) -> str:
        """It ends its own line, so that a comment in it hides nothing that follows."""
        return f"({self.text}\n)"


def reason_of(error: Exception) -> str:
    """The engine's complaint, without the query that we built around the expression."""
    return str(error).split("\n")[0].strip().rstrip(".!")


def _is_one_expression(statements: list[Any]) -> bool:
    select = statements[0]["node"] if len(statements) == 1 else {}
    items = select.get("select_list", ())
    return (
        len(items) == 1
        and not items[0]["alias"]
        and items[0]["class"] != "STAR"
        and select["from_table"]["type"] == "EMPTY"
        and not any(select.get(clause) for clause in _CLAUSES)
    )


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting += reversed(node.values())
        elif isinstance(node, list):
            waiting += reversed(node)


def _refuse_chance(setting: str, functions: set[str | None]) -> None:
    """Each rank evaluates the expression for itself, and so does a resumed run."""
    if found := sorted(_volatile_functions().intersection(functions)):
        raise ConfigError(
            f"{setting} calls {found[0]}(), so two ranks would select different frames. For a "
            "random choice that stays the same, use hash(episode_index, frame_index) % 10 = 0."
        )


@functools.cache  # Listing them is slow, and a mixture may have thousands of expressions.
def _volatile_functions() -> frozenset[str]:
    query = """
        SELECT function_name FROM duckdb_functions() GROUP BY function_name
        HAVING bool_or(stability = 'VOLATILE') OR bool_and(stability <> 'CONSISTENT')
    """
    with connect() as engine:
        return frozenset(name for (name,) in engine.execute(query).fetchall())
