"""Writes docs/reference/settings.md from the schema."""

import json
import re
from pathlib import Path

import ingest

ROOT = Path(__file__).parent.parent
# Each section's model, and the heading and the indentation that its keys have in reference.yaml.
SECTIONS = {
    "mixture": ("MixtureConfig", "mixture", 2),
    "mixture.datasets.N": ("DatasetConfig", "mixture", 6),
    "sample": ("SampleConfig", "sample", 2),
    "sample.streams.NAME": ("StreamConfig", "sample", 6),
    "loader": ("LoaderConfig", "loader", 2),
    "train": ("TrainConfig", "train", 2),
}
WORDS = {"string": "text", "integer": "whole number", "boolean": "true, false", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def meanings():
    found, heading = {}, None
    for line in (ROOT / "train/configs/reference.yaml").read_text().splitlines():
        if match := re.fullmatch(r"([ -]+)(\w+):.*?  # (.*)", line):
            found[heading, len(match[1]), match[2]] = match[3]
        heading = line[:-1] if re.fullmatch(r"\w+:", line) else heading
    return found


def allowed(schema):
    if "anyOf" in schema:
        return ", ".join(map(allowed, schema["anyOf"]))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = schema.get("type", "object")
    limits = [
        f"{sign} {schema[key]:g}"
        for key, sign in BOUNDS.items()
        if abs(schema.get(key, 1e99)) < 1e18
    ]
    return " ".join(
        [WORDS.get(kind, "list" if kind == "array" else kind), " and ".join(limits)]
    ).strip()


def page():
    models, meaning = ingest.Config.model_json_schema()["$defs"], meanings()
    lines = [
        "# Every setting",
        "",
        "`make docs` writes this page from the schema.",
    ]
    for title, (model, heading, indent) in SECTIONS.items():
        lines += [
            "",
            f"## `{title}`",
            "",
            "| Key | Takes | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for key, schema in models[model]["properties"].items():
            default = f"`{json.dumps(schema['default'])}`" if "default" in schema else "required"
            text = meaning[heading, indent, key].replace("<", "&lt;")
            lines.append(f"| `{key}` | {allowed(schema)} | {default} | {text} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/reference/settings.md").write_text(page())
