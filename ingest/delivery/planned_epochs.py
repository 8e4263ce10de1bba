"""A loader's way through the plan: one rank's share of each epoch, and all ranks' progress."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.agreement import first_commits, require_same_frames
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.epoch_progress import EpochProgress
from ingest.delivery.feed import Feed, Stats, Taken
from ingest.delivery.identity import RankIdentity
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.progress_store import name_for
from ingest.errors import ConfigError
from ingest.plan.commits import with_commits
from ingest.plan.ranges import Ranges
from ingest.plan.shards import RankShard
from ingest.plan.state import LoaderState, SavedState
from ingest.plan.state_io import read_loader_state, read_state
from ingest.plan.work import PlannedWork
from ingest.samples.block import StartBlocks
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import skip_cap

logger = logging.getLogger("ingest")


class PlannedEpochs:
    """One graph serves all epochs, and makes the next one's blocks while this one is trained on."""

    def __init__(
        self, config: Config, split: Split, who: RankIdentity, collate: Collate, start: StartBlocks
    ) -> None:
        self.pipeline = Pipeline(config, split)
        self.feed: Feed | None = None
        self._config, self._split, self._who = config, split, who
        self._collate, self._start_blocks = collate, start
        self._loaded: SavedState | None = None
        self._layout = LoaderState()
        self._current: EpochProgress | None = None  # None until an epoch has been begun.

    def __len__(self) -> int:
        shard = self._fresh_share()
        if shard.total is None:
            raise TypeError(
                "This loader is endless, so it has no length, and a loop over it never ends. Count "
                "steps, or set loader.passes: 1 to make each iteration one epoch. The number of "
                "frames is ingest.describe(config)['frames']."
            )
        batches = math.ceil(shard.total / (shard.batch_size * shard.world_size))
        return min(batches, shard.samples_left(shard.rank))

    def __iter__(self) -> Iterator[Batch]:
        current = self._epoch_under_way()
        current.post()  # Before the slow start, as it replaces what an earlier attempt posted.
        epoch = self._layout.epoch
        feed = self.feed = self.feed or self._start(current)

        def take() -> Taken | None:
            taken = feed.take(epoch, current.tracker)
            if taken is None and feed is self.feed:
                current.end()
            return taken

        return current.batches(take)

    def close(self) -> None:
        if self.feed and self._current:
            self.feed.close()
            self._current.stop()
        self.feed = None

    def start_over(self) -> None:
        """For when the rank has changed: goes back to the loaded state, or to the beginning."""
        self.close()
        self._layout, self._current = LoaderState(), None
        if self._loaded is not None:
            self.load_state_dict(self._loaded)

    def state_dict(self) -> dict[str, Any]:
        layout, world_size = self._layout, self._who.world_size
        if self._current is None:
            state = self.pipeline.plan_of(layout.epoch).state
            ranks = tuple(range(world_size)) if layout.has_all_ranks else layout.ranks
        else:
            progress = self._current.store.read()
            state, ranks = self._current.tracker.state(progress.items()), tuple(sorted(progress))
            shard = self._current.tracker.shard
            ended = self._current.has_given_all
            layout = dataclasses.replace(layout, block_size=shard.block_size, ended=ended)
            if len(ranks) < world_size:
                logger.warning(
                    "This data state covers only the ranks %s. Save each rank's.", list(ranks)
                )
        layout = dataclasses.replace(layout, world_size=world_size, ranks=ranks)
        return state.to_dict() | {"loader": layout.to_dict()}

    def load_state_dict(self, state: SavedState) -> None:
        saved, layout = read_state(state), read_loader_state(state, self._config.loader.batch_size)
        pipeline = Pipeline(self._config, self._split, state, layout.epoch)
        if layout.has_all_ranks:  # The rest of the plan may then be dealt to the ranks in any way.
            layout = LoaderState(layout.epoch, layout.ended or saved.is_finished)
            pipeline = pipeline.balanced(self._who.world_size)
        else:
            now = pipeline.plan.state
            is_same_plan = (now.names, now.mix) == (saved.names, saved.mix)
            is_same_rank = (
                layout.world_size == self._who.world_size and self._who.rank in layout.ranks
            )
            if not (is_same_plan and is_same_rank):
                raise ConfigError(
                    f"This data state covers only the ranks {list(layout.ranks)} of "
                    f"{layout.world_size}, as happens without torch.distributed. Load each rank's "
                    "own with the same config, or pass a list of all ranks' states."
                )
        self.close()
        self.pipeline, self._loaded, self._layout, self._current = pipeline, state, layout, None

    def _epoch_under_way(self) -> EpochProgress:
        """Returns the current epoch, or begins the next if that has given its last batch."""
        last = self._current
        if last and not last.has_ended:
            return last
        if last or self._layout.ended:
            self._layout = LoaderState(self._layout.epoch + 1)
            if self.feed:
                self.feed.stats = Stats()
        if not last:
            self._agree_with_other_ranks()
        layout, who = self._layout, self._who
        plan = self.pipeline.plan_of(layout.epoch)
        shard = self.pipeline.shard(plan, who.rank, who.world_size)
        block_size = layout.block_size or shard.block_size
        shard = dataclasses.replace(shard, block_size=block_size, last_round=layout.last_round)
        settings = self._split, shard.batch_size, self._config.loader.block_size
        name = name_for(settings, self.pipeline.plan.state.to_dict())
        tracker, peeks = ProgressTracker(plan.state, shard), last.peeks if last else 0
        self._current = EpochProgress(name, layout.epoch, tracker, peeks)
        return self._current

    def _fresh_share(self) -> RankShard:
        """This rank's share of any epoch that starts from its beginning."""
        plan = self.pipeline.plan_of(self.pipeline.epoch + 1)
        return self.pipeline.shard(plan, self._who.rank, self._who.world_size)

    def _start(self, current: EpochProgress) -> Feed:
        """Starts a graph for what is left of this epoch, and for all later ones."""
        number, shard = self._layout.epoch, current.tracker.shard
        batch_size = shard.batch_size
        first = Epoch.of_share(shard, batch_size, number)
        left = dataclasses.replace(shard, done=Ranges(current.tracker.state().done))
        if shard.total is not None:
            first.samples = left.samples_left(shard.rank)
        if first.batches is not None:  # A state of this rank alone says nothing of the others.
            first.batches = first.batches - current.steps if self._layout.has_all_ranks else None
        later = None if shard.total is None else self._fresh_share()
        epochs: Iterator[Epoch] = iter([first])
        if later:
            whole = Epoch.of_share(later, batch_size)
            rest = (dataclasses.replace(whole, number=n) for n in itertools.count(number + 1))
            epochs = itertools.chain(epochs, rest)
        pipeline = self.pipeline.resumed_at(
            number, self.pipeline.plan_of(number).without(left.done)
        )
        source = self._start_blocks(
            pipeline, PlannedWork(left, number, later), shard.block_size, shard.world_size
        )
        names, cap = pipeline.catalog.names, skip_cap(pipeline.catalog)
        prefetches = self._config.loader.decode_workers != 0
        return Feed(source, epochs, batch_size, self._collate, names, cap, prefetches)

    def _agree_with_other_ranks(self) -> None:
        commits = self.pipeline.plan.state.commits
        if commits and self._loaded is None:
            agreed = first_commits(self._config, self.pipeline, self._who)
            if agreed != commits:
                self.pipeline = Pipeline(with_commits(self._config, agreed), self._split)
        require_same_frames(self.pipeline, self._who)
