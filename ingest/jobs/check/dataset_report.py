"""The result of `check` for one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ingest.config import Config, DatasetConfig
from ingest.jobs.faults import Fault


@dataclass
class DatasetReport:
    """One dataset's faults and fixes. The fields are the keys that `ingest check --json` prints."""

    name: str
    path: str
    episodes: int = 0
    frames: int = 0
    faults: list[Fault] = field(default_factory=list)
    fix: dict[str, Any] = field(default_factory=dict)  # Settings for its entry in the config.
    drop_streams: list[str] = field(default_factory=list)  # Streams that no episode can supply.
    fixable: bool = True
    warnings: list[Fault] = field(default_factory=list)  # These do not make it unusable.
    advice: str | None = None  # What to do if it is not fixable.
    # The cameras of raw recordings that have no entry in `pictures`.
    unconfirmed_cameras: list[str] = field(default_factory=list)
    topics: dict[str, dict[str, Any]] = field(default_factory=dict)  # A bag's rates, gaps and ages.
    # The checks of the numbers fill in the next three: by stream, the dimensions that never change
    # and the largest normalised values, and then the most unusual episodes.
    constant: dict[str, dict[str, Any]] = field(default_factory=dict)
    largest_normalised: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    ranking: list[dict[str, Any]] = field(default_factory=list)
    # The picture checks fill in the rest: each camera's lag, overall and by episode, how many
    # episodes they analysed, and the optional settings that they suggest.
    camera_lag: dict[str, dict[str, Any]] = field(default_factory=dict)
    watched_episodes: int = 0
    sync_fix: dict[str, Any] = field(default_factory=dict)

    def add_fault(self, message: str, settings: Mapping[str, Any] | None = None) -> None:
        """Records a fault of the dataset's metadata, with any settings that would fix it."""
        message = message.removeprefix(f"Dataset {self.name!r}: ")
        self.faults.append(Fault(None, "metadata", message, settings=settings or {}))

    def setting(self, entry: DatasetConfig, key: str) -> Any:
        """Returns a setting as JSON data: from `fix` if it is there, or else from `entry`."""
        return self.fix.get(key, entry.model_dump(mode="json", include={key})[key])


def with_fixes(
    config: Config, sample_fix: Mapping[str, Any], reports: Mapping[int, DatasetReport]
) -> Config:
    """Returns the config with new keys in `sample`, and the fixes of these datasets, by number."""
    changes = {f"sample.{key}": value for key, value in sample_fix.items()}
    for number, report in reports.items():
        changes |= {f"mixture.datasets.{number}.{key}": value for key, value in report.fix.items()}
    return config.replace(changes)
