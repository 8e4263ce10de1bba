"""Computes one set of statistics for a whole mixture, for a trainer that normalises by itself."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ingest.arrays import Ints
from ingest.catalog import Catalog, open_catalog
from ingest.catalog.selection import Selection
from ingest.config import ConfigLike, as_config
from ingest.errors import ConfigError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.hashing import permute, text_key
from ingest.jobs.stats.scan import Numbers, WeightedDataset, measure, weigh_datasets
from ingest.plan.plan import Samples
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.transforms import Values
from ingest.samples.report import Report
from ingest.samples.serving.placeholders import are_equal
from ingest.statistics.quantiles import LEVELS
from ingest.statistics.units import DatasetMoments, explain, find_conflicts

_PROBE_SAMPLES, _PROBE_KEY = 8, "trial"  # The user's code is probed on so many random frames.
_SMALL_FRAME = (16, 16)


def pooled_statistics(
    config: ConfigLike,
    quantiles: Mapping[str, float] = LEVELS,
    *,
    map_sample: MapSample | None = None,
    max_frames: int | None = None,
) -> Numbers:
    """Computes one set of statistics for all datasets, after the hook and `sample.transforms`.

    Frames count as in `stats`, and `normalize` and random transforms are off. Min and max cover
    whole windows. So do the others for a relative stream, such as a delta. For any other stream
    they take each sample's own frame. Video is decoded only to test whether the numbers depend on
    it, and in full only if they do.

    Args:
        config: The mixture and its streams.
        quantiles: The levels by name, as in {"q50": 0.5}.
        map_sample: As for `loader`. The numbers that it returns are then measured in place of the
            streams, over whole windows. A NaN among them does not count.
        max_frames: Takes only about so many frames, at random, and the same ones each time.

    Returns:
        By stream, the mean, std, min, max and quantiles of each real dimension, and the count.

    Raises:
        ConfigError: No stream holds numbers, or the datasets have unlike units in one.
        DataError: An episode is faulty, or holds a NaN.
    """
    config = as_config(config)
    catalog = open_catalog(config.with_absolute_paths())
    frames = sum(dataset.selection.frames for dataset in catalog.datasets)
    catalog = replace(catalog, config=catalog.config.replace({"loader.decode_device": "cpu"}))
    members = weigh_datasets(catalog, map_sample)
    tasks = []
    for member in members:
        seconds = member.estimate_seconds(_PROBE_SAMPLES, _PROBE_SAMPLES)
        tasks.append(Task(member, member.with_cameras(catalog), _PROBE_SAMPLES, seconds))
    probed = list(run_tasks(_probe, tasks, catalog.config.loader, "Probing"))
    # A stream that is relative in one dataset counts whole in all, so that their shares hold.
    relative = {name for _, (_, names) in probed for name in names}
    counted_steps = {
        name: stream.config.window.index(0)
        for name, stream in catalog.streams.items()
        if stream.config.window and 0 in stream.config.window
        if not (map_sample or stream.config.delta or name in relative)
    }
    members = [
        replace(task.shared, catalog=cheapest, counted_steps=counted_steps)
        for task, (cheapest, _) in probed
    ]
    if max_frames and frames > max_frames:
        shares = np.array(catalog.weights) / sum(catalog.weights)
        members = [_subsample(m, int(max_frames * shares[m.dataset.number]) + 1) for m in members]

    def check_units(datasets: list[DatasetMoments]) -> None:
        if conflicts := list(find_conflicts(datasets)):
            if not map_sample:
                raise ConfigError(explain(conflicts, len(datasets)))
            # The fixes are settings of streams, so raise only if the streams conflict too.
            pooled_statistics(config, max_frames=max_frames)

    members.sort(key=lambda member: member.dataset.number)
    return measure({"": members}, quantiles, check_units)[0][""]


def _probe(member: WeightedDataset, with_cameras: Catalog) -> tuple[Catalog, set[str]]:
    """Returns a catalog with the cameras that the numbers need, and the relative streams."""
    sample = member.catalog.config.sample
    has_last_steps = bool(sample.hook or sample.transforms or member.map_sample)
    if has_last_steps and with_cameras.has_cameras:
        member = _cheapest_cameras(member, with_cameras)
    has_user_code = has_last_steps or member.dataset.config.transform
    may_be_relative = has_user_code and not member.map_sample
    return member.catalog, set(_relative_streams(member) if may_be_relative else ())


def _cheapest_cameras(member: WeightedDataset, with_cameras: Catalog) -> WeightedDataset:
    """Returns the member with the cheapest frames that leave its numbers unchanged.

    It tries no frames, small blank ones and full-size blank ones, before the decoded ones.
    """
    real = replace(member, catalog=with_cameras)
    slots, frames = _draw(member.dataset.selection, _PROBE_SAMPLES, _PROBE_KEY).frame_indices()
    kept, expected = _make_samples(real, slots, frames)
    if not len(kept):  # All of these episodes are skipped for their video.
        return real
    _, again = _make_samples(real, slots, frames)
    repeatable = [name for name in expected if are_equal(expected[name], again[name])]
    small = {
        name: replace(s, step_shape=(s.step_shape[0], *_SMALL_FRAME)) if s.is_camera else s
        for name, s in with_cameras.streams.items()
    }
    for streams in (member.catalog.streams, small, with_cameras.streams):
        blank = replace(member, catalog=replace(member.catalog, streams=streams))
        with suppress(Exception):  # The user's code may fail in any way on blank frames.
            _, found = _make_samples(blank, slots, frames)
            if all(are_equal(found[name][kept], expected[name]) for name in repeatable):
                return blank
    return real


def _relative_streams(member: WeightedDataset) -> Iterator[str]:
    """Yields the streams in which a row's value depends on the sample whose window holds it."""
    dataset = member.dataset
    slots, frames = _draw(dataset.selection, _PROBE_SAMPLES, _PROBE_KEY).frame_indices()
    for name, binding in dataset.bindings.items():
        offsets = binding.offsets
        if offsets is None or not offsets.any() or binding.feature.kind != "number":
            continue
        near, far = np.abs(offsets).argmin(), np.abs(offsets).argmax()
        for step in {far, np.where(offsets == 0, np.inf, np.abs(offsets)).argmin()}:
            both = _is_selected(dataset.selection, slots, frames + offsets[step])
            if not both.any():
                continue
            # A step of one sample is step 0 of another.
            one, other = (
                _make_samples(member, slots[both], frames[both] + shift)[1].get(name)
                for shift in (0, offsets[step])
            )
            if one is not None and other is not None:  # Otherwise they were skipped.
                is_whole = one.shape[1] == len(offsets)
                if not (is_whole and np.allclose(one[:, step], other[:, near], equal_nan=True)):
                    yield name


def _make_samples(member: WeightedDataset, slots: Ints, frames: Ints) -> tuple[Ints, Values]:
    """Makes some samples, and returns which of them were not skipped, with their numbers."""
    numbers = np.full(len(frames), member.dataset.number)
    columns = member.maker().make(Samples(np.arange(len(frames)), numbers, slots, frames), Report())
    return columns["position"], member.numbers(columns)


def _draw(selection: Selection, count: int, key: str) -> Selection:
    """Draws up to `count` frames without replacement, the same ones for the same `key`."""
    draws = np.arange(min(count, selection.frames))
    sizes, keys = np.full(len(draws), selection.frames), np.full(len(draws), text_key(key))
    chosen = np.sort(permute(draws, sizes, keys))
    firsts = np.cumsum(selection.length) - selection.length
    at = np.searchsorted(firsts, chosen, "right") - 1
    rows = selection.start[at] + chosen - firsts[at]
    weights = None if selection.weights is None else selection.weights[chosen]
    return Selection(selection.episode_slot[at], rows, np.ones_like(rows), weights)


def _is_selected(selection: Selection, slots: Ints, rows: Ints) -> np.ndarray:
    is_inside = (slots[:, None] == selection.episode_slot) & (rows[:, None] >= selection.start)
    return np.asarray((is_inside & (rows[:, None] < selection.start + selection.length)).any(1))


def _subsample(member: WeightedDataset, count: int) -> WeightedDataset:
    """Keeps `count` frames of a dataset, which together weigh as much as all did."""
    whole = member.dataset.selection
    if count >= whole.frames:
        return member
    subset = _draw(whole, count, member.dataset.name)
    return replace(
        member,
        catalog=replace(member.catalog, datasets=(replace(member.dataset, selection=subset),)),
        weight=member.weight * whole.total_weight / subset.total_weight,
    )
