"""Renders the report of `check` as one self-contained HTML page."""

from importlib import resources
from typing import Any

import jinja2

from ingest.errors import counted
from ingest.jobs.check.findings import notes


def render(**context: Any) -> str:
    """Fills in page.html."""
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters |= {"counted": counted, "notes": notes}
    return environment.from_string(template).render(context)
