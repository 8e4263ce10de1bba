"""`ingest.show`: rebuilds the samples of a run's step, or makes a config's first batch."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ingest.catalog import Catalog
from ingest.config import Config, ConfigLike, as_config, parse_config
from ingest.config.fields import absolute
from ingest.config.load import is_config_file
from ingest.delivery.sample_log.layout import FOLDER
from ingest.delivery.sample_log.reader import LogReader
from ingest.delivery.sample_log.writer import write_all
from ingest.errors import ConfigError, IngestError, abridged
from ingest.jobs.show.batches import ShownBatch, ShownSample
from ingest.jobs.show.exclusions import excluded_by, with_one_episode
from ingest.jobs.show.outliers import STANDS_OUT, Outlier, find_outliers
from ingest.jobs.show.rebuild import Rebuilder
from ingest.jobs.show.report import ShowReport
from ingest.jobs.show.spikes import choose_step, steps_to_search
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.transforms import Values
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from ingest.statistics.norm_stats import StatsFiles
from ingest.storage.files import Store

# Of a larger step, only the batches that fit are decoded, and at least one. The rest are listed.
MAX_SAMPLES, MAX_FRAMES, MAX_BYTES = 1024, 4096, 1 << 30
SEARCHED_STEPS, SEARCHED_SAMPLES = 128, 4096  # At most, in a run without a clear loss spike.
_TRAINERS_FILES = "checkpoints", "metrics.jsonl"


class _Made(NamedTuple):
    """A batch before it is scored."""

    rank: int
    loss: float | None
    catalog: Catalog
    numbers: Values  # These say which frames it has.


def show(
    target: ConfigLike,
    step: int | None = None,
    *,
    overrides: Iterable[str] = (),
    ranks: Collection[int] = (),
    exact: bool = True,
) -> ShowReport:
    """Rebuilds the samples that a step of a run had on every rank, or makes a fresh batch.

    It reads the datasets in this process, and does not start Ray. Like a config, a run names code
    that is imported and called, so show only runs that you trust.

    Args:
        target: A run's folder or URL. Or a config or a dataset, for its first batch.
        step: As the run's trainer numbers it. By default, the step of the worst loss spike.
        overrides: As for `load_config`. For a run, they give what it could not record or no longer
            finds: credentials in `mixture.storage_options`, or a dataset's new path.
        ranks: Only these ranks. By default, all.
        exact: False shows a step's frames even if their values have changed since.

    Returns:
        The samples. In Jupyter it is shown as a page.

    Raises:
        ConfigError: The run has no such step, or `target` is no run but `step` is given.
        DataError: The datasets have changed, so that the step's samples cannot be rebuilt.
    """
    overrides = list(overrides)
    write_all()  # In a notebook, this process may have trained the step a moment ago.
    if run := _as_run(target, overrides):
        return _show_step(LogReader(run), step, overrides, ranks, exact)
    if step is not None or ranks:
        raise ConfigError(
            f"Only a run has steps and ranks. Give the run's folder, which holds {FOLDER}."
        )
    return _show_fresh(as_config(target, overrides))


def _as_run(target: ConfigLike, overrides: Sequence[str]) -> Store | None:
    """Returns the folder of a run, or None if the target is a config or a dataset."""
    if not isinstance(target, str | os.PathLike) or is_config_file(target):
        return None
    options = [o for o in overrides if o.lstrip("-").startswith("mixture.storage_options")]
    mixture = parse_config({"mixture": {"datasets": [{"path": target}]}}, options).mixture
    folder = Store(absolute(os.fspath(target)), mixture.storage_options)
    if folder.scheme == "hf":
        return None
    if folder.exists(FOLDER):
        return folder
    if not folder.exists(""):
        raise ConfigError(f"There is no {folder.location}. Give a run, a config or a dataset.")
    if any(map(folder.exists, _TRAINERS_FILES)):
        raise ConfigError(
            f"{folder.location} has no {FOLDER}, so its steps cannot be shown. A run writes one "
            "from its first step on, and a loop of your own does with loader.log_samples."
        )
    return None


def _show_step(
    log: LogReader, step: int | None, overrides: list[str], ranks: Collection[int], exact: bool
) -> ShowReport:
    @cache
    def rebuilder_of(source: str) -> Rebuilder:
        return Rebuilder(log.source(source), log.run.location, overrides, exact)

    reason, to_search = None, []
    if step is None:
        losses = log.losses()
        (step, reason), to_search = choose_step(losses), steps_to_search(losses)
    logged = log.step(step, ranks)
    batches = [batch for batch in logged.batches if batch.entry.positions]
    try:
        rebuilders = {batch.source: rebuilder_of(batch.source) for batch in batches}
        made = []
        for batch in tqdm(batches, "Reading", leave=False, delay=2, disable=None):
            rebuilder = rebuilders[batch.source]
            numbers = rebuilder.numbers(batch.entry)
            made.append(_Made(batch.rank, batch.entry.loss, rebuilder.catalog, numbers))
        outliers = _score(made, [batch.numbers for batch in made])
        chosen = _choose_batches(made, outliers)
        whole = {
            at: rebuilders[batches[at].source].whole(batches[at].entry)
            for at in tqdm(chosen, "Decoding", leave=False, delay=2, disable=None)
        }
    except IngestError as error:
        raise _cannot_rebuild(step, error) from None
    notes = [note for rebuilder in rebuilders.values() for note in rebuilder.notes]
    if logged.missing:
        notes.append(
            f"The log lacks this step for the ranks {abridged(logged.missing, 12)} of "
            f"{logged.world_size}. They have not written it yet, were killed before they did, or "
            "wrote to another disk."
        )
    if len(whole) < len(made):
        notes.append(
            f"The step is large, so only {len(whole)} of its {len(made):,} batches are decoded: "
            "those with the highest loss and the most unusual numbers. Choose others with --rank."
        )
    else:  # The hook and the transforms may have made an outlier.
        outliers = _score(made, [whole[at] for at in range(len(made))])
    shown = [_as_shown(at, batch, outliers[at], whole.get(at)) for at, batch in enumerate(made)]
    excluded = excluded_by(parse_config(log.latest_source().config))
    if to_search:
        count = min(SEARCHED_STEPS, SEARCHED_SAMPLES // max(sum(map(len, outliers)), 1))
        found = _search(log, to_search[:count], ranks, rebuilder_of)
        reason = f"{reason} No step's loss rises clearly above the noise.{found}"
    single = with_one_episode(made[0].catalog, excluded) if made else set()
    notes = list(dict.fromkeys(notes))
    return ShowReport(log.run.location, step, reason, shown, notes, excluded, single)


def _search(
    log: LogReader, steps: list[int], ranks: Collection[int], rebuilder: Callable[[str], Rebuilder]
) -> str:
    """Returns a sentence on the steps' most unusual number, which a robust loss may hide."""
    best, place, searched = STANDS_OUT, "", 0
    for step in tqdm(steps, "Searching", leave=False, delay=2, disable=None):
        made = []
        try:
            for logged in (b for b in log.step(step, ranks).batches if b.entry.positions):
                its = rebuilder(logged.source)
                made.append(_Made(logged.rank, None, its.catalog, its.numbers(logged.entry)))
        except IngestError:  # The chosen step is shown all the same.
            break
        searched += 1
        for batch, outliers in zip(made, _score(made, [b.numbers for b in made]), strict=True):
            for s in _as_shown(0, batch, outliers, None).samples:
                if s.score > best:
                    best = s.score
                    place = (
                        f"{s.dataset}, episode {s.episode_index}, frame {s.frame_index}: "
                        f"{s.outlier}. See it with --step {step}."
                    )
    return place and f" Of {searched:,} steps searched, the most unusual number is in {place}"


def _cannot_rebuild(step: int, error: IngestError) -> IngestError:
    return type(error)(
        f"Cannot rebuild step {step}. {error}\nIt needs the datasets as they were. If one has "
        "moved, or you have a copy from then, add mixture.datasets.N.path=PATH."
    )


def _score(made: list[_Made], columns: list[Values]) -> list[list[Outlier | None]]:
    """Finds the outliers among `columns`, which has the values of each batch of `made`."""
    if not made:
        return []
    datasets = np.concatenate([batch.numbers["dataset_index"] for batch in made])
    streams = made[0].catalog.streams
    return find_outliers(columns, datasets, [k for k, s in streams.items() if s.config.normalize])


def _choose_batches(made: list[_Made], outliers: list[list[Outlier | None]]) -> list[int]:
    """Returns the numbers of the batches to decode, in turn by loss and by their worst outlier."""
    losses = [math.inf if b.loss != b.loss else b.loss or 0 for b in made]  # NaN is the highest.
    scores = [max(outlier.score if outlier else 0 for outlier in found) for found in outliers]
    keys = [losses, scores] if any(losses) else [scores]
    orders = [np.argsort(-np.array(key), kind="stable").tolist() for key in keys]
    chosen, used = list[int](), 0.0
    for at in dict.fromkeys(at for pair in zip(*orders, strict=True) for at in pair):
        catalog = made[at].catalog
        frames = sum(math.prod(s.time_axis) for s in catalog.streams.values() if s.is_camera)
        share = max(1 / MAX_SAMPLES, frames / MAX_FRAMES, catalog.sample_bytes / MAX_BYTES)
        used += share * len(outliers[at])
        if chosen and used > 1 + 1e-9:
            break
        chosen.append(at)
    return chosen


def _as_shown(
    number: int, batch: _Made, outliers: Sequence[Outlier | None], columns: Values | None
) -> ShownBatch:
    keys, samples = ("dataset_index", "episode_index", "frame_index"), []
    rows = zip(*(batch.numbers[key].tolist() for key in keys), outliers, strict=True)
    for row, (index, episode, frame, outlier) in enumerate(rows):
        dataset = batch.catalog.datasets[index].name
        samples.append(ShownSample(batch.rank, dataset, episode, frame, number, row, outlier))
    return ShownBatch(batch.rank, batch.loss, samples, columns)


def _show_fresh(config: Config) -> ShowReport:
    notes, files, names = [], StatsFiles(config), config.mixture.names()
    is_normalised = any(stream.normalize for stream in (config.sample.streams or {}).values())
    if is_normalised and not all(files.find(number, name) for number, name in enumerate(names)):
        config = config.replace({"sample.streams.*.normalize": None})
        notes.append("The numbers are not normalised, since there are no statistics yet.")
    pipeline = Pipeline(config)
    catalog, report = pipeline.catalog, Report()
    samples = pipeline.plan.samples(0, config.loader.batch_size)
    columns = BlockMaker(catalog, pipeline.transforms, logs_skips=False).make(samples, report)
    notes += [f"Skipped: {skipped.reason}" for skipped in report.skipped]
    made = _Made(0, None, catalog, columns)
    batch = _as_shown(0, made, _score([made], [columns])[0], columns)
    single = with_one_episode(catalog, excluded := excluded_by(config))
    return ShowReport(abridged(names, 6), None, None, [batch], notes, excluded, single)
