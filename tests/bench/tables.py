"""Formats the benchmarks' results as Markdown."""

import statistics


def spread(values, form):
    """Formats the median and, if there are several values, their range. None is no value."""
    if not (values := [value for value in values if value is not None]):
        return ""
    text = format(statistics.median(values), form)
    return f"{text} ({min(values):{form}}–{max(values):{form}})" if len(values) > 1 else text


def markdown(header, rows, labels=1):
    """Formats a table whose first `labels` columns are text, and the others numbers."""
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    lines.insert(1, "|" + "---|" * labels + "--:|" * (len(header) - labels))
    return "\n".join(lines)
