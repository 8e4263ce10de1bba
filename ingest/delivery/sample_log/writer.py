"""Writes one rank's part of a sample log, in a thread, so that no step waits for the storage."""

import atexit
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ingest.delivery.receipts import Receipt
from ingest.delivery.sample_log import layout
from ingest.errors import IngestError
from ingest.storage.files import Store

logger = logging.getLogger("ingest")
_LOCAL_INTERVAL_S, _REMOTE_INTERVAL_S = 0.5, 15.0
_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()  # A busy one's thread keeps it alive.


@atexit.register  # After pyarrow's own handler, so that it runs before S3 is shut down.
def write_all() -> None:
    """Stores the queued steps of all logs in this process."""
    for writer in list(_writers):
        writer.write()


@dataclass
class Stretch:
    """The steps of one rank from one start of a run to the next."""

    rank: int
    world_size: int
    first_step: int
    source: bytes  # A `Source`, as JSON.

    def __post_init__(self) -> None:
        self.key = xxhash.xxh3_64_hexdigest(self.source)


@dataclass(frozen=True)
class Step:
    stretch: Stretch
    number: int
    loss: Callable[[], float | None]  # It may wait for a GPU.
    receipts: list[Receipt]


@dataclass
class _OpenPart:
    stretch: Stretch
    from_step: int
    content: bytearray
    last_step: int
    lines: int = 0
    name: str | None = None  # It is numbered when it is first stored.
    stored_bytes: int = 0


class Writer:
    """Appends steps to a rank's parts. A failed write only warns, and the next makes up for it."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._interval_s = _REMOTE_INTERVAL_S if run.is_remote else _LOCAL_INTERVAL_S
        self._steps: deque[Step] = deque()
        self._parts: deque[_OpenPart] = deque()  # The newest, and those that are not stored yet.
        self._last: tuple[Stretch, int] | None = None  # The last part's stretch and number.
        self._writing, self._starting = threading.Lock(), threading.Lock()
        self._hurry = threading.Event()
        self._has_thread = self._is_failing = False
        _writers.add(self)

    def add(self, step: Step) -> None:
        """Queues a step, for a thread that lasts as long as steps keep coming."""
        with self._starting:
            self._steps.append(step)
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._write_now_and_then, daemon=True).start()

    def hurry(self) -> None:
        """Makes the thread write what is queued at once."""
        self._hurry.set()

    def write(self) -> None:
        """Stores all queued steps. Thread-safe."""
        with self._writing:
            while self._steps:
                self._append(self._steps.popleft())
            try:
                for part in list(self._parts):
                    self._store(part)
                    if part is not self._parts[-1]:
                        self._parts.popleft()
                self._is_failing = False
            except (OSError, IngestError) as error:
                if not self._is_failing:
                    logger.warning(
                        "Warning: Cannot write the sample log, so `ingest show` may lack some "
                        "steps. Training goes on, and the write is tried again. %s",
                        error,
                    )
                self._is_failing = True

    def _write_now_and_then(self) -> None:
        while True:
            self._hurry.wait(self._interval_s)
            self._hurry.clear()
            with self._starting:
                if not self._steps:
                    self._has_thread = False
                    return
            self.write()

    def _append(self, step: Step) -> None:
        """Adds a step's lines to the newest part, or to a new one. A step is never divided."""
        stretch, part = step.stretch, self._parts[-1] if self._parts else None
        is_full = part and part.lines >= layout.PART_LINES and step.number != part.last_step
        if part is None or part.stretch is not stretch or is_full:
            header = layout.Header(
                source=stretch.key, first_step=stretch.first_step, world_size=stretch.world_size
            )
            content = bytearray(header.model_dump_json().encode() + b"\n")
            self._parts.append(part := _OpenPart(stretch, step.number, content, step.number))
        loss, part.last_step = step.loss(), step.number
        lines = [layout.entry_line(step.number, loss, receipt) for receipt in step.receipts]
        for line in lines or [layout.entry_line(step.number, loss, None)]:
            part.content += line
            part.lines += 1

    def _store(self, part: _OpenPart) -> None:
        if part.stored_bytes == len(part.content):
            return
        part.name = part.name or self._name(part)
        path = Path(self._run.path(part.name))
        if self._run.is_remote or not (part.stored_bytes and path.exists()):
            self._run.write(part.name, bytes(part.content))
        else:
            with path.open("r+b") as file:
                file.seek(part.stored_bytes)  # A failed write may have left a piece.
                file.write(part.content[part.stored_bytes :])
        part.stored_bytes = len(part.content)

    def _name(self, part: _OpenPart) -> str:
        """Names a part after all of its rank's others. A stretch's first also stores its source."""
        stretch = part.stretch
        if self._last and self._last[0] is stretch:
            number = self._last[1] + 1
        else:
            if not self._run.exists(source := layout.source_name(stretch.key)):
                self._run.write(source, stretch.source)
            earlier = layout.list_parts(self._run, stretch.rank)
            number = earlier[0].number + 1 if earlier else 1
        self._last = stretch, number
        return layout.part_name(stretch.rank, number, part.from_step)
