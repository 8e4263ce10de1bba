"""Streams LeRobot datasets through Ray Data into training. docs/api.md describes each name."""

import importlib
from typing import TYPE_CHECKING, Any

from ingest.errors import ConfigError, DataError, IngestError, SetupError, StorageError, cause_of

if TYPE_CHECKING:
    from ingest.catalog.describe import describe
    from ingest.config import (
        Config,
        DatasetConfig,
        LoaderConfig,
        MixtureConfig,
        SampleConfig,
        StreamConfig,
        TrainConfig,
        load_config,
        parse_config,
        save_config,
    )
    from ingest.formats.storage import filesystem
    from ingest.graph.batches import Batches, batches
    from ingest.graph.cluster import connect, keep_quiet
    from ingest.graph.data_config import data_config
    from ingest.graph.stream import stream
    from ingest.jobs.bench import bench
    from ingest.jobs.prepare import prepare
    from ingest.plan.state import merge_states
    from ingest.write.dataset import write_dataset
    from ingest.write.files import Encoding

# Loaded on first use, so that `ingest --help` needs neither torch nor Ray, and `describe` no Ray.
_MODULES = {
    "catalog.describe": ["describe"],
    "config": [
        "Config",
        "DatasetConfig",
        "LoaderConfig",
        "MixtureConfig",
        "SampleConfig",
        "StreamConfig",
        "TrainConfig",
        "load_config",
        "parse_config",
        "save_config",
    ],
    "formats.storage": ["filesystem"],
    "graph.batches": ["Batches", "batches"],
    "graph.data_config": ["data_config"],
    "graph.cluster": ["connect", "keep_quiet"],
    "graph.stream": ["stream"],
    "jobs.bench": ["bench"],
    "jobs.prepare": ["prepare"],
    "plan.state": ["merge_states"],
    "write.dataset": ["write_dataset"],
    "write.files": ["Encoding"],
}

__all__ = [
    "Batches",
    "Config",
    "ConfigError",
    "DataError",
    "DatasetConfig",
    "Encoding",
    "IngestError",
    "LoaderConfig",
    "MixtureConfig",
    "SampleConfig",
    "SetupError",
    "StorageError",
    "StreamConfig",
    "TrainConfig",
    "batches",
    "bench",
    "cause_of",
    "connect",
    "data_config",
    "describe",
    "filesystem",
    "keep_quiet",
    "load_config",
    "merge_states",
    "parse_config",
    "prepare",
    "save_config",
    "stream",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"ingest.{module}"), name)
    raise AttributeError(f"module 'ingest' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
