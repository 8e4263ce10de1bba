"""Records the time that a block took, and the samples that were skipped."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import cachetools
from pydantic import BaseModel

from ingest.catalog import Catalog
from ingest.catalog.selection import skip_limit
from ingest.errors import DataError

logger = logging.getLogger("ingest")
_NAMED_EPISODES = 20  # Of those that lose only some samples. There may be thousands.


class Skipped(BaseModel):
    """Samples of one episode that `on_error: skip` left out of a block."""

    dataset: str
    episode: int
    reason: str
    positions: list[int]
    is_partial: bool = False  # They see a faulty row, and other samples of the episode are valid.


class Report(BaseModel):
    """A worker's timings, warnings and skipped samples for one block."""

    samples: int = 0  # In the block, without those that were skipped.
    seconds: dict[str, float] = {}  # By stage.
    decoder: str | None = None  # The library, if the block has cameras.
    frames: int = 0  # Camera frames in the block.
    cached_frames: int = 0  # Those of them that came from the frame cache.
    announcement: str | None = None  # The frame cache's status line, in a worker's first block.
    skipped: list[Skipped] = []
    warnings: dict[str, str] = {}  # At most one for each dataset, by its name.

    def part(self, samples: int) -> "Report":
        """Returns a copy with the time and the frames that so many of its samples account for."""
        share = samples / self.samples if self.samples else 0.0
        costs = {
            "samples": samples,
            "seconds": {stage: seconds * share for stage, seconds in self.seconds.items()},
            "frames": round(self.frames * share),
            "cached_frames": round(self.cached_frames * share),
        }
        return self.model_copy(update=costs)

    def log_new_warnings(self, warned: set[str]) -> None:
        """Logs the warnings of datasets that are not yet in `warned`, and adds those to it."""
        if self.announcement:
            _announce(self.announcement)
        for dataset in self.warnings.keys() - warned:
            logger.warning("Warning: %s", self.warnings[dataset])
            warned.add(dataset)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the time of a `with` block to `seconds[stage]`."""
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start


@cachetools.cached({}, key=lambda line: line.partition(",")[0])
def _announce(line: str) -> None:
    """Logs a line once in a process, though the figure after its comma differs between workers."""
    logger.warning("%s", line)


def skip_cap(catalog: Catalog) -> int:
    """Returns how many episodes may be skipped: never all, or an endless stream would hang."""
    drawn = itertools.compress(catalog.datasets, catalog.weights)
    episodes = sum(len(dataset.selection.episode_slots) for dataset in drawn)
    return skip_limit(episodes, catalog.config.mixture.max_skipped_episodes)


class SkipCounter:
    """Counts skipped episodes against a cap. One that loses only some samples does not count."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self.episodes: dict[tuple[str, int], str] = {}  # The reason, by dataset and episode.
        self._partial: set[tuple[str, int]] = set()

    def add(self, skipped: Skipped) -> bool:
        """Records a skip, and returns whether to log it. Raises past the cap."""
        key = skipped.dataset, skipped.episode
        if skipped.is_partial:
            known = len(self._partial)
            self._partial.add(key)
            if known == _NAMED_EPISODES < len(self._partial):
                logger.warning("More episodes lose samples. `ingest check` lists them all.")
            return known < len(self._partial) <= _NAMED_EPISODES
        new = key not in self.episodes
        self.episodes[key] = skipped.reason
        if len(self.episodes) > self._cap:
            raise DataError(
                f"{len(self.episodes)} episodes were skipped, over the cap of {self._cap}. Run "
                "`ingest check` for a list of all faults, or raise mixture.max_skipped_episodes. "
                f"The last one: {skipped.reason}"
            )
        return new
