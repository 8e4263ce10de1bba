"""Renders a step's batches as one self-contained HTML page, which stays small enough to open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from ingest.jobs.show import drawing
from ingest.jobs.show.batches import ShownBatch, ShownSample
from ingest.jobs.show.outliers import STANDS_OUT, is_data, is_picture, number_columns
from ingest.samples.numbers.transforms import Values

# The most unusual samples get lossless pictures up to this size in all, and the rest thumbnails.
_EXACT_BYTES = 48 << 20
_MAX_CARDS, _MAX_FRAMES, _MAX_PLOTS, _MAX_LISTED = 1024, 4096, 12, 20_000


@dataclass
class Card:
    """What the page draws of one sample."""

    is_exact: bool
    texts: dict[str, str] = field(default_factory=dict)
    pictures: dict[str, list[str]] = field(default_factory=dict)  # No frames if it is masked.
    plots: dict[str, drawing.Plot] = field(default_factory=dict)


def render(report: Any, batches: Sequence[ShownBatch], fragment: bool) -> str:
    """Fills in page.html for a `ShowReport`. A `fragment` is for a notebook."""
    decoded = {at: b.columns for at, b in enumerate(batches) if b.columns is not None}
    ranges = _usual_ranges(list(decoded.values()))
    samples = [sample for at in decoded for sample in batches[at].samples]
    samples.sort(
        key=lambda s: (-s.score if s.score >= STANDS_OUT else 0, _by_loss(batches[s.batch]))
    )
    cards: dict[tuple[int, int], Card] = {}
    size = frames = 0
    for sample in samples[:_MAX_CARDS]:
        if frames >= _MAX_FRAMES:
            break
        card = _card(decoded[sample.batch], sample, ranges, is_exact=size < _EXACT_BYTES)
        urls = [url for urls in card.pictures.values() for url in urls]
        size, frames = size + sum(map(len, urls)), frames + len(urls)
        cards[sample.batch, sample.row] = card
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(
        report=report,
        batches=_sections(batches, cards),
        cards=cards,
        notes=[*report.notes, *_notes(list(decoded.values()), list(cards.values()), len(samples))],
        stands_out=STANDS_OUT,
        fragment=fragment,
        width=drawing.WIDTH,
        height=drawing.HEIGHT,
    )


def _by_loss(batch: ShownBatch) -> float:
    """A key that sorts the highest loss first, and NaN before all."""
    return -math.inf if math.isnan(loss := batch.loss or 0) else -loss


def _sections(batches: Sequence[ShownBatch], cards: dict[tuple[int, int], Card]) -> list[Any]:
    """Returns each batch with its samples that are drawn, those that are listed, and the rest."""
    sections, room = [], _MAX_LISTED
    for batch in sorted(batches, key=lambda batch: (batch.columns is None, _by_loss(batch))):
        drawn = [sample for sample in batch.samples if (sample.batch, sample.row) in cards]
        others = [sample for sample in batch.samples if (sample.batch, sample.row) not in cards]
        listed = others[:room]
        sections.append((batch, drawn, listed, len(others) - len(listed)))
        room -= len(listed)
    return sections


def _plotted(columns: Values) -> list[str]:
    """Returns the streams of numbers, those with a window first."""
    return sorted(number_columns(columns), key=lambda name: columns[name].ndim < 3)


def _usual_ranges(batches: list[Values]) -> dict[str, tuple[float, float]]:
    """Returns each stream's median minimum and maximum, so that most plots are on a like scale."""
    ranges = {}
    for name in dict.fromkeys(name for columns in batches for name in _plotted(columns)):
        rows = [np.nan_to_num(c[name]).reshape(len(c[name]), -1) for c in batches if name in c]
        lows, highs = (np.concatenate([f(r, axis=1) for r in rows]) for f in (np.min, np.max))
        ranges[name] = float(np.median(lows)), float(np.median(highs))
    return ranges


def _card(
    columns: Values, sample: ShownSample, ranges: dict[str, tuple[float, float]], is_exact: bool
) -> Card:
    card, row = Card(is_exact), sample.row
    for name, column in columns.items():
        if column.dtype.kind in "OU":
            if text := " / ".join(dict.fromkeys(map(str, np.ravel(column[row])))):
                card.texts[name] = text
        elif is_picture(column):
            mask = columns.get(f"{name}_mask")
            is_present = mask is None or np.any(mask[row])
            card.pictures[name] = drawing.picture_urls(column[row], is_exact) if is_present else []
    for name in _plotted(columns)[:_MAX_PLOTS]:
        one = {
            key: column[row : row + 1] for key, column in columns.items() if key.startswith(name)
        }
        if (real := is_data(one, name)[0]).any():
            values, is_pad = one[name].reshape(-1, len(real))[:, real], one.get(f"{name}_is_pad")
            if is_pad is not None and values.size == is_pad.size:  # A window of single numbers.
                values = values.reshape(-1, 1)
            card.plots[name] = drawing.plot(
                values, ranges[name], None if is_pad is None else is_pad[0]
            )
    return card


def _notes(batches: list[Values], cards: list[Card], decoded: int) -> list[str]:
    """Says how the page falls short of the batches."""
    notes, columns = [], batches[0] if batches else {}
    if floats := [k for k, c in columns.items() if is_picture(c) and c.dtype != np.uint8]:
        notes.append(f"The pictures of {', '.join(floats)} are floats, and drawn in 256 levels.")
    if reduced := sum(bool(card.pictures) and not card.is_exact for card in cards):
        notes.append(f"To keep the page small, {reduced:,} samples have thumbnails, and say so.")
    if len(cards) < decoded:
        notes.append(f"Only {len(cards):,} samples are drawn, the unusual first. More are listed.")
    if others := _plotted(columns)[_MAX_PLOTS:]:
        notes.append(f"These numbers are not drawn: {', '.join(others)}.")
    return notes
