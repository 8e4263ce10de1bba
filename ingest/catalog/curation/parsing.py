"""Turns the text of a `where` or a `frame_weight` into an `Expression`, or refuses it."""

import functools
import re
from typing import Any

import duckdb

from ingest.catalog.curation import determinism, engine, missing, syntax
from ingest.catalog.curation.expression import FRAMES, Expression
from ingest.catalog.curation.syntax import Node
from ingest.errors import ConfigError

_CLAUSES = "modifiers", "where_clause", "group_expressions", "having", "sample", "qualify"
_TEXTS_AND_COMMENTS = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
_MAX_DEPTH = 330  # The json module reaches Python's recursion limit at about this depth.
# DuckDB binds a lambda's body twice, and a macro may repeat an argument. Nested, that multiplies.
_MAX_COPIES, _MAX_NODES = 256, 500_000


@functools.lru_cache(256)  # The datasets of a mixture often share their expressions.
def parse(setting: str, text: str) -> Expression:
    """Checks an expression, lists the names in it, and rewrites it to be run."""
    _check_brackets(setting, text)
    try:
        return _parse(setting, text)
    except RecursionError:  # The json module recurses.
        raise _too_deep(setting) from None
    except duckdb.Error as error:
        raise ConfigError(f"{setting} cannot be evaluated: {engine.reason_of(error)}.") from None


def _parse(setting: str, text: str) -> Expression:
    tree = syntax.serialize(f"SELECT {text}\n")
    if "depth limit" in tree.get("error_message", ""):
        raise _too_deep(setting)
    if tree["error"] or not _is_one_expression(tree["statements"]):
        raise ConfigError(
            f"{setting} is not one SQL expression: {tree.get('error_message', text)}. Write "
            "only what would follow WHERE, with text in single quotes."
        )
    root = tree["statements"][0]["node"]["select_list"][0]
    _check_size(setting, root, _MAX_DEPTH, _MAX_COPIES)
    determinism.require_deterministic(setting, root)
    names = _collect_names(list(syntax.nodes(root)))
    determinism.order_windows(root)
    missing.rewrite(root)
    _check_size(setting, root, _MAX_NODES, _MAX_NODES)
    return Expression(setting, syntax.to_sql(root), **names)


def _collect_names(nodes: list[Node]) -> dict[str, Any]:
    """Returns the fields of `Expression` that say which columns and tables it uses."""
    columns = [node["column_names"] for node in nodes if node.get("class") == "COLUMN_REF"]
    columns += [[name] for node in nodes for name in node.get("using_columns", ())]
    defined = {
        entry["key"].lower() for node in nodes for entry in node.get("cte_map", {}).get("map", ())
    }
    tables, aliases = set(), set(defined)
    for node in nodes:
        if node.get("type") == "BASE_TABLE":
            name = ".".join(filter(None, [node.get("schema_name"), node["table_name"]])).lower()
            name = name.removeprefix("main.")
            if name == FRAMES or name not in defined:
                tables.add(name)
            if name == FRAMES or name in defined:
                aliases.add(node["alias"].lower())
        elif node.get("type") == "SUBQUERY" and "class" not in node:  # A subquery after FROM.
            aliases.add(node["alias"].lower())
    return {
        "columns": [list(path) for path in dict.fromkeys(map(tuple, columns))],
        "tables": sorted(tables),
        "aliases": sorted(aliases - {""}) if FRAMES in tables else [],
        "has_window": any(node.get("class") == "WINDOW" for node in nodes),
        "has_subquery": any(node.get("class") == "SUBQUERY" for node in nodes),
    }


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


def _check_brackets(setting: str, text: str) -> None:
    """Refuses deep brackets before DuckDB sees them, as it takes minutes over unclosed ones."""
    depth = 0
    for bracket in re.findall(r"[][(){}]", _TEXTS_AND_COMMENTS.sub("", text)):
        depth += 1 if bracket in "([{" else -1
        if depth > _MAX_DEPTH:
            raise _too_deep(setting)


def _check_size(setting: str, root: Node, max_depth: int, max_copies: int) -> None:
    """Refuses a tree that is too deep, or that DuckDB would expand too far."""
    macro_copies, total = engine.functions().copies, 0
    stack: list[tuple[Any, int, int]] = [(root, 0, 1)]
    while stack:
        node, depth, copies = stack.pop()
        if isinstance(node, dict):
            if "class" in node:
                depth, total = depth + 1, total + copies
                copies *= 2 if node["class"] in ("LAMBDA", "BETWEEN") else 1
                copies *= macro_copies.get(syntax.function_name(node), 1)
            if depth > max_depth or copies > max_copies or total > _MAX_NODES:
                raise _too_deep(setting)
            node = list(node.values())
        stack += [(child, depth, copies) for child in node if isinstance(child, dict | list)]


def _too_deep(setting: str) -> ConfigError:
    return ConfigError(
        f"{setting} is nested too deeply. The limit is about 300 levels, where each term of a sum "
        "is one, and 8 levels of lambdas, BETWEEN, nullif or conditions of CASE. Use list_sum or "
        "IN, or put the values in a side table."
    )
