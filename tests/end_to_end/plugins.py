"""A hook and a model that record where they run, in the folder that WITNESS names.

While that folder has a file `slow`, the workers are slow. A file `stall` hangs the next checkpoint.
"""

import collections
import os
import time
from pathlib import Path


def _witness(name):
    return Path(os.environ["WITNESS"], name)


def _record(role):
    _witness(f"{role}-{os.environ['NODE_NAME']}-{os.getpid()}").touch()


def record_worker(sample):
    if sample["position"] % 32 == 0:
        _record("worker")
        if _witness("slow").exists():
            time.sleep(0.15)
    return sample


def add_worker(sample):
    return sample | {"pid": os.getpid(), "node": os.environ.get("NODE_NAME", "driver")}


class _StallsWhenSaved:
    def __reduce__(self):
        if _witness("stall").exists():
            _witness("stall").rename(_witness("stalled"))
            time.sleep(300)
        return collections.OrderedDict, ()


def recording_model(description):
    """Returns the default policy, with rank 1 made slower than rank 0."""
    import torch.distributed as dist

    from ingest.training.policy import ChunkPolicy

    class Policy(ChunkPolicy):
        def forward(self, batch):
            time.sleep(0.02 * dist.get_rank())
            return super().forward(batch)

        def get_extra_state(self):
            return _StallsWhenSaved()

        def set_extra_state(self, state):
            assert state == {}

    _record("trainer")
    return Policy(description, width=8)
