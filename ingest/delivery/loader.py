"""A stand-in for torch's DataLoader, for training scripts that run under torchrun or accelerate."""

import functools
from collections.abc import Iterator
from typing import Any

from typing_extensions import Self

from ingest.catalog import Split
from ingest.config import Config
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.feed import Stats
from ingest.delivery.identity import RankIdentity
from ingest.delivery.planned_epochs import PlannedEpochs
from ingest.delivery.sampled_epochs import SampledEpochs
from ingest.errors import ConfigError
from ingest.plan.samplers import Sampler
from ingest.plan.state import SavedState
from ingest.samples.block import StartBlocks


class Loader:
    """An endless stream goes on where it was when iterated again; a finite one starts an epoch."""

    def __init__(
        self,
        config: Config,
        rank: int | None,
        world_size: int | None,
        sampler: Sampler | None,
        split: Split,
        collate: Collate,
        start: StartBlocks,
        warns: bool = True,
    ) -> None:
        self.config, self.sampler, self.batch_size = config, sampler, config.loader.batch_size
        self._like = functools.partial(
            Loader, rank=rank, world_size=world_size, split=split, collate=collate, start=start
        )
        self._who = RankIdentity(rank, world_size)
        kind = PlannedEpochs if sampler is None else SampledEpochs
        self._epochs = kind(config, split, self._who, collate, start)
        if warns:
            self._epochs.pipeline.catalog.warn(has_sampler=sampler is not None)

    def replace(self, config: Config, *, sampler: Sampler | None = None) -> "Loader":
        """Returns a new loader with another config, and this one's other arguments."""
        return self._like(config, sampler=self.sampler if sampler is None else sampler, warns=False)

    @property
    def datasets(self) -> list[dict[str, Any]]:
        """Each dataset's name, commit, episodes, frames and share, and which cameras it decodes."""
        catalog = self._epochs.pipeline.catalog
        total = sum(catalog.weights) or 1
        return [
            {
                "name": dataset.name,
                "commit": dataset.store.commit,
                "episodes": len(dataset.selection.episode_slots),
                "frames": dataset.selection.frames,
                "share": weight / total,
                "cameras": {
                    feature.key: feature.key in dataset.features
                    for feature in dataset.info.features.values()
                    if feature.is_camera
                },
            }
            for dataset, weight in zip(catalog.datasets, catalog.weights, strict=True)
        ]

    @property
    def workers(self) -> int | None:
        """The number of decode workers that it started with. None while it is not running."""
        feed = self._epochs.feed
        return feed.workers if feed else None

    @property
    def rank(self) -> int:
        self._follow_launcher()
        return self._who.rank

    @property
    def world_size(self) -> int:
        self._follow_launcher()
        return self._who.world_size

    @property
    def stats(self) -> Stats | None:
        """Samples, waits and skips of the current epoch. None while no workers are running."""
        return self._epochs.feed.stats if self._epochs.feed else None

    def __iter__(self) -> Iterator[Batch]:
        _ = self.rank  # This refuses a process that cannot know its rank.
        epochs = self._epochs
        try:
            if isinstance(epochs, PlannedEpochs):
                yield from epochs
            else:
                yield from epochs.run(self.sampler if self.sampler is not None else ())
        except GeneratorExit:
            raise
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        """Counts this rank's batches in an epoch.

        Raises:
            TypeError: The stream is endless, or its sampler has no length.
        """
        self._follow_launcher()
        if isinstance(self._epochs, PlannedEpochs):
            return len(self._epochs)
        return self._epochs.length(self.sampler if self.sampler is not None else ())

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The data state, as plain JSON data.

        Under torch.distributed it covers all ranks, and any one of them may call this alone.

        Raises:
            ConfigError: The loader has a sampler.
        """
        return self._planned().state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        """Goes on from a saved data state.

        Args:
            state: A `state_dict()`, or a list of several ranks', saved with any number of ranks.

        Raises:
            ConfigError: The state lacks some ranks, or does not fit the config or the datasets.
        """
        self._planned().load_state_dict(state)

    def close(self) -> None:
        """Stops the workers. Iterating again starts new ones, and carries on."""
        self._epochs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _planned(self) -> PlannedEpochs:
        self._follow_launcher()
        if not isinstance(self._epochs, PlannedEpochs):
            raise ConfigError("A loader with a sampler has no data state. Save the sampler's.")
        return self._epochs

    def _follow_launcher(self) -> None:
        if self._who.refresh():
            self._epochs.start_over()
