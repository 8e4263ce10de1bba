"""The training loop that each Ray Train worker runs."""

import os
import time
from contextlib import closing, suppress
from typing import Any

import psutil
import ray.train
import ray.train.torch
import ray.util
import torch
import torch.distributed as dist

import ingest
from ingest.training import checkpoints
from ingest.training.metrics import STATUS, MetricsWriter, Recorder
from ingest.training.model import build, restore
from ingest.training.preemption import StopRequest
from ingest.training.run_dir import RunDir
from ingest.training.validation import Batch, read_held_out, validate

CONFIG = "config.json"
RESUMED_FROM = "train.resumed_from"  # The dataset's context holds its checkpoint under this key.
_GATHER_EVERY = 10  # Steps between writes to metrics.jsonl.


def train_loop(arguments: dict[str, Any]) -> None:
    """Trains until `train.steps`, the end of the data, or a stop request."""
    config: ingest.Config = arguments["config"]
    description, settings = arguments["description"], config.train
    run_dir, device = RunDir(config), ray.train.torch.get_device()
    if not run_dir.exists(CONFIG):
        raise ingest.SetupError(
            f"A trainer's node cannot see {run_dir.location}. Put train.run_dir on a disk that "
            "all nodes share, or on object storage."
        )
    shard = ray.train.get_dataset_shard("train")
    held_out = None
    if config.mixture.has_validation:
        _set_stage("Reading the validation samples", run_dir)
        held_out = read_held_out(config, device)
    _set_stage("Starting the decode workers", run_dir)
    batches = ingest.batches(shard, config, device=device)

    torch.manual_seed(config.loader.seed)
    model, optimizer = build(settings, description, device)
    step = 0
    if saved := shard.get_context().get_config(RESUMED_FROM):
        with run_dir.storage_errors("read"):
            restore(model, optimizer, run_dir, saved)
        step = saved.step
    torch.manual_seed(hash((config.loader.seed, step, dist.get_rank())) % 2**63)
    ddp_model = ray.train.torch.prepare_model(model, move_to_device=False)
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and device.type == "cuda")
    precision = torch.autocast(device.type, torch.bfloat16, enabled=bf16)

    bind_gloo_to(ray.util.get_node_ip_address())
    # Bookkeeping has a separate Gloo group, so that it never waits for the GPU.
    cpu_group: Any = dist.new_group(backend="gloo")
    names = [dataset["name"] for dataset in description["datasets"]]
    recorder = Recorder(batches, names, settings.log_samples)
    writer = MetricsWriter(run_dir, step) if dist.get_rank() == 0 else None
    saver, saved_step = checkpoints.Saver(run_dir, settings.keep_checkpoints), step

    def flush(checkpoint: bool) -> None:
        """Writes all ranks' metrics, and optionally a checkpoint. All ranks must call it."""
        lines = recorder.gather(cpu_group)
        data = batches.state_dict(all_ranks=cpu_group) if checkpoint else None
        if writer:
            writer.write(lines)
            if data:
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saver.save(step, weights, data, before=writer.persist)

    last_batch = None
    with batches, closing(StopRequest(run_dir, cpu_group)) as stop:
        while step < settings.steps and not stop.is_requested():
            batch = next(batches, None) if config.loader.passes else next(batches)
            if config.loader.passes and not _on_any_rank(batch is not None, cpu_group):
                break
            if writer and last_batch is None:
                writer.update_status(first_batch_at=time.time())
            step += 1
            last_batch = batch or last_batch or _dummy_batch(description, device)
            with precision:
                # A rank whose shard of a finite dataset has ended still joins the all-reduce.
                loss = ddp_model(last_batch) * (batch is not None)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            extra, is_due = {}, step % settings.validate_every == 0 or step == settings.steps
            if held_out is not None and is_due:
                extra = validate(model, held_out, names, precision, cpu_group)
            if batch:
                recorder.record(step, loss, batch, **extra)
            if step % settings.checkpoint_every == 0:
                flush(checkpoint=True)
                saved_step = step
            elif step % _GATHER_EVERY == 0:
                flush(checkpoint=False)
        flush(checkpoint=step != saved_step)
    saver.wait()
    if writer:
        writer.close(saver.skipped)


def _set_stage(stage: str, run_dir: RunDir) -> None:
    """Names the current stage of the start, for the progress bar."""
    if dist.get_rank() == 0:
        with suppress(OSError):
            run_dir.write_json(STATUS, {"stage": stage}, durable=False)


def _on_any_rank(condition: bool, group: Any) -> bool:
    count = torch.tensor(int(condition))
    dist.all_reduce(count, group=group)
    return bool(count)


def _dummy_batch(description: dict[str, Any], device: torch.device) -> Batch:
    """Makes a batch for a rank that had none. Nothing is masked, so masked means are finite."""
    batch: Batch = {}
    for name, dtype in description["dtypes"].items():
        if dtype == "str":
            batch[name] = [""] * 2
        else:
            shape, value = (2, *description["shapes"][name]), name.endswith("_mask")
            batch[name] = torch.full(shape, value, dtype=getattr(torch, dtype), device=device)
    return batch


def bind_gloo_to(address: str) -> None:
    """Makes process groups that are created from now on use the interface that has `address`.

    Gloo would listen on whatever the host's name resolves to. On Debian and Ubuntu that is often
    127.0.1.1, which no other node can reach. A choice that the user has made is kept.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
