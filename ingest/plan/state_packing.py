"""Compresses the parts of a data state that grow with a large run. A small state stays readable."""

import base64
import bz2
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ingest.plan.ranges import Pairs

_PLAIN_PAIRS, _PLAIN_DATASETS = 1000, 500
_BY_DATASET = "selections", "commits"
# The last consumed draws that were packed, and their text. They change only with the phase.
_last: list[tuple[list[Pairs], str]] = []


def packed(state: dict[str, Any], consumed: list[Pairs]) -> dict[str, Any]:
    """Completes a state's JSON form with each dataset's consumed draws."""
    parts = {}
    if sum(map(len, consumed)) > _PLAIN_PAIRS:
        if not (found := [text for draws, text in _last[:1] if draws == consumed]):
            _last[:] = [(consumed, _compress([*map(_steps, consumed)]))]
            found = [_last[0][1]]
        parts["spent"], parts["spent_by"] = found[0], _compress(list(state["datasets"]))
    else:
        for dataset, draws in zip(state["datasets"].values(), consumed, strict=True):
            dataset |= {"spent": [list(pair) for pair in draws]} if draws else {}
    if len(state["done"]) > _PLAIN_PAIRS:
        parts["done"] = _compress(_steps(state.pop("done")))
    if len(state["datasets"]) > _PLAIN_DATASETS:
        parts |= {key: _compress(state.pop(key)) for key in _BY_DATASET}
    return state | {"packed": parts} if parts else state


def unpacked(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undoes `packed`. Raises `ValueError` if the text is damaged."""
    if not (parts := saved.get("packed")):
        return saved
    state = {**saved, **{key: _decompress(parts[key]) for key in _BY_DATASET if key in parts}}
    if "done" in parts:
        state["done"] = _pairs(_decompress(parts["done"]))
    if "spent" in parts:
        # By name, since a checkpoint's format need not keep the order of a mapping.
        spent = dict(zip(_decompress(parts["spent_by"]), _decompress(parts["spent"]), strict=True))
        state["datasets"] = {
            name: {**dataset, "spent": _pairs(spent[name])}
            for name, dataset in saved["datasets"].items()
        }
    return state


def _steps(pairs: Pairs) -> list[int]:
    """Returns the lengths of the gaps and of the ranges, which compress far better than bounds."""
    steps: list[int] = np.diff([0, *itertools.chain.from_iterable(pairs)]).tolist()
    return steps


def _pairs(steps: list[int]) -> Pairs:
    bounds = list(itertools.accumulate(steps))
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _compress(value: Any) -> str:
    return _compress_text(json.dumps(value, separators=(",", ":")))


@functools.lru_cache(maxsize=4)
def _compress_text(text: str) -> str:
    return base64.b64encode(bz2.compress(text.encode())).decode()


def _decompress(text: str) -> Any:
    try:
        return json.loads(bz2.decompress(base64.b64decode(text)))
    except OSError as error:
        raise ValueError(f"its packed part is damaged: {error}") from None
