"""Reads and writes YAML text."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.constructor import SafeConstructor

from ingest.config.bounds import require_bounded_aliases
from ingest.config.secrets import HIDDEN


class _DatesAsText(SafeConstructor):
    """Keeps dates as strings, because folders are often named after one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", _DatesAsText.construct_yaml_str)


def parse_yaml(text: str) -> Any:
    """Parses YAML 1.2, in which 1e-4 is a number, 010 is ten and a repeated key is an error."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _DatesAsText
    document = yaml.compose(text)
    require_bounded_aliases(document)
    return None if document is None else yaml.constructor.construct_document(document)


def redact_syntax_error(error: Exception) -> str:
    """Returns a parser's message, with a line number in place of the text that it quotes."""
    problem = str(getattr(error, "problem", None) or error).splitlines()[0]
    problem = problem.partition(" with value ")[0]  # A repeated key's name is no secret.
    if not problem.startswith("found duplicate key"):
        problem = re.sub(r"""['"](?!<)[^'"\s]{3,}.*""", HIDDEN, problem)
    mark = getattr(error, "problem_mark", None)
    return f"{problem}, in line {mark.line + 1}, column {mark.column + 1}." if mark else problem


def to_yaml(tree: Mapping[str, Any]) -> str:
    """Returns YAML in block style, but with each list of integers on one line."""

    def inline_numbers(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: inline_numbers(value) for key, value in node.items()}
        if not isinstance(node, list):
            return node
        entries = CommentedSeq(map(inline_numbers, node))
        if all(isinstance(entry, int) for entry in node):
            entries.fa.set_flow_style()
        return entries

    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width = 4096
    yaml.dump(inline_numbers(tree), text)
    return text.getvalue()
