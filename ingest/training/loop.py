"""The training loop, which each trainer runs: under Ray Train, or alone on this machine."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.distributed as dist

import ingest
from ingest.training.advice import Setup
from ingest.training.checkpoints import Checkpoint
from ingest.training.gradients import backward
from ingest.training.metrics import MetricsWriter, Recorder
from ingest.training.model import build, restore
from ingest.training.run_dir import STATUS, RunDir
from ingest.training.saver import Saver
from ingest.training.stop_request import StopRequest
from ingest.training.validation import Batch, HeldOut, reading_held_out, validate

_GATHER_EVERY = 10  # Steps between writes to metrics.jsonl.


@dataclass(frozen=True)
class Trainer:
    """What the loop needs of whatever started it, beside an initialised process group."""

    device: torch.device
    cpus: float  # Of the cluster or the machine, for all trainers and decode workers together.
    saved: Checkpoint | None  # The checkpoint from which the training batches resume.
    start_training: Callable[[], ingest.Batches]
    start_validation: Callable[[], ingest.Batches]
    distribute: Callable[[torch.nn.Module], torch.nn.Module]  # Wraps the model, as DDP does.
    micro_batches: int = 1  # How many forward passes a batch is divided into.


def train_loop(config: ingest.Config, description: dict[str, Any], trainer: Trainer) -> bool:
    """Trains until `train.steps`, the end of the data, or a stop request. True means the last."""
    with ExitStack() as stack:
        # Both splits are read in the background, while the model is built.
        batches, held_out = stack.enter_context(trainer.start_training()), None
        if config.mixture.has_validation:
            reading = reading_held_out(trainer.start_validation(), config.train.validation_batches)
            held_out = stack.enter_context(reading)
        return _train(config, description, trainer, batches, held_out)


def _train(
    config: ingest.Config,
    description: dict[str, Any],
    trainer: Trainer,
    batches: ingest.Batches,
    held_out: Future[HeldOut] | None,
) -> bool:
    settings, run_dir, device = config.train, RunDir(config), trainer.device
    _set_stage("Building the model", run_dir)
    torch.manual_seed(config.loader.seed)
    model, optimizer = build(settings, description, device)
    step = 0
    if trainer.saved:
        with run_dir.storage_errors("read"):
            restore(model, optimizer, run_dir, trainer.saved)
        step = trainer.saved.step
    torch.manual_seed(hash((config.loader.seed, step, dist.get_rank())) % 2**63)
    ddp_model = trainer.distribute(model)
    _set_stage("Waiting for the first batch", run_dir)
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and device.type == "cuda")
    precision = torch.autocast(device.type, torch.bfloat16, enabled=bf16)

    # Bookkeeping has a separate Gloo group, so that it never waits for the GPU.
    cpu_group: Any = dist.new_group(backend="gloo")
    names = [dataset["name"] for dataset in description["datasets"]]
    recorder = Recorder(batches, names, settings.log_samples)
    log = batches.log_samples(settings.run_dir)
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    setup = Setup.of(config, description, trainer.cpus - threads * dist.get_world_size())
    writer = MetricsWriter(run_dir, step, setup) if dist.get_rank() == 0 else None
    saver, saved_step = Saver(run_dir, settings.keep_checkpoints), step

    def persist() -> None:
        """Stores what a run that resumes from the next checkpoint will not write again."""
        log.flush()
        if writer:
            writer.persist()

    def flush(checkpoint: bool) -> None:
        """Writes all ranks' metrics, and optionally a checkpoint. All ranks must call it."""
        lines = recorder.gather(cpu_group)
        data = batches.state_dict(all_ranks=cpu_group) if checkpoint else None
        if writer:
            writer.write(lines)
            if data:
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saver.save(step, weights, data, before=persist)

    last_batch, is_stopped = None, False
    with batches, closing(StopRequest(run_dir, cpu_group)) as stop:
        while step < settings.steps and not (is_stopped := stop.is_requested()):
            batch = next(batches, None) if config.loader.passes else next(batches)
            if config.loader.passes and not _on_any_rank(batch is not None, cpu_group):
                break
            if writer and last_batch is None:
                writer.update_status(first_batch_at=time.time())
            step += 1
            last_batch = batch or last_batch or _dummy_batch(description, device)
            # A rank whose shard of a finite dataset has ended still joins the all-reduce.
            weight = float(batch is not None)
            loss = backward(ddp_model, last_batch, trainer.micro_batches, precision, weight)
            optimizer.step()
            optimizer.zero_grad()
            extra, is_due = {}, step % settings.validate_every == 0 or step == settings.steps
            if held_out and held_out.done():
                held_out.result()  # A fault in that split need not wait for the first validation.
            if held_out and is_due:
                started_at = time.perf_counter()
                extra = validate(model, held_out.result(), names, precision, cpu_group)
                extra["validation_s"] = round(time.perf_counter() - started_at, 6)
            log.record(step, loss if batch else None)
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
    return is_stopped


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
