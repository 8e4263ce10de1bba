"""Writes checkpoints in the background."""

import copy
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from ingest.training.checkpoints import VERSION, list_folders
from ingest.training.run_dir import RunDir


class Saver:
    """A background writer of checkpoints, so that no step waits for the storage.

    While one is being written, only the newest of those that follow is queued. `skipped` counts the
    others.
    """

    def __init__(self, run_dir: RunDir, keep: int) -> None:
        self._run_dir, self._keep = run_dir, keep
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._next: deque[Callable[[], None]] = deque()
        self.skipped = 0

    def save(
        self, step: int, weights: dict[str, Any], data: dict[str, Any], before: Callable[[], None]
    ) -> None:
        """Copies `weights`, and queues the checkpoint. `before` runs just before it is written.

        Raises the error of an earlier write that failed.
        """
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        with suppress(IndexError):
            self._next.pop()
            self.skipped += 1
        weights = _snapshot(weights)
        copied = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

        def write() -> None:
            if copied:
                copied.synchronize()
            before()
            self._write(step, weights, data)

        self._next.append(write)
        self._writes.append(self._thread.submit(self._write_next))

    def wait(self) -> None:
        """Blocks until all queued checkpoints are written."""
        while self._writes:
            self._writes.popleft().result()

    def _write_next(self) -> None:
        try:
            write = self._next.pop()
        except IndexError:  # It was skipped, and its replacement has been written already.
            return
        self._run_dir.with_retries(write)

    def _write(self, step: int, weights: dict[str, Any], data: dict[str, Any]) -> None:
        """Writes one checkpoint, and deletes the older ones beyond `keep`."""
        run_dir, folder = self._run_dir, f"checkpoints/step-{step:08d}"
        with run_dir.create(f"{folder}/weights.pt") as file:
            try:
                torch.save(weights, file)
            except RuntimeError as error:  # In closing its archive, torch hides a failed write.
                raise error.__context__ or error from None
        run_dir.write_json(f"{folder}/state.json", {"version": VERSION, "step": step, "data": data})
        folders = list_folders(run_dir)
        kept = [name for name in folders if run_dir.exists(f"{name}/state.json")][: self._keep]
        for name in folders:
            if name not in kept:
                with suppress(OSError):  # The next checkpoint tries again.
                    run_dir.filesystem.delete_dir(run_dir.path(name))


def _snapshot(value: Any) -> Any:
    """Copies a state dict to the CPU, so that training can go on while it is written."""
    if isinstance(value, torch.Tensor):
        # From a GPU this goes to pinned memory, and is queued before the next step's kernels.
        return value.detach().to("cpu", copy=True, non_blocking=value.is_cuda)
    if isinstance(value, dict):
        clone = copy.copy(value)  # Keeps the versions that a state dict carries as an attribute.
        clone.update({key: _snapshot(item) for key, item in value.items()})
        return clone
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value
