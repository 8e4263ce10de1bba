"""A loader's way through the plan: one rank's share of each epoch, and all ranks' progress."""

import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from ingest.blocks.block import StartBlocks
from ingest.blocks.pipeline import Pipeline
from ingest.blocks.report import skip_cap
from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.batching import Epoch
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.feed import Feed, Stats
from ingest.delivery.identity import RankIdentity
from ingest.delivery.progress import ProgressTracker
from ingest.delivery.progress_store import Post, ProgressStore, first_claim, name_for
from ingest.delivery.steps import StepCounter
from ingest.errors import ConfigError
from ingest.plan.commits import with_commits
from ingest.plan.layout import Layout
from ingest.plan.ranges import Ranges
from ingest.plan.shares import RankShare
from ingest.plan.state import HubCommit, Saved, read_state
from ingest.plan.work import PlannedWork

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
        self._loaded: Saved | None = None
        self._layout = Layout()
        self._current: _EpochProgress | None = None  # None until an epoch has been begun.

    def __len__(self) -> int:
        plan, who = self.pipeline.plan, self._who
        per_step = self._config.loader.batch_size * who.world_size
        if plan.total is None:
            return math.ceil(plan.frames / per_step)
        if self._layout.epoch != self.pipeline.epoch:
            plan = self.pipeline.plan_of(self._layout.epoch)
        whole = dataclasses.replace(self._fresh_share(), total=plan.total, done=Ranges())
        return min(math.ceil((plan.total or 0) / per_step), whole.samples_left(who.rank))

    def __iter__(self) -> Iterator[Batch]:
        if self._layout.ended:
            self._layout, self._current = Layout(self._layout.epoch + 1), None
            if self.feed:
                self.feed.stats = Stats()
        if self._current is None:
            self._agree_on_commits()
            self._current = self._begin_epoch()
        epoch, current, iterator = self._layout.epoch, self._current, object()
        current.post()  # Before the slow start, as it replaces what an earlier attempt posted.
        feed = self.feed = self.feed or self._start(current)
        try:
            for count in itertools.count(1):
                if current is not self._current or self._layout.ended:
                    return  # Another iterator has finished this epoch meanwhile.
                if (batch := feed.next_batch(epoch, current.tracker)) is None:
                    break
                current.batches += 1
                current.steps.gave(iterator, count)
                current.post()
                yield batch
        except GeneratorExit:
            if current.steps.dropped(iterator) and feed is self.feed:
                current.post()
            raise
        if feed is self.feed:
            current.post(stopped=True)
            self._layout = dataclasses.replace(self._layout, ended=True)

    def close(self) -> None:
        if self.feed and self._current:
            self.feed.close()
            self._current.post(stopped=True)
        self.feed = None

    def start_over(self) -> None:
        """For when the rank has changed: goes back to the loaded state, or to the beginning."""
        self.close()
        self._layout, self._current = Layout(), None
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
            share = self._current.tracker.share
            layout = dataclasses.replace(layout, block_size=share.block_size)
            if len(ranks) < world_size:
                logger.warning(
                    "This data state covers only the ranks %s. Save each rank's.", list(ranks)
                )
        layout = dataclasses.replace(layout, world_size=world_size, ranks=ranks)
        return state.to_dict() | {"loader": layout.to_dict()}

    def load_state_dict(self, state: Saved) -> None:
        saved, layout = read_state(state), Layout.read(state)
        pipeline = Pipeline(self._config, self._split, state, layout.epoch)
        if layout.has_all_ranks:  # The rest of the plan may then be dealt to the ranks in any way.
            layout = Layout(layout.epoch, layout.ended)
        else:
            is_same_plan = (pipeline.plan.state.names, pipeline.plan.state.mix) == (
                saved.names,
                saved.mix,
            )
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

    def _begin_epoch(self) -> "_EpochProgress":
        layout, who = self._layout, self._who
        plan = self.pipeline.plan_of(layout.epoch)
        share = self.pipeline.share(plan, who.rank, who.world_size)
        block_size = layout.block_size or share.block_size
        share = dataclasses.replace(share, block_size=block_size, even_tail=layout.even_tail)
        name = name_for(self._split, share.batch_size, block_size, plan.state.to_dict())
        return _EpochProgress(name, ProgressTracker(plan.state, share))

    def _fresh_share(self) -> RankShare:
        """This rank's share of any epoch that starts from its beginning."""
        plan = self.pipeline.plan_of(self.pipeline.epoch + 1)
        return self.pipeline.share(plan, self._who.rank, self._who.world_size)

    def _start(self, current: "_EpochProgress") -> Feed:
        """Starts a graph for what is left of this epoch, and for all later ones."""
        number, share = self._layout.epoch, current.tracker.share
        batch_size = share.batch_size
        first = Epoch.of_share(share, batch_size, number)
        left = dataclasses.replace(share, done=Ranges(current.tracker.state().done))
        if share.total is not None:
            first.samples = left.samples_left(share.rank)
        if first.batches is not None:  # A state of this rank alone says nothing of the others.
            first.batches = first.batches - current.batches if self._layout.has_all_ranks else None
        later = None if share.total is None else self._fresh_share()
        epochs: Iterator[Epoch] = iter([first])
        if later:
            whole = Epoch.of_share(later, batch_size)
            rest = (dataclasses.replace(whole, number=n) for n in itertools.count(number + 1))
            epochs = itertools.chain(epochs, rest)
        pipeline = self.pipeline.resumed_at(
            number, self.pipeline.plan_of(number).without(left.done)
        )
        source = self._start_blocks(
            pipeline, PlannedWork(left, number, later), share.block_size, share.world_size
        )
        names, cap = pipeline.catalog.names, skip_cap(pipeline.catalog)
        prefetches = self._config.loader.decode_workers != 0
        return Feed(source, epochs, batch_size, self._collate, names, cap, prefetches)

    def _agree_on_commits(self) -> None:
        """Ranks ask the Hub at different moments, and a push may come in between."""
        commits = self.pipeline.plan.state.commits
        if not commits or self._loaded is not None or self._layout.epoch:
            return
        own = {name: commit.model_dump() for name, commit in commits.items()}
        asked = name_for(
            "commits", [(d.path, d.name, d.commit) for d in self._config.mixture.datasets]
        )
        first = json.loads(first_claim(asked, json.dumps(own), self._who.world_size))
        if first != own:
            agreed = {name: HubCommit(**commit) for name, commit in first.items()}
            self.pipeline = Pipeline(with_commits(self._config, agreed), self._split)


class _EpochProgress:
    """One epoch that is under way: what this rank has delivered, and where it tells the others."""

    def __init__(self, name: str, tracker: ProgressTracker) -> None:
        share = tracker.share
        self.tracker, self.steps, self.batches = tracker, StepCounter(), 0
        self.store = ProgressStore(name, share.rank, share.world_size, tracker.progress)

    def post(self, stopped: bool = False) -> None:
        steps = self.steps
        self.store.post(Post(steps.moment, self.tracker.progress, steps.loop_start, stopped))
