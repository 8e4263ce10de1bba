"""Draws the figures of one dataset, for the page of `check`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from ingest import plots
from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.datasets.file_cache import FileCache
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.findings import Finding
from ingest.jobs.check.numbers.streams import motion_roles
from ingest.jobs.check.orientation import MAX_SHOWN, camera_questions, draw_choices
from ingest.jobs.check.pictures.run import PictureFinding, PictureResult
from ingest.jobs.faults import Fault

_MAX_STRIPS, _MAX_STREAMS, _MAX_LINES = 6, 4, 64
_MIN_HISTOGRAM = 8  # Episodes.
_WHICH_IS_RIGHT = "Which is right? Give the camera that entry in pictures"
_BLUE, _RED = "#1a66c2", "#b42318"


def illustrate(
    config: Config,
    entry: DatasetEntry,
    report: DatasetReport,
    findings: list[Finding],
    ranking: pa.Table | None,
    pictures: PictureResult | None,
) -> dict[str, str]:
    """Returns data URLs by title. A finding gets one figure, of its worst episode."""
    images: dict[str, str] = {}

    def add(title: str, kind: str, draw: Callable[..., Figure], *arguments: Any) -> None:
        with suppress(IngestError):  # There is nothing valid to draw, and the faults say why.
            images[title] = plots.data_url(draw(*arguments), kind)

    # The most unusual episode, and the worst of each other kind of warning about numbers.
    by_reason = {row["reason"]: row for row in reversed(report.ranking) if row["score"] >= 1}
    for row in report.ranking if motion_roles(entry) else ():
        if row["rank"] == 1 or row in by_reason.values():
            episode, reason = row["episode_index"], row["reason"]
            marks = [w for w in report.warnings if w.episode == episode and w.rows and w.stream]
            title = f"State and action of episode {episode}"
            title += f": {reason}" if row["score"] >= 1 else ", the most unusual" * bool(reason)
            add(title, "png", _trajectories, config, entry, episode, marks)
    shown = {id(found.warning): found for found in pictures.findings} if pictures else {}
    with_frames = [f.worst for f in findings if id(f.worst) in shown or f.worst.kind == "black"]
    for worst in with_frames[:_MAX_STRIPS]:
        title = f"Episode {worst.episode}: {worst.message}"
        if id(worst) in shown:
            add(title, "jpeg", _finding_frames, pictures, shown[id(worst)])
        else:
            add(title, "jpeg", _episode_frames, config, entry, worst)
    for key in pictures.lags if pictures and pictures.episodes else ():
        add(f"Motion and lag of {key}", "png", _motion_and_lag, pictures, key)
    if faulty := [e for f in findings if f.worst.kind == "timestamps" for e in f.episodes[:6]]:
        add("Timestamps", "png", plots.timestamps_of, config, entry, faulty)
    add("Sample frames", "jpeg", plots.frames_of, config, entry)
    if questions := list(camera_questions(config, entry))[:MAX_SHOWN]:
        add(_WHICH_IS_RIGHT, "jpeg", draw_choices, questions)
    if ranking is not None and len(ranking) >= _MIN_HISTOGRAM:
        add("All episodes", "png", _episode_traits, ranking)
    return images


def _episode_traits(ranking: pa.Table) -> Figure:
    """Plots each trait's distribution over a ranking's episodes."""
    labels = {"length_ratio": "length / median", "jerk_ratio": "jerk / median"}
    labels |= {"idle_share": "idle share", "score": "score"}
    figure, (line,) = plots.axes_grid(1, len(labels), 1.5)
    for axes, (column, label) in zip(line, labels.items(), strict=True):
        values = np.minimum(ranking[column].to_numpy(), 10)
        axes.hist(values, bins=24, range=(0, max(1, 1.05 * values.max())), color=_BLUE)
        axes.set_xlabel(label + ", up to 10" * bool(values.max() == 10), fontsize=8)
        axes.tick_params(labelsize=8)
        axes.yaxis.get_major_locator().set_params(integer=True)
    line[0].set_ylabel("episodes", fontsize=8)
    return figure


def _trajectories(
    config: Config, dataset: DatasetEntry, episode: int, marks: list[Fault]
) -> Figure:
    """Plots an episode's stored state and action, with a line per dimension, and marks warnings."""
    roles, marked = motion_roles(dataset), {mark.stream: mark.rows[0][0] for mark in marks}
    names = sorted(roles, key=lambda name: name not in marked)[:_MAX_STREAMS]
    names.sort(key=lambda name: roles[name] == "action")
    slot = int(np.searchsorted(dataset.episodes.index, episode))
    rows = dataset.with_streams(names).rows(FileCache(config.loader), slot)
    figure, (line,) = plots.axes_grid(1, len(names), 2.3)
    for axes, name in zip(line, names, strict=True):
        values = dataset.bindings[name].gather(rows.values, np.arange(len(rows.seconds)))
        values = values.reshape(len(values), -1).astype(np.float64)
        values[~np.isfinite(values)] = np.nan
        widest = np.argsort(-np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values)))
        axes.plot(values[:, np.sort(widest[:_MAX_LINES])], linewidth=0.8)
        if name in marked:
            axes.axvline(marked[name], color=_RED, alpha=0.2, linewidth=7, zorder=0)
        axes.set_title(plots.plain_text(name), fontsize=9)
        axes.set_xlabel("frame", fontsize=8)
        axes.tick_params(labelsize=8)
    return figure


def _episode_frames(config: Config, dataset: DatasetEntry, warning: Fault) -> Figure:
    """Draws four evenly spaced frames of the camera and the episode that a warning names."""
    name = next(n for n, binding in dataset.bindings.items() if binding.feature.key == warning.key)
    slot = int(np.searchsorted(dataset.episodes.index, warning.episode or 0))
    return plots.stored_frames(config, dataset, [name], [(slot, at / 3) for at in range(4)])


def _motion_and_lag(result: PictureResult, key: str) -> Figure:
    """Plots the picture's and the joints' speed in one episode, and every episode's lag."""
    figure, ((motion,), (lags,)) = plots.axes_grid(2, 1, 3.4)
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


def _finding_frames(result: PictureResult, finding: PictureFinding) -> Figure:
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
