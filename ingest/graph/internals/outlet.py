"""The executor's side of handing blocks to ranks."""

import threading
from collections import deque
from typing import Any

import ray


class Outlet:
    """Takes the place of the executor's own wait for a rank's next block."""

    def __init__(self, output: Any) -> None:
        ranks = output.op.num_output_splits()
        self._output, self._take = output, output.get_output_blocking
        self._waiting: dict[int | None, threading.Event] = {}
        self._patience_s = max(0.05, ranks / 200)  # To notice the end.
        self._delivered: deque[bytes] = deque()
        self._maybe_in_use = 64 + 16 * ranks
        output.get_output_blocking = self._get

    def wake_ranks(self) -> None:
        """Ray has each waiting rank poll 100 times a second in the executor's process.

        Hundreds of them leave the executor no time, and then they all go on waiting.
        """
        for split, bell in list(self._waiting.items()):
            if self._output.output_queue.has_next(split):
                bell.set()

    def forget_old_blocks(self) -> None:
        """Ray frees an owner's record of an object only if the owner drops the last reference.

        Here a rank does, and the record, which holds the whole of a block under 100 KB, would stay
        for ever. Making one more reference and dropping it frees it, unless it is still in use.
        """
        while len(self._delivered) > self._maybe_in_use:
            ray.ObjectRef(self._delivered.popleft())

    def _get(self, split: int | None) -> Any:
        output = self._output
        while not (output.output_queue.has_next(split) or output._finished or output._exception):
            bell = self._waiting[split] = threading.Event()
            output._num_waiting_consumers = len(self._waiting)
            bell.wait(self._patience_s)
        self._waiting.pop(split, None)
        output._num_waiting_consumers = len(self._waiting)
        bundle = self._take(split)
        self._delivered.extend(reference.binary() for reference in bundle.block_refs)
        return bundle
