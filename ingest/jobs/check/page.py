"""Renders the report of `check` as one self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Protocol

import jinja2
from matplotlib.figure import Figure

from ingest import plots
from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.pictures.figures import finding_figures, lag_figures
from ingest.jobs.check.pictures.run import PictureResult

Plots = dict[str, Callable[[], Figure]]  # Functions that draw a figure, by its title.


class _Report(Protocol):
    """The fields of `CheckReport` that are used here. That class imports this module."""

    config: Config
    datasets: list[DatasetReport]
    entries: dict[str, DatasetEntry]
    pictures: dict[str, PictureResult]


_MAX_ILLUSTRATED = 24  # So many datasets get figures, the faulty ones first. All are listed.


def render(report: _Report, *, fragment: bool = False) -> str:
    """Returns the page, or with `fragment` only its body, for a notebook."""
    datasets = sorted(
        report.datasets, key=lambda dataset: (not dataset.faults, not dataset.warnings)
    )
    figures = {}
    for dataset in [d for d in datasets if d.name in report.entries][:_MAX_ILLUSTRATED]:
        faulty = [
            f.episode for f in dataset.faults if f.kind == "timestamps" and f.episode is not None
        ]
        entry, config = report.entries[dataset.name], report.config
        charts: Plots = {}
        photos: Plots = {}
        if result := report.pictures.get(dataset.name):
            charts, photos = lag_figures(result), finding_figures(result)
        figures[dataset.name] = _data_urls(charts, "png") | _data_urls(photos, "jpeg")
        charts = {
            "Timestamps": partial(plots.timestamps_of, config, entry, faulty),
            "Episode lengths": partial(plots.lengths_of, entry),
        }
        photos = {"Sample frames": partial(plots.frames_of, config, entry)}
        figures[dataset.name] |= _data_urls(charts, "png") | _data_urls(photos, "jpeg")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(report=report, datasets=datasets, figures=figures, fragment=fragment)


def _data_urls(plotters: Plots, kind: str) -> dict[str, str]:
    """Draws each figure, and returns it as a data URL of the image format `kind`."""
    images = {}
    for title, draw in plotters.items():
        with suppress(IngestError):  # There is nothing valid to draw, and the faults say why.
            draw().savefig(buffer := io.BytesIO(), format=kind, dpi=110)
            images[title] = f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"
    return images
