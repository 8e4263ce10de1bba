"""Computes the loss on held-out episodes, overall and for each dataset."""

import itertools
from contextlib import AbstractContextManager
from typing import Any

import ray.train
import torch
import torch.distributed as dist

import ingest

Batch = dict[str, Any]


def read_held_out(config: ingest.Config, device: torch.device) -> list[tuple[int, Batch]]:
    """Reads the validation batches, split by dataset, each with its dataset's number.

    They are read once and kept, so that losses are comparable and validation never waits for data.
    """
    shard, held_out = ray.train.get_dataset_shard("validation"), []
    with ingest.batches(shard, config, device=device) as batches:
        for batch in itertools.islice(batches, config.train.validation_batches):
            for number in batch["dataset_index"].unique().tolist():
                rows = (batch["dataset_index"] == number).nonzero().flatten().tolist()
                held_out.append((number, {key: _take(v, rows) for key, v in batch.items()}))
    return held_out


def validate(
    model: torch.nn.Module,
    held_out: list[tuple[int, Batch]],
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
