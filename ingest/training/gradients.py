"""Computes a batch's gradients, in micro-batches if it is larger than the config's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ingest.training.validation import Batch


def backward(
    model: torch.nn.Module,
    batch: Batch,
    micro_batches: int,
    precision: AbstractContextManager[Any],
    weight: float,
) -> torch.Tensor:
    """Accumulates the gradients of the batch's mean loss times `weight`, and returns that loss.

    Under DDP, only the last micro-batch exchanges gradients with the other ranks.
    """
    size, losses = len(batch["position"]), []
    count = min(micro_batches, size)
    no_sync: Any = getattr(model, "no_sync", nullcontext)
    for number in range(count):
        start, stop = size * number // count, size * (number + 1) // count
        part = batch if count == 1 else {key: values[start:stop] for key, values in batch.items()}
        with nullcontext() if stop == size else no_sync():
            with precision:
                loss = model(part) * (weight * (stop - start) / size)
            loss.backward()
        losses.append(loss.detach())
    return sum(losses[1:], losses[0])
