"""Formats settings as YAML."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq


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
