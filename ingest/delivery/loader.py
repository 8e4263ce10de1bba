"""`Loader`, the stand-in for torch's DataLoader that `ingest.loader` returns."""

import functools
import os
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from typing_extensions import Self

from ingest.catalog import Split
from ingest.config import Config, ConfigLike, as_config
from ingest.delivery.collate import Batch, Collate
from ingest.delivery.planned_epochs import PlannedEpochs
from ingest.delivery.rank import RankIdentity
from ingest.delivery.sample_log.log import SampleLog
from ingest.delivery.sampled_epochs import SampledEpochs
from ingest.delivery.stats import Stats
from ingest.errors import ConfigError
from ingest.plan.samplers import Sampler
from ingest.plan.state import SavedState
from ingest.samples.block import StartBlocks
from ingest.samples.describe import summarize_datasets, summary_line


class Loader:
    """An iterable of one rank's batches. Make one with `ingest.loader`, not directly.

    It is also a context manager. Its workers last from the first iteration until it is closed or
    dropped.

    Attributes:
        config: The config that it was made with.
        sampler: Its sampler, or None.
        batch_size: The config's `loader.batch_size`.
    """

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
        self._make_similar = functools.partial(
            Loader, rank=rank, world_size=world_size, split=split, collate=collate, start=start
        )
        self._identity = RankIdentity(rank, world_size)
        epochs_class = PlannedEpochs if sampler is None else SampledEpochs
        self._epochs = epochs_class(config, split, self._identity, collate, start)
        self._log: SampleLog | None = None
        if warns:
            self._epochs.pipeline.catalog.warn(has_sampler=sampler is not None)

    def replace(self, config: ConfigLike, *, sampler: Sampler | None = None) -> "Loader":
        """Returns a new loader with another config, and this one's other arguments.

        Args:
            config: The new loader's config.
            sampler: The new loader's sampler. By default it shares this one's.

        Returns:
            A loader that starts from the beginning, with workers of its own.

        Raises:
            IngestError: As for `ingest.loader`.
        """
        return self._make_similar(
            as_config(config), sampler=self.sampler if sampler is None else sampler, warns=False
        )

    @property
    def datasets(self) -> list[dict[str, Any]]:
        """A dict for each dataset, with its `name`, `commit`, `episodes`, `frames` and `share`.

        Those are as in `ingest.describe`. `cameras` says of each stored camera whether it is
        decoded.
        """
        catalog = self._epochs.pipeline.catalog
        summaries = summarize_datasets(catalog)
        for summary, dataset in zip(summaries, catalog.datasets, strict=True):
            cameras = [f.key for f in dataset.info.features.values() if f.is_camera]
            summary["cameras"] = {key: key in dataset.features for key in cameras}
        return summaries

    @property
    def workers(self) -> int | None:
        """The number of decode workers that make its batches now. None while it is not running.

        It is 0 until the workers have taken over from this process, and may then grow.
        """
        return self._epochs.reader.workers if self._epochs.reader else None

    @property
    def rank(self) -> int:
        """This process's rank. Unless it was given, it is looked up again at each use."""
        self._refresh_rank()
        return self._identity.rank

    @property
    def world_size(self) -> int:
        """The number of ranks. Unless it was given, it is looked up again at each use."""
        self._refresh_rank()
        return self._identity.world_size

    @property
    def stats(self) -> Stats | None:
        """Counts of the epoch's samples, waits and skips. None while no workers are running."""
        return self._epochs.reader.stats if self._epochs.reader else None

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches to the end of the epoch, or for ever if the loader is endless.

        Without a sampler, it continues where the last iterator stopped, and begins the next epoch
        once one has ended. With a sampler, each call begins a new epoch. An error stops the
        workers. Interrupting the wait for a batch, as in a notebook, leaves them up.

        Raises:
            IngestError: The first error in a worker, or a lost worker.
        """
        _ = self.rank  # This raises if the process cannot know its rank.
        epochs = self._epochs
        try:
            if isinstance(epochs, PlannedEpochs):
                yield from epochs
            elif self.sampler is not None:
                yield from epochs.run_epoch(self.sampler)
        except GeneratorExit:
            raise
        except BaseException as error:
            is_interrupt = isinstance(error, KeyboardInterrupt)
            if not (is_interrupt and epochs.reader and epochs.reader.can_continue):
                self.close()
            raise

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in an epoch.

        Raises:
            TypeError: The loader is endless, or its sampler has no length.
        """
        self._refresh_rank()
        if isinstance(self._epochs, PlannedEpochs):
            return len(self._epochs)
        return self._epochs.count_batches(self.sampler if self.sampler is not None else ())

    def __repr__(self) -> str:
        passes = self.config.loader.passes
        length = "endless" if passes is None else f"{passes} pass{'es' * (passes > 1)} per epoch"
        return (
            f"<Loader: batches of {self.batch_size}, "
            f"{length if self.sampler is None else 'by a sampler'}; "
            f"{summary_line(self._epochs.pipeline.catalog)}>"
        )

    def __bool__(self) -> bool:
        return True  # Otherwise Python would call `__len__`, which may raise.

    def log_samples(
        self,
        run_dir: str | os.PathLike[str],
        *,
        note: str | None = None,
        replay: Mapping[str, Any] | None = None,
    ) -> SampleLog:
        """Starts a log of each step's samples, from which `ingest show RUN_DIR` rebuilds them.

        Call this on every rank before the training loop, and the log's `record` after each step.

        Args:
            run_dir: The run's folder or URL, the same on all ranks and after a resume. The log goes
                into its `sample_log`.
            note: Text for the page, such as what the trainer does to a batch after the loader.
            replay: `{"call": "package.module:function", "args": {…}}`, as JSON data. The function
                gets the config and the `args`, and returns this loader's `map_sample`. With it,
                the page shows that function's results, and otherwise what it was given.

        Returns:
            This rank's log.

        Raises:
            ConfigError: The loader is in mid-training, is of the validation split, or has a sampler
                without a length.
        """
        epochs = self._epochs
        if not isinstance(self.sampler, Sized | Iterator | None):
            raise ConfigError(
                "A sampler without a length runs in the workers, so its samples cannot be logged. "
                "Give it a __len__."
            )
        if epochs.reader and not epochs.receipts.is_wanted:
            raise ConfigError("Call log_samples before the training loop, or after close().")
        self._log = SampleLog(run_dir, epochs.pipeline.catalog, epochs.receipts, note, replay)
        return self._log

    def state_dict(self) -> dict[str, Any]:
        """Returns the data state: which samples have been delivered so far.

        Under torch.distributed it covers all ranks, and any one of them may call this alone.

        Returns:
            Plain JSON data, for `load_state_dict`.

        Raises:
            ConfigError: The loader has a sampler.
        """
        if self._log:  # A resumed run will not record the steps up to here again.
            self._log.flush(wait=False)
        return self._require_no_sampler().state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        """Resumes from a saved data state. It stops any running workers.

        Args:
            state: A `state_dict()`, or a list of several ranks', saved with any number of ranks.

        Raises:
            ConfigError: The state lacks some ranks, or does not fit the config or the datasets.
        """
        self._require_no_sampler().load_state_dict(state)

    def close(self) -> None:
        """Stops the workers. Iterating again starts new ones, and continues where it stopped."""
        self._epochs.close()
        if self._log:
            self._log.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_no_sampler(self) -> PlannedEpochs:
        """Returns the object that keeps the data state. Raises if the loader has a sampler."""
        self._refresh_rank()
        if not isinstance(self._epochs, PlannedEpochs):
            raise ConfigError("A loader with a sampler has no data state. Save the sampler's.")
        return self._epochs

    def _refresh_rank(self) -> None:
        """Looks the rank up again. If it has changed, the old rank's progress is discarded."""
        if self._identity.refresh():
            self._epochs.reset()
