"""LeRobot's usual storage, with the rows in parquet files."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ingest.arrays import Ints
from ingest.datasets.file_cache import FileCache
from ingest.datasets.lerobot.diagnosis import misplaced
from ingest.datasets.lerobot.episodes import PlacedEpisodes
from ingest.datasets.lerobot.source import LeRobotSource
from ingest.datasets.parquet import ParquetFile
from ingest.datasets.source import Map
from ingest.errors import DataError
from ingest.storage.files import File

_LARGE_GROUP_BYTES = 4 << 20


@dataclass(frozen=True)
class _RowGroup:
    table: pa.Table
    spans: dict[int, list[tuple[int, int]]]  # Each episode's stretches of rows: start and count.
    nbytes: int


class ParquetSource(LeRobotSource):
    """A LeRobot dataset with its rows in parquet files."""

    def columns(self, files: FileCache, episode_slot: int) -> tuple[str, Collection[str]]:
        file = self._parquet(files, episode_slot)
        return file.file.label, file.columns

    def rows(self, files: FileCache, episode_slot: int, columns: Sequence[str]) -> pa.Table:
        """Reads an episode's rows. It trusts the file's episode_index over the table's offsets."""
        file, episodes = self._parquet(files, episode_slot), self.episodes
        episode, length = int(episodes.index[episode_slot]), int(episodes.length[episode_slot])
        if "episode_index" not in file.columns:
            table = file.read(columns)
            if table.num_rows == episodes.data.file_length[episode_slot]:
                table = table.slice(episodes.data.offset[episode_slot], length)
            return table
        groups = [self._group(files, file, g, columns) for g in file.groups_of(episode)]
        pieces = [g.table.slice(*span) for g in groups for span in g.spans.get(episode, ())]
        if not pieces:
            raise DataError(
                f"{file.file.label} has no rows of episode {episode}, though the episode table "
                "points there. Correct the table, or the file's episode_index."
            )
        return pieces[0] if len(pieces) == 1 else pa.concat_tables(pieces)

    def rows_of_many(
        self, files: FileCache, episode_slots: Ints, columns: Sequence[str], io_map: Map
    ) -> pa.Table | None:
        """Reads the episodes in one call, if their file has a row group for each."""
        names = {*map(self.episodes.data.file, episode_slots.tolist())}
        file, wanted = self._parquet(files, episode_slots[0]), self.episodes.index[episode_slots]
        if len(names) == 1 and {"episode_index", *columns} <= file.columns:
            groups = sorted({group for episode in wanted for group in file.groups_of(episode)})
            if len(groups) == len(wanted):
                return file.read(columns, groups)
        return super().rows_of_many(files, episode_slots, columns, io_map)

    def count_rows(self, episodes: PlacedEpisodes, episode_slots: list[int]) -> dict[int, int]:
        data, last, by_file = episodes.data, len(episodes.index) - 1, dict[str, list[int]]()
        for slot in episode_slots:
            # An entry that names no file is looked for in those of its neighbours.
            near = {max(slot - 1, 0), min(slot + 1, last)} if slot in data.faults else {slot}
            for name in {data.file(other) for other in near if other not in data.faults}:
                by_file.setdefault(name, []).append(slot)
        counts, unreadable = dict.fromkeys(episode_slots, 0), set()
        for name, slots in by_file.items():
            try:
                if self.store.exists(name) and (stored := File(self.store, name)).size:
                    for slot, count in _count_in(ParquetFile(stored), episodes, slots).items():
                        counts[slot] += count
            except DataError:
                unreadable.update(slots)
        return {slot: count for slot, count in counts.items() if count or slot not in unreadable}

    def rows_version(self, files: FileCache, episode_slot: int) -> str:
        return self._parquet(files, episode_slot).file.version()

    def rows_versions(self, files: FileCache, episode_slots: Ints, io_map: Map) -> list[str]:
        """Returns the data files' versions, without reading the files."""
        names = sorted({*map(self.episodes.data.file, episode_slots.tolist())})
        if self.store.commit:
            return [self.store.commit, *names]
        return list(io_map(lambda name: File(self.store, name).version(), names))

    def require_rows(self, episode_slot: int) -> None:
        self._open_data(self.episodes.data.file(episode_slot))

    def stored_files(self, episode_slots: Ints) -> list[str]:
        placements = [self.episodes.data, *self.episodes.videos.values()]
        return sorted({place.file(slot) for place in placements for slot in episode_slots})

    def _parquet(self, files: FileCache, episode_slot: int) -> ParquetFile:
        name = self.episodes.data.file(episode_slot)
        return files.memory.get(
            (self.store.run_id, name), lambda: ParquetFile(self._open_data(name, files))
        )

    def _open_data(self, name: str, files: FileCache | None = None) -> File:
        """Opens a data file. If it is missing, the error says how the data is stored instead."""
        store = self.store
        try:
            return files.pin_version(files.open(store, name)) if files else File(store, name)
        except DataError as error:
            if store.exists("frames.lance"):
                raise DataError(
                    f"{store.label(name)} is missing, but there is frames.lance. Set "
                    'storage_format to "lance" in meta/info.json.'
                ) from None
            templates = [(self.info.data_path, "")]
            raise misplaced(store, name, "data_path", templates) or error from None

    def _group(
        self, files: FileCache, file: ParquetFile, group: int, columns: Sequence[str]
    ) -> _RowGroup:
        def load() -> _RowGroup:
            if file.size_of(columns, [group]) < _LARGE_GROUP_BYTES:
                table = file.read(columns, [group])
                return _RowGroup(table, _spans(table, file), table.nbytes)
            key = f"{file.file.version()}|{group}|{sorted(columns)}"
            table, nbytes = files.cached_table(key, lambda: file.read(columns, [group]))
            spans = _spans(table, file)
            return _RowGroup(table, spans, nbytes + 200 * len(spans))

        return files.memory.get((self.store.run_id, file.file.name, group, *columns), load)


def _count_in(file: ParquetFile, episodes: PlacedEpisodes, slots: list[int]) -> dict[int, int]:
    """Counts the rows that a file has of episodes that are listed as empty, by slot."""
    if "episode_index" not in file.columns:
        # With other episodes in the file, spare rows make it refuse all of those.
        is_alone = len(slots) == 1 and episodes.data.file_length[slots[0]] == 0
        return {slots[0]: file.num_rows} if is_alone else {}
    numbers = episodes.index[slots].tolist()
    groups = sorted({group for number in numbers for group in file.groups_of(number)})
    spans = _spans(file.read(["episode_index"], groups), file) if groups else {}
    return {
        slot: sum(count for _, count in spans.get(number, ()))
        for slot, number in zip(slots, numbers, strict=True)
    }


def _spans(table: pa.Table, file: ParquetFile) -> dict[int, list[tuple[int, int]]]:
    """Returns the start and the count of each episode's stretches of rows, by episode_index."""
    column = table["episode_index"]
    if hasattr(column.type, "value_type"):
        column = pa.compute.list_flatten(column)
    episode = column.to_numpy()
    if len(episode) != table.num_rows or episode.dtype.kind not in "iuf":
        raise DataError(
            f"{file.file.label} stores episode_index as {table['episode_index'].type}, which is "
            "not one number per row. Rewrite that column as integers."
        )
    starts = np.flatnonzero(np.append(True, episode[1:] != episode[:-1])[: len(episode)])
    spans: dict[int, list[tuple[int, int]]] = {}
    for start, stop in itertools.pairwise([*starts.tolist(), len(episode)]):
        spans.setdefault(episode[start].item(), []).append((start, stop - start))
    return spans
