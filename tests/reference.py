"""Writes docs/reference/settings.md and train/configs/reference.yaml from the schema."""

import json
import textwrap
from pathlib import Path

import ingest

ROOT = Path(__file__).parent.parent
SCHEMA = ingest.Config.model_json_schema()
TYPE_NAMES = {"string": "text", "boolean": "true, false", "object": "mapping", "array": "list"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
# The YAML has one entry of each of these, so that their keys are written out too.
EXAMPLE_PATH, EXAMPLE_STREAM = "data/example", "example"


def resolve(schema):
    return SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def nested_models(schema, path=""):
    """Yields the path and the schema of each model that a setting holds directly."""
    schema = resolve(schema)
    if "properties" in schema:
        yield path, schema
        return
    for choice in [*schema.get("anyOf", ()), *schema.get("allOf", ())]:
        yield from nested_models(choice, path)
    for key, step in (("items", "N"), ("additionalProperties", "NAME")):
        if isinstance(schema.get(key), dict):
            yield from nested_models(schema[key], f"{path}.{step}")


def all_models(model=SCHEMA, prefix=""):
    """Yields the path and the schema of each model below `model`, at any depth."""
    for key, setting in model["properties"].items():
        for path, inner in nested_models(setting, prefix + key):
            yield path, inner
            yield from all_models(inner, f"{path}.")


def description(schema):
    return " ".join(schema["description"].split())


def allowed_values(schema):
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(map(allowed_values, schema["anyOf"])))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = schema.get("type", "object")
    bounds = [f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if key in schema]
    bounds = [bound for bound in bounds if "e+18" not in bound]  # Those of int64 go unsaid.
    return f"{TYPE_NAMES.get(kind, kind)} {' and '.join(bounds)}".strip()


def page():
    lines = [
        "# Every setting",
        "",
        "`make docs` writes this page from the schema. [Config](config.md) has the rest. In a",
        "heading, N is an index into a list, and NAME is a key that you choose.",
    ]
    models = list(all_models())
    for model in {model["title"]: model for _, model in models}.values():
        *others, path = [path for path, other in models if other["title"] == model["title"]]
        also = "".join(f" It is also at `{other}`." for other in others)
        lines += ["", f"## `{path}`", "", description(model) + also, ""]
        lines += ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        for key, setting in model["properties"].items():
            default = f"`{json.dumps(setting['default'])}`" if "default" in setting else "required"
            takes = allowed_values(setting)
            lines.append(f"| `{key}` | {takes} | {default} | {description(setting)} |")
    return "\n".join(lines) + "\n"


def comment(text, indent, inset=""):
    first = f"{indent}# {inset}"
    return textwrap.wrap(
        text.replace("`", ""),
        100,
        initial_indent=first,
        subsequent_indent=first + inset,
        break_on_hyphens=False,
    )


def yaml_value(value):
    return value if isinstance(value, str) else json.dumps(value)


def yaml_lines(model, indent=""):
    for key, setting in model["properties"].items():
        inner = next((inner for _, inner in nested_models(setting)), None)
        if model is SCHEMA:
            yield ""
        yield from comment(description(setting), indent)
        if model is SCHEMA:
            yield from [f"{key}:", *yaml_lines(inner, "  ")]
        elif key in ("datasets", "streams"):
            entry = "-" if key == "datasets" else f"{EXAMPLE_STREAM}:"
            yield from [
                f"{indent}{key}:",
                f"{indent}  {entry}",
                *yaml_lines(inner, indent + "    "),
            ]
        else:
            for name, field in inner["properties"].items() if inner else ():
                default = (
                    f"default {yaml_value(field['default'])}" if "default" in field else "required"
                )
                yield from comment(f"{name} ({default}): {description(field)}", indent, "  ")
            yield f"{indent}{key}: {yaml_value(setting.get('default', EXAMPLE_PATH))}"


def yaml_file():
    header = [
        "# Every key at its default. Only mixture.datasets, with a path for each, is required.",
        "# `make docs` writes this file from the schema.",
    ]
    return "\n".join([*header, *yaml_lines(SCHEMA)]) + "\n"


FILES = {"docs/reference/settings.md": page, "train/configs/reference.yaml": yaml_file}

if __name__ == "__main__":
    for name, generate in FILES.items():
        (ROOT / name).write_text(generate(), encoding="utf-8")
