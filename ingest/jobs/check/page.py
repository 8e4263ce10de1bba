"""Renders the report of `check` as one self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ingest import plots
from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.errors import IngestError
from ingest.jobs.check.episodes import Fault
from ingest.jobs.check.pictures.figures import finding_figures, lag_figures
from ingest.jobs.check.pictures.run import PictureResult

Plots = dict[str, Callable[[], Figure]]  # Functions that draw a figure, by its title.


def render(**context: Any) -> str:
    """Fills in page.html."""
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(context)


def illustrate(
    config: Config, entry: DatasetEntry, faults: list[Fault], pictures: PictureResult | None
) -> dict[str, str]:
    """Draws one dataset's figures, and returns them by title."""
    images: dict[str, str] = {}
    if pictures:
        images |= _data_urls(lag_figures(pictures), "png")
        images |= _data_urls(finding_figures(pictures), "jpeg")
    faulty = [f.episode for f in faults if f.kind == "timestamps" and f.episode is not None]
    charts: Plots = {
        "Timestamps": partial(plots.timestamps_of, config, entry, faulty),
        "Episode lengths": partial(plots.lengths_of, entry),
    }
    photos: Plots = {"Sample frames": partial(plots.frames_of, config, entry)}
    return images | _data_urls(charts, "png") | _data_urls(photos, "jpeg")


def _data_urls(plotters: Plots, kind: str) -> dict[str, str]:
    """Draws each figure, and returns it as a data URL of the image format `kind`."""
    images = {}
    for title, draw in plotters.items():
        with suppress(IngestError):  # There is nothing valid to draw, and the faults say why.
            draw().savefig(buffer := io.BytesIO(), format=kind, dpi=110)
            images[title] = f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"
    return images
