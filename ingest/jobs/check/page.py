"""Renders the report of `check` as one self-contained HTML page."""

from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from ingest import plots
from ingest.jobs.check.figures import episode_traits, illustrate
from ingest.jobs.check.findings import counted, notes

if TYPE_CHECKING:
    from ingest.jobs.check.report import CheckReport

_MAX_ILLUSTRATED = 24  # So many datasets get a section, the faulty ones first. All are listed.
_MIN_HISTOGRAM = 8  # Episodes.


def render(report: "CheckReport", fragment: bool) -> str:
    """Fills in page.html. A `fragment` is for a notebook's cell."""
    datasets = sorted(report.datasets, key=lambda d: (not d.faults, not d.warnings))
    findings, figures = {d.name: report.findings(d) for d in datasets}, {}
    for dataset in [d for d in datasets if d.name in report.entries][:_MAX_ILLUSTRATED]:
        name = dataset.name
        entry, pictures = report.entries[name], report.pictures.get(name)
        figures[name] = illustrate(report.config, entry, dataset, findings[name], pictures)
        if len(ranking := report.rankings.get(name, ())) >= _MIN_HISTOGRAM:
            columns = {key: ranking[key].to_numpy() for key in ranking.column_names}
            figures[name]["All episodes"] = plots.data_url(episode_traits(columns))
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters |= {"counted": counted, "notes": notes}
    return environment.from_string(template).render(
        report=report, datasets=datasets, findings=findings, figures=figures, fragment=fragment
    )
