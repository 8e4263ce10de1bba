"""Pinned copies, their overlap and bf16 on a real GPU. `make test-gpu` runs these, without Ray."""

import gc
import statistics

import pytest
import torch

from ingest.delivery.transfer import CudaLink
from tests.gpu import checks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU"),
]
each_path = pytest.mark.parametrize("prefetches", [True, False], ids=["thread", "no_thread"])
_SIDE = 224  # A batch of 32 clips is then 19 MB.


@pytest.fixture
def device():
    """The last GPU, since with several a call that forgets to select one goes to the first."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


@each_path
@pytest.mark.parametrize("busy_stream", ["trainer", "copy"])
def test_batches_equal_the_cpus_under_a_busy_stream(
    marked, device, prefetches, busy_stream, monkeypatch
):
    """A busy trainer's stream reads batches late, and a busy copy stream delivers them late."""
    send, are_pinned = CudaLink.send, []
    matrix = torch.ones(8192, 8192, device=device)

    def keep_busy(stream):
        if stream == busy_stream:
            for _ in range(8):
                matrix @ matrix

    def send_late(link, tensors):
        are_pinned.extend(tensor.is_pinned() for tensor in tensors.values())
        with torch.cuda.device(device), torch.cuda.stream(link._stream):
            keep_busy("copy")
        return send(link, tensors)

    monkeypatch.setattr(CudaLink, "send", send_late)
    config, selected = checks.clips_config(marked, _SIDE, passes=2), torch.cuda.current_device()
    checks.check_batches_equal_the_cpus(config, device, prefetches, lambda: keep_busy("trainer"))
    assert are_pinned and all(are_pinned)
    assert torch.cuda.current_device() == selected


@each_path
def test_at_most_two_batches_wait_on_the_gpu(marked, device, prefetches):
    gc.collect()  # Otherwise an earlier test's tensors could be freed meanwhile.
    config = checks.clips_config(marked, _SIDE)
    checks.check_at_most_two_wait(
        config, device, prefetches, lambda: torch.cuda.memory_allocated(device)
    )


def test_the_built_in_policy_learns_in_bf16(marked, device, capsys):
    waits = checks.train_in_bf16(checks.clips_config(marked, _SIDE), device, steps=200)
    cached = [1000 * wait for wait in waits[20:]]  # The first steps fill the frame cache.
    with capsys.disabled():
        print(
            f"\n{torch.cuda.get_device_name(device)}, fed by one thread: the wait per step has a "
            f"median of {statistics.median(cached):.2f} ms, and a maximum of {max(cached):.2f} ms."
        )
