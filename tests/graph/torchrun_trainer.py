"""A user's script for torchrun: torchrun_trainer.py CONFIG FOLDER. Only rank 0 saves."""

import json
import os
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import ingest
from tests.graph.cluster.preempted_trainer import assert_private_ray
from tests.support import leave_all_to_workers, wait_until

leave_all_to_workers()
folder, seen = Path(sys.argv[2]), []
rank = int(os.environ.pop("RANK"))  # As under Lightning, which builds the loader first.
config = ingest.load_config(sys.argv[1])
if rank == 0:
    unused = ingest.loader(config)
loader = ingest.loader(config)
dist.init_process_group("gloo", rank=rank)
if rank == 0:
    next(iter(loader))  # As to log an image.
for step, batch in enumerate(loader, 1):
    if step <= 11:  # After that, the other rank runs ahead, as under gradient accumulation.
        dist.all_reduce(torch.ones(1))
    seen += batch["position"].tolist()
    if step == 11:
        if dist.get_rank() == 0:
            wait_until((folder / "ahead").exists)
            (folder / "state.json").write_text(json.dumps(loader.state_dict()))
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    if step == 30:
        (folder / "ahead").touch()
        break
assert batch["raylet"][0]
(folder / f"node-{rank}").write_text(batch["raylet"][0])
for child in psutil.Process().children():
    if "ingest.graph.cluster.head_process" in " ".join(child.cmdline()):
        (folder / "head").write_text(str(child.pid))
assert_private_ray(psutil.Process().children(recursive=True))
dist.barrier()
dist.destroy_process_group()
