"""Makes an expression give the same result on every rank and in every run, or refuses it.

Randomness, the clock and DuckDB's internal state are refused. Whatever depends on the order of rows
(LIMIT, `first`, ties, a sum of floats) runs on one thread: see `Evaluator`.
"""

from ingest.catalog.curation import engine
from ingest.catalog.curation.expression import ROW
from ingest.catalog.curation.syntax import Node, arguments, build, function_name, nodes
from ingest.errors import ConfigError

# These parse as columns, and are the clock unless a column has the name.
CLOCK_NAMES = frozenset(
    {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
)
# Not all releases of DuckDB list these as volatile.
_UNLISTED = frozenset(
    {"current_localtime", "current_localtimestamp", "reservoir_quantile", "version"}
)
_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"}
_COUNT_ROWS = {"row_number", "ntile", "lag", "lead"}
_TAKE_ROWS_IN_ORDER = {
    *("first_value", "last_value", "nth_value", "first", "last", "any_value", "arbitrary"),
    *("list", "array_agg", "string_agg", "group_concat", "listagg"),
}


def nondeterminism_error(setting: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{setting} {cause}, so two ranks or two runs could select different frames. For a "
        "random choice that stays the same, use hash(episode_index, frame_index) % 10 = 0. "
        "Write a date as a constant."
    )


def external_read_error(setting: str, what: str) -> ConfigError:
    return ConfigError(
        f"{setting} reads {what}, but it may read only frames, episodes and the side tables, and "
        "no file or URL. Give that in tables."
    )


def require_deterministic(setting: str, root: Node) -> None:
    """Raises a `ConfigError` if any part of the expression, at any depth, may vary."""
    known = engine.functions()
    volatile = known.with_macros(known.volatile | _UNLISTED | CLOCK_NAMES)
    for node in nodes(root):
        name, kind = function_name(node), node.get("type")
        if name in volatile or (name == "age" and len(arguments(node)) < 2):
            raise nondeterminism_error(setting, f"calls {name}()")
        if node.get("sample") and node["sample"]["seed"] < 0:
            raise nondeterminism_error(setting, "takes a random sample of a table without a seed")
        if kind == "TABLE_FUNCTION" and function_name(node["function"]) not in _TABLE_FUNCTIONS:
            raise external_read_error(setting, f"{function_name(node['function'])}()")
        if kind == "SHOW_REF":
            raise external_read_error(setting, "the result of SHOW, DESCRIBE or SUMMARIZE")


def order_windows(root: Node) -> None:
    """Adds the stored order as a last sort key to each window whose result depends on order."""
    for node in list(nodes(root, lambda node: node.get("class") == "SUBQUERY")):
        if node.get("class") != "WINDOW":
            continue
        name, bounds = function_name(node), (node["start"], node["end"])
        is_whole = not node["orders"] and bounds == ("UNBOUNDED_PRECEDING", "CURRENT_ROW_RANGE")
        if is_whole and name in _TAKE_ROWS_IN_ORDER:
            node["end"] = "UNBOUNDED_FOLLOWING"
        elif name not in _COUNT_ROWS and not any(bound.endswith("_ROWS") for bound in bounds):
            continue
        node["orders"] += build(f'row_number() OVER (ORDER BY "{ROW}")')["orders"]
