"""Writes a draft as YAML, with its comments."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ingest.config.load import given_settings
from ingest.jobs.init.draft import Draft, Place, Setting, inline

_WIDTH = 100
_DATASET_KEYS = "path", "name", "fps", "task", "pictures", "sources", "rename"  # These come first.
_STREAM_KEYS = "source", "size", "horizon", "pad_to", "normalize", "optional"


def render(draft: Draft, header: Sequence[str]) -> str:
    """Returns the config's text, without its secrets."""
    tree = given_settings(draft.config.without_secrets())
    datasets, streams = tree["mixture"].pop("datasets"), tree["sample"].pop("streams")
    lines = [*_comments(header, 0), "", "mixture:", *_section(draft, ("mixture",), tree["mixture"])]
    lines += [*_comments(draft.comments.get(("datasets",), ()), 2), "  datasets:"]
    for entry in datasets:
        first, *rest = _section(draft, ("datasets", entry["name"]), entry, 6, _DATASET_KEYS)
        lines += [f"    - {first.lstrip()}", *rest, ""]
    lines += ["sample:", *_section(draft, ("sample",), tree["sample"]), "  streams:"]
    for name, stream in (streams or {}).items():
        lines += [*_comments(draft.comments.get(("streams", name), ()), 4), f"    {inline(name)}:"]
        settings = {key: value for key, value in stream.items() if value is not None}
        lines += [*_section(draft, ("streams", name), settings, 6, _STREAM_KEYS), ""]
    for name in ("loader", "train"):
        lines += [f"{name}:", *_section(draft, (name,), tree[name]), ""]
    return "\n".join(lines)


def _section(
    draft: Draft,
    place: Place,
    settings: Mapping[str, Any],
    indent: int = 2,
    first: Sequence[str] = ("fps",),
) -> Iterator[str]:
    """Yields a mapping's lines. A comment stands even where its setting has the default."""
    for key in dict.fromkeys([*first, *settings, "group"]):
        yield from _comments(draft.comments.get((*place, key), ()), indent)
        if key in ("sources", "pictures") and settings.get(key):
            yield f"{' ' * indent}{key}:"
            for name, value in settings[key].items():
                yield f"{' ' * indent}  {inline(name)}: {inline(value)}"
        elif key in settings:
            yield f"{' ' * indent}{key}: {inline(_as_typed(key, settings[key]))}"


def _as_typed(key: str, value: Any) -> Any:
    """Restores the integers that JSON data has as floats, or as keys in quotes."""
    if key == "frame_ranges":
        return {int(episode): ranges for episode, ranges in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _comments(paragraphs: Sequence[str], indent: int) -> Iterator[str]:
    """Yields comment lines. Names from a dataset cannot end one, whatever they contain."""
    lead = f"{' ' * indent}# "
    for paragraph in paragraphs:
        text = "".join(letter if letter.isprintable() else " " for letter in paragraph)
        # Such a one stays on one line, to be copied.
        is_alternative = text.startswith(" ") or isinstance(paragraph, Setting)
        wrapped = textwrap.wrap(
            text, _WIDTH - len(lead), break_long_words=False, break_on_hyphens=False
        )
        for line in [text] if is_alternative else wrapped or [""]:
            yield f"{lead}{line}".rstrip()
