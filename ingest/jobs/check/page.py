"""A check's result as one HTML page that needs no other file."""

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
from ingest.jobs.check.sync import SyncResult
from ingest.jobs.check.sync_figures import lag_figures, sighting_figures
from ingest.jobs.check.verdict import Verdict

Drawers = dict[str, Callable[[], Figure]]  # By title.


class Shown(Protocol):
    """What the page shows of a report."""

    config: Config
    datasets: list[Verdict]
    members: dict[str, DatasetEntry]
    sync: dict[str, SyncResult]


_ILLUSTRATED = 24  # Datasets, the faulty ones first. All are listed.


def render(report: Shown, *, fragment: bool = False) -> str:
    datasets = sorted(
        report.datasets, key=lambda dataset: (not dataset.faults, not dataset.warnings)
    )
    figures = {}
    for verdict in [d for d in datasets if d.name in report.members][:_ILLUSTRATED]:
        first = [
            f.episode for f in verdict.faults if f.kind == "timestamps" and f.episode is not None
        ]
        member, config = report.members[verdict.name], report.config
        charts: Drawers = {}
        photos: Drawers = {}
        if result := report.sync.get(verdict.name):
            charts, photos = lag_figures(result), sighting_figures(result)
        figures[verdict.name] = _images(charts, "png") | _images(photos, "jpeg")
        charts = {
            "Timestamps": partial(plots.timestamps_of, config, member, first),
            "Episode lengths": partial(plots.lengths_of, member),
        }
        photos = {"Sample frames": partial(plots.frames_of, config, member)}
        figures[verdict.name] |= _images(charts, "png") | _images(photos, "jpeg")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(report=report, datasets=datasets, figures=figures, fragment=fragment)


def _images(drawers: Drawers, kind: str) -> dict[str, str]:
    """Each figure as a data URL."""
    images = {}
    for title, draw in drawers.items():
        with suppress(IngestError):  # There is nothing valid to draw, and the faults say why.
            draw().savefig(buffer := io.BytesIO(), format=kind, dpi=110)
            images[title] = f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"
    return images
