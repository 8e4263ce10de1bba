"""Changes settings in YAML text, and keeps its comments, anchors, quotes and indentation."""

import difflib
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase, CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.tokens import CommentToken

from ingest.config.changes import ABSENT, Change, stored_key, value_at

_HEADER = re.compile(r"(?:(?:[ \t]*(?:#.*)?|%.*)\n)*---(?:[ \t]+#.*|[ \t]*)\n")
_NESTED_KEY = re.compile(r"^( +)[^\s#-]", re.M)
_FIRST_ITEM = re.compile(r"^( *)[^\s#-].*\n(?:[ \t]*(?:#.*)?\n)*( *)(- +)", re.M)
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*\S", re.M)


class _Representer(RoundTripRepresenter):
    """Writes None as null, and not as nothing."""


_Representer.add_representer(
    type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
)


def edit_yaml(text: str, changes: Iterable[Change], values: dict[str, Any]) -> str:
    """Applies changes to a YAML document with Unix line ends.

    A change at an alias replaces the alias. A change at an anchor also reaches its aliases, so the
    caller has to load the result and change those back. `values` has every setting as it should
    be, so that one that is inherited through `<<` can be set back to its default.
    """
    header = found[0] if (found := _HEADER.match(text)) else ""
    body = text[len(header) :].removesuffix("\n") + "\n"
    yaml = _round_trip(body)
    document = _Document(yaml.load(body))
    before = _dump(yaml, document.root)
    for change in changes:
        document.apply(change, value_at(values, change.path))
    edited = _with_original_lines(body, before, _dump(yaml, document.root))
    # The comments of settings that were removed or replaced go to the end.
    lost = Counter(_COMMENT.findall(body)) - Counter(_COMMENT.findall(edited))
    kept = [comment for comment in lost.elements() if comment not in edited]
    return header + edited + "".join(f"{comment}\n" for comment in kept)


def with_dataset_comment(text: str, number: int, lines: Sequence[str]) -> str:
    """Adds comment lines to a dataset's entry, unless it has the last of them already.

    They follow its first setting, with the same indent. In another layout they end the document.
    """
    rows = text.removesuffix("\n").split("\n")
    start, stop, at, indent = 0, len(rows), len(rows), 0
    entries = (YAML().load(text).get("mixture") or {}).get("datasets")
    entry = entries[number] if isinstance(entries, CommentedSeq) else None
    if isinstance(entry, CommentedMap) and not entry.fa.flow_style() and _own_keys(entry):
        first, column = entry.lc.key(_own_keys(entry)[0])
        below = range(first + 1, len(rows))
        # The first setting goes on for as long as its lines are indented further than its key.
        start = at = next((n for n in below if rows[n][: column + 1].strip()), len(rows))
        stop, indent = next((n for n in below if rows[n][:column].strip()), len(rows)), column
    if any(row.lstrip("# ") == lines[-1] for row in rows[start:stop]):
        return text
    rows[at:at] = [f"{' ' * indent}# {line}" for line in lines]
    return "\n".join(rows) + "\n"


class _Document:
    def __init__(self, root: CommentedMap) -> None:
        self.root = root
        # By a collection's id: itself, and the parent's id and the key at which it is written out.
        self._homes: dict[int, tuple[Any, int, Any]] = {}
        self._find_homes(root)

    def apply(self, change: Change, default: Any) -> None:
        parent, node, key = None, self.root, None
        for step in change.path[:-1]:
            parent, key = node, stored_key(node, step) if isinstance(node, dict) else step
            node = parent.get(key) if isinstance(parent, dict) else parent[key]
            if not self._is_home(parent, key, node):
                node = self._set(parent, key, _styled(node or {}, len(change.path) > 3))
        last = stored_key(node, change.path[-1])
        old, new = node.get(last), change.value
        is_inherited = last not in _own_keys(node)
        if new is None and is_inherited and default is not ABSENT:
            self._set(node, last, _styled(default, True))
        elif new is None and is_inherited:
            self._set(parent, key, _styled({k: v for k, v in node.items() if k != last}, False))
        elif new is None:
            tail = _take_tail(node, last)
            before = _own_keys(node)[: _own_keys(node).index(last)]
            del node[last]
            if before:
                _add_tail(node, before[-1], tail)
        elif self._is_home(node, last, old) and _is_longer_set(last, old, new):
            tail = _take_tail(old, len(old) - 1)
            old.extend(sorted(set(new) - set(old)))
            _add_tail(old, len(old) - 1, tail)
        else:
            self._set(node, last, _styled(new, len(change.path) > 2))

    def _set(self, node: Any, key: Any, value: Any) -> Any:
        """Sets a value. The comments below its place belong to what follows, so they stay below."""
        keys = _own_keys(node)
        tail = _take_tail(node, key if key in keys else keys[-1]) if keys else ""
        if tail and key not in keys and (column := node.lc.col) is not None:
            # Comments that are indented like the mapping's keys are about its last entry.
            inside = re.match(rf"(?: {{{column},}}#.*\n)*", tail)
            if inside:
                _add_tail(node, keys[-1], inside[0])
                tail = tail[inside.end() :]
        if isinstance(node, CommentedMap) and key in node and key not in keys:
            node.insert(len(node), key, value)
        node[key] = value
        self._homes[id(value)] = value, id(node), key
        self._find_homes(value)
        _add_tail(node, key, tail)
        return value

    def _is_home(self, parent: Any, key: Any, node: Any) -> bool:
        is_collection = isinstance(node, CommentedMap | CommentedSeq)
        return is_collection and self._homes.get(id(node), ())[1:] == (id(parent), key)

    def _find_homes(self, node: Any) -> None:
        if isinstance(node, CommentedBase) and node.anchor.value:
            node.anchor.always_dump = True
        for key in _own_keys(node):
            if isinstance(child := node[key], dict | list) and id(child) not in self._homes:
                self._homes[id(child)] = child, id(node), key
                self._find_homes(child)


def _own_keys(node: Any) -> list[Any]:
    """Lists a list's indices, or the keys that a mapping does not inherit."""
    if isinstance(node, CommentedMap):
        return [key for key, _ in node.non_merged_items()]
    return list(range(len(node))) if isinstance(node, list) else []


def _is_longer_set(key: Any, old: Any, new: Any) -> bool:
    """Returns whether entries can be appended, so that those that are there keep their comments."""
    return key == "exclude_episodes" and bool(old) and set(old) < set(new)


def _styled(value: Any, is_flow: bool) -> Any:
    """Returns a copy that shares nothing. Unless it `is_flow`, each entry gets its own line."""
    if isinstance(value, dict):
        copy: Any = CommentedMap({k: _styled(v, k != "streams") for k, v in value.items()})
    elif isinstance(value, list):
        copy = CommentedSeq([_styled(entry, True) for entry in value])
    else:
        return value
    if is_flow:
        copy.fa.set_flow_style()
    return copy


def _comment_slot(node: Any, key: Any) -> tuple[list[Any], int]:
    """Returns the list and the index at which ruamel keeps the comments after an entry's end."""
    while (keys := _own_keys(child := node[key])) and not child.fa.flow_style():
        node, key = child, keys[-1]
    return node.ca.items.setdefault(key, [None] * 4), 2 if isinstance(node, dict) else 0


def _take_tail(node: Any, key: Any) -> str:
    """Removes and returns the comment lines and blank lines below an entry."""
    slot, at = _comment_slot(node, key)
    if slot[at] is None:
        return ""
    comment, _, tail = slot[at].value.partition("\n")
    slot[at] = CommentToken(f"{comment}\n", slot[at].start_mark) if comment else None
    return str(tail)


def _add_tail(node: Any, key: Any, tail: str) -> None:
    if tail:
        slot, at = _comment_slot(node, key)
        comment = slot[at] or CommentToken("\n", CommentMark(0))
        slot[at] = CommentToken(comment.value + tail, comment.start_mark)


def _round_trip(text: str) -> YAML:
    """Returns a parser and writer that indents as the text does."""
    yaml = YAML()
    yaml.Representer, yaml.preserve_quotes, yaml.width = _Representer, True, 1 << 30
    nested, item = _NESTED_KEY.search(text), _FIRST_ITEM.search(text)
    offset = max(len(item[2]) - len(item[1]), 0) if item else 2
    dash = len(item[3]) if item else 2
    yaml.indent(mapping=len(nested[1]) if nested else 2, sequence=offset + dash, offset=offset)
    return yaml


def _dump(yaml: YAML, root: Any) -> str:
    yaml.dump(root, text := io.StringIO())
    return text.getvalue()


def _with_original_lines(original: str, before: str, after: str) -> str:
    """Returns `after`, with the original spelling of each line that the changes left alone.

    `before` is the `original` as ruamel writes it, which drops spaces and respells `~` or `True`.
    """
    given, old, new = (text.split("\n") for text in (original, before, after))

    def layout(lines: list[str]) -> list[int]:
        return [len(line) - len(line.lstrip()) if line.strip() else 0 for line in lines]

    if layout(given) != layout(old):
        return after
    for start, at, count in difflib.SequenceMatcher(None, old, new).get_matching_blocks():
        new[at : at + count] = given[start : start + count]
    return "\n".join(new)
