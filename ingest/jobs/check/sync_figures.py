"""The figures of `check --sync`."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from ingest.figures import axes_grid, frame_grid
from ingest.jobs.check.fixes import with_sample
from ingest.jobs.check.sync import Sighting, SyncResult
from ingest.plots import frames_at

_MOST_SIGHTINGS = 40
_BLUE, _RED = "#1a66c2", "#b42318"


def lag_figures(result: SyncResult) -> dict[str, Callable[[], Figure]]:
    """By title."""
    keys = result.lags if result.episodes else ()
    return {f"Motion and lag of {key}": partial(_motion_and_lag, result, key) for key in keys}


def sighting_figures(result: SyncResult) -> dict[str, Callable[[], Figure]]:
    return {
        f"Episode {own.warning.episode}: {own.warning.message}": partial(_frames, result, own)
        for own in result.sightings[:_MOST_SIGHTINGS]
    }


def _motion_and_lag(result: SyncResult, key: str) -> Figure:
    figure, ((motion,), (lags,)) = axes_grid(2, 1, 4.4)
    flagged = {own.warning.episode for own in result.sightings if key in own.keys}
    sound = [watched for watched in result.episodes if watched.episode not in flagged]
    clearest = max(sound or result.episodes, key=lambda own: own.cameras[key].lag.confidence)
    speeds = gaussian_filter1d(clearest.cameras[key].speeds, 1, axis=0)
    speeds /= np.quantile(speeds, 0.98, axis=0) + 1e-9
    rows = clearest.rows[: len(speeds)]
    motion.plot(rows, speeds[:, 0], color=_BLUE, linewidth=1.2, label="picture")
    motion.plot(rows, speeds[:, 1], color="0.35", linewidth=0.9, label="joints")
    motion.set(xlabel=f"row of episode {clearest.episode}", ylabel="speed, scaled", yticks=[])
    motion.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    points: dict[str, list[tuple[int, float]]] = {"lag": [], "finding": []}
    untold = []
    for watched in result.episodes:
        observation = watched.cameras[key]
        if observation.drift:
            lags.plot([watched.episode] * 2, observation.drift, color=_RED, marker="_")
        elif observation.lag.exact is None:
            untold.append(watched.episode)
        else:
            kind = "finding" if watched.episode in flagged else "lag"
            points[kind].append((watched.episode, observation.lag.exact))
    for (label, own), colour in zip(points.items(), (_BLUE, _RED), strict=True):
        lags.scatter(*np.reshape(own, (-1, 2)).T, color=colour, s=18, label=label)
    on_the_axis = {"transform": lags.get_xaxis_transform(), "linestyle": "", "marker": "x"}
    lags.plot(untold, [0.06] * len(untold), color="0.55", label="cannot tell", **on_the_axis)
    lags.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    if (frames := result.lags[key].frames) is not None:
        lags.axhline(frames, color=_BLUE, linewidth=0.8, linestyle="--", label="dataset")
    low, high = lags.get_ylim()
    lags.set(xlabel="episode", ylabel="lag, frames", ylim=(low - 1, high + 1))
    lags.set_xlim(result.episodes[0].episode - 0.5, result.episodes[-1].episode + 0.5)
    for axis in (lags.xaxis, lags.yaxis):
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    lags.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _frames(result: SyncResult, sighting: Sighting) -> Figure:
    """A swap is shown beside an episode that has no finding."""
    (dataset,) = result.catalog.datasets
    streams = {
        name: {"size": (180, 240)} if name in result.lags else {} for name in dataset.bindings
    }
    config = with_sample(result.catalog.config, {"streams": streams})
    shown = [(sighting.warning.episode or 0, sighting.rows)]
    flagged = {own.warning.episode for own in result.sightings}
    sound = [watched for watched in result.episodes if watched.episode not in flagged]
    if sighting.warning.kind == "swapped" and sound:
        usual = sound[0]
        shown = [(shown[0][0], sighting.rows[1:3])]
        shown.append((usual.episode, [usual.rows[len(usual.rows) * at // 5] for at in (2, 3)]))
    lines = []
    for key in sighting.keys:
        lines.append(line := list[tuple[np.ndarray, str]]())
        for episode, rows in shown:
            slot = int(np.searchsorted(dataset.episodes.index, episode))
            frames = frames_at(config, dataset, key, slot, np.array(rows))
            titles = [f"{key}\nepisode {episode}, row {row}" for row in rows]
            line += zip(frames, titles, strict=True)
    return frame_grid(lines, 4)
