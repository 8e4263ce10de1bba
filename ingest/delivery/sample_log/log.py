"""`SampleLog`, which `Loader.log_samples` and `Batches.log_samples` return."""

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat, SupportsIndex

from ingest.catalog import Catalog
from ingest.config.fields import absolute
from ingest.delivery.receipts import Origin, Receipts
from ingest.delivery.sample_log.source import Source
from ingest.delivery.sample_log.writer import Step, Stretch, Writer
from ingest.errors import ConfigError
from ingest.storage.files import Store


class SampleLog:
    """Records which samples each step had, for `ingest show`. Make one with `log_samples`.

    Each rank has its own, and none waits for another. Steps are written in the background: twice a
    second to a folder, and every 15 s to object storage. They are also written when the loader's
    `state_dict` or `close` is called, and when the process exits.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        catalog: Catalog,
        receipts: Receipts,
        note: str | None,
        replay: Mapping[str, Any] | None,
    ) -> None:
        if catalog.split == "validation":
            raise ConfigError("Only training batches are logged. Use the training split's loader.")
        self._run = Store(absolute(os.fspath(run_dir)), catalog.config.mixture.storage_options)
        _ = self._run.filesystem  # This raises if the scheme or an option is unknown.
        self._receipts, self._note, self._replay = receipts, note, replay
        self._writer = Writer(self._run)
        self._last: tuple[Origin, Stretch, int] | None = None  # Of the latest step.
        receipts.claim()

    def record(
        self, step: SupportsIndex, loss: SupportsFloat | None = None, *, batches: int | None = None
    ) -> None:
        """Records that the batches taken since the last call belong to `step`.

        Args:
            step: The number by which `ingest show --step` finds it. With gradient accumulation,
                call this once per step, or once per batch with the same number. A lower number than
                before replaces the steps from there on, as a resume does.
            loss: This rank's loss, by which `ingest show` finds a spike. A CUDA tensor is read
                without waiting for the GPU.
            batches: For a loop that takes batches ahead of time: how many of the oldest are this
                step's. The others are left for later steps.

        Raises:
            ConfigError: The step is negative, or the loader has not been iterated yet.
        """
        step, origin = operator.index(step), self._receipts.origin
        if step < 0:
            raise ConfigError(f"The step is {step}. Count steps from 0 or from 1.")
        if origin is None:
            raise ConfigError("No batch has been taken yet. Call record after each training step.")
        stretch = None
        if self._last and self._last[0] == origin and self._last[2] <= step:
            stretch = self._last[1]
        is_new, stretch = stretch is None, stretch or self._new_stretch(origin, step)
        self._last = origin, stretch, step
        self._writer.add(Step(stretch, step, _read_later(loss), self._receipts.take(batches)))
        if is_new:  # Until this is stored, the steps of an earlier attempt count as the last.
            self._writer.write()

    def flush(self, *, wait: bool = True) -> None:
        """Writes the steps so far. If that fails, it logs a warning.

        Args:
            wait: False only makes the background thread write them at once.
        """
        if wait:
            self._writer.write()
        else:
            self._writer.hurry()

    def __repr__(self) -> str:
        steps = f"up to step {self._last[2]:,}" if self._last else "no step yet"
        return f"<SampleLog: {steps}, in {self._run.location}>"

    def _new_stretch(self, origin: Origin, step: int) -> Stretch:
        source = Source.of(origin.pipeline, self._run.location, self._note, self._replay)
        return Stretch(origin.rank, origin.world_size, step, source.model_dump_json().encode())


def _read_later(loss: Any) -> Callable[[], float | None]:
    """Returns a getter of the loss for the writer's thread. It only starts a copy from a GPU."""
    if not getattr(loss, "is_cuda", False):
        value = None if loss is None else float(loss.item() if hasattr(loss, "item") else loss)
        return lambda: value
    import torch

    on_host = loss.detach().reshape(()).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(loss.device).record_event()

    def read() -> float:
        copied.synchronize()
        return float(on_host)

    return read
