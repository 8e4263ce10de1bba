"""The `init` job: writes a first config for some datasets."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ingest.catalog import DatasetEntry, open_catalog
from ingest.config import Config
from ingest.jobs.check.findings import group_faults
from ingest.jobs.init.draft import Draft
from ingest.jobs.init.finish import add_groups, add_validation
from ingest.jobs.init.locations import config_file, find_mixture, result_folders
from ingest.jobs.init.recordings import Asker, add_pictures, add_tasks
from ingest.jobs.init.render import render
from ingest.jobs.init.trial import Trial
from ingest.samples.numbers.build import build_transforms
from ingest.storage.files import Store

PathLike = str | os.PathLike[str]
_HEADER = (
    'Written by `ingest init`. It trains as it is, but each "Guess:" is worth a look. To give a '
    "dataset another source, write `sources: {stream: source}` in its entry. After a change, run "
    "`ingest check` on this file. Every setting is in docs/reference/settings.md."
)


def init(
    paths: PathLike | Iterable[PathLike],
    out: PathLike = "mix.yaml",
    *,
    overrides: Iterable[str] = (),
    force: bool = False,
) -> dict[str, Any]:
    """Writes a commented config that trains as it is, and marks each of its guesses.

    It guesses the cameras, the state and the action from their names and a few episodes. Then it
    checks every episode, and adds the settings that `check` finds necessary. A dataset that no
    setting makes usable is left out, and is named in the result and in the file.

    Args:
        paths: Datasets, or folders with datasets at any depth. Each may be a URL.
        out: The YAML file. The run and the statistics go into new folders beside it.
        overrides: As for `load_config`. They are written to the file, except for secrets.
        force: Whether to replace `out` if it exists.

    Returns:
        What `ingest init --json` prints: the file as `out`, its `datasets` with their sources and
        notices, those `left_out` with their reasons, its `streams`, and the `next` command.
        `pictures` is an image of raw recordings' cameras, with the settings to choose from.

    Raises:
        ConfigError: `out` exists or cannot be written, or no dataset can be trained on.
        DataError: Nothing exists at one of the paths.
        StorageError: Reads kept failing.
    """
    return init_asking(paths, out, overrides, force, None)


def init_asking(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    overrides: Iterable[str],
    force: bool,
    asker: Asker | None,
) -> dict[str, Any]:
    """Does the work of `init`. With an `asker`, it asks for what raw recordings do not state."""
    given = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    out, overrides = os.fspath(out), list(overrides)
    file = config_file(out, force)
    of_sample = [text for text in overrides if text.lstrip("-").startswith("sample")]
    base = find_mixture(given, [text for text in overrides if text not in of_sample])
    trial = Trial(_with_defaults(base, file), of_sample, asker)
    draft = trial.run()
    whole = draft.config.replace({"mixture.validation_fraction": 0})
    catalog = open_catalog(whole, "all")
    build_transforms(catalog, statistics=False)  # This raises what training would.
    add_validation(draft, catalog)
    add_groups(draft, catalog)
    add_tasks(draft, catalog, asker)
    image = add_pictures(draft, trial.opened(), asker, file)
    _explain_defaults(draft)
    left_out = [
        {"name": entry.name, "path": entry.path, "reason": trial.left_out[entry.name]}
        for entry in base.mixture.datasets
        if entry.name in trial.left_out
    ]
    secrets, header = draft.config.secret_settings(), [_HEADER]
    for dataset in left_out:
        header += ["", f"Left out: {dataset['path']}. {dataset['reason']}"]
    if secrets:
        header += ["", f"Secrets are not saved. Give these as overrides: {', '.join(secrets)}."]
    config_file(out, force)  # It may have appeared during a long check.
    Store(str(file.parent)).write(file.name, render(draft, header).encode())
    shown = os.path.expanduser(out)
    return {
        "out": str(file),
        "datasets": [_summary(dataset, draft, trial) for dataset in catalog.datasets],
        "left_out": left_out,
        "fps": draft.config.sample.fps,
        "streams": {name: list(stream.shape) for name, stream in catalog.streams.items()},
        "run_dir": draft.config.train.run_dir,
        "pictures": image and str(image),
        "secrets": secrets,
        "next": shlex.join(["ingest", "train", f"./{shown}" if shown[0] == "-" else shown]),
    }


def _with_defaults(config: Config, file: Path) -> Config:
    """Adds the folders, and spells out the defaults that are most often changed."""
    run_dir, statistics = result_folders(file)
    changes = {
        "sample.norm_stats": str(statistics),
        "loader.batch_size": config.loader.batch_size,
        "train.steps": config.train.steps,
    }
    if "run_dir" not in config.train.model_fields_set:
        changes["train.run_dir"] = str(run_dir)
    return config.replace(changes)


def _explain_defaults(draft: Draft) -> None:
    datasets = draft.config.mixture.datasets
    if datasets[1:] and datasets[0].weight is None:
        reason = "each dataset's share of the samples follows its number of frames."
        draft.guess(("datasets",), reason, ["give every dataset a `weight`"])
    text = (
        "`ingest train` computes the statistics, for each `group` or else for each dataset. Run "
        "`ingest stats` for a loop of your own, or if you change a stream after the first run."
    )
    draft.comment(("sample", "norm_stats"), text)
    draft.comment(("train", "run_dir"), "Training again with the same folder resumes the run.")


def _summary(dataset: DatasetEntry, draft: Draft, trial: Trial) -> dict[str, Any]:
    findings = group_faults(trial.reports[dataset.name], dataset.info.fps)
    return {
        "name": dataset.name,
        "path": dataset.config.path,
        "episodes": len(dataset.selection.episode_slots),
        "frames": dataset.selection.frames,
        "fps": dataset.info.fps,
        "sources": {
            stream: list(dict.fromkeys(part.feature.key for part in binding.parts))
            for stream, binding in dataset.bindings.items()
        },
        "notices": draft.notices.get(dataset.name, []),
        "warnings": sum(not finding.is_fault for finding in findings),
    }
