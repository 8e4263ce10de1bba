"""Lays the settings that `check` suggests over a config."""

from typing import Any

from ingest.config import Config, DatasetConfig, SampleConfig


def with_settings(config: Config, number: int, settings: dict[str, Any]) -> Config:
    """The config with `settings` laid over one dataset's entry."""
    datasets = list(config.mixture.datasets)
    given = datasets[number].model_dump(exclude_unset=True)
    datasets[number] = DatasetConfig.model_validate(given | settings)
    mixture = config.mixture.model_copy(update={"datasets": tuple(datasets)})
    return config.model_copy(update={"mixture": mixture})


def with_sample(config: Config, settings: dict[str, Any]) -> Config:
    """The config with `settings` laid over its `sample` section."""
    sample = SampleConfig.model_validate(config.sample.model_dump(exclude_unset=True) | settings)
    return config.model_copy(update={"sample": sample})
