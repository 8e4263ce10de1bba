"""Applies the settings that `check` suggests to a config."""

from typing import Any

from ingest.config import Config


def override_dataset(config: Config, number: int, settings: dict[str, Any]) -> Config:
    """Returns the config with these keys of one dataset's entry replaced."""
    return config.replace({f"mixture.datasets.{number}.{k}": v for k, v in settings.items()})


def override_sample(config: Config, settings: dict[str, Any]) -> Config:
    """Returns the config with these keys of its `sample` section replaced."""
    return config.replace({f"sample.{key}": value for key, value in settings.items()})
