"""Finds and names the datasets at the given paths, and chooses where the results go."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ingest.catalog.parallel import for_each_dataset, io_map
from ingest.config import Config, parse_config
from ingest.config.fields import absolute
from ingest.datasets.choose import is_lerobot, open_source, open_store
from ingest.datasets.discover import find_datasets, identity
from ingest.errors import ConfigError

_STORAGE_OVERRIDES = "mixture.storage_options", "loader."


def find_mixture(paths: Sequence[str], overrides: Sequence[str]) -> Config:
    """Returns a config that lists and names each dataset at or below the paths once."""
    if not paths:
        raise ConfigError("Give at least one dataset, or a folder of datasets.")
    storage = [text for text in overrides if text.lstrip("-").startswith(_STORAGE_OVERRIDES)]
    given = parse_config({"mixture": {"datasets": [{"path": path} for path in paths]}}, storage)
    has_format = any(text.partition("=")[0].endswith(".format") for text in overrides)

    def search(number: int) -> list[str]:
        store = open_store(given, number)
        if has_format:  # Only that format knows what its datasets look like.
            return [store.location]
        found = find_datasets(store, io_map(given), given.loader.retry_s)
        if found == [store.location] and not (is_lerobot(store) or store.exists("")):
            open_source(given, number)  # Its error explains a mistyped path.
        return found

    unique: dict[str, str] = {}
    for location in itertools.chain.from_iterable(for_each_dataset(given, search)):
        unique.setdefault(identity(location), location.rstrip("/") or "/")
    locations = list(unique.values())
    entries = [{"path": p, "name": n} for p, n in zip(locations, _names(locations), strict=True)]
    return parse_config({"mixture": {"datasets": entries}}, overrides)


def _names(locations: list[str]) -> list[str]:
    """Names each dataset after its folder, with as many parent folders as tell it from the rest."""
    parts = [[part for part in path.replace(":/", "/").split("/") if part] for path in locations]
    depths = [1] * len(parts)
    while True:
        names = ["-".join(p[-depth:]) or "root" for p, depth in zip(parts, depths, strict=True)]
        counts = Counter(names)
        longer = [n for n, name in enumerate(names) if counts[name] > 1 and parts[n][depths[n] :]]
        if not longer:
            return [f"{name}-{n}" if counts[name] > 1 else name for n, name in enumerate(names)]
        for number in longer:
            depths[number] += 1


def config_file(out: str, force: bool) -> Path:
    """Returns the file to write, or raises if it cannot or must not be written."""
    file = Path(absolute(out))
    if "://" in out or file.suffix.lower() == ".json" or out.endswith("/") or file.is_dir():
        raise ConfigError(f"Cannot write the config to {out}. Give a local file, such as mix.yaml.")
    if os.path.lexists(file) and not force:
        raise ConfigError(f"{out} exists. Choose another --out, or replace it with --force.")
    folder = next(parent for parent in file.parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"Cannot write {out}: {folder} is no writable folder. Change --out.")
    return file


def result_folders(file: Path) -> tuple[Path, Path]:
    """Returns new folders for the run and the statistics, so that no earlier run is resumed."""
    names = itertools.chain([file.stem], (f"{file.stem}-{n}" for n in itertools.count(2)))
    pairs = ((file.parent / "runs" / name, file.parent / "stats" / name) for name in names)
    return next(pair for pair in pairs if not any(map(os.path.lexists, pair)))
