"""The settings of a run, and the limits on input.

In: a YAML or JSON file or nested dicts, and `key=value` overrides. Out: a frozen, validated
`Config`, or a `ConfigError` that names each wrong setting.

    schema       `Config`. Its sections are in `mixture`, `sample`, `loader` and `train`.
    curation     The smaller models inside those: poses, rescale, drop_idle and transforms.
    tables       The model of a side table.
    pictures     The model of a camera's channel order, rotation and flip.
    fields       The types of values, and `Section`, the base of every model.
    load         Reads and writes files, with `yaml_text`, and `migration` for older ones.
    overrides    Changes settings by path, for the command line and for `Config.replace`.
    bounds       Refuses a config that is too large.
    secrets      Keeps keys and tokens out of files and messages.
    imports      Imports the user's code that a setting names.
    limits       The sizes past which any input is refused.

The docstring below a setting is its description. `make docs` copies it to the reference page and
to train/configs/reference.yaml.
"""

from ingest.config.fields import Fit, Pixels
from ingest.config.load import ConfigLike, as_config, load_config, parse_config, save_config
from ingest.config.loader import LoaderConfig
from ingest.config.mixture import DatasetConfig, MixtureConfig
from ingest.config.pictures import PictureConfig
from ingest.config.sample import SampleConfig, Source, StreamConfig
from ingest.config.schema import Config
from ingest.config.train import TrainConfig

__all__ = [
    "Config",
    "ConfigLike",
    "DatasetConfig",
    "Fit",
    "LoaderConfig",
    "MixtureConfig",
    "PictureConfig",
    "Pixels",
    "SampleConfig",
    "Source",
    "StreamConfig",
    "TrainConfig",
    "as_config",
    "load_config",
    "parse_config",
    "save_config",
]
