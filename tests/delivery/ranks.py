"""Runs all ranks of a job in this process, on the store of a process group."""

from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (It registers the backend.)

import ingest
from ingest.delivery import consistency, nodes, progress_store


@contextmanager
def process_group(world_size, store=None):
    """Makes a process group in which no rank is waited for, and gives its store."""
    store = store or dist.HashStore()
    with (
        mock.patch.multiple(progress_store, _LAG_TIMEOUT_S=0, _publishers={}),
        mock.patch.multiple(nodes, _WAIT_S=0, _settled_alone=set()),
        mock.patch.multiple(consistency, _agreed={}),
    ):
        dist.init_process_group("fake", store=store, rank=0, world_size=world_size)
        try:
            yield store
        finally:
            dist.destroy_process_group()


def rank_loader(config, caches, rank, state=None, **options):
    """Returns the loader of a rank that has the cache folder `caches[rank]`."""
    own = config.replace({"loader.cache_dir": str(caches[rank]), "loader.decode_workers": 0})
    loader = ingest.loader(own, rank=rank, world_size=len(caches), format="numpy", **options)
    if state:
        loader.load_state_dict(state)
    return loader


@contextmanager
def job(config, caches, state=None, store=None, **options):
    """Gives a loader for each of `caches`, and closes them afterwards."""
    with process_group(len(caches), store):
        loaders = [rank_loader(config, caches, r, state, **options) for r in range(len(caches))]
        try:
            yield loaders
        finally:
            for loader in loaders:
                loader.close()


def cached_shares(loaders):
    """Runs one epoch, and returns the share of each rank's frames that came from its cache."""
    for loader in loaders:
        for _ in loader:
            pass
    return [loader.stats.cached_frames / loader.stats.frames for loader in loaders]
