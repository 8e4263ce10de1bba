"""A user's script for torchrun. Rank 0 alone saves its result, with the data state."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from witness import Model

import ingest

dist.init_process_group("gloo")
config = ingest.load_config("run.yaml", ["loader.batch_size=24", "loader.shards=3"])
loader, model, steps_with_workers = ingest.loader(config), Model({}), 0
for batch in loader:
    model(batch)
    dist.all_reduce(workers := torch.tensor(loader.workers), dist.ReduceOp.MIN)
    if (steps_with_workers := steps_with_workers + bool(workers)) == 60:
        break
if dist.get_rank() == 0:
    result = {"history": model.history, "state": loader.state_dict()}
    Path("result.json").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
