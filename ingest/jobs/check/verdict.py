"""What `check` has found of one dataset."""

from dataclasses import dataclass, field
from typing import Any

from ingest.jobs.check.episodes import Fault


@dataclass
class Verdict:
    name: str
    path: str
    episodes: int = 0
    frames: int = 0
    faults: list[Fault] = field(default_factory=list)
    fix: dict[str, Any] = field(default_factory=dict)  # Settings for its entry in the config.
    drop_streams: list[str] = field(default_factory=list)  # Faulty in every episode.
    fixable: bool = True
    warnings: list[Fault] = field(default_factory=list)  # These do not make it unusable.
    advice: str | None = None  # What to do if it is not fixable.
    # The rest is from `sync`. By camera: its lag in the dataset, and in each episode.
    camera_lag: dict[str, dict[str, Any]] = field(default_factory=dict)
    watched_episodes: int = 0
    sync_fix: dict[str, Any] = field(default_factory=dict)  # Settings that it is usable without.
