"""Scores a dataset's episodes by how unusual they are, and writes the scores as a side table."""

import io
import os
import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ingest.config import Config, limits
from ingest.config.fields import absolute
from ingest.errors import ConfigError
from ingest.jobs.check.numbers.baseline import USUAL_JUMP
from ingest.statistics.norm_stats import group_folder
from ingest.storage.files import Store

COLUMNS = (
    *("episode_index", "rank", "score", "reason"),
    *("jerk_ratio", "idle_share", "length_ratio", "jump", "outlier"),
)
_MIN_JERK = 1e-5  # Less is rounding.
_IDLE_UNIT = 0.25  # So much more idle time counts like twice the jerk or the length.


def rank_episodes(measures: np.ndarray) -> pa.Table:
    """Returns the `COLUMNS` of episodes' `MEASURES`, with the most unusual episode first.

    The score is that of an episode's worst trait. It reaches 1 only with a warning: jerk, idle
    time and length approach 1, and are 0.5 at twice the median.
    """
    jerk = measures["jerk"].astype(np.float64) + _MIN_JERK
    jerk /= np.median(jerk)
    length, idle = measures["length"] / np.median(measures["length"]), measures["idle"]
    excess = {
        "jerk": np.log2(np.maximum(jerk, 1)),
        "idle": np.maximum(idle - np.median(idle), 0) / _IDLE_UNIT,
        "long": np.log2(np.maximum(length, 1)),
        "short": np.log2(np.maximum(1 / length, 1)),
    }
    traits = {
        "": np.zeros(len(measures)),
        "jump": (measures["jump"] - USUAL_JUMP) / (1 - USUAL_JUMP),
        "outlier": measures["outlier"],
        "constant": measures["is_constant"],
    } | {name: amount / (1 + amount) for name, amount in excess.items()}
    scores = np.floor(np.array(list(traits.values()), np.float64) * 1000) / 1000
    score, reason = scores.max(axis=0), np.array(list(traits))[scores.argmax(axis=0)]
    order = np.lexsort([measures["episode_index"], -score])
    figures = jerk, idle, length, measures["jump"], measures["outlier"]
    columns = [
        *(measures["episode_index"][order], np.arange(len(order)) + 1, score[order], reason[order]),
        *(column[order].astype(np.float64).round(3) for column in figures),
    ]
    return pa.table(columns, names=COLUMNS)


def table_files(config: Config, folder: str | os.PathLike[str]) -> tuple[Store, dict[str, str]]:
    """Returns the folder's store, and by dataset name the file of its ranking.

    Raises:
        ConfigError: Writing one of the files would lose data.
    """
    store = Store(absolute(os.fspath(folder)), config.mixture.storage_options)
    files = {name: f"{group_folder(name)}.csv" for name in config.mixture.names()}
    in_use = {
        _resolved(path)
        for dataset in config.mixture.datasets
        for table in dataset.tables.values()
        for path in (table.path, posixpath.join(dataset.path, table.path))
    }
    for file in filter(store.exists, files.values()):
        if _resolved(store.label(file)) in in_use:
            raise ConfigError(
                f"The config uses {store.label(file)} as a side table. A new ranking would lack "
                "the episodes that it drops, and change which are selected. Choose another folder."
            )
        header = store.read(file, limits.TABLE_BYTES).partition(b"\n")[0].replace(b'"', b"")
        if header.strip() != ",".join(COLUMNS).encode():
            raise ConfigError(
                f"{store.label(file)} is not a ranking, and would be lost. Choose another folder."
            )
    return store, files


def to_csv(table: pa.Table) -> bytes:
    pyarrow.csv.write_csv(table, buffer := io.BytesIO())
    return buffer.getvalue()


def _resolved(location: str) -> str:
    return location if "://" in location else os.path.realpath(absolute(location))
