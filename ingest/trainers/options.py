"""The `--ingest.*` flags, which a checkpoint stores together with the data state."""

import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ingest

logger = logging.getLogger("ingest")
STATE_FILE = "ingest_state.json"
NO_SERVING = "none"  # With `--ingest.serve=none`, the user repeats our steps when serving.
_PREFIX = "--ingest."
_SETTING_IN_MESSAGE = re.compile(
    r"(?<= )(?P<key>(?:mixture|sample|loader)\.\S+|(?:"
    + "|".join(key for key in ingest.DatasetConfig.model_fields if key not in ("name", "path"))
    + r")): (?P<value>\{[^}]*\}|\d[\d.e-]*\d|\w+)"
)
_EXCLUDE_FLAG = "--ingest.mixture.datasets.0.exclude_episodes=[...]"


@dataclass(frozen=True)
class Options:
    """The parsed flags, and what a resumed run has read from its checkpoint."""

    config: str | None = None  # The path of an ingest config, whose datasets replace the trainer's.
    verify: int = 0  # Batches to compare with the stock loader's, instead of training.
    overrides: tuple[str, ...] = ()  # Each is `key=value`.
    state: dict[str, Any] | None = None  # The data state to resume from.
    statistics: dict[str, Any] | None = None  # Set if we computed them. A resumed run keeps them.
    bench: float = 0  # Seconds to time each loader for, instead of training.
    serve: str | None = None  # The dataset whose robot the checkpoints serve, or `NO_SERVING`.
    command_line: tuple[str, ...] = field(default=(), compare=False, repr=False)  # As it was typed.

    @property
    def overridden_keys(self) -> list[str]:
        return [override.partition("=")[0] for override in self.overrides]

    def save(self, state: dict[str, Any], file: Path) -> None:
        """Writes the data state, and the flags that a resumed run needs, except for secrets."""
        public = [o for o in self.overrides if not ingest.may_hold_secrets(o)]
        content = {"version": 1, "config": self.config, "overrides": public, "data": state}
        content |= {"statistics": self.statistics} if self.statistics else {}
        content |= {"serve": self.serve} if self.serve else {}
        if private := [o.partition("=")[0] for o in self.overrides if o not in public]:
            content["left_out"] = [key for key in private if "://" not in key]
        with ingest.atomic_write(file) as output:
            output.write(json.dumps(content).encode())

    def resumed(self, file: Path) -> "Options":
        """Returns the options and the data state that `save` wrote, overridden by these options."""
        if not file.exists():
            logger.warning("Warning: There is no %s, so the data starts in a fresh order.", file)
            return self
        try:
            saved = json.loads(file.read_bytes())
            if saved["version"] != 1:
                raise ValueError("it is of a later release of ingest")
            earlier = [o for o in saved["overrides"] if o not in self.overrides]
            if missing := [k for k in saved.get("left_out", ()) if k not in self.overridden_keys]:
                logger.warning(
                    "Warning: The run began with %s, which may hold a secret and was not saved. "
                    "Give it again.",
                    " and ".join(_PREFIX + key for key in missing),
                )
            return replace(
                self,
                config=self.config or saved["config"],
                overrides=(*earlier, *self.overrides),
                state=saved["data"],
                statistics=saved.get("statistics"),
                serve=self.serve or saved.get("serve"),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ingest.ConfigError(
                f"Cannot read {file}: {error}. Resume from another checkpoint, or delete this "
                "file to start the data in a fresh order."
            ) from None


def split_flags(arguments: Sequence[str]) -> tuple[Options, list[str]]:
    """Separates our flags from the trainer's arguments. A value may follow `=` or a space."""
    options, others, remaining = Options(command_line=tuple(arguments)), [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(_PREFIX).partition("=")
        value = value if equals else next(remaining, "")
        if not value or value.startswith("--"):
            raise ingest.ConfigError(f"{_PREFIX}{key} has no value. Write {_PREFIX}{key}=VALUE.")
        if key == "config":
            options = replace(options, config=os.path.abspath(os.path.expanduser(value)))
        elif key == "verify":
            if not value.isdecimal() or int(value) < 1:
                raise ingest.ConfigError(
                    f"{_PREFIX}verify is {value!r}. Give the number of batches to compare."
                )
            options = replace(options, verify=int(value))
        elif key == "serve":
            options = replace(options, serve=value)
        elif key == "bench":
            if not re.fullmatch(r"\d*\.?\d+", value) or not float(value):
                raise ingest.ConfigError(
                    f"{_PREFIX}bench is {value!r}. Give the seconds to time each loader for."
                )
            options = replace(options, bench=float(value))
        else:
            options = replace(options, overrides=(*options.overrides, f"{key}={value}"))
    if options.verify and options.bench:
        raise ingest.ConfigError(f"{_PREFIX}verify and {_PREFIX}bench each exit. Give one of them.")
    return options, others


@contextmanager
def remedies_as_flags(applies: Callable[[], bool]) -> Iterator[None]:
    """Rewrites the settings that our errors suggest as `--ingest.*` flags.

    `applies` is called after an error, and says whether there is one dataset and no config file.
    """
    try:
        yield
    except Exception as error:
        if (cause := ingest.cause_of(error)) and applies():
            raise type(cause)(_as_flags(str(cause))) from None
        raise


def _as_flags(message: str) -> str:
    def as_flag(match: re.Match[str]) -> str:
        key = match["key"] if "." in match["key"] else f"mixture.datasets.0.{match['key']}"
        return shlex.quote(f"{_PREFIX}{key}={match['value']}")

    text = _SETTING_IN_MESSAGE.sub(as_flag, message)
    text = re.sub(r" on (this dataset|mixture\.datasets\.0)", "", text)
    text = re.sub(r"the dataset's exclude_episodes|(?<=to )exclude_episodes", _EXCLUDE_FLAG, text)
    return re.sub(r"(?<=[Ss]et |ise )(?=(loader|mixture)\.[a-z])", _PREFIX, text)
