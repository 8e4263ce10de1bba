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
# Of one dataset: its consumed draws, and then those that each of its changes has recorded.
Consumed = list[Pairs]
# The last that were packed, and their text. They change only with the phase.
_last: list[tuple[list[Consumed], str]] = []


def packed(state: dict[str, Any], consumed: list[Consumed]) -> dict[str, Any]:
    """Completes a state's JSON form with each dataset's consumed draws."""
    parts, by_name = {}, dict(zip(state["datasets"], consumed, strict=True))
    if sum(len(pairs) for own in consumed for pairs in own) > _PLAIN_PAIRS:
        text = next((text for draws, text in _last[:1] if draws == consumed), None)
        text = text or _compress([[*map(_steps, own)] for own in consumed])
        _last[:] = [(consumed, text)]
        # The names are listed, since a checkpoint's format need not keep the order of a mapping.
        parts["spent"], parts["spent_by"] = text, _compress(list(by_name))
    else:
        state["datasets"] = _with_consumed(state["datasets"], by_name)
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
        spent = zip(_decompress(parts["spent_by"]), _decompress(parts["spent"]), strict=True)
        by_name = {name: [*map(_pairs, own)] for name, own in spent}
        state["datasets"] = _with_consumed(saved["datasets"], by_name)
    return state


def _with_consumed(datasets: Mapping[str, Any], consumed: dict[str, Consumed]) -> dict[str, Any]:
    completed = {name: dict(dataset) for name, dataset in datasets.items()}
    for name, dataset in completed.items():
        own, *earlier = ([*map(list, pairs)] for pairs in consumed[name])
        dataset |= {"spent": own} if own else {}
        if earlier:
            changes = zip(dataset["changes"], earlier, strict=True)
            dataset["changes"] = [{**change, "consumed": pairs} for change, pairs in changes]
    return completed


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
