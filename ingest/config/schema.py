"""The whole config, which joins the four sections, and its validation."""

import html
import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ingest.config.fields import Section, absolute
from ingest.config.loader import LoaderConfig
from ingest.config.mixture import DatasetConfig, MixtureConfig
from ingest.config.overrides import with_setting
from ingest.config.sample import SampleConfig, Source, StreamConfig
from ingest.config.secrets import may_hold_secrets, redact_override, split_secrets
from ingest.config.train import TrainConfig
from ingest.config.yaml_text import to_yaml
from ingest.errors import ConfigError


class Config(Section):
    """The settings of a whole run. Only `mixture.datasets` is required."""

    mixture: MixtureConfig
    """The datasets, and which of their frames are used."""
    sample: SampleConfig = SampleConfig()
    """What each sample holds."""
    loader: LoaderConfig = LoaderConfig()
    """The order, the batching and the loader's resources."""
    train: TrainConfig = TrainConfig()
    """The settings of the built-in trainer, `ingest train`."""

    def _repr_html_(self) -> str:
        """Shows the given settings as YAML in Jupyter."""
        settings = self.without_secrets().model_dump(mode="json", exclude_unset=True)
        return f"<pre>{html.escape(to_yaml(settings))}</pre>"

    def replace(self, changes: Mapping[Any, Any]) -> "Config":
        """Returns a validated copy with some settings changed.

        The other settings are kept as they are, with their secrets and Python objects. Those
        that were never given still count as not given.

        Example:
            config.replace({"loader.batch_size": 64, "mixture.datasets.0.weight": 2.0})

        Args:
            changes: The new values, by dotted path. They are applied in order, and validated
                together. A number in a path is a list index, and `*` stands for every entry of a
                list or mapping. A value replaces the old one whole, and may be a dict or a config
                object. To add a key that contains dots, put it in brackets, as in
                `sample.streams[observation.state].horizon`, or give the path as a tuple.

        Returns:
            The new config.

        Raises:
            ConfigError: A path does not exist, or the result is not a valid config.
        """
        tree: Any = self
        for path, value in changes.items():
            tree = with_setting(tree, path, value)
        return validate(tree)

    def sources_of(self, dataset: DatasetConfig, stream: str) -> tuple[Source, ...]:
        """Returns the stored features that a stream is read from in one dataset.

        Args:
            dataset: An entry of `mixture.datasets`.
            stream: The stream's name.

        Returns:
            The dataset's `sources` entry, or else the stream's `source`, or else its name as a key.
        """
        settings = (self.sample.streams or {}).get(stream, StreamConfig())
        return dataset.sources.get(stream) or settings.source or (Source(key=stream),)

    def without_secrets(self) -> "Config":
        """Makes a copy that is safe to share.

        Returns:
            The config without its keys, tokens and passwords, including those in URLs.
        """
        return validate(split_secrets(as_tree(self))[0])

    def secret_settings(self) -> list[str]:
        """Lists the settings that hold secrets.

        Returns:
            The dotted paths of what `without_secrets` removes or shortens.
        """
        return list(split_secrets(as_tree(self))[1])

    def with_absolute_paths(self) -> "Config":
        """Makes a copy for another process, whose working directory may differ.

        Returns:
            The config with its local paths made absolute. URLs are unchanged.
        """

        def anchor(section: Any, *keys: str) -> Any:
            paths = {key: absolute(path) for key in keys if (path := getattr(section, key))}
            return section.model_copy(update=paths)

        def with_tables(dataset: DatasetConfig) -> DatasetConfig:
            """Leaves a path that does not exist here, as it may be in the dataset's folder."""
            tables = {
                name: anchor(table, "path") if os.path.exists(absolute(table.path)) else table
                for name, table in dataset.tables.items()
            }
            return dataset.model_copy(update={"tables": tables}) if tables else dataset

        datasets = tuple(
            with_tables(anchor(d, "path", "norm_stats")) for d in self.mixture.datasets
        )
        return Config(
            mixture=self.mixture.model_copy(update={"datasets": datasets}),
            sample=anchor(self.sample, "norm_stats"),
            loader=anchor(self.loader, "cache_dir"),
            train=anchor(self.train, "run_dir"),
        )


def as_tree(config: Config) -> Any:
    """Returns the settings that were given, as nested dicts that keep the Python transforms."""
    tree = config.model_dump(exclude_unset=True)
    for number, transform in enumerate(config.sample.transforms):
        if callable(transform):  # Pydantic turns one that is a dataclass into a dict.
            tree = with_setting(tree, f"sample.transforms.{number}", transform)
    return tree


def validate(tree: Any) -> Config:
    """Builds a config from nested dicts, or raises one `ConfigError` that lists every problem."""
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        problems = error.errors()
        # A list whose entries failed is also reported as too short, which misleads.
        causes = [p for p in problems if p["type"] != "too_short" or not p["input"]]
        raise ConfigError("\n".join(map(_explain, causes or problems))) from None


def _explain(problem: ErrorDetails) -> str:
    """Returns one line with the setting's path, the problem and, unless secret, the value."""
    path = [str(step) for step in problem["loc"]]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unknown_key":
        key = redact_override(".".join([*path, problem["ctx"]["key"]]))
        return f"{key}: unknown key. {problem['ctx']['hint']}"
    if problem["type"] == "missing":
        message = "is required. Add it"
    elif problem["type"] == "tuple_type":
        message = "should be a list"
    elif problem["type"] == "model_type":
        message = "should be a mapping of keys to values"
    found = repr(problem["input"])
    if not (isinstance(problem["input"], dict) or may_hold_secrets(f"{path} {found}")):
        message += f" (found {found[:80]})"
    return f"{'.'.join(path)}: {message}."
