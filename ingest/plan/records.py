"""Records how each dataset's frames were selected, and selects them again from such a record.

Progress is a set of draws, which means nothing without the frames that they were drawn from. A list
of those frames can be far too large for a data state, so the record has the settings instead. Where
the frames also depend on something that users edit, such as a side table, it has a packed list too.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ingest.arrays import Flags
from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.curation.rules import UNREADABLE
from ingest.catalog.margins import Margins, lag_margins
from ingest.catalog.reselect import reselect
from ingest.catalog.selection import Selection
from ingest.catalog.split import by_number
from ingest.errors import ConfigError, DataError
from ingest.plan.frame_sets import as_selection, frame_set, pack_frames, unpack_frames, weights_of
from ingest.plan.packing import pack, unpack
from ingest.plan.state import SelectionRecord

logger = logging.getLogger("ingest")
# The most that all datasets' lists of frames may take. With side tables or `frame_ranges`, a list
# is the only way back. With rules alone, it is needed only if an episode can no longer be read.
_NEEDED_BYTES, _SPARE_BYTES = 512 << 10, 16 << 10
_MAX_RANGES_PER_BYTE = 8  # Longer lists are not even packed, since that slows each start.
_UNUSED, _NEVER_USED, _OTHER_SIDE = 1, 2, 4  # The bits of an episode's code.


class Episodes(NamedTuple):
    """What a record says of each episode, by its slot."""

    is_used: Flags
    has_side: Flags  # Whether it is in use, or has been at any time in this run.
    is_held_out: Flags


def record_selections(
    catalog: Catalog, saved: Mapping[str, SelectionRecord]
) -> dict[str, SelectionRecord]:
    """Returns each dataset's record, with as many lists of frames as fit."""
    records = {d.name: record_selection(catalog, d, saved.get(d.name)) for d in catalog.datasets}
    for has_inputs, room in ((True, _NEEDED_BYTES), (False, _SPARE_BYTES)):
        for dataset in sorted(catalog.datasets, key=lambda d: len(d.selection.start)):
            record, selection = records[dataset.name], dataset.selection
            if bool(record.inputs) != has_inputs or not (record.inputs or record.rules):
                continue
            if len(selection.start) > room * _MAX_RANGES_PER_BYTE:
                break
            frames = pack_frames(frame_set(selection), dataset.episodes, uses_lengths=True)
            if (room := room - len(frames)) >= 0:
                records[dataset.name] = record.model_copy(update={"frames": frames})
    return dict(saved) | records


def record_selection(
    catalog: Catalog, dataset: DatasetEntry, saved: SelectionRecord | None
) -> SelectionRecord:
    """Returns a dataset's record, without a list of frames. `saved` is the run's previous one."""
    mixture, settings, episodes = catalog.config.mixture, dataset.config, dataset.episodes
    split = None
    if mixture.validation_fraction and settings.validation_episodes is None:
        split = mixture.validation_fraction, mixture.validation_seed
    is_used = has_side = episodes.requested(settings)
    is_held, expected = dataset.is_held_out, _held_out_by(split, dataset)
    if saved:  # An episode that is left out keeps its side, in case it comes back.
        then = read_episodes(saved, dataset)
        is_held, has_side = np.where(is_used, is_held, then.is_held_out), is_used | then.has_side
    codes = _UNUSED * ~is_used + _NEVER_USED * ~has_side
    codes += _OTHER_SIDE * (has_side & (is_held != expected))
    margins = [Margins(settings.drop_first, settings.drop_last), dataset.window_margins]
    firsts, lasts = zip(*margins, lag_margins(dataset.camera_lag.values()), strict=True)
    selection = dataset.selection
    unweighted = (
        selection.without_weights().fingerprint(episodes) if selection.is_weighted else None
    )
    return SelectionRecord(
        end=int(episodes.index.max(initial=-1)) + 1,
        split=split,
        episodes=pack(np.diff(episodes.index[codes > 0], prepend=0), codes[codes > 0]),
        margins=(max(firsts), max(lasts)),
        rules=mixture.rules(settings),
        inputs=inputs_digest(catalog, dataset),
        unweighted=unweighted,
    )


def inputs_digest(catalog: Catalog, dataset: DatasetEntry) -> str:
    """Returns `SelectionRecord.inputs`, which is empty if there are none."""
    inputs = [
        sorted(dataset.table_digests.items())
        if catalog.config.mixture.rules(dataset.config)
        else [],
        sorted(dataset.config.frame_ranges.items()),
        dataset.selection.dropped.get(UNREADABLE, 0),
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:12] if any(inputs) else ""


def read_episodes(record: SelectionRecord, dataset: DatasetEntry) -> Episodes:
    index, (steps, listed) = dataset.episodes.index, unpack(record.episodes, 2)
    codes = np.where(index < record.end, 0, _UNUSED | _NEVER_USED)
    _, slots, rows = np.intersect1d(index, np.cumsum(steps), True, return_indices=True)
    codes[slots] = listed[rows]
    is_held = _held_out_by(record.split, dataset) != (codes & _OTHER_SIDE > 0)
    return Episodes(codes & _UNUSED == 0, codes & _NEVER_USED == 0, is_held)


def require_same_sides(record: SelectionRecord, dataset: DatasetEntry) -> None:
    """Raises if an episode that the run has used would move between training and validation."""
    then, episodes = read_episodes(record, dataset), dataset.episodes
    is_compared = then.has_side & episodes.requested(dataset.config) & (episodes.length > 0)
    if len(moved := np.flatnonzero(is_compared & (then.is_held_out != dataset.is_held_out))):
        sides = ["training", "validation"][:: -1 if then.is_held_out[moved[0]] else 1]
        held = episodes.index[then.has_side & then.is_held_out].tolist()
        listed = f", or set its validation_episodes: {held}" if len(held) <= 100 else ""
        raise ConfigError(
            f"Dataset {dataset.name!r} has changed since the data state was saved: episode "
            f"{episodes.index[moved[0]]} would move from {sides[0]} to {sides[1]}, and a run keeps "
            f"its split. Restore the settings that chose the split{listed}. To leave episodes out, "
            "use exclude_episodes, in every entry that reads these files."
        )


def possible_selections(
    catalog: Catalog, dataset: DatasetEntry, record: SelectionRecord
) -> Iterator[Selection]:
    """Yields what the record may have selected. The caller tells which by its fingerprint.

    The packed list, which has no weights, comes only if the rules cannot be expected to give the
    same frames again. Otherwise it would hide that the dataset's files were replaced.
    """
    then, margins = read_episodes(record, dataset), Margins(*record.margins)

    def select(rules: dict[str, str]) -> Selection | None:
        used, held, has_inputs = then.is_used, then.is_held_out, bool(record.inputs)
        try:
            return reselect(
                catalog, dataset, used, held, margins, rules, has_frame_ranges=has_inputs
            )
        except (ConfigError, DataError) as error:  # A table is gone, or an episode is damaged.
            logger.debug("Dataset %r: the saved rules fail: %s", dataset.name, error)
            return None

    if found := select(record.rules):
        yield found
    is_repeatable = found is not None and not found.dropped.get(UNREADABLE)
    if record.frames is None or (
        is_repeatable and record.inputs == inputs_digest(catalog, dataset)
    ):
        return
    if (frames := unpack_frames(record.frames, dataset.episodes)) is None:
        return
    listed = as_selection(frames)
    weighted = select({"frame_weight": record.rules["frame_weight"]}) if record.unweighted else None
    if weighted and (weights := weights_of(weighted, frames)) is not None:
        yield replace(listed, weights=weights)
    yield listed


def _held_out_by(split: tuple[float, int] | None, dataset: DatasetEntry) -> Flags:
    index = dataset.episodes.index
    return by_number(index, *split) if split else np.zeros(len(index), bool)
