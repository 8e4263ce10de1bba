"""A Ray Train trainer to run or to copy. It uses only the public names of `ingest`."""

from typing import Any

import ingest

__all__ = ["run"]


def run(config: "ingest.Config") -> dict[str, Any]:
    """Trains to `train.steps`, from the newest checkpoint in `train.run_dir` if there is one."""
    from train import launch  # Late, so that --help and a malformed config need no torch or Ray.

    return launch.run(config)
