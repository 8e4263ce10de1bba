"""The epochs of a loader without a sampler: this rank's shard of the plan, and the data state."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count
from typing import Any

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.consistency import agree_on_commits, require_same_frames
from ingest.delivery.epoch_progress import EpochProgress
from ingest.delivery.nodes import NodeAgreement
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.progress_store import shared_key
from ingest.delivery.rank import RankIdentity
from ingest.delivery.reader import BatchReader, ReadyBatch
from ingest.delivery.receipts import Origin, Receipts
from ingest.delivery.stats import Stats
from ingest.errors import ConfigError, GraphExhaustedError
from ingest.plan.commits import with_commits
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.state import LoaderState, SavedState
from ingest.plan.state_io import read_loader_state, read_state
from ingest.plan.work import PlannedWork
from ingest.samples.block import StartBlocks
from ingest.samples.pipeline import Pipeline

logger = logging.getLogger("ingest")


class PlannedEpochs:
    """Implements `Loader` when it has no sampler.

    One graph serves all epochs, and makes the next epoch's blocks while this one is trained on. An
    endless plan is a single epoch.
    """

    def __init__(
        self,
        config: Config,
        split: Split,
        identity: RankIdentity,
        collate: Collate,
        start_blocks: StartBlocks,
    ) -> None:
        self._nodes = NodeAgreement(identity, config.loader.cache_dir)
        self._nodes.publish(None)  # Before the datasets are opened, which may take long.
        self.pipeline = Pipeline(config, split)
        self.reader: BatchReader | None = None  # None while no workers are running.
        self.receipts = Receipts()
        self._config, self._split, self._identity = config, split, identity
        self._collate, self._start_blocks = collate, start_blocks
        self._loaded_state: SavedState | None = None
        # What a loader adds to the data state: the epoch's number, and how it is sharded.
        self._loader_state = LoaderState()
        self._current: EpochProgress | None = None  # None until iteration begins.
        # How things stood before the first iteration dealt the plan. None from the next epoch on.
        self._undealt: tuple[Pipeline, LoaderState] | None = None
        self._previous: tuple[EpochProgress, LoaderState] | None = None  # The epoch before.

    def __len__(self) -> int:
        """Returns this rank's number of batches in a whole epoch. Raises if the plan is endless."""
        shard = self._full_epoch_shard()
        if shard.total is None:
            raise TypeError(
                "This loader is endless, so it has no length, and a loop over it never ends. Count "
                "steps, or set loader.passes: 1 to make each iteration one epoch. The number of "
                "frames is ingest.describe(config)['frames']."
            )
        batches = math.ceil(shard.total / (shard.batch_size * shard.world_size))
        return min(batches, shard.samples_left(shard.rank))

    def __iter__(self) -> Iterator[Batch]:
        """Returns an iterator to the end of the current epoch, or of the next if that has ended.

        It starts the workers if they are not running.
        """
        self._nodes.catch_up()
        current = self._current_or_next_epoch()
        current.store.catch_up()
        current.publish()  # Before the slow start, to replace what a crashed attempt published.
        epoch = self._loader_state.epoch
        if self.reader is None:
            batch_size = self._config.loader.batch_size
            reader = BatchReader(batch_size, self._collate, self.pipeline.catalog, self.receipts)
            self._start_workers(reader, current)
            self.reader = reader
        reader = self.reader

        def next_batch() -> ReadyBatch | None:
            """Returns the epoch's next batch, or None at its end."""
            while True:  # Recursion would be a reference cycle, and keep a dropped loader running.
                try:
                    ready = reader.next_batch(epoch, current.tracker)
                    break
                except GraphExhaustedError:  # A graph can make only so many blocks.
                    self._start_workers(reader, current)
            if ready is None and reader is self.reader:  # A closed reader returns None too.
                current.mark_ended()
            return ready

        self.receipts.start(Origin(self.pipeline, self._identity.rank, self._identity.world_size))
        return current.batches(next_batch, self.receipts)

    def close(self) -> None:
        """Stops the workers. The progress is kept, so that iterating again continues from it."""
        if self.reader and self._current:
            self.reader.close()
            self._current.mark_stopped()
        self.reader = None

    def reset(self) -> None:
        """Goes back to the loaded state, or to the beginning, after the rank has changed."""
        self.close()
        self._loader_state, self._current = LoaderState(), None
        self._nodes.publish(None)
        if self._loaded_state is not None:
            self.load_state_dict(self._loaded_state)

    def state_dict(self) -> dict[str, Any]:
        """Returns the data state of the ranks whose progress is known. Warns of missing ones."""
        current, loader_state = self._current, self._loader_state
        pipeline, world_size = self.pipeline, self._identity.world_size
        if current and not (current.store.latest.steps or current.has_ended):
            # This rank has only peeked. Its state must equal that of a rank that has not, or the
            # two would not merge, and would resume with different shards.
            if self._previous:
                current, loader_state = self._previous
            elif self._undealt:
                current, (pipeline, loader_state) = None, self._undealt
        if current:
            progress, tracker = current.store.read(), current.tracker
            state, ranks = tracker.state(progress.items()), tuple(sorted(progress))
            ended, batches = current.includes_last_batch, None
            if len(ranks) < world_size:
                logger.warning(
                    "This data state covers only the ranks %s. Save each rank's.", list(ranks)
                )
                batches = None if ended else _epoch_batches(current, loader_state)
            loader_state = replace(
                loader_state,
                block_size=tracker.shard.block_size,
                ended=ended,
                batches_left=batches and batches - current.store.latest.steps,
                batch_size=tracker.shard.batch_size,
            )
        else:  # Nothing was delivered since the loader was made or resumed.
            state = pipeline.plan_for_epoch(loader_state.epoch).state
            ranks = tuple(range(world_size)) if loader_state.has_all_ranks else loader_state.ranks
        loader_state = replace(loader_state, world_size=world_size, ranks=ranks)
        return state.to_dict() | {"loader": loader_state.to_dict()}

    def load_state_dict(self, state: SavedState) -> None:
        """Stops the workers, and plans what `state` has left to do.

        A state of all ranks can be resumed with any world size. A state of only some ranks needs
        the same plan and world size, and has to include this rank.
        """
        saved, identity = read_state(state), self._identity
        loader_state = read_loader_state(state, self._config.loader.batch_size)
        pipeline = Pipeline(self._config, self._split, state, loader_state.epoch)
        if loader_state.has_all_ranks:  # The rest of the plan can then be sharded in any way.
            loader_state = LoaderState(loader_state.epoch, loader_state.ended or saved.is_finished)
        else:
            planned = pipeline.plan.state
            is_same_plan = (planned.names, planned.mix) == (saved.names, saved.mix)
            is_same_rank = (
                loader_state.world_size == identity.world_size
                and identity.rank in loader_state.ranks
            )
            is_same_size = loader_state.batch_size in (None, self._config.loader.batch_size)
            if not (is_same_plan and is_same_rank and is_same_size):
                raise ConfigError(
                    f"This data state covers only the ranks {list(loader_state.ranks)} of "
                    f"{loader_state.world_size}, as happens without torch.distributed. Load each "
                    "rank's own with the same config, or pass a list of all ranks' states."
                )
        self.close()
        self._nodes.publish(saved.to_dict() if saved.has_begun else None)
        self.pipeline, self._loaded_state = pipeline, state
        self._loader_state, self._current = loader_state, None

    def _current_or_next_epoch(self) -> EpochProgress:
        """Returns the progress of the unfinished epoch, and begins an epoch if there is none."""
        last = self._current
        if last and not last.has_ended:
            return last
        self._undealt, self._previous = None, (last, self._loader_state) if last else None
        if not last:
            self._check_against_other_ranks()
            self._undealt = self.pipeline, self._loader_state
            if self._loader_state.has_all_ranks:  # A state of only some has fixed the deal.
                self._deal_to_ranks()
        if last or self._loader_state.ended:
            self._loader_state = LoaderState(self._loader_state.epoch + 1)
            if self.reader:
                self.reader.stats = Stats()
        loader_state = self._loader_state
        plan = self.pipeline.plan_for_epoch(loader_state.epoch)
        shard = self.pipeline.shard(plan, self._identity.rank, self._identity.world_size)
        # A resumed state that lacks some ranks is valid only with the same blocks as before.
        block_size = loader_state.block_size or shard.block_size
        shard = replace(shard, block_size=block_size, last_round=loader_state.last_round)
        settings = self._split, shard.batch_size, self._config.loader.block_size
        name = shared_key(settings, self.pipeline.plan.state.to_dict())
        tracker, peeks = ProgressTracker(plan.state, shard), last.peeks if last else 0
        self._current = EpochProgress(name, loader_state.epoch, tracker, peeks)
        return self._current

    def _deal_to_ranks(self) -> None:
        """Plans for these ranks and their nodes."""
        is_unsharded = self._config.loader.shards == self.pipeline.plan.shards == 1
        nodes = None if is_unsharded else self._nodes.settle()
        self.pipeline = self.pipeline.for_ranks(self._identity.world_size, nodes)
        if self._split != "validation":
            self._nodes.remember(self.pipeline.plan)

    def _full_epoch_shard(self) -> RankShard:
        """Returns this rank's shard of an epoch in which nothing has been delivered yet."""
        plan = self.pipeline.plan_for_epoch(self.pipeline.epoch + 1)
        return self.pipeline.shard(plan, self._identity.rank, self._identity.world_size)

    def _start_workers(self, reader: BatchReader, current: EpochProgress) -> None:
        """Starts `reader` on new workers, for the rest of the current epoch and all later ones.

        Samples that `current` has already delivered are left out.
        """
        number, shard = self._loader_state.epoch, current.tracker.shard
        remaining = replace(shard, done=Ranges(current.tracker.state().done))
        first = Epoch.of_batches(shard, _epoch_batches(current, self._loader_state), number)
        if first.batches is not None:  # It still owes as many as the other ranks will take.
            first.batches -= current.steps
        epochs: Iterable[Epoch] = [first]
        later_shard = None
        if shard.total is not None:  # A finite plan is followed by one full epoch after another.
            first.samples = remaining.samples_left(shard.rank)
            later_shard = self._full_epoch_shard()
            full = Epoch.for_shard(later_shard, shard.batch_size)
            epochs = chain(epochs, (replace(full, number=n) for n in count(number + 1)))
        plan = self.pipeline.plan_for_epoch(number).without(remaining.done)
        pipeline = self.pipeline.with_plan(number, plan)
        work = PlannedWork(remaining, number, later_shard)
        reader.start(self._start_blocks(pipeline, work, shard.world_size), epochs)

    def _check_against_other_ranks(self) -> None:
        """Adopts the Hub commits that the first rank found. Raises if the ranks' frames differ."""
        commits = self.pipeline.plan.state.commits
        if commits and self._loaded_state is None:
            agreed = agree_on_commits(self._config, self.pipeline, self._identity)
            if agreed != commits:
                self.pipeline = Pipeline(with_commits(self._config, agreed), self._split)
        require_same_frames(self.pipeline, self._identity)


def _epoch_batches(current: EpochProgress, loaded: LoaderState) -> int | None:
    """Returns how many batches every rank gets, from where the epoch was begun or resumed.

    Older states that lack some ranks do not have the count, and then none is enforced.
    """
    return current.tracker.shard.batches_left if loaded.has_all_ranks else loaded.batches_left
