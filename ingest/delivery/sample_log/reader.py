"""Reads a run's sample log: the last version of a step on every rank, and each step's loss."""

import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ingest.config import limits
from ingest.delivery.sample_log import layout
from ingest.delivery.sample_log.layout import Entry, Header
from ingest.delivery.sample_log.source import Source
from ingest.errors import ConfigError, DataError
from ingest.storage.files import Store

_STEP_AND_LOSS = re.compile(rb'^\{"step":(\d+)(?:,"loss":([^,}]+))?', re.M)
_STRETCH = ["first_step", "world_size"]  # The ranks' headers of one stretch agree in these.
_THREADS = 16


@dataclass(frozen=True)
class LoggedBatch:
    rank: int
    source: str  # Its key, for `LogReader.source`.
    entry: Entry


@dataclass(frozen=True)
class LoggedStep:
    batches: list[LoggedBatch]  # By rank, and then in the order of delivery.
    world_size: int
    missing: list[int]  # The ranks that have no record of it.


class LogReader:
    """The sample log in a run's folder. Rank 0's parts say which stretch each step belongs to."""

    def __init__(self, run: Store) -> None:
        self.run = run
        if not layout.list_parts(run, 0):
            raise DataError(
                f"{run.label(layout.rank_folder(0))} is missing or empty. If the run's nodes share "
                f"no disk, copy each one's {layout.FOLDER} into one folder."
            )

    def source(self, key: str) -> Source:
        name = layout.source_name(key)
        return layout.parse(Source, self.run.read(name, limits.TABLE_BYTES), self.run.label(name))

    def latest_source(self) -> Source:
        """Returns the source of the run's last stretch."""
        return self.source(self._read(layout.list_parts(self.run, 0)[0])[0].source)

    def step(self, step: int, ranks: Collection[int] = ()) -> LoggedStep:
        """Returns a step's batches on these ranks, or by default on all."""
        header, batches = self._step_of_rank(step, 0)
        if header is None or not batches:
            known = self.losses(all_ranks=False).index
            span = f"steps {known[0]:,} to {known[-1]:,}" if len(known) else "no step yet"
            raise ConfigError(
                f"{self.run.location} has no step {step:,}. Its sample log has {span}."
            )
        if outside := [rank for rank in ranks if not 0 <= rank < header.world_size]:
            raise ConfigError(
                f"Step {step:,} had no rank {outside[0]}. Choose from 0 to {header.world_size - 1}."
            )
        wanted = sorted(set(ranks)) or range(header.world_size)
        with ThreadPoolExecutor(_THREADS) as threads:
            by_rank = list(threads.map(lambda rank: self._step_of_rank(step, rank), wanted))
        found = [batch for own, its in by_rank if own and _same(own, header) for batch in its]
        missing = sorted(set(wanted) - {batch.rank for batch in found})
        return LoggedStep(found, header.world_size, missing)

    def losses(self, *, all_ranks: bool = True) -> "pd.Series[float]":
        """Returns the mean loss over the ranks, by step. It is -inf where none was recorded."""
        steps = self._losses_of_rank(0)
        ranks = range(1, int(steps["world_size"].max()) if all_ranks and len(steps) else 1)
        total, count = steps["loss"].to_numpy().copy(), np.ones(len(steps))
        for rank in ranks:
            other = self._losses_of_rank(rank).reindex(steps.index)
            is_same = (other[_STRETCH] == steps[_STRETCH]).all(axis=1).to_numpy()
            loss = other["loss"].to_numpy()
            counts = is_same & ~np.isneginf(loss)
            is_first = counts & np.isneginf(total)  # Rank 0 had no batch, or gave no loss.
            total[is_first], count[is_first] = 0, 0
            total[counts] += loss[counts]
            count += counts
        return pd.Series(total / count, steps.index)

    def _step_of_rank(self, step: int, rank: int) -> tuple[Header | None, list[LoggedBatch]]:
        parts = layout.list_parts(self.run, rank)
        if (part := next((part for part in parts if part.from_step <= step), None)) is None:
            return None, []
        header, body = self._read(part)
        lines = re.findall(rb'^\{"step":%d[,}].*' % step, body, re.M)
        entries = (layout.parse(Entry, line, self.run.label(part.name)) for line in lines)
        return header, [LoggedBatch(rank, header.source, entry) for entry in entries]

    def _losses_of_rank(self, rank: int) -> pd.DataFrame:
        """Returns the loss and the stretch of each step's last version, by step."""
        rows = np.concatenate([np.empty((0, 4)), *self._loss_rows(rank)])
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        steps, firsts = np.unique(rows[:, 0].astype(np.int64), return_index=True)
        table = pd.DataFrame(rows[firsts, 1:], steps, ["loss", *_STRETCH])
        if len(steps):  # A step's batches may each have a loss. pandas would skip a NaN.
            is_given = ~np.isneginf(rows[:, 1])
            sums = np.add.reduceat(np.where(is_given, rows[:, 1], 0), firsts)
            counts = np.add.reduceat(is_given.astype(int), firsts)
            table["loss"] = np.where(counts, sums / np.maximum(counts, 1), -np.inf)
        return table

    def _loss_rows(self, rank: int) -> Iterator[np.ndarray]:
        """Yields each part's lines that no later one has replaced: step, loss, and `_STRETCH`."""
        until = np.inf
        for part in layout.list_parts(self.run, rank):
            if part.from_step < until:
                header, body = self._read(part)
                found = [(step, loss or b"-inf") for step, loss in _STEP_AND_LOSS.findall(body)]
                try:
                    rows = np.array(found, float).reshape(-1, 2)
                except ValueError:
                    raise layout.damaged(self.run.label(part.name)) from None
                stretch = np.tile([header.first_step, header.world_size], (len(rows), 1))
                yield np.hstack([rows, stretch])[rows[:, 0] < until]
                until = part.from_step

    def _read(self, part: layout.Part) -> tuple[Header, bytes]:
        """Returns a part's header and its complete lines. The run may be appending to it."""
        with (
            self.run.translate_errors(part.name),
            self.run.filesystem.open_input_stream(self.run.path(part.name)) as file,
        ):
            first, _, body = file.read().partition(b"\n")
        header = layout.parse(Header, first, self.run.label(part.name))
        return header, body[: body.rfind(b"\n") + 1]


def _same(one: Header, other: Header) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in _STRETCH)
