"""The features that a dataset has besides those it declares.

Those are side tables' columns, language, GR00T's aliases, and stored columns that are not declared.
Nothing is read until a name is looked up, so a config that uses none of them pays nothing.
"""

import posixpath
from functools import cached_property
from typing import Any

from ingest.arrays import Ints
from ingest.config import Source, limits
from ingest.config.fields import absolute
from ingest.config.tables import TableConfig
from ingest.datasets.features import Feature
from ingest.datasets.file_cache import FileCache
from ingest.datasets.inferred import StoredData
from ingest.datasets.json_files import parse_json
from ingest.datasets.source import DatasetSource
from ingest.datasets.tables.language import STYLES
from ingest.datasets.tables.side_tables import SideTable
from ingest.errors import ConfigError, DataError
from ingest.storage.files import Store

# GR00T's file gives features and slices names such as state.left_arm.
_MODALITY = "meta/modality.json"
_DEFAULT_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
_PREFIXES = tuple(f"{section}." for section in _DEFAULT_KEYS)


class Extras:
    """Looks up a dataset's undeclared features. A format with more of them has a subclass."""

    def __init__(self, source: DatasetSource, files: FileCache) -> None:
        self._source, self.files = source, files
        self.opened: dict[str, SideTable] = {}  # The tables that are in use.
        self._stored = StoredData(source, files)

    @cached_property
    def aliases(self) -> dict[str, Source]:
        """GR00T's names for stored features and their slices, less the faulty entries."""
        return {name: entry for name, entry in self._modality.items() if isinstance(entry, Source)}

    @cached_property
    def _modality(self) -> dict[str, Source | DataError]:
        """The entries of modality.json. A faulty one's error is raised only if it is used."""
        store, label = self._source.store, self._source.store.label(_MODALITY)
        raw = parse_json(store, _MODALITY, limits.INFO_BYTES) if store.exists(_MODALITY) else {}
        if not isinstance(raw, dict):
            raise DataError(f"{label} is not usable: it holds no JSON object. Correct the file.")
        return {
            f"{section}.{name}": _parse_alias(label, section, name, entry)
            for section in _DEFAULT_KEYS
            if isinstance(raw.get(section), dict)
            for name, entry in raw[section].items()
        }

    @cached_property
    def found_tables(self) -> dict[str, str]:
        """The files of the side tables that the format itself provides, by table name."""
        return {}

    def language(self, key: str) -> Feature | None:
        """Returns the text feature `language.style` or `language.style.role`, if there is one."""
        return None

    def as_text(self, feature: Feature, name: str) -> Feature:
        """Returns the text that a feature stands for when a stream calls it `name`, or itself."""
        return feature

    def has_undeclared_video(self, key: str) -> bool:
        """Returns whether the first video file of an undeclared camera is stored."""
        return False

    def table_names(self) -> list[str]:
        return list(dict.fromkeys([*self._source.config.tables, *self.found_tables]))

    def table(self, name: str) -> SideTable:
        """Opens a side table by its name."""
        if name not in self.opened:
            if name in self._source.config.tables:
                store, file = self._find_file(name)
                config = self._source.config.tables[name].model_copy(update={"path": file})
                self.opened[name] = SideTable.open(self.files, name, store, config)
            else:
                store, config = self._source.store, TableConfig(path=self.found_tables[name])
                self.opened[name] = SideTable.open(self.files, name, store, config, is_score=True)
        return self.opened[name]

    def columns_of(self, table: str) -> list[str]:
        return list(self.table(table).contents(self.files).column_names)

    def warnings(self, episode_slots: Ints) -> list[str]:
        """Returns warnings of missing or spare rows in the tables in use, for these episodes."""
        tables, episodes = self.opened.values(), self._source.episodes
        return [
            text for table in tables for text in table.warnings(self.files, episodes, episode_slots)
        ]

    def find(self, key: str) -> Feature | None:
        """Looks up the feature `table.column`, `language.style` or `language.style.role`."""
        if feature := self.language(key):
            return feature
        for name in self.table_names() if "." in key else ():
            column = key.removeprefix(f"{name}.")
            if column != key and column in self.columns_of(name):
                return self.table(name).feature(self.files, column)
        return None

    def inferred(self, key: str) -> Feature | None:
        """Returns a stored column as a feature, if its declaration is missing or unusable.

        This reads data, so call it only when nothing else has the name.
        """
        declared = self._source.info.features.get(key)
        may_be_alias = declared is None and key.startswith(_PREFIXES)
        if may_be_alias and isinstance(fault := self._modality.get(key), DataError):
            raise fault
        if not self._source.is_self_describing or (
            declared and declared.declared["dtype"] in ("image", "video", "language")
        ):
            return None
        return self._stored.feature(key)

    def undeclared(self) -> list[str]:
        """Lists the stored columns that are not declared. This reads data too."""
        stored = self._stored.columns if self._source.is_self_describing else []
        return [key for key in stored if key not in self._source.info.features]

    def names(self) -> list[str]:
        """Returns the keys to suggest in place of a misspelt one."""
        columns = [
            f"{table}.{column}" for table in self.opened for column in self.columns_of(table)
        ]
        styles = [key for style in STYLES if self.language(key := f"language.{style}")]
        return columns + styles + self.undeclared()

    def _find_file(self, name: str) -> tuple[Store, str]:
        """Finds a table's file. A relative path is from the working directory or the dataset."""
        store, path = self._source.store, self._source.config.tables[name].path
        folder, file = posixpath.split(absolute(path))
        given = Store(folder, store.options if folder.startswith(f"{store.scheme}://") else {})
        if given.exists(file):
            return given, file
        if not ("://" in path or path.startswith(("/", "~"))) and store.exists(path):
            return store, path
        raise ConfigError(
            f"tables.{name} is {path}, but there is no such file. Give a path from the working "
            f"directory or from the dataset's folder, to parquet or CSV of at most "
            f"{limits.TABLE_BYTES >> 30} GiB."
        )


def _parse_alias(label: str, section: str, name: str, entry: Any) -> Source | DataError:
    """Parses an entry of modality.json, or returns what is wrong with it."""
    try:
        indices = range(entry["start"], entry["end"]) if "start" in entry else None
        if indices is not None and not indices:
            raise ValueError("it ends before it starts")
        key = entry.get("original_key") or _DEFAULT_KEYS[section].format(name)
        return Source(key=key, indices=tuple(indices[: limits.VECTOR_WIDTH]) if indices else None)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        return DataError(f"{label} is not usable for {section}.{name}: {why}. Correct the entry.")
