"""A full cache replaces only the entries that its node no longer reads."""

import os
import random

import pytest

from ingest.storage.cache import paths
from ingest.storage.cache.node_cache import CacheNamespace, NodeCache
from ingest.storage.cache.review import start_review
from ingest.storage.cache.slots import SlotFile

NAMESPACE = CacheNamespace.of("a dataset", 0)


def read(folder, numbers, is_guest=False):
    """Reads these entries at random from a cache with room for 100, and returns those it has."""
    cache = NodeCache(folder / paths.FRAMES, lambda _: 10_050_000, [NAMESPACE])
    cache.is_guest = is_guest
    files = [SlotFile(cache.path(NAMESPACE, n), "", 2, 50_000) for n in range(400)]
    for number in random.Random(0).choices(numbers, k=3000):
        cache.note_lookup(files[number].path)
        cache.admit(files[number])
    return {number for number, file in enumerate(files) if file.path.exists()}


@pytest.fixture
def full(tmp_path):
    assert read(tmp_path, range(100)) == set(range(100))
    for path in tmp_path.glob("*/*/*"):
        os.utime(path, (1, 1))  # An earlier run has written them.
    return tmp_path


def test_without_a_review_nothing_is_replaced(full):
    assert read(full, range(100, 200)) == set(range(100))


def test_only_unused_entries_are_replaced_though_the_new_ones_do_not_all_fit(full):
    start_review(str(full))
    found = read(full, range(50, 250))
    assert len(found) == 100 and found >= set(range(50, 100)) and min(found) == 50
    assert read(full, range(250, 400)) == found  # The review has ended.


def test_a_guest_replaces_nothing_and_leaves_half_of_the_room(full):
    start_review(str(full))
    assert read(full, range(100, 200), is_guest=True) == set(range(100))
    assert len(read(full / "empty", range(100), is_guest=True)) == 50
