"""Rewrites an expression so that NaN is missing, as NULL is, and no missing value wins by accident.

To DuckDB, NaN is the largest number, and `least`, `greatest` and `ELSE` pass over NULL. So
`least(exp(score), 20)` would give a frame without a score the largest weight.

The tables keep their NaNs, and arithmetic passes them on. A NaN becomes NULL at the point where it
would be compared, sorted, cast or aggregated, which also covers one that the expression produced:

    a / b > 1           present(a / b) > 1
    avg(a) OVER ()      avg(present(a)) OVER ()
    least(a, 20)        list_min(complete([a, 20]))
    if(a > 1, 4, 1)     CASE WHEN present(a) > 1 THEN 4 WHEN (present(a) > 1) IS NULL THEN NULL …
    isnan(sum(a))       coalesce(isnan(sum(a)), true)       The argument stays as it is.
"""

import re

from ingest.catalog.curation import engine
from ingest.catalog.curation.syntax import Node, arguments, build, function_name, nodes, replace

# `present` evaluates its argument once, so that nesting it does not multiply the work.
# `present_column` repeats it, and costs nothing for a type that has no NaN.
MACROS = """
    CREATE TEMP MACRO ingest_is_nan(x) AS
        typeof(x) IN ('FLOAT', 'DOUBLE') AND isnan(TRY_CAST(x AS DOUBLE));
    CREATE TEMP MACRO ingest_present_column(x) AS
        CASE WHEN ingest_is_nan(x) THEN NULL ELSE x END;
    CREATE TEMP MACRO ingest_present(x) AS
        list_filter([x], lambda ingest_value: NOT ingest_is_nan(ingest_value))[1];
    CREATE TEMP MACRO ingest_complete(x) AS
        list_filter([x], lambda ingest_list: 0 = len(list_filter(
            ingest_list, lambda ingest_item: ingest_item IS NULL OR ingest_is_nan(ingest_item)
        )))[1];
"""
# While this macro is true, an unknown condition makes its CASE null, instead of falling to ELSE.
STRICT_CASE = "ingest_strict_case()"
_NAN_TESTS = {"isnan": "coalesce(_0, true)", "isfinite": "coalesce(_0, false)"}
_NULL_TESTS = {
    "OPERATOR_IS_NULL",
    "OPERATOR_IS_NOT_NULL",
    "COMPARE_DISTINCT_FROM",
    "COMPARE_NOT_DISTINCT_FROM",
}
_EXTRACTIONS = {"ARRAY_EXTRACT", "STRUCT_EXTRACT"}
_PASS_NAN_ON = _EXTRACTIONS | {"ARRAY_SLICE", "ARRAY_CONSTRUCTOR", "OPERATOR_TRY"}
_EXTREMES = {"least": "list_min", "greatest": "list_max"}
_HIDE_NAN = {"sign", "signbit", "isinf"}
_RANKS = {"rank", "dense_rank", "rank_dense", "percent_rank", "cume_dist", "ntile", "row_number"}
_LIST_REDUCTION = re.compile(r"(list|array)_(aggr|aggregate|sort|reverse_sort)|aggregate")
_LIST_COUNTS = {"list_count", "list_any_value"}  # These are meant for lists with gaps.


def rewrite(root: Node) -> None:
    """Rewrites `root` in place."""
    known = engine.functions()
    aggregates = known.with_macros(known.aggregates)
    # Within an aggregate, `ELSE 0` counts a row without a value, which NULL would leave out.
    of_one_frame = set(map(id, nodes(root, lambda n: n.get("class") in ("WINDOW", "SUBQUERY"))))
    original = list(nodes(root, _looks_for_nan))
    conditions = [node["when_expr"] for node in original if "when_expr" in node]
    tests = {id(condition) for condition in conditions if _tests_missing(condition)}
    for node in reversed(original):
        name = function_name(node)
        if name in _NAN_TESTS:
            replace(node, _NAN_TESTS[name], node)
        elif _looks_for_nan(node):
            continue
        elif name in _EXTREMES and (given := arguments(node)):
            listed = ", ".join(f"_{number}" for number in range(len(given)))
            replace(node, f"{_EXTREMES[name]}(ingest_complete([{listed}]))", *given)
        elif name == "if" or node.get("class") == "CASE":
            _rewrite_case(node, id(node) in of_one_frame, tests)
        elif _reduces_a_list(name):
            for values in arguments(node)[:1]:
                replace(values, "ingest_complete(_0)", values)
        else:
            for operand in _operands(node, name in aggregates | _HIDE_NAN):
                _nan_to_null(operand)
            if node.get("class") == "WINDOW" and name in _RANKS:
                _rank_present_values(node)
    _nan_to_null(root)


def _looks_for_nan(node: Node) -> bool:
    """Tells whether `node` is `isnan(x)`, `isfinite(x)` or a comparison such as `x <> 'NaN'`."""
    if node.get("class") == "COMPARISON":
        return _is_nan_literal(node["left"]) or _is_nan_literal(node["right"])
    return function_name(node) in _NAN_TESTS


def _is_nan_literal(node: Node) -> bool:
    node = node["child"] if node["class"] == "CAST" else node
    if node["class"] != "CONSTANT":
        return False
    text = node["literal"].get("text") if "literal" in node else node["value"].get("value")
    return str(text).lower() == "nan"


def _reduces_a_list(name: str) -> bool:
    words = engine.functions().macros.get(name, ())
    is_reduction = "list_aggr" in words or bool(_LIST_REDUCTION.fullmatch(name))
    return is_reduction and name not in _LIST_COUNTS


def _operands(node: Node, takes_no_nan: bool) -> list[Node]:
    """Lists the children of `node` in which a NaN would count as a value."""
    kind = node.get("class")
    if kind in ("COMPARISON", "BETWEEN", "CAST", "SUBQUERY"):
        keys = "left", "right", "input", "lower", "upper", "child"
        return [node[key] for key in keys if node.get(key)]
    if kind in ("CONJUNCTION", "OPERATOR") and node["type"] not in _PASS_NAN_ON:
        return list(node["children"])
    if kind in ("FUNCTION", "WINDOW"):
        orders = [*node.get("orders", ()), *node.get("arg_orders", ())]
        orders += node.get("order_bys", {}).get("orders", ())
        keys_of_order = [order["expression"] for order in orders]
        return keys_of_order + (arguments(node) if takes_no_nan or kind == "WINDOW" else [])
    if node.get("type") == "SELECT_NODE":
        return _select_operands(node)
    return []


def _select_operands(select: Node) -> list[Node]:
    """Lists a subquery's items and sort keys, in which a NaN would count as a value."""
    items = [item for item in select["select_list"] if function_name(item) != "unnest"]
    for item in items:
        if item["class"] == "COLUMN_REF":  # An outer query goes on finding it by this name.
            item["alias"] = item["alias"] or item["column_names"][-1]
    names = [[item["alias"].lower()] for item in select["select_list"]]
    keys = [order["expression"] for m in select["modifiers"] for order in m.get("orders", ())]
    # A key that names an item of the select list is rewritten there.
    keys = [key for key in keys if [*map(str.lower, key.get("column_names", ()))] not in names]
    return items + keys


def _nan_to_null(node: Node) -> None:
    """Wraps `node`, in place, so that it gives NULL instead of NaN."""
    inner = node
    while inner["type"] in _EXTRACTIONS and all(
        index["class"] == "CONSTANT" for index in inner["children"][1:]
    ):
        inner = inner["children"][0]
    if inner["class"] == "COLUMN_REF":
        replace(node, "ingest_present_column(_0)", node)
    elif _may_be_nan(node):
        replace(node, "ingest_present(_0)", node)


def _may_be_nan(node: Node) -> bool:
    if node["class"] == "SUBQUERY":
        return bool(node["subquery_type"] == "SCALAR")
    if node["class"] == "OPERATOR":
        return node["type"] in _PASS_NAN_ON
    return node["class"] in ("FUNCTION", "WINDOW", "CASE", "CAST")


def _rank_present_values(window: Node) -> None:
    """Ranks only the rows that have the sort key. The others would come last, and rank highest."""
    if window["orders"] and window["orders"][0]["null_order"] == "ORDER_DEFAULT":
        key = window["orders"][0]["expression"]
        if key["class"] != "CONSTANT":
            window["partitions"].append(build("_0 IS NULL", key))
            replace(window, "CASE WHEN _0 IS NOT NULL THEN _1 END", key, window)


def _rewrite_case(node: Node, is_strict: bool, tests: set[int]) -> None:
    """Makes a CASE null if a condition is unknown.

    `tests` has the `id` of each condition that tests for a missing value.
    """
    if node["class"] != "CASE":
        if len(given := arguments(node)) != 3:
            return
        replace(node, "CASE WHEN _0 THEN _1 ELSE _2 END", *given)
    checks = node["case_checks"]
    conditions = [check["when_expr"] for check in checks]
    for condition in conditions:
        _nan_to_null(condition)
    if not is_strict:
        return
    # A branch that tests for a missing value gets its turn, even after an unknown condition.
    last_test = max((at for at, when in enumerate(conditions) if id(when) in tests), default=0)
    template = f"CASE WHEN {STRICT_CASE} AND _0 IS NULL THEN NULL END"
    guards = [build(template, when) for when in conditions]
    node["case_checks"] = checks[:last_test]
    for at in range(last_test, len(checks)):
        due = guards[: at + 1] if at == last_test else [guards[at]]
        node["case_checks"] += [checks[at], *(guard["case_checks"][0] for guard in due)]


def _tests_missing(condition: Node) -> bool:
    return any(
        node.get("type") in ("OPERATOR_COALESCE", *_NULL_TESTS) or _looks_for_nan(node)
        for node in nodes(condition)
    )
