"""A batch is the trainer's own, although its memory is reused once the trainer drops it."""

import multiprocessing.reduction
import pickle
import weakref

import numpy as np
import pytest
import torch

from ingest.delivery.collate import SPARE_BATCHES, make_collate


def block(value, dtype="uint8"):
    column = np.full((2, 1 << 19), value, dtype)
    column.flags.writeable = False  # As in the object store.
    return {"top": column}


def memory_of(array):
    """Returns a weak reference to the recycled memory below an array."""
    return weakref.ref(array.base.base.obj)


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_memory_is_reused_only_after_the_last_view_is_gone(format):
    collator = make_collate(format, None)()
    first = collator([block(1), block(2)])()["top"]
    first[0] = 9
    address, view = np.asarray(first).ctypes.data, first[:, 5]
    del first
    later = [collator([block(3), block(4)])()["top"] for _ in range(3)]
    assert view.tolist() == [9, 1, 2, 2]
    del view
    smaller = collator([block(5)])()["top"]
    assert np.asarray(smaller).ctypes.data == address
    assert len(smaller) == 2 and (smaller == 5).all()
    assert all(batch[:, 0].tolist() == [3, 3, 4, 4] for batch in later)


def test_a_batch_that_was_sent_to_another_process_does_not_change():
    collator = make_collate("torch", None)()
    batch = collator([block(1)])()
    received = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(batch))
    del batch
    assert (collator([block(2)])()["top"] == 2).all()
    assert torch.equal(received["top"], torch.ones(2, 1 << 19, dtype=torch.uint8))


def test_spare_memory_is_bounded_and_goes_with_the_collator():
    collator = make_collate("numpy", None)()
    kept, *batches = [collator([block(1)])()["top"] for _ in range(6)]
    memories = [memory_of(batch) for batch in batches]
    del batches
    assert sum(memory() is not None for memory in memories) == SPARE_BATCHES
    del collator
    assert all(memory() is None for memory in memories) and (kept == 1).all()


def test_blocks_of_different_types_are_promoted():
    batch = make_collate("numpy", None)()([block(1), block(0.5, "float32")])()["top"]
    assert batch[:, 0].tolist() == [1, 1, 0.5, 0.5]
