"""Parses features.json, in each form that TensorFlow Datasets has written it."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ingest.errors import DataError

STEPS = "steps/"
_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16")
_STRING_DTYPES = ("string", "object", "str", "bytes")
_SMALLEST_SIDE = 16  # A tensor with a shorter side is a matrix of numbers, and no picture.
# By the name of a feature's class, the field that has its content in the newest form.
_FIELDS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "LabeledImage": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
}


@dataclass(frozen=True)
class Spec:
    """One list of a record. The shape is that of one step, or else of the episode's value."""

    stored_key: str
    dtype: str = ""  # NumPy's name, or "string".
    shape: tuple[int, ...] = ()  # An open length is -1.
    encoding: str = "none"  # Or "bytes" or "zlib" for a tensor, or "image" for an image file.
    unsupported: str | None = None  # What it is, if it cannot be read.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_text(self) -> bool:
        return self.dtype == "string" and self.size == 1 and not self.unsupported

    @property
    def is_picture(self) -> bool:
        """Whether it is an image, or a tensor that has the shape of colour or depth."""
        if self.encoding == "image":
            return True
        sides, channels = self.shape[:2], self.shape[2:]
        if len(sides) < 2 or min(sides) < _SMALLEST_SIDE or self.dtype in ("string", "bool"):
            return False
        if not channels:
            return "depth" in self.stored_key.lower()
        return channels == (1,) or (channels == (3,) and self.dtype == "uint8")


def parse_specs(tree: Mapping[str, Any]) -> dict[str, Spec]:
    """Returns a spec for each leaf, by its path. Call it within `parsing`."""
    specs = dict(_leaves(tree, ""))
    if not any(key.startswith(STEPS) for key in specs):
        raise DataError(
            "it has no sequence named steps, so the dataset is not RLDS. Give the path of one "
            "that is, or read this one with an ingest.EpisodeSource."
        )
    return dict(sorted(specs.items()))


def field_of(message: Mapping[str, Any], name: str) -> Any:
    """Returns a field of a protobuf message in JSON, where names are in camel or snake case."""
    return message.get(name, message.get(re.sub("([A-Z])", r"_\1", name).lower()))


def _leaves(node: Mapping[str, Any], path: str) -> Iterator[tuple[str, Spec]]:
    kind, content = _content(node)
    if kind == "featuresDict":
        for name, inner in content.items():
            yield from _leaves(inner, f"{path}/{name}" if path else name)
    elif kind == "sequence":
        for key, spec in _leaves(content["feature"], path):
            yield key, spec if path == "steps" else _repeated(spec, content.get("length"))
    else:
        yield path, _leaf(kind, content, path)


def _content(node: Mapping[str, Any]) -> tuple[str, Any]:
    """Returns a feature's kind, as in `_FIELDS` or else its class's name, and its content."""
    name = (node.get("type") or field_of(node, "pythonClassName") or "").rpartition(".")[2]
    kind, is_message = _FIELDS.get(name, name), True
    if "type" in node:
        content, is_message = node["content"], bool(node.get("proto_cls"))
        content = json.loads(content) if isinstance(content, str) else content
    elif wrapped := field_of(node, "jsonFeature"):
        content, is_message = json.loads(wrapped["json"]), False
    else:
        kind = next((k for k in _FIELDS.values() if field_of(node, k) is not None), name)
        content = field_of(node, kind)
    return kind, content.get("features", {}) if is_message and kind == "featuresDict" else content


def _leaf(kind: str, content: Any, key: str) -> Spec:
    if kind == "text" and not (content or {}).get("use_encoder"):
        return Spec(key, "string")
    if kind == "classLabel":
        return Spec(key, "int64")
    if kind == "boundingBox":
        return Spec(key, "float32", (4,))
    if kind not in ("tensor", "image"):
        return Spec(key, unsupported=f"{kind or 'unknown'} feature")
    sides = content.get("shape") or ()
    sides = sides.get("dimensions", ()) if isinstance(sides, dict) else sides
    shape = tuple(-1 if side is None else int(side) for side in sides)
    dtype = str(content.get("dtype", "uint8" if kind == "image" else ""))
    if kind == "image":
        spec = Spec(key, dtype, shape or (-1, -1, 3), "image")
        is_read = dtype == "uint8" or (dtype in ("uint16", "float32") and shape[2:] == (1,))
        is_read = is_read and len(spec.shape) == 3
    else:
        encoding = str(content.get("encoding") or "none").lower()
        spec = Spec(key, "string" if dtype in _STRING_DTYPES else dtype, shape, encoding)
        is_read = bool(_DTYPES.fullmatch(dtype)) and encoding in ("none", "bytes", "zlib")
        is_read = (is_read or spec.is_text) and min(shape, default=1) > 0
    about = f"{kind} of {dtype} {[side if side >= 0 else None for side in shape]}"
    return spec if is_read else replace(spec, unsupported=about)


def _repeated(spec: Spec, length: Any) -> Spec:
    """Returns the spec of a sequence. Only one of plain numbers, of a fixed length, is read."""
    length = int(length or -1)
    if spec.unsupported or length < 1 or spec.encoding != "none" or spec.dtype == "string":
        return replace(spec, unsupported=f"sequence of {spec.unsupported or spec.dtype}")
    key, suffix = spec.stored_key, "/ragged_flat_values"
    is_ragged = key.startswith(STEPS) or key.endswith(suffix)
    stored_key = key.removesuffix(suffix) + suffix if is_ragged else key
    return replace(spec, stored_key=stored_key, shape=(length, *spec.shape))
