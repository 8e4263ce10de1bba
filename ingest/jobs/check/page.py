"""Renders the report of `check` as one self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from ingest import plots
from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.errors import IngestError
from ingest.jobs.check.pictures.run import Finding, PictureResult
from ingest.jobs.faults import Fault

_MAX_FINDINGS = 40
_BLUE, _RED = "#1a66c2", "#b42318"


def render(**context: Any) -> str:
    """Fills in page.html."""
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(context)


def illustrate(
    config: Config, entry: DatasetEntry, faults: list[Fault], pictures: PictureResult | None
) -> dict[str, str]:
    """Draws one dataset's figures, and returns them as data URLs, by title."""
    images: dict[str, str] = {}

    def add(title: str, kind: str, draw: Callable[..., Figure], *arguments: Any) -> None:
        with suppress(IngestError):  # There is nothing valid to draw, and the faults say why.
            draw(*arguments).savefig(buffer := io.BytesIO(), format=kind, dpi=110)
            images[title] = f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"

    if pictures and pictures.episodes:
        for key in pictures.lags:
            add(f"Motion and lag of {key}", "png", _motion_and_lag, pictures, key)
        for finding in pictures.findings[:_MAX_FINDINGS]:
            title = f"Episode {finding.warning.episode}: {finding.warning.message}"
            add(title, "jpeg", _finding_frames, pictures, finding)
    faulty = [f.episode for f in faults if f.kind == "timestamps" and f.episode is not None]
    add("Timestamps", "png", plots.timestamps_of, config, entry, faulty)
    add("Episode lengths", "png", plots.lengths_of, entry)
    add("Sample frames", "jpeg", plots.frames_of, config, entry)
    return images


def _motion_and_lag(result: PictureResult, key: str) -> Figure:
    """Plots the picture's and the joints' speed in one episode, and every episode's lag."""
    figure, ((motion,), (lags,)) = plots.axes_grid(2, 1, 4.4)
    valid = result.unflagged(key)
    unflagged = {episode.index for episode in valid}
    clearest = max(
        valid or result.episodes, key=lambda episode: episode.cameras[key].lag.confidence
    )
    speeds = gaussian_filter1d(clearest.cameras[key].speeds, 1, axis=0)
    speeds /= np.quantile(speeds, 0.98, axis=0) + 1e-9
    rows = clearest.rows[: len(speeds)]
    motion.plot(rows, speeds[:, 0], color=_BLUE, linewidth=1.2, label="picture")
    motion.plot(rows, speeds[:, 1], color="0.35", linewidth=0.9, label="joints")
    motion.set(xlabel=f"row of episode {clearest.index}", ylabel="speed, scaled", yticks=[])
    motion.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    points: dict[str, list[tuple[int, float]]] = {"lag": [], "finding": []}
    unknown = []
    for episode in result.episodes:
        camera = episode.cameras[key]
        if camera.drift:
            lags.plot([episode.index] * 2, camera.drift, color=_RED, marker="_")
        elif camera.lag.exact is None:
            unknown.append(episode.index)
        else:
            kind = "lag" if episode.index in unflagged else "finding"
            points[kind].append((episode.index, camera.lag.exact))
    for (label, series), colour in zip(points.items(), (_BLUE, _RED), strict=True):
        lags.scatter(*np.reshape(series, (-1, 2)).T, color=colour, s=18, label=label)
    on_axis = {"transform": lags.get_xaxis_transform(), "linestyle": "", "marker": "x"}
    lags.plot(unknown, [0.06] * len(unknown), color="0.55", label="cannot tell", **on_axis)
    lags.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    if (frames := result.lags[key].frames) is not None:
        lags.axhline(frames, color=_BLUE, linewidth=0.8, linestyle="--", label="dataset")
    low, high = lags.get_ylim()
    lags.set(xlabel="episode", ylabel="lag, frames", ylim=(low - 1, high + 1))
    lags.set_xlim(result.episodes[0].index - 0.5, result.episodes[-1].index + 0.5)
    for axis in (lags.xaxis, lags.yaxis):
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    lags.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _finding_frames(result: PictureResult, finding: Finding) -> Figure:
    """Draws the frames of a finding. A swap is shown beside a valid episode."""
    (dataset,) = result.catalog.datasets
    streams = {
        name: {"size": (180, 240)} if name in result.lags else {} for name in dataset.bindings
    }
    config = result.catalog.config.replace({"sample.streams": streams})
    shown = [(finding.warning.episode or 0, finding.rows)]
    if finding.warning.kind == "swapped" and (valid := result.unflagged()):
        usual = valid[0]
        shown = [(shown[0][0], finding.rows[1:3])]
        shown.append((usual.index, [usual.rows[len(usual.rows) * at // 5] for at in (2, 3)]))
    lines = []
    for key in finding.keys:
        lines.append(line := list[tuple[np.ndarray, str]]())
        for episode, rows in shown:
            slot = int(np.searchsorted(dataset.episodes.index, episode))
            frames = plots.frames_at(config, dataset, key, slot, np.array(rows))
            titles = [f"{key}\nepisode {episode}, row {row}" for row in rows]
            line += zip(frames, titles, strict=True)
    return plots.frame_grid(lines, 4)
