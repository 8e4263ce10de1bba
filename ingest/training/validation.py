"""Computes the loss on held-out episodes, overall and for each dataset."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

import ingest

Batch = dict[str, Any]
HeldOut = list[tuple[int, Batch]]  # Batches of one dataset each, with that dataset's number.


@contextmanager
def reading_held_out(batches: ingest.Batches, count: int) -> Iterator[Future[HeldOut]]:
    """Reads `count` validation batches in the background, until the context ends.

    They are read once and kept, so that losses are comparable and validation never waits for data
    again.
    """
    with ThreadPoolExecutor(1) as thread, batches:  # Closing the batches ends the thread.
        yield thread.submit(_read, batches, count)


def _read(batches: ingest.Batches, count: int) -> HeldOut:
    held_out = []
    with batches:
        for batch in itertools.islice(batches, count):
            for number in batch["dataset_index"].unique().tolist():
                rows = (batch["dataset_index"] == number).nonzero().flatten().tolist()
                held_out.append((number, {key: _take(v, rows) for key, v in batch.items()}))
    return held_out


def validate(
    model: torch.nn.Module,
    held_out: HeldOut,
    names: list[str],
    precision: AbstractContextManager[Any],
    group: Any,
) -> dict[str, Any]:
    """Returns the losses for the step's line in metrics.jsonl. All ranks must call it."""
    totals = torch.zeros(2, len(names), dtype=torch.float64)
    model.eval()
    with torch.no_grad(), precision:
        for number, batch in held_out:
            count = len(batch["position"])
            totals[0, number] += model(batch).item() * count
            totals[1, number] += count
    model.train()
    dist.all_reduce(totals, group=group)
    losses, counts = totals.tolist()
    each = {name: losses[at] / counts[at] for at, name in enumerate(names) if counts[at]}
    return {"validation_loss": sum(losses) / sum(counts), "validation_loss_by_dataset": each}


def _take(values: Any, rows: list[int]) -> Any:
    return values[rows] if isinstance(values, torch.Tensor) else [values[row] for row in rows]
