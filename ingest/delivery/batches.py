"""`Batches`, the iterator that `ingest.batches` in `from_ray.py` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from ingest.delivery.audit import AuditedSource
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.feed import Feed, Stats
from ingest.delivery.progress import ProgressTracker
from ingest.errors import ConfigError
from ingest.plan.ranges import Ranges
from ingest.plan.shards import RankShard
from ingest.samples.block import BlockSource
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import skip_cap

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Batches(Iterator[Batch]):
    """What `ingest.batches` returns. Dropping or closing it stops the graph."""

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
        """Without a `shard` of the plan, as with a sampler, there is no data state."""
        names = pipeline.catalog.names if pipeline else ()
        cap = skip_cap(pipeline.catalog) if pipeline else 0
        self._feed = Feed(source, [epoch or Epoch()], batch_size, collate, names, cap)
        self._tracker = ProgressTracker(pipeline.plan.state, shard) if pipeline and shard else None
        self._audit = source if isinstance(source, AuditedSource) else None
        self._world_size, self._has_ended = world_size, False

    @property
    def stats(self) -> Stats:
        """Samples, waits, seconds by stage, skips and warnings, up to the last batch."""
        return self._feed.stats

    def __next__(self) -> Batch:
        tracker = None if self._audit and self._audit.problem else self._tracker
        if self._has_ended or (taken := self._feed.take(0, tracker)) is None:
            self.close()
            raise StopIteration
        if tracker:
            tracker.add(taken.positions)
        self._has_ended = taken.is_last
        return taken.batch

    def close(self) -> None:
        """Stops the workers."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def state_dict(self, *, all_ranks: "bool | ProcessGroup" = False) -> dict[str, Any]:
        """The samples that `next` has returned, as plain JSON data for `stream(state=…)`.

        Args:
            all_ranks: By default the state has only this rank's samples. True, or a torch process
                group, makes this a collective call. It then returns one small state of all ranks,
                which resumes with any number of ranks.

        Raises:
            ConfigError: The stream has a sampler, or an operator of the user's has changed its
                rows in a way that a data state cannot express.
        """
        if self._tracker is None:
            raise ConfigError("Only a stream without a sampler has a data state.")
        problem = self._audit.problem if self._audit else None
        found = [(self._tracker.shard.rank, self._tracker.progress, problem)]
        if all_ranks is not False:
            found = self._from_all_ranks(found[0], all_ranks)
        if problem := next((problem for _, _, problem in found if problem), None):
            raise ConfigError(
                f"This stream has no data state, since an operator after `stream` has {problem}. "
                "To be able to resume, choose frames and streams in the config, and mix datasets "
                "in mixture.datasets."
            )
        state = self._tracker.state((rank, progress) for rank, progress, _ in found)
        if self._audit and len(found) > 1:
            self._tracker.learn(state)
            self._audit.learn(Ranges(state.done))
        return state.to_dict()

    def _from_all_ranks(self, own: Any, all_ranks: "bool | ProcessGroup") -> list[Any]:
        import torch.distributed as dist

        if not dist.is_initialized():
            if self._world_size > 1:
                raise ConfigError(
                    "all_ranks needs torch.distributed. Without it, collect each rank's "
                    "state_dict() yourself, and pass the list to ingest.merge_states."
                )
            return [own]
        group = None if isinstance(all_ranks, bool) else all_ranks
        each: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(each, own, group)
        return each
