"""The run's settings: their schema, and reading them from a file."""

from ingest.config.fields import Fit, Pixels
from ingest.config.load import load_config, parse_config, save_config
from ingest.config.schema import (
    Config,
    DatasetConfig,
    LoaderConfig,
    MixtureConfig,
    SampleConfig,
    Source,
    StreamConfig,
    TrainConfig,
)

__all__ = [
    "Config",
    "DatasetConfig",
    "Fit",
    "LoaderConfig",
    "MixtureConfig",
    "Pixels",
    "SampleConfig",
    "Source",
    "StreamConfig",
    "TrainConfig",
    "load_config",
    "parse_config",
    "save_config",
]
