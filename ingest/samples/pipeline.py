"""A config made ready to stream: all that can be checked, and refused, before any worker starts."""

import copy
import functools
import hashlib

from ingest.catalog import Split, open_catalog
from ingest.catalog.probe import probe_gops
from ingest.config import Config
from ingest.config.imports import SearchPath
from ingest.errors import ConfigError
from ingest.plan import sizes
from ingest.plan.commits import config_for_resuming
from ingest.plan.plan import Plan, Samples, epoch_seed
from ingest.plan.ranges import Ranges
from ingest.plan.samplers import Sampler, SamplerIndices
from ingest.plan.shards import RankShard
from ingest.plan.state import SavedState
from ingest.plan.state_io import read_state
from ingest.plan.work import BlockSpec
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.build import transforms_for
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.storage.retries import retrying


class Pipeline:
    """The catalog, the value transforms and the plan. It is sent whole to each worker."""

    map_sample: MapSample | None = None

    def __init__(
        self,
        config: Config,
        split: Split = "train",
        state: SavedState | None = None,
        epoch: int = 0,
    ) -> None:
        """`state` is the progress so far, and `epoch` the number that its blocks will carry."""
        self._search_path = SearchPath()  # The first attribute, so that it is unpickled first.
        saved = None if state is None else read_state(state)
        config = config_for_resuming(config, saved)
        self.catalog = open_catalog(config.with_absolute_paths(), split)
        self.transforms = retrying(config.loader.retry_s)(transforms_for, self.catalog)
        self.statistics = {
            dataset.name: _digests(self.transforms[dataset.number])
            for dataset in self.catalog.datasets
            if self.transforms[dataset.number].normalisers
        }
        self.epoch, self._is_resumed = epoch, saved is not None
        self._gops = probe_gops(self.catalog)
        self.plan = Plan(self.catalog, self._gops, saved, epoch, self.statistics)

    def plan_of(self, epoch: int) -> Plan:
        """Each epoch after the first has a plan of its own, with another seed."""
        return self.plan if epoch == self.epoch else _fresh_plan(self, epoch)

    def balanced(self, world_size: int) -> "Pipeline":
        """Returns a pipeline whose remaining samples can give each rank equally many batches.

        What another number of ranks left of a finite plan may all lie in one rank's blocks. It is
        then numbered anew, without gaps.
        """
        shard = self.shard(self.plan, 0, world_size)
        if shard.total is None or not len(shard.done):
            return self
        counts = [shard.samples_left(rank) for rank in range(world_size)]
        if min(counts) * shard.batch_size >= max(counts):
            return self
        plan = Plan(self.catalog, self._gops, self.plan.state, 0, self.statistics, new_phase=True)
        return self.resumed_at(self.epoch, plan)

    def resumed_at(self, epoch: int, plan: Plan) -> "Pipeline":
        """This pipeline, starting from another plan of the same datasets."""
        pipeline = copy.copy(self)
        pipeline.epoch, pipeline.plan = epoch, plan
        return pipeline

    def mapped(self, map_sample: MapSample | None) -> "Pipeline":
        """This pipeline, with a last step for each sample."""
        pipeline = copy.copy(self)
        pipeline.map_sample = map_sample
        return pipeline

    def samples(self, spec: BlockSpec) -> Samples:
        if spec.indices is not None:
            return self.plan.indexed(spec.start, spec.indices, epoch_seed(self.catalog, spec.epoch))
        return self.plan_of(spec.epoch).samples(spec.start, spec.stop)

    def shard(
        self, plan: Plan, rank: int = 0, world_size: int = 1, readers: float = 1
    ) -> RankShard:
        """One rank's blocks of `plan`, where one graph feeds `readers` trainers."""
        size = sizes.block_size(self.catalog, plan.grid_size, plan.total, world_size, readers)
        batch_size = self.catalog.config.loader.batch_size
        return RankShard(size, plan.total, Ranges(plan.state.done), batch_size, rank, world_size)

    def run_sampler(self, sampler: Sampler) -> SamplerIndices:
        if self._is_resumed:
            raise ConfigError("A sampler keeps its own progress. Pass a sampler or a state.")
        indices = SamplerIndices(sampler, self.plan.frames, self.catalog.config.loader.batch_size)
        indices.block_size = sizes.block_size(self.catalog, 1, indices.total)
        indices.splits_first_blocks = self.catalog.has_cameras
        return indices


@functools.lru_cache(maxsize=4)  # Blocks of neighbouring epochs are in flight together.
def _fresh_plan(pipeline: Pipeline, epoch: int) -> Plan:
    return Plan(pipeline.catalog, pipeline._gops, None, epoch, pipeline.statistics)


def _digests(transforms: ValueTransforms) -> dict[str, str]:
    return {
        stream: hashlib.sha256(scaling.centre.tobytes() + scaling.scale.tobytes()).hexdigest()[:12]
        for stream, scaling in transforms.normalisers.items()
    }
