"""`Batches`, the iterator that `ingest.batches` returns."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from ingest.delivery.audit import AuditedSource
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.reader import BatchReader
from ingest.delivery.receipts import Origin, Receipts
from ingest.delivery.sample_log.log import SampleLog
from ingest.delivery.stats import Stats
from ingest.errors import ConfigError
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.state import LoaderState
from ingest.samples.block import BlockSource
from ingest.samples.describe import summary_line
from ingest.samples.pipeline import Pipeline

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Batches(Iterator[Batch]):
    """An iterator of batches from one Ray dataset. Make one with `ingest.batches`, not directly.

    It is also a context manager. Closing or dropping it stops the workers.
    """

    def __init__(
        self,
        source: BlockSource,
        batch_size: int,
        collate: Collate,
        pipeline: Pipeline | None = None,
        shard: RankShard | None = None,
        epoch: Epoch | None = None,
        world_size: int = 1,
    ) -> None:
        """Starts to read `source`. Without a `shard` of the plan, there is no data state."""
        self._audit = source if isinstance(source, AuditedSource) else None
        # Samples cannot be rebuilt without the plan, or after a user's operators.
        self._receipts = Receipts(is_wanted=bool(pipeline and shard and not self._audit))
        self._log: SampleLog | None = None
        if pipeline and shard and not self._audit:
            self._receipts.start(Origin(pipeline, shard.rank, shard.world_size))
        catalog = pipeline.catalog if pipeline else None
        self._reader = BatchReader(batch_size, collate, catalog, self._receipts)
        self._reader.start(source, [epoch or Epoch()])
        self._tracker = ProgressTracker(pipeline.plan.state, shard) if pipeline and shard else None
        self._world_size, self._has_ended = world_size, False
        self._about = f"batches of {batch_size}"
        if pipeline:
            self._about += f"; {summary_line(pipeline.catalog)}"

    @property
    def stats(self) -> Stats:
        """Counts of samples, waits, seconds by stage, skips and warnings, up to the last batch."""
        return self._reader.stats

    def __next__(self) -> Batch:
        """Returns the next batch, and records its samples in the data state.

        Raises:
            IngestError: The first error in a worker, or a lost worker.
        """
        tracker = None if self._audit and self._audit.problem else self._tracker
        if self._has_ended or (ready := self._reader.next_batch(0, tracker)) is None:
            self.close()
            raise StopIteration
        if tracker:
            tracker.add(ready.positions)
        self._receipts.add(ready.receipt)
        self._has_ended = ready.is_last
        return ready.batch

    def __repr__(self) -> str:
        return f"<Batches: {self.stats.samples:,} samples so far, in {self._about}>"

    def close(self) -> None:
        """Stops the workers, and ends the iteration. `stats` and `state_dict` still work."""
        self._reader.close()
        if self._log:
            self._log.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log_samples(self, run_dir: str | os.PathLike[str], *, note: str | None = None) -> SampleLog:
        """Starts a log of each step's samples, from which `ingest show RUN_DIR` rebuilds them.

        Call this on every rank before the training loop, and the log's `record` after each step.

        Args:
            run_dir: The run's folder or URL, the same on all ranks and after a resume. The log goes
                into its `sample_log`.
            note: Text for the page, such as what the trainer does to a batch after the loader.

        Returns:
            This rank's log.

        Raises:
            ConfigError: Training has begun, or the dataset is of the validation split, or has a
                sampler or operators of your own.
        """
        if (origin := self._receipts.origin) is None:
            raise ConfigError(
                "Samples can be logged only from `stream` as it is, with no sampler, operator or "
                "split of your own. Move such code to sample.transforms, or use ingest.loader."
            )
        if not self._receipts.is_wanted:
            raise ConfigError("Call log_samples before the training loop.")
        self._log = SampleLog(run_dir, origin.pipeline.catalog, self._receipts, note, None)
        return self._log

    def state_dict(self, *, all_ranks: "bool | ProcessGroup" = False) -> dict[str, Any]:
        """Returns the data state: which samples `next` has returned so far.

        Args:
            all_ranks: By default the state has only this rank's samples, and resumes only together
                with the other ranks' states. True, or a torch process group, makes this a
                collective call. It then returns one small state of all ranks, which resumes with
                any number of ranks.

        Returns:
            Plain JSON data, to resume from with `ingest.stream(config, state=…)`.

        Raises:
            ConfigError: The dataset has a sampler, or an operator of the user's has changed its
                rows in a way that a data state cannot express.
        """
        if self._tracker is None:
            raise ConfigError("Only a stream without a sampler has a data state.")
        if self._log:  # A resumed run will not record the steps up to here again.
            self._log.flush(wait=False)
        problem = self._audit.problem if self._audit else None
        by_rank = [(self._tracker.shard.rank, self._tracker.progress, problem)]
        if all_ranks is not False:
            by_rank = self._all_gather(by_rank[0], all_ranks)
        if problem := next((problem for _, _, problem in by_rank if problem), None):
            raise ConfigError(
                f"This stream has no data state, since an operator after `stream` has {problem}. "
                "To be able to resume, choose frames and streams in the config, and mix datasets "
                "in mixture.datasets."
            )
        state = self._tracker.state((rank, progress) for rank, progress, _ in by_rank)
        if self._audit and len(by_rank) > 1:
            self._tracker.merge(state)
            self._audit.mark_done(Ranges(state.done))
        shard = self._tracker.shard
        if len(by_rank) >= shard.world_size:
            return state.to_dict()
        ranks = tuple(sorted(rank for rank, _, _ in by_rank))
        covered = LoaderState(state.epoch, False, shard.world_size, ranks, shard.block_size)
        return state.to_dict() | {"loader": covered.to_dict()}

    def _all_gather(self, value: Any, all_ranks: "bool | ProcessGroup") -> list[Any]:
        """Returns each rank's `value`. `all_ranks` is a process group, or True for the default."""
        import torch.distributed as dist

        if not dist.is_initialized():
            if self._world_size > 1:
                raise ConfigError(
                    "all_ranks needs torch.distributed. Without it, collect each rank's "
                    "state_dict() yourself, and pass the list to ingest.merge_states."
                )
            return [value]
        group = None if isinstance(all_ranks, bool) else all_ranks
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, value, group)
        return gathered
