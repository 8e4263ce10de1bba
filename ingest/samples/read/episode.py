"""An episode that has been read and checked, and the rows and frames that its samples see."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.catalog import DatasetEntry
from ingest.datasets.file_cache import FileCache
from ingest.datasets.pictures import Footage
from ingest.datasets.row_faults import RowFaults
from ingest.datasets.rows import Rows
from ingest.samples.read.pairing import pair_frames, uneven_steps

_FAULT_BYTES = 24  # For each row: its flag, and about what explaining it takes.


@dataclass(frozen=True)
class Episode:
    """An episode that passed its checks."""

    rows: Rows
    footage: dict[str, Footage]  # By camera. Its `times` are dropped, to save memory.
    frames: dict[str, Ints]  # Each row's frame, for the cameras whose frames have times.
    warning: str | None
    faults: dict[str, RowFaults]  # By the key of each feature in use that has faulty rows.

    @property
    def nbytes(self) -> int:
        gops = [footage.gops.bounds for footage in self.footage.values() if footage.gops]
        faults = _FAULT_BYTES * len(self.faults) * len(self.rows.seconds)
        return self.rows.nbytes + faults + sum(a.nbytes for a in (*self.frames.values(), *gops))

    def window(
        self, dataset: DatasetEntry, stream: str, anchors: Ints
    ) -> tuple[Ints, NDArray[np.bool_] | None]:
        """Returns the rows of a stream's samples at `anchors`, and which of them are padding."""
        return window_rows(dataset, stream, anchors, len(self.rows.seconds))

    def frames_at(self, camera: str, rows: Ints) -> Ints:
        """Returns a camera's frame for each row, flattened."""
        return (self.frames[camera][rows] if camera in self.frames else rows).ravel()


def window_rows(
    dataset: DatasetEntry, stream: str, anchors: Ints, length: int
) -> tuple[Ints, NDArray[np.bool_] | None]:
    """Implements `Episode.window`, for an episode of `length` rows."""
    binding = dataset.bindings[stream]
    offsets, lag = binding.offsets, dataset.camera_lag.get(binding.feature.key, 0)
    if offsets is None and not lag:
        return anchors, None
    window = anchors if offsets is None else anchors[:, None] + offsets
    # A late camera shows row n where it should have shown row n + lag.
    rows = np.minimum(np.maximum(window, max(0, -lag)), length - 1 - max(0, lag))
    return rows + lag, None if offsets is None else rows != window


def faults_seen(
    dataset: DatasetEntry, faults: Mapping[str, RowFaults], anchors: Ints
) -> Iterator[tuple[str, NDArray[np.bool_], str]]:
    """Finds the samples at `anchors` that see a faulty row, through any step of any stream.

    Yields:
        The key of each feature that they see one of, which samples do, and a message.
    """
    for key, found in faults.items():
        is_hit, seen = np.zeros(len(anchors), bool), []
        for name, binding in dataset.bindings.items():
            if any(part.feature.key == key for part in binding.parts):
                rows = window_rows(dataset, name, anchors, len(found.is_faulty))[0]
                is_faulty = found.is_faulty[rows]
                is_hit |= is_faulty.reshape(len(anchors), -1).any(axis=1)
                seen += rows[is_faulty][:1].tolist()
        if seen:
            yield key, is_hit, found.explain(min(seen))


def read_episode(files: FileCache, dataset: DatasetEntry, episode_slot: int) -> Episode:
    """Returns an episode's rows, paired with its frames. They stay cached in memory."""

    def load() -> Episode:
        rows = dataset.rows(files, episode_slot)
        footage = {
            key: dataset.source.footage(files, episode_slot, camera)
            for key, camera in dataset.cameras.items()
        }
        warnings = [*(f.warning for f in footage.values()), uneven_steps(dataset, rows.seconds)]
        return Episode(
            rows=rows,
            footage={key: replace(found, times=None) for key, found in footage.items()},
            frames=pair_frames(dataset, rows.seconds, footage),
            warning=next(filter(None, warnings), None),
            faults=dataset.source.row_faults(files, episode_slot, dataset.features),
        )

    return files.memory.get((dataset.number, episode_slot, *dataset.features), load)


def selected_row_numbers(dataset: DatasetEntry, episode_slot: int) -> Ints:
    """Returns each row of `selected_rows`, of which there must be some."""
    ranges = selected_rows(dataset, episode_slot)
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges])


def selected_rows(dataset: DatasetEntry, episode_slot: int) -> list[range]:
    """Returns the rows of an episode that become samples."""
    selection = dataset.selection
    ranges = slice(*np.searchsorted(selection.episode_slot, [episode_slot, episode_slot + 1]))
    found = zip(selection.start[ranges].tolist(), selection.length[ranges].tolist(), strict=True)
    return [range(start, start + length) for start, length in found]


def visible_frames(
    files: FileCache, dataset: DatasetEntry, episode_slot: int, stream: str
) -> NDArray[np.bool_]:
    """Returns whether any selected sample shows each of an episode's frames in a camera stream."""

    def find() -> NDArray[np.bool_]:
        episode = read_episode(files, dataset, episode_slot)
        camera = dataset.bindings[stream].feature.key
        is_visible = np.zeros(episode.footage[camera].count, bool)
        for rows in selected_rows(dataset, episode_slot):
            window, _ = episode.window(dataset, stream, np.arange(rows.start, rows.stop))
            is_visible[episode.frames_at(camera, window)] = True
        return is_visible

    return files.memory.get(("visible", dataset.number, episode_slot, stream), find)
