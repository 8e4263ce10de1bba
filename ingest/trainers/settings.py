"""Joins what a trainer asks for with what the user's ingest config says."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ingest
from ingest.trainers.launcher import refuse
from ingest.trainers.options import Options

Tree = dict[str, Any]
Windows = Mapping[str, Sequence[int] | None]  # By stream. None is one step, with no time axis.
_OF_STREAMS = "sample.streams."
_SETTING = re.compile(
    r"(?<= )(?P<key>(?:mixture|sample|loader)\.\S+|(?:"
    + "|".join(key for key in ingest.DatasetConfig.model_fields if key not in ("name", "path"))
    + r")): (?P<value>\{[^}]*\}|\d[\d.e-]*\d|\w+)"
)
_EXCLUDE = "--ingest.mixture.datasets.0.exclude_episodes=[...]"
_UNCHECKED = {
    "allow_nonfinite": True,
    "allow_name_mismatch": True,
    "allow_unlike_units": True,
    "float_dtype": "float32",
}


def base_config(
    options: Options, own: Tree | None, batch_size: int, seed: int | None
) -> ingest.Config:
    """The user's config, or else the trainer's `own` mixture, with the trainer's batch size.

    Overrides of streams are left for `with_streams`, since those streams may not exist yet.
    """
    overrides = [o for o in options.overrides if not o.startswith(_OF_STREAMS)]
    if options.config:
        config = ingest.load_config(options.config, overrides)
    else:
        config = ingest.parse_config({"mixture": own}, overrides)
    refuse(
        {
            "loader.passes": config.loader.passes,
            "--ingest.loader.batch_size": any(
                o.startswith("loader.batch_size=") for o in overrides
            ),
        },
        "The trainer's own flags set the batch size and the length of the run.",
    )
    refuse(
        {
            "poses": not options.config
            and any(".poses" in o.partition("=")[0] for o in options.overrides)
        },
        "They need statistics of their own. Give the dataset and its poses in --ingest.config.",
    )
    tree = as_tree(ingest.pin_commits(config.with_absolute_paths(), options.state))
    tree["loader"] = {"seed": seed or 0} | tree.get("loader", {}) | {"batch_size": batch_size}
    return ingest.parse_config(tree)


def with_streams(
    config: ingest.Config, windows: Windows, options: Options, unused: Collection[str] = ()
) -> ingest.Config:
    """The config with exactly these streams. Each keeps what else the user has said of it.

    The policy does not read those that are `unused`, so their numbers are delivered unchecked,
    unless the config lists them.
    """
    tree = as_tree(config)
    sample = tree.setdefault("sample", {})
    defaults = {key: dict(_UNCHECKED) if key in unused else {} for key in windows}
    sample["streams"] = defaults | (sample.get("streams") or {})
    overrides = [o for o in options.overrides if o.startswith(_OF_STREAMS)]
    given = ingest.parse_config(tree, overrides).sample.streams or {}
    sample["streams"] = {}
    for key, window in windows.items():
        stream, name = given[key], f"{_OF_STREAMS}{key}"
        # No trainer has relative poses of its own for every policy, so those are ours to make.
        has_poses = stream.poses or any(key in d.poses for d in config.mixture.datasets)
        is_subtracted = stream.delta and not has_poses
        refuse(
            {f"{name}.normalize": stream.normalize, f"{name}.delta": is_subtracted},
            "The trainer does this itself, so that its checkpoint serves alone. Remove it.",
        )
        refuse(
            {f"the window of {name}": stream.window and list(stream.window) != list(window or ())},
            "The trainer's policy sets the windows. Remove its offsets or horizon.",
        )
        settings = stream.model_dump(mode="json", exclude_unset=True, exclude={"horizon"})
        sample["streams"][key] = settings | {"offsets": window and list(window)}
    for dataset in tree["mixture"]["datasets"]:
        for setting in {"sources", "poses", "rescale"} & dataset.keys():
            dataset[setting] = {k: v for k, v in dataset[setting].items() if k in windows}
    return ingest.parse_config(tree)


def overridden_streams(options: Options, keys: Collection[str]) -> set[str]:
    """Lists those of the streams that a flag names."""
    names = [override.partition("=")[0] + "." for override in options.overrides]
    return {key for key in keys if any(name.startswith(f"{_OF_STREAMS}{key}.") for name in names)}


@contextmanager
def remedies_as_flags(applies: Callable[[], bool]) -> Iterator[None]:
    """Rewords the remedies of our errors, if the user has one dataset and no config file."""
    try:
        yield
    except Exception as error:
        if (cause := ingest.cause_of(error)) and applies():
            raise type(cause)(_as_flags(str(cause))) from None
        raise


def _as_flags(message: str) -> str:
    def flag(found: re.Match[str]) -> str:
        key = found["key"] if "." in found["key"] else f"mixture.datasets.0.{found['key']}"
        return shlex.quote(f"--ingest.{key}={found['value']}")

    text = _SETTING.sub(flag, message)
    text = re.sub(r" on (this dataset|mixture\.datasets\.0)", "", text)
    text = re.sub(r"the dataset's exclude_episodes|(?<=to )exclude_episodes", _EXCLUDE, text)
    return re.sub(r"(?<=[Ss]et |ise )(?=(loader|mixture)\.[a-z])", "--ingest.", text)


def without_rules(mixture: Tree) -> Tree:
    """A mixture that leaves out no frame for its content."""
    rules = {"where": None, "frame_weight": None}
    datasets = [dataset | rules | {"drop_idle": None} for dataset in mixture["datasets"]]
    return mixture | rules | {"datasets": datasets}


def without_windows(config: ingest.Config) -> ingest.Config:
    tree = as_tree(config)
    for stream in tree.get("sample", {}).get("streams", {}).values():
        stream |= {"offsets": None, "horizon": None}
    return ingest.parse_config(tree)


def streams_by_dataset(config: ingest.Config) -> list[dict[str, str]]:
    """Each dataset's features that can be delivered, after its `rename`, with their kinds."""
    return [described["streams"] for described in plain_descriptions(config)]


def plain_descriptions(config: ingest.Config) -> list[dict[str, Any]]:
    """`describe` of each dataset alone, with all its features as they are stored."""
    mixture = without_rules(as_tree(config)["mixture"])
    found = []
    for dataset, name in zip(mixture["datasets"], config.mixture.names(), strict=True):
        plain: dict[str, Any] = {"name": name, "weight": None, "sources": {}, "poses": {}}
        alone = mixture | {"datasets": [dataset | plain]}
        one = ingest.parse_config({"mixture": alone, "loader": {"batch_size": 1}})
        found.append(ingest.describe(one, split="all"))
    return found


def as_tree(config: ingest.Config) -> Tree:
    """The settings that were given. `parse_config` reads them back."""
    tree = config.model_dump(mode="json", exclude_unset=True)
    if not tree.get("sample", {}).get("streams"):
        tree.get("sample", {}).pop("streams", None)
    return tree
