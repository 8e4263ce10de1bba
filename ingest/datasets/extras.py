"""The features that a dataset has besides those it declares.

Those are side tables' columns, language, and columns that meta/info.json leaves out. Nothing is
read until a name is asked for, so a config that uses none of them pays nothing.
"""

import posixpath
from contextlib import suppress
from functools import cached_property

from ingest.arrays import Ints
from ingest.config import Source, limits
from ingest.config.fields import absolute
from ingest.config.tables import TableConfig
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.inferred import StoredData
from ingest.datasets.lerobot.tasks import read_subtasks, read_task_texts
from ingest.datasets.modality import PREFIXES, Modality, read_modality
from ingest.datasets.source import DatasetSource
from ingest.datasets.tables.language import (
    EVENTS,
    PERSISTENT,
    ROLES,
    STYLES,
    NumberedText,
    StyledText,
    TextFeature,
)
from ingest.datasets.tables.side_tables import SideTable
from ingest.datasets.tables.table_files import ADVANTAGES
from ingest.errors import ConfigError, DataError
from ingest.storage.files import Store

_AS_TEXT = {"dtype": "string"}


class Extras:
    def __init__(self, source: DatasetSource, files: FileCache) -> None:
        self._source, self.files = source, files
        self.opened: dict[str, SideTable] = {}  # The tables that have been asked for.
        self._stored = StoredData(source, files)

    @cached_property
    def _modality(self) -> Modality:
        return read_modality(self._source.store)

    @property
    def aliases(self) -> dict[str, Source]:
        """GR00T's names."""
        return self._modality.aliases

    @cached_property
    def found_tables(self) -> dict[str, str]:
        """The files of LeRobot's scores and of OpenTau's advantages, by their names as tables."""
        store = self._source.store
        if self._source.config.format:
            return {}
        scores = [name for name in store.files_under("scores") if name.endswith(".parquet")]
        found = {"advantages": ADVANTAGES} if store.exists(ADVANTAGES) else {}
        return found | {
            name.removeprefix("scores/").removesuffix(".parquet"): name for name in scores
        }

    def table_names(self) -> list[str]:
        return list(dict.fromkeys([*self._source.config.tables, *self.found_tables]))

    def table(self, name: str) -> SideTable:
        if name not in self.opened:
            if name in self._source.config.tables:
                store, file = self._place_of(name)
                config = self._source.config.tables[name].model_copy(update={"path": file})
                self.opened[name] = SideTable.open(self.files, name, store, config)
            else:
                store, config = self._source.store, TableConfig(path=self.found_tables[name])
                self.opened[name] = SideTable.open(self.files, name, store, config, is_score=True)
        return self.opened[name]

    def columns_of(self, table: str) -> list[str]:
        return list(self.table(table).contents(self.files).column_names)

    def warnings(self, episode_slots: Ints) -> list[str]:
        """Of the keys that the tables in use lack for these episodes, or have to spare."""
        tables, episodes = self.opened.values(), self._source.episodes
        return [
            text for own in tables for text in own.warnings(self.files, episodes, episode_slots)
        ]

    def find(self, key: str) -> Feature | None:
        """The feature `table.column`, `language.style` or `language.style.role`."""
        if feature := self.language(key):
            return feature
        for name in self.table_names() if "." in key else ():
            column = key.removeprefix(f"{name}.")
            if column != key and column in self.columns_of(name):
                return self.table(name).feature(self.files, column)
        return None

    def inferred(self, key: str) -> Feature | None:
        """Returns a stored column as a feature, where meta/info.json lacks it or is of no use.

        This reads data, so ask only when nothing else has the name.
        """
        declared = self._source.info.features.get(key)
        if declared is None and key.startswith(PREFIXES) and key in self._modality.faults:
            raise DataError(self._modality.faults[key])
        if self._source.config.format or (
            declared and declared.declared["dtype"] in ("image", "video", "language")
        ):
            return None
        return self._stored.feature(key)

    def undeclared(self) -> list[str]:
        """Lists the stored columns that meta/info.json lacks. This reads data too."""
        stored = [] if self._source.config.format else self._stored.columns
        return [key for key in stored if key not in self._source.info.features]

    def has_undeclared_video(self, key: str) -> bool:
        """Says whether the first video file of a camera that meta/info.json lacks is stored."""
        info = self._source.info
        with suppress(DataError):
            if (path := info.video_path) and key not in info.features:
                return self._source.store.exists(path.fill(key, dict.fromkeys(path.fields, 0)))
        return False

    def names(self) -> list[str]:
        """Keys to offer in place of a misspelt one."""
        columns = [
            f"{table}.{column}" for table in self.opened for column in self.columns_of(table)
        ]
        styles = [key for style in STYLES if self.language(key := f"language.{style}")]
        return columns + styles + self.undeclared()

    def language(self, key: str) -> Feature | None:
        features = self._source.info.features
        prefix, _, rest = ("language.subtask" if key == "subtask" else key).partition(".")
        style, _, role = rest.partition(".")
        if prefix != "language" or style not in STYLES or role not in ("", *ROLES):
            return None
        if (column := STYLES[style]) in features:
            return StyledText(
                key, "string", (), "str", _AS_TEXT, column=column, style=style, role=role or None
            )
        if rest == "subtask" and "subtask_index" in features:
            label, texts = read_subtasks(self._source.store)
            return _numbered(key, "subtask_index", texts, label)
        return None

    def as_text(self, feature: Feature, asked_as: str) -> Feature:
        """The text that a stored feature stands for, if any, and otherwise the feature itself."""
        source, key = self._source, feature.key
        if key in (PERSISTENT, EVENTS) and feature.kind == "unsupported":
            return TextFeature(key, "string", (), "str", _AS_TEXT, column=key)
        if not (asked_as.startswith("annotation.") or key.startswith("annotation.")):
            return feature
        annotated = {a.key for name, a in self.aliases.items() if name.startswith("annotation.")}
        if key not in annotated or feature.kind != "number" or feature.shape:
            return feature
        label, texts = read_task_texts(source.store, source.info)
        # Under another key if it is a standard column, which every sample has as a number too.
        own_key = key if key.startswith("annotation.") else asked_as
        return _numbered(own_key, key, texts, label)

    def _place_of(self, name: str) -> tuple[Store, str]:
        """A relative path is looked for in the working directory, and then in the dataset."""
        own, path = self._source.store, self._source.config.tables[name].path
        folder, file = posixpath.split(absolute(path))
        given = Store(folder, own.options if folder.startswith(f"{own.scheme}://") else {})
        if given.exists(file):
            return given, file
        if not ("://" in path or path.startswith(("/", "~"))) and own.exists(path):
            return own, path
        raise ConfigError(
            f"tables.{name} is {path}, but there is no such file. Give a path from the working "
            f"directory or from the dataset's folder, to parquet or CSV of at most "
            f"{limits.TABLE_BYTES >> 30} GiB."
        )


def _numbered(key: str, column: str, texts: dict[int, tuple[str, ...]], label: str) -> Feature:
    table = {number: own[0] for number, own in texts.items() if len(own) == 1}
    return NumberedText(
        key, "string", (), "str", _AS_TEXT, column=column, table=table, table_label=label
    )
