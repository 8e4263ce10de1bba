"""Plots datasets, batches and runs, for notebooks and for the page of `check`. It starts no Ray."""

import io
import json
import os
import textwrap
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ingest.catalog import DatasetEntry, open_dataset
from ingest.catalog.build import join_datasets, unprocessed_catalog
from ingest.config import Config, ConfigLike, SampleConfig, StreamConfig, as_config
from ingest.datasets.file_cache import FileCache
from ingest.errors import ConfigError, DataError, did_you_mean
from ingest.plan.plan import Samples
from ingest.samples.columns import blank
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.samples.read.reader import Reader
from ingest.samples.report import Report

__all__ = [
    "chunks",
    "curation",
    "frames",
    "images",
    "lengths",
    "run",
    "shares",
    "stages",
    "timestamps",
]

_EPISODES = 12
_FRAME_SIDE = 320  # Sample frames are shown at their stored size, up to so many pixels.


def _open_dataset(config: Config, dataset: str | None) -> DatasetEntry:
    names = config.mixture.names()
    if dataset is not None and dataset not in names:
        raise ConfigError(f"There is no dataset named {dataset!r}. {did_you_mean(dataset, names)}")
    number = 0 if dataset is None else names.index(dataset)
    return open_dataset(config, number, names[number], "all")


def _spread(episode_slots: np.ndarray, count: int) -> list[int]:
    """Returns up to `count` evenly spaced episodes."""
    return episode_slots[
        np.unique(np.linspace(0, len(episode_slots) - 1, count).astype(int))
    ].tolist()


def timestamps(config: ConfigLike, dataset: str | None = None) -> Figure:
    """Plots each step's distance from 1/fps, and the drift from row/fps, for 12 episodes.

    Args:
        config: The mixture.
        dataset: The dataset's name. By default it is the first one.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigError: There is no such dataset.
        DataError: None of those episodes can be read.
    """
    config = as_config(config)
    return timestamps_of(config, _open_dataset(config, dataset))


def timestamps_of(config: Config, dataset: DatasetEntry, first: Sequence[int] = ()) -> Figure:
    """Plots `timestamps` of an open dataset, starting with the episodes numbered `first`."""
    figure, ((steps, drift),) = axes_grid(1, 2, 2.8)
    files, bare, fps = FileCache(config.loader), dataset.with_streams([]), dataset.info.fps
    episode_slots = [
        *np.searchsorted(dataset.episodes.index, first),
        *_spread(dataset.selection.episode_slots, _EPISODES),
    ]
    for episode_slot in list(dict.fromkeys(episode_slots))[:_EPISODES]:
        with suppress(DataError):
            seconds = bare.rows(files, episode_slot).seconds
            steps.plot(range(1, len(seconds)), 1000 * (np.diff(seconds) - 1 / fps), linewidth=0.7)
            late = 1000 * (seconds - np.arange(len(seconds)) / fps)
            drift.plot(late, linewidth=0.9, label=str(dataset.episodes.index[episode_slot]))
    if not drift.lines:
        raise DataError(f"Dataset {dataset.name!r} has no readable episode. Run `ingest check`.")
    limit = 1000 * dataset.tolerance_s
    steps.axhspan(-limit, limit, color="green", alpha=0.12)
    steps.set(xlabel="row", ylabel="ms", title="Step less 1/fps (green: tolerance)")
    drift.set(xlabel="row", ylabel="ms", title="Timestamp less row/fps")
    for axes in (steps, drift):  # Otherwise the rounding of exact timestamps fills the plot.
        low, high = axes.get_ylim()
        axes.set_ylim(min(1.05 * low, -1), max(1.05 * high, 1))
    figure.legend(title="episode", loc="outside right center", fontsize=7, title_fontsize=8)
    return figure


def lengths(config: ConfigLike, dataset: str | None = None) -> Figure:
    """Plots a histogram of the episodes' lengths.

    Args:
        config: The mixture.
        dataset: The dataset's name. By default it is the first one.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigError: There is no such dataset.
    """
    return lengths_of(_open_dataset(as_config(config), dataset))


def lengths_of(dataset: DatasetEntry) -> Figure:
    """Plots `lengths` of an open dataset."""
    figure, ((axes,),) = axes_grid(1, 1, 2)
    axes.hist(dataset.episodes.length[dataset.selection.episode_slots], bins=30)
    axes.set(xlabel="frames", ylabel="episodes")
    axes.yaxis.get_major_locator().set_params(integer=True)
    return figure


def frames(config: ConfigLike, dataset: str | None = None) -> Figure:
    """Shows the middle frame of four episodes, from each camera.

    Args:
        config: The mixture.
        dataset: The dataset's name. By default it is the first one.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigError: There is no such dataset.
        DataError: None of those frames can be read.
    """
    config = as_config(config)
    return frames_of(config, _open_dataset(config, dataset))


def frames_of(config: Config, dataset: DatasetEntry) -> Figure:
    """Shows `frames` of an open dataset."""
    cameras = [name for name, binding in dataset.bindings.items() if binding.feature.is_camera]
    places = [(slot, 0.5) for slot in _spread(dataset.selection.episode_slots, 4)]
    return stored_frames(config, dataset, cameras, places)


def stored_frames(
    config: Config, dataset: DatasetEntry, cameras: list[str], places: list[tuple[int, float]]
) -> Figure:
    """Shows a row for each camera stream. A place is an episode slot and a fraction of it."""
    rows = [list(camera_frames(config, dataset, name, places)) for name in cameras]
    if not any(rows):
        raise DataError(f"Dataset {dataset.name!r} has no readable camera among the streams.")
    return frame_grid([row for row in rows if row], 4)


def camera_frames(
    config: Config, dataset: DatasetEntry, name: str, places: list[tuple[int, float]]
) -> Iterator[tuple[np.ndarray, str]]:
    """Yields a camera stream's frame and its title, for each place that can be read."""
    from ingest.samples.cameras.decoding import CameraDecoder

    camera, one = dataset.bindings[name].feature, dataset.with_streams([name])
    sides = dataset.bindings[name].shape[-2:]
    shrink = min(1, _FRAME_SIDE / max(sides))
    height, width = (max(1, round(side * shrink)) for side in sides)
    sample = SampleConfig(streams={name: StreamConfig(size=(height, width))})
    alone = unprocessed_catalog(
        join_datasets(config.model_copy(update={"sample": sample}), [one]), one
    )
    reader, decoder = Reader(alone), CameraDecoder(alone.streams, alone.config.loader)
    for episode_slot, fraction in places:
        with suppress(DataError):
            count = dataset.source.footage(reader.files, episode_slot, camera).count
            number = min(int(count * fraction), count - 1)
            found = reader.read_frames(dataset, episode_slot, name, np.array([number]))
            decoder.decode_into(found, {name: (frame := blank(alone.columns[name], 1))})
            yield frame[0], f"{name}\nepisode {found.episode}, frame {number}"


def curation(config: ConfigLike, dataset: str | None = None, episode: int | None = None) -> Figure:
    """Plots which frames of an episode are kept, and their weights, under six of its frames.

    Args:
        config: The mixture.
        dataset: The dataset's name. By default it is the first one.
        episode: The episode's number. By default it is the first that has kept frames.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigError: There is no such dataset or episode.
    """
    config = as_config(config)
    entry = _open_dataset(config, dataset)
    index, selection = entry.episodes.index, entry.selection
    episode = int(index[selection.episode_slot[0]]) if episode is None else episode
    if episode not in index:
        raise ConfigError(
            f"Dataset {entry.name!r} has no episode {episode}. Choose one that it has."
        )
    slot = int(np.searchsorted(index, episode))
    kept, length = selection.subset(selection.episode_slot == slot), entry.episodes.length[slot]
    weights = np.zeros(length)
    weights[kept.frame_indices()[1]] = 1 if kept.weights is None else kept.weights
    rows = np.unique(((np.arange(6) + 0.5) * length / 6).astype(np.int64))
    cameras = [name for name, binding in entry.bindings.items() if binding.feature.is_camera]
    figure = NotebookFigure(figsize=(9, 2 + 1.4 * len(cameras)), layout="constrained")
    grid = figure.add_gridspec(len(cameras) + 1, 6, height_ratios=[*[1] * len(cameras), 1.2])
    for line, name in enumerate(cameras):
        for column, frame in enumerate(frames_at(config, entry, name, slot, rows)):
            state = "kept" if weights[rows[column]] else "dropped"
            axes = figure.add_subplot(grid[line, column])
            show_frame(axes, frame, f"row {rows[column]}: {state}")
            axes.set_axis_off()
    axes = figure.add_subplot(grid[-1, :])
    edges = np.arange(length + 1) - 0.5
    axes.stairs(weights, edges, fill=True, color="#1a66c2", label="kept")
    top = 1.1 * (weights.max() or 1)
    axes.stairs(np.where(weights == 0, top, 0), edges, fill=True, color="0.88", label="dropped")
    axes.set(xlabel="row", ylabel="weight", xlim=(edges[0], edges[-1]), ylim=(0, top))
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    figure.suptitle(
        plain_text(f"{entry.name}, episode {episode}: {kept.frames} of {length} frames kept")
    )
    return figure


def frames_at(
    config: Config, dataset: DatasetEntry, stream: str, episode_slot: int, rows: np.ndarray
) -> np.ndarray:
    """Returns one camera's frames for some rows of an episode, without its lag."""
    catalog = unprocessed_catalog(
        join_datasets(config, [dataset], partial=True), dataset.with_streams([stream])
    )
    maker = BlockMaker(catalog, {dataset.number: ValueTransforms(dataset.name)})
    return maker.make(Samples.of_episode(dataset.number, episode_slot, rows), Report())[stream]


def images(
    batch: Mapping[str, Any], stream: str, count: int = 6, *, config: ConfigLike | None = None
) -> Figure:
    """Shows a camera of a batch: a column per sample, and a row per step of its window.

    Args:
        batch: A batch of arrays or tensors.
        stream: The camera's stream.
        count: How many of the first samples to show.
        config: The batch's config, for the datasets' names. Without it, captions number them.

    Returns:
        A matplotlib figure.
    """
    windows = batch[stream][:count]
    windows = windows if windows.ndim == 5 else windows[:, None]
    columns = max(len(windows), 4)
    titles = _captions(batch, len(windows), config, 150 // columns)
    rows = [
        [
            (window[step], "" if step else title)
            for window, title in zip(windows, titles, strict=True)
        ]
        for step in range(windows.shape[1])
    ]
    return frame_grid(rows, columns)


def _captions(
    batch: Mapping[str, Any], count: int, config: ConfigLike | None, width: int
) -> list[str]:
    """Returns the captions of a batch's first samples."""
    names = None if config is None else as_config(config).mixture.names()
    captions = []
    for at in range(count):
        number = int(batch["dataset_index"][at]) if "dataset_index" in batch else None
        dataset = "" if number is None else names[number] if names else f"dataset {number}"
        place = int(batch["episode_index"][at]), int(batch["frame_index"][at])
        task = str(batch["task"][at]) if "task" in batch else ""
        captions.append(caption(dataset, *place, task, width))
    return captions


def caption(dataset: str, episode: int, frame: int, task: str, width: int = 30) -> str:
    """Returns a sample's caption. Its dataset and task are cut to `width` characters a line."""
    name = dataset if len(dataset) <= width else f"…{dataset[1 - width :]}"
    lines = textwrap.wrap(task, max(width, 2), max_lines=2, placeholder="…")
    return "\n".join(filter(None, [name, f"episode {episode}, frame {frame}", *lines]))


def chunks(
    batch: Mapping[str, Any], stream: str, count: int = 3, *, config: ConfigLike | None = None
) -> Figure:
    """Plots the windows of a batch, with a line per dimension. Padded steps are grey.

    Args:
        batch: A batch of arrays or tensors.
        stream: A stream of numbers.
        count: How many of the first samples to plot.
        config: The batch's config, for the datasets' names. Without it, captions number them.

    Returns:
        A matplotlib figure.

    Raises:
        ConfigError: The stream has no window.
    """
    if f"{stream}_is_pad" not in batch:
        raise ConfigError(f"The stream {stream!r} has no window. Give it a horizon or a history.")
    figure, (line,) = axes_grid(1, count, 2.9)
    titles = _captions(batch, min(count, len(batch[stream])), config, 120 // count)
    for i, (axes, title) in enumerate(zip(line, titles, strict=False)):
        values = np.array(batch[stream][i].tolist())
        if (mask := batch.get(f"{stream}_dim_mask")) is not None:
            values = values[..., np.array(mask[i].tolist())]
        axes.plot(values.reshape(len(values), -1), linewidth=0.9)
        for step in np.flatnonzero(batch[f"{stream}_is_pad"][i].tolist()):
            axes.axvspan(step - 0.5, step + 0.5, color="0.85", linewidth=0, zorder=0)
        axes.set_xlabel("step")
        axes.set_title(plain_text(title), fontsize=8)
    return figure


def shares(description: Mapping[str, Any], delivered: Mapping[str, float]) -> Figure:
    """Plots each dataset's planned share of the samples beside its delivered share.

    Args:
        description: The result of `ingest.describe`.
        delivered: Counts of samples by dataset name, such as `batches.stats.datasets`.

    Returns:
        A matplotlib figure.
    """
    figure, ((axes,),) = axes_grid(1, 1, 2.6)
    datasets, total = description["datasets"], sum(delivered.values())
    x = np.arange(len(datasets))
    axes.bar(x - 0.2, [d["share"] for d in datasets], 0.4, label="planned")
    axes.bar(
        x + 0.2, [delivered.get(d["name"], 0) / total for d in datasets], 0.4, label="delivered"
    )
    axes.set_xticks(x, [plain_text(d["name"]) for d in datasets])
    axes.set_ylabel("share of samples")
    axes.legend()
    return figure


def stages(result: Mapping[str, Any]) -> Figure:
    """Plots the workers' time per sample in each stage.

    Args:
        result: The result of `ingest.bench` or of `ingest.training.run`.

    Returns:
        A matplotlib figure.
    """
    figure, ((axes,),) = axes_grid(1, 1, 2)
    axes.barh(list(result["stage_ms"]), list(result["stage_ms"].values()))
    axes.invert_yaxis()
    axes.set_xlabel("ms per sample")
    return figure


def run(run_dir: str | os.PathLike[str]) -> Figure:
    """Plots the loss and the wait for data at each step of a run.

    Args:
        run_dir: The run's local folder, which holds metrics.jsonl.

    Returns:
        A matplotlib figure.
    """
    text = (Path(run_dir) / "metrics.jsonl").read_text(encoding="utf-8")
    lines = [json.loads(line) for line in text.splitlines()]
    figure, ((loss, wait),) = axes_grid(1, 2, 2.8)
    for rank in sorted({line["rank"] for line in lines}):
        steps = np.array([[x["step"], x["loss"], x["wait_s"]] for x in lines if x["rank"] == rank])
        loss.plot(steps[:, 0], steps[:, 1], linewidth=0.8)
        wait.plot(steps[1:, 0], steps[1:, 2], linewidth=0.8)
    loss.set(xlabel="step", title="Loss")
    wait.set(xlabel="step", ylabel="s", title="Wait for data, after the first batch")
    return figure


class NotebookFigure(Figure):
    """A figure that shows in Jupyter without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def data_url(figure: Figure, kind: str = "png") -> str:
    """Returns a figure as a `png` or `jpeg` URL, for a self-contained page."""
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=110)
    return f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"


def axes_grid(rows: int, columns: int, height: float) -> tuple[Figure, Any]:
    """Returns a figure of `height` inches, and its 2-D array of axes."""
    figure = NotebookFigure(figsize=(9, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain_text(text: object) -> str:
    """Escapes text, so that matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def show_frame(axes: Any, frame: Any, title: str) -> None:
    """Draws a [C, H, W] array or tensor."""
    frame = np.asarray(frame.cpu() if hasattr(frame, "cpu") else frame)
    axes.imshow(frame[0] if len(frame) == 1 else frame.transpose(1, 2, 0))
    axes.set_title(plain_text(title), fontsize=7)


def frame_grid(rows: list[list[tuple[Any, str]]], columns: int) -> Figure:
    """Draws a grid of frames. Each of `rows` lists frames with their titles."""
    lines = sum(max(len(title.splitlines()) for _, title in row) for row in rows)
    aspects = sum(min(row[0][0].shape[-2] / row[0][0].shape[-1], 1) for row in rows)
    height = 0.15 * lines + 0.2 * len(rows) + 8.6 / columns * aspects
    figure, grid = axes_grid(len(rows), columns, height)
    for axes in grid.flat:
        axes.set_axis_off()
    for line, pictures in zip(grid, rows, strict=True):
        for axes, picture in zip(line, pictures, strict=False):
            show_frame(axes, *picture)
    return figure


def titled_rows(headings: Sequence[str], rows: list[list[tuple[Any, str]]]) -> Figure:
    """Draws each row of titled frames below its heading."""
    figure = NotebookFigure(figsize=(9, 1.9 * len(rows)), layout="constrained")
    parts = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for part, heading, pictures in zip(parts, headings, rows, strict=True):
        part.suptitle(plain_text(heading), fontsize=9, x=0.01, ha="left")
        for axes, picture in zip(part.subplots(1, len(pictures)), pictures, strict=True):
            axes.set_axis_off()
            show_frame(axes, *picture)
    return figure
