"""A loop for torchrun that saves on SIGTERM, and resumes with no sample lost or repeated.

torchrun --nproc-per-node=8 train/examples/torchrun_loop.py CONFIG FOLDER STEPS

The config needs the streams `state` and `actions`. All nodes must see FOLDER.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ingest

CHECKPOINT_EVERY = 1000
config, path, steps = (
    ingest.load_config(sys.argv[1]),
    Path(sys.argv[2], "last.pt"),
    int(sys.argv[3]),
)
terminated = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: terminated.set())

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

shapes = ingest.describe(config)["shapes"]
inputs, outputs = (torch.Size(shapes[name]).numel() for name in ("state", "actions"))
model = DistributedDataParallel(torch.nn.Linear(inputs, outputs).to(device))
optimizer = torch.optim.AdamW(model.parameters())

with ingest.loader(config, device=device) as loader:
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": loader}
    step = 0
    if path.exists():
        saved = torch.load(path, map_location="cpu")
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    stop = torch.tensor(int(step >= steps))
    while not stop:  # With loader.passes, each round is an epoch.
        for batch in loader:
            step += 1
            predicted = model(batch["state"].flatten(1))
            loss = torch.nn.functional.mse_loss(predicted, batch["actions"].flatten(1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            # The ranks get the signal at different moments, and must all stop after the same step.
            dist.all_reduce(stop.fill_(terminated.is_set() or step >= steps))
            if dist.get_rank() == 0 and (stop or step % CHECKPOINT_EVERY == 0):
                saved = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
                with ingest.atomic_write(path) as file:
                    torch.save(saved, file)
                print(f"step {step}: loss {loss.item():.3f}, saved", flush=True)
            if stop:
                break
dist.barrier()
dist.destroy_process_group()
