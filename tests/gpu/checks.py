"""The bodies of the GPU tests. They take a device, so tests/delivery runs them on a stand-in."""

import itertools
import time

import torch

import ingest
from ingest.training.policy import ChunkPolicy
from tests.support import NUMBERS, TOP, config_for, local_loader, wait_until


def clips_config(root, side, **loader):
    """Returns a config with clips of four square frames, which are padded."""
    streams = NUMBERS | {"top": {"source": TOP, "size": [side, side], "horizon": 4}}
    return config_for(root, streams, decode_workers=0, **loader)


def open_loader(config, device, prefetches):
    """Returns a loader without Ray. It has the prefetch thread that a pool has, or no thread."""
    if prefetches:
        return local_loader(config, format="torch", device=device)
    return ingest.loader(config, device=device)


def tensors_of(batch):
    return {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}


def check_batches_equal_the_cpus(config, device, prefetches, keep_busy):
    """Compares an epoch with the CPU's. `keep_busy` queues slow work on a stream at each step.

    Nothing waits for the device before the end. A batch is read only after the slow work and then
    dropped, so a read before its copy or an early reuse of its memory would change the result.
    """
    with open_loader(config, None, prefetches) as loader:
        expected = list(loader)
    found = []
    with open_loader(config, device, prefetches) as loader:
        for batch in loader:
            keep_busy()
            tensors = tensors_of(batch)
            assert {tensor.device.type for tensor in tensors.values()} == {device.type}
            found.append(batch | {name: tensor.clone() for name, tensor in tensors.items()})
    assert len(found) == len(expected) > 4
    for got, wanted in zip(found, expected, strict=True):
        assert list(got) == list(wanted) and got["task"] == wanted["task"]
        for name, tensor in tensors_of(wanted).items():
            torch.testing.assert_close(got[name].cpu(), tensor, rtol=0, atol=0)


def check_at_most_two_wait(config, device, prefetches, bytes_on_device):
    """Counts the batches on the device that the trainer does not hold, in an endless loader."""
    before = bytes_on_device()

    def waiting():
        return round((bytes_on_device() - before) / batch_bytes)

    with open_loader(config, device, prefetches) as loader:
        batch_bytes = sum(tensor.nbytes for tensor in tensors_of(next(iter(loader))).values())

        def let_the_queue_fill():
            wait_until(lambda: not prefetches or loader._epochs.reader._items.depth >= 3)

        let_the_queue_fill()
        assert waiting() == 1 + prefetches  # The batch that was peeked at, and the next.
        batches = iter(loader)
        next(batches)
        for _ in range(3):
            held = next(batches)
            let_the_queue_fill()
            assert waiting() == 1 + prefetches  # `held`, and the next.
        del held, batches
    wait_until(lambda: waiting() == 0, 10)


def train_in_bf16(config, device, steps):
    """Trains the built-in policy, checks that it learns, and returns each step's wait in seconds.

    A wait lasts until the batch can be read on the device, so it includes any copy that is left.
    """
    torch.manual_seed(0)
    model, types = ChunkPolicy(ingest.describe(config)).to(device), set()
    model.head.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses, waits = [], []
    with open_loader(config, device, prefetches=True) as loader:
        start = time.perf_counter()
        for batch in itertools.islice(loader, steps):
            batch["position"][0].item()
            waits.append(time.perf_counter() - start)
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())  # This waits for the whole step.
            start = time.perf_counter()
    assert types == {torch.bfloat16} and len(losses) == steps
    assert sum(losses[-3:]) < sum(losses[:3]) / 2, losses
    return waits
