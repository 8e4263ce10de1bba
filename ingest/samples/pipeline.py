"""Opens a config's datasets and plans their samples, so that errors show before workers start."""

import copy
import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from ingest.catalog import Catalog, Split, open_catalog
from ingest.catalog.probe import probe_gops
from ingest.config import Config
from ingest.config.imports import SearchPath
from ingest.errors import ConfigError
from ingest.plan import sizes
from ingest.plan.commits import config_for_resuming
from ingest.plan.layout import Ranks
from ingest.plan.matching import saved_selection
from ingest.plan.placement import Node
from ingest.plan.plan import Plan, Samples, epoch_seed
from ingest.plan.ranges import Ranges
from ingest.plan.rank_shard import RankShard
from ingest.plan.samplers import Sampler, SamplerIndices
from ingest.plan.state import SavedState
from ingest.plan.state_io import read_state
from ingest.plan.work import BlockSpec, PlannedWork, Tasks, Work
from ingest.samples.mapping import MapSample
from ingest.samples.memory import MemoryPlan, plan_memory
from ingest.samples.numbers.build import build_transforms
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.storage.retries import retrying

logger = logging.getLogger("ingest")


class Pipeline:
    """All that is needed to make any block: the catalog, the value transforms and the plan.

    It is pickled and sent whole to each worker.
    """

    map_sample: MapSample | None = None

    def __init__(
        self,
        config: Config,
        split: Split = "train",
        state: SavedState | None = None,
        epoch: int = 0,
        *,
        catalog: Catalog | None = None,
        gops: list[int] | None = None,
    ) -> None:
        """Opens the datasets, and plans epoch `epoch` without the samples done in `state`.

        A caller that has their `catalog` or `gops` already may pass those, to save reading them.
        With a `catalog`, it is for the caller to call `log_changes`.
        """
        self._search_path = SearchPath()  # The first attribute, so that it is unpickled first.
        saved = None if state is None else read_state(state)
        config = config_for_resuming(config, saved)
        self.catalog = catalog or open_catalog(config.with_absolute_paths(), split)
        build = functools.partial(build_transforms, resumed=saved.statistics if saved else ())
        self.transforms = retrying(config.loader.retry_s)(build, self.catalog)
        self.statistics = {
            dataset.name: _normaliser_digests(self.transforms[dataset.number])
            for dataset in self.catalog.datasets
            if self.transforms[dataset.number].normalisers
        }
        self.epoch = epoch
        self.gops = gops or probe_gops(self.catalog)
        self.plan = Plan(self.catalog, self.gops, saved, epoch, self.statistics)
        self._resumed = self.plan.state if saved else None  # Still as the saved ranks had it.
        if catalog is None:
            self.log_changes()

    @classmethod
    def as_saved(
        cls, config: Config, split: Split, state: SavedState, epoch: int = 0
    ) -> "Pipeline":
        """Plans the samples of a state that was planned from `config`, with the frames it had then.

        So it gives the same samples after a side table was edited or a dataset has grown, or raises
        a `ConfigError`.
        """
        saved = read_state(state)
        config = config_for_resuming(config, saved, warn=False)
        catalog = open_catalog(config.with_absolute_paths(), split)
        datasets = [
            replace(d, selection=saved_selection(catalog, d, saved)) for d in catalog.datasets
        ]
        catalog = replace(catalog, datasets=tuple(datasets))
        return cls(config, split, state, epoch, catalog=catalog)

    def log_changes(self) -> None:
        """Tells the user which frames have changed since the state was saved, if any have."""
        if self.plan.notice:
            logger.warning("%s", self.plan.notice)

    def plan_for_epoch(self, epoch: int) -> Plan:
        """Returns an epoch's plan. Only the first is resumed, and each has a seed of its own."""
        return self.plan if epoch == self.epoch else _fresh_plan(self, epoch)

    def for_ranks(self, world_size: int, nodes: Sequence[Node] | None = None) -> "Pipeline":
        """Returns the pipeline for so many ranks. Every rank has to pass the same arguments.

        Its shards and its grid may differ from this one's. A resumed state has to cover all the
        ranks that it had.
        """
        ranks, plan = Ranks(world_size, nodes), self.plan
        planned = functools.partial(Plan, self.catalog, self.gops, statistics=self.statistics)
        if not plan.suits(self.catalog, self._resumed, ranks):
            plan = planned(self._resumed, self.epoch, selections=plan.state.selections, ranks=ranks)
        shard = self.shard(plan, 0, world_size)
        if shard.total is not None and len(shard.done):
            # With other ranks than before, all that is left may lie in one rank's blocks. It is
            # then renumbered without gaps, so that each can get equally many batches. Counts that
            # differ by one cannot be made more even.
            counts = [shard.samples_left(rank) for rank in range(world_size)]
            if max(min(counts) * shard.batch_size, min(counts) + 1) < max(counts):
                plan = planned(
                    plan.state, new_phase=True, selections=plan.state.selections, ranks=ranks
                )
        return self if plan is self.plan else self.with_plan(self.epoch, plan)

    def with_plan(self, epoch: int, plan: Plan) -> "Pipeline":
        """Returns a copy that starts at `epoch`, with another plan of the same datasets."""
        pipeline = copy.copy(self)
        pipeline.epoch, pipeline.plan = epoch, plan
        return pipeline

    def with_map_sample(self, map_sample: MapSample | None) -> "Pipeline":
        """Returns a copy that applies `map_sample` to each finished sample."""
        pipeline = copy.copy(self)
        pipeline.map_sample = map_sample
        return pipeline

    def samples(self, spec: BlockSpec) -> Samples:
        """Returns the dataset, episode and frame of each sample in a block."""
        if spec.indices is not None:
            return self.plan.indexed(spec.start, spec.indices, epoch_seed(self.catalog, spec.epoch))
        return self.plan_for_epoch(spec.epoch).samples(spec.start, spec.stop)

    def shard(
        self, plan: Plan, rank: int = 0, world_size: int = 1, consumers: float = 1
    ) -> RankShard:
        """Returns one rank's blocks of `plan`, sized for a graph with `consumers` trainers."""
        size = sizes.block_size(self.catalog, plan.grid_size, plan.total, world_size, consumers)
        size = plan.state.deal.block_size if plan.state.deal else size
        batch_size = self.catalog.config.loader.batch_size
        return RankShard(size, plan.total, Ranges(plan.state.done), batch_size, rank, world_size)

    def urgent_tasks(self, work: Work, max_size: int) -> Tasks:
        """Returns the blocks of `work` in parts, of which the first gives just one batch."""
        config = self.catalog.config
        # Where samples may be skipped, a batch is held back until one more sample has come.
        first_size = config.loader.batch_size + (config.mixture.on_error == "skip")
        # A resumed run is usually in the middle of a block.
        position = work.first.next_position if isinstance(work, PlannedWork) else 0
        return Tasks(work, max_size, (work.epoch, position), first_size)

    def plan_memory(self, work: Work, world_size: int, delivered_bytes: int = 0) -> MemoryPlan:
        """Returns the memory plan of one of `world_size` ranks, which is to make `work`.

        `delivered_bytes` is the size of a finished sample, if one has been made.
        """
        return plan_memory(
            self.catalog,
            work.block_size,
            world_size,
            has_map_sample=self.map_sample is not None,
            delivered_bytes=delivered_bytes,
        )

    def run_sampler(self, sampler: Sampler) -> SamplerIndices:
        """Starts one epoch of a sampler, and returns its indices with a block size chosen."""
        if self._resumed is not None:
            raise ConfigError("A sampler keeps its own progress. Pass a sampler or a state.")
        indices = SamplerIndices(sampler, self.plan.frames, self.catalog.config.loader.batch_size)
        indices.block_size = sizes.block_size(self.catalog, 1, indices.total)
        indices.splits_first_blocks = self.catalog.has_cameras
        return indices


@functools.lru_cache(maxsize=4)  # Blocks of neighbouring epochs are in flight together.
def _fresh_plan(pipeline: Pipeline, epoch: int) -> Plan:
    catalog, like = pipeline.catalog, pipeline.plan.state
    return Plan(
        catalog, pipeline.gops, None, epoch, pipeline.statistics, False, like.selections, like
    )


def _normaliser_digests(transforms: ValueTransforms) -> dict[str, str]:
    """Returns a hash of each stream's normalisation, by which a resumed run notices a change."""
    return {
        stream: hashlib.sha256(scaling.centre.tobytes() + scaling.scale.tobytes()).hexdigest()[:12]
        for stream, scaling in transforms.normalisers.items()
    }
