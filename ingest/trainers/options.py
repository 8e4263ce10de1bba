"""The `--ingest.*` flags, and how they are kept in a checkpoint together with the data state."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ingest

logger = logging.getLogger("ingest")
STATE_FILE = "ingest_state.json"
_PREFIX = "--ingest."


@dataclass(frozen=True)
class Options:
    config: str | None = None  # The path of an ingest config, whose datasets replace the trainer's.
    verify: int = 0  # Batches to compare with the stock loader's, in place of training.
    overrides: tuple[str, ...] = ()
    state: dict[str, Any] | None = None  # The data state to go on from.
    statistics: dict[str, Any] | None = None  # If we computed them. A resumed run keeps them.
    bench: float = 0  # Seconds to time each loader for, in place of training.
    serve: str | None = None  # The dataset whose robot the checkpoints serve, or "none".
    command_line: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def save(self, state: dict[str, Any], file: Path) -> None:
        """Writes the data state, and the flags that a resumed run needs."""
        public = [o for o in self.overrides if not ingest.may_hold_secrets(o)]
        content = {"version": 1, "config": self.config, "overrides": public, "data": state}
        content |= {"statistics": self.statistics} if self.statistics else {}
        content |= {"serve": self.serve} if self.serve else {}
        if private := [o.partition("=")[0] for o in self.overrides if o not in public]:
            content["left_out"] = [key for key in private if "://" not in key]
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(content))
        partial.replace(file)

    def resumed(self, file: Path) -> "Options":
        """These options laid over those that `save` wrote, and with its data state."""
        if not file.exists():
            logger.warning("Warning: There is no %s, so the data starts in a fresh order.", file)
            return self
        try:
            saved = json.loads(file.read_bytes())
            if saved["version"] != 1:
                raise ValueError("it is of a later release of ingest")
            earlier = [o for o in saved["overrides"] if o not in self.overrides]
            given = {o.partition("=")[0] for o in self.overrides}
            if missing := [_PREFIX + key for key in saved.get("left_out", ()) if key not in given]:
                logger.warning(
                    "Warning: The run began with %s, which may hold a secret and was not saved. "
                    "Give it again.",
                    " and ".join(missing),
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
    """Our options, and the trainer's arguments. A value may follow `=` or a space."""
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
