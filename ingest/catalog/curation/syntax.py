"""DuckDB's syntax tree, as `json_serialize_sql` gives it: reading, building and printing it.

Nothing here recurses, so a deep tree cannot exhaust Python's stack.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ingest.catalog.curation import engine

Node = dict[str, Any]
# DuckDB 2 reads JSON of at most 256 levels, so a deeper tree is printed in parts.
_PART_DEPTH = 100
_SEPARABLE = {"FUNCTION", "OPERATOR", "CASE", "CAST", "COMPARISON", "CONJUNCTION", "SUBQUERY"}
_PART = re.compile(r'"ingest part (\d+)"')


def serialize(query: str) -> Node:
    """Parses `query`. The result has `error`, and `statements` or `error_message`."""
    tree: Node = json.loads(_call("json_serialize_sql(?::VARCHAR)", query))
    return tree


def to_sql(expression: Node) -> str:
    """Prints an expression, in parentheses. This takes its tree apart."""
    for node in list(nodes(expression)):
        # DuckDB 1 prints 1e-3 as 0.001, which would be read back as a DECIMAL.
        constant = node.get("value") if node.get("class") == "CONSTANT" else None
        if constant and constant["type"]["id"] == "DOUBLE":
            replace(node, f"'{constant['value']}'::DOUBLE")
    parts = [expression]
    for part in parts:  # The list grows meanwhile.
        stack: list[tuple[Any, int]] = [(part, 0)]
        while stack:
            parent, depth = stack.pop()
            for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
                is_expression = isinstance(child, dict) and child.get("class") in _SEPARABLE
                if depth > _PART_DEPTH and is_expression and key != "function":  # As in FROM f().
                    parent[key] = build(f'"ingest part {len(parts)}"') | {"alias": child["alias"]}
                    parts.append(child | {"alias": ""})
                elif isinstance(child, dict | list):
                    stack.append((child, depth + 1))
    tree, texts = serialize("SELECT 1"), []
    for part in parts:
        tree["statements"][0]["node"]["select_list"] = [part]
        query = _call("json_deserialize_sql(?::JSON)", json.dumps(tree))
        texts.append(f"({query.removeprefix('SELECT ')})")
    text = texts[0]
    for _ in parts[1:]:
        text = _PART.sub(lambda match: texts[int(match[1])], text)
    return text


def nodes(tree: Any, is_leaf: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Yields each dict of `tree`, parents first. It does not descend where `is_leaf` is true."""
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            yield node
            if not is_leaf(node):
                stack += reversed(node.values())
        elif isinstance(node, list):
            stack += reversed(node)


def function_name(node: Node) -> str:
    """Returns the name that a call or a window has, in lower case, and otherwise ''."""
    return str(node.get("function_name", "")).lower()


def arguments(call: Node) -> list[Node]:
    """Returns a call's arguments, which DuckDB 1 lists as `children`."""
    if "arguments" in call:
        return [argument["expression"] for argument in call["arguments"]]
    return list(call.get("children", ()))


def build(template: str, *operands: Node) -> Node:
    """Parses an expression, and puts the `operands` in place of the columns _0, _1 and so on."""
    result: Node = json.loads(_template(template))
    for node in list(nodes(result)):
        if node.get("class") == "COLUMN_REF" and (name := node["column_names"][0])[0] == "_":
            operand = operands[int(name[1:])]
            node.clear()
            node.update(operand, alias="")
    return result


def replace(node: Node, template: str, *operands: Node) -> None:
    """Turns `node` into `build(template, *operands)` in place. It may be an operand itself."""
    built = build(template, *operands) | {"alias": node["alias"]}
    node.clear()
    node.update(built)


@functools.cache
def _template(text: str) -> str:
    return json.dumps(serialize(f"SELECT {text}")["statements"][0]["node"]["select_list"][0])


@functools.cache
def _parser() -> engine.Engine:
    return engine.connect(is_single_threaded=True)


def _call(function: str, argument: str) -> str:
    with _parser().cursor() as cursor:  # A connection is not thread-safe.
        ((answer,),) = cursor.execute(f"SELECT {function}", [argument]).fetchall()
    return str(answer)
