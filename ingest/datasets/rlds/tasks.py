"""Finds an episode's instructions. RLDS has no standard place for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets.rlds.specs import STEPS, Spec
from ingest.errors import ConfigError, did_you_mean

# The last part of a key, in order of preference.
_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "language_instruction_2",
    "language_instruction_3",
    "task_description",
    "prompt",
    "language",
    "task",
)
_SHORTEST_PADDED = 32  # Fewer integers are tokens or a label, and not the bytes of a sentence.


def task_keys(specs: Mapping[str, Spec], chosen: object) -> list[str]:
    """Returns the features that may hold the instruction, best first, or the `chosen` one."""
    usable = [key for key, spec in specs.items() if spec.is_text or _is_padded_text(key, spec)]
    if chosen is not None:
        names = {key.removeprefix(STEPS): key for key in usable}
        if not isinstance(chosen, str) or chosen not in names:
            raise ConfigError(
                f"format_args.task_key is {chosen!r}, which is none of its text features. "
                + did_you_mean(str(chosen), names)
            )
        return [names[chosen]]
    ranked = [
        (not key.startswith(STEPS), _NAMES.index(name), key.count("/"), key)
        for key in usable
        if (name := key.rpartition("/")[2]) in _NAMES
    ]
    return [key for *_, key in sorted(ranked)]


def find_tasks(
    keys: Sequence[str], read: Callable[[str], NDArray[Any] | None]
) -> tuple[list[str], Ints]:
    """Returns the distinct texts of the first feature that has any, and each step's index in them.

    `read` returns a feature's values, or None if the episode lacks it.
    """
    for key in keys:
        values, numbers = read(key), dict[str, int]()
        if values is None:
            continue
        texts = values if values.dtype == object else _unpadded(values)
        which = [numbers.setdefault(text, len(numbers)) for text in texts]
        if any(text.strip() for text in numbers):
            return list(numbers), np.array(which)
    return [], np.zeros(0, np.int64)


def _is_padded_text(key: str, spec: Spec) -> bool:
    """Returns whether it is like Language Table's instruction: UTF-8 as int32, padded with 0."""
    is_vector = len(spec.shape) == 1 and spec.size >= _SHORTEST_PADDED and not spec.unsupported
    return is_vector and spec.dtype in ("int32", "uint8") and key.endswith("/instruction")


def _unpadded(values: NDArray[Any]) -> list[str]:
    """Decodes padded text. There is none if the integers turn out to be tokens."""
    codes = values.astype(np.uint8)
    try:
        texts = [row.tobytes().partition(b"\0")[0].decode() for row in codes]
    except UnicodeError:
        return []
    return texts if np.array_equal(codes, values) and "".join(texts).isprintable() else []
