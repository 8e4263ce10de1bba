"""Starts the sample log of a trainer that runs under accelerate, for `ingest show`."""

import os
import shutil
from pathlib import Path
from typing import Any

import ingest

_FOLDER = "sample_log"


def log_to_output(loader: ingest.Loader, cfg: Any, **arguments: Any) -> ingest.SampleLog:
    """Starts a log in rank 0's `cfg.output_dir`. All ranks must call it.

    The default folder is named after the time at which a rank started, so theirs may differ.
    """
    from accelerate.utils import broadcast_object_list

    (folder,) = broadcast_object_list([os.path.abspath(cfg.output_dir)])
    return loader.log_samples(folder, **arguments)


def free_output(cfg: Any, *, trains: bool) -> None:
    """Lets a command be run again whose run ended before its first checkpoint.

    The trainer refuses an output folder that exists, and without our log there would be none.
    """
    if cfg.resume or not cfg.output_dir:
        return
    folder = Path(cfg.output_dir)
    try:
        is_ours = set(os.listdir(folder)) <= {_FOLDER}  # Another rank may be removing it too.
    except OSError:
        return
    if is_ours and trains:
        shutil.rmtree(folder, ignore_errors=True)
    elif is_ours:
        cfg.output_dir = None
