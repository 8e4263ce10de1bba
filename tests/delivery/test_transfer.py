"""Which batches are on the trainer's device. The CPU stands in for that device."""

import itertools
import weakref

import numpy as np
import pytest
import torch

from ingest.delivery import transfer
from ingest.delivery.transfer import Link, TransferQueue
from tests.gpu import checks
from tests.support import NUMBERS, config_for, local_loader, wait_until

DEVICE = torch.device("cpu", 0)
each_path = pytest.mark.parametrize("prefetches", [True, False], ids=["thread", "no_thread"])


class StandIn(Link):
    """A link that makes copies, and keeps track of them and of its "pinned" tensors."""

    def __init__(self):
        super().__init__(DEVICE)
        self.on_host, self.on_device, self.most = [], [], 0

    def pinned(self, shape, dtype):
        tensor = torch.ones(shape, dtype=getattr(torch, dtype.name))
        self.on_host.append(weakref.ref(tensor))
        return tensor

    def send(self, tensors):
        moved = {name: tensor.clone() for name, tensor in tensors.items()}
        self.on_device += map(weakref.ref, moved.values())
        self.most = max(self.most, self.device_bytes())
        return lambda: moved

    def device_bytes(self):
        return live_bytes(self.on_device)


def live_bytes(references):
    return sum(getattr(reference(), "nbytes", 0) for reference in references)


@pytest.fixture
def link(monkeypatch):
    link = StandIn()
    monkeypatch.setattr(transfer, "link_to", lambda device: link if device else None)
    return link


def queued(link, count):
    """Returns the getters of `count` batches of one byte each, which holds the batch's number."""
    queue, byte = TransferQueue(link), np.dtype(np.uint8)
    return [queue.add({"x": link.pinned((1,), byte).fill_(n), "task": [n]}) for n in range(count)]


def test_only_the_next_batch_is_sent_and_it_gives_up_its_pinned_copy(link):
    getters = queued(link, 50)
    for number, get in enumerate(getters):
        assert (link.device_bytes(), live_bytes(link.on_host)) == (1, 49 - number)
        assert get() == {"x": number, "task": [number]}
    assert link.device_bytes() == 0


def test_dropped_batches_make_room_and_loaders_do_not_share_it(link):
    getters, others = queued(link, 6), queued(link, 6)
    assert link.device_bytes() == 2
    del getters[:3]
    assert getters[0]()["x"] == 3 and others[0]()["x"] == 0
    assert link.device_bytes() == 2
    del getters, others
    assert link.device_bytes() == live_bytes(link.on_host) == 0


def test_a_batch_that_was_sent_during_validation_can_be_trained_on(link):
    first, second = queued(link, 2)
    with torch.inference_mode():
        first()
    assert not second()["x"].is_inference()


def test_abandoned_epochs_leave_nothing_on_the_device(marked, link):
    config = config_for(marked, NUMBERS, batch_size=4)
    with local_loader(config, sampler=range(300), format="torch", device=DEVICE) as loader:
        for _ in range(4):
            for batch in itertools.islice(loader, 2):
                size = sum(tensor.nbytes for tensor in checks.tensors_of(batch).values())
            assert batch["index"].tolist() == [4, 5, 6, 7]
    del batch
    assert link.most <= 3 * size  # The trainer's, and two that wait.
    wait_until(lambda: link.device_bytes() == live_bytes(link.on_host) == 0, 10)


@each_path
def test_batches_equal_the_cpus(marked, link, prefetches):
    config = checks.clips_config(marked, 16, passes=1)
    checks.check_batches_equal_the_cpus(config, DEVICE, prefetches, lambda: None)


@each_path
def test_at_most_two_batches_wait(marked, link, prefetches):
    config = config_for(marked, NUMBERS, decode_workers=0)
    checks.check_at_most_two_wait(config, DEVICE, prefetches, link.device_bytes)


@pytest.mark.slow
def test_the_built_in_policy_learns_in_bf16(marked, link):
    waits = checks.train_in_bf16(checks.clips_config(marked, 16, batch_size=8), DEVICE, steps=20)
    assert len(waits) == 20
