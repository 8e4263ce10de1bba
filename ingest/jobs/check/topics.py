"""Measures the rate, the gaps and the ages of each topic of a bag, and proposes `max_age_s`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from ingest.catalog import DatasetEntry
from ingest.config import LoaderConfig
from ingest.datasets.file_cache import FileCache
from ingest.datasets.sync import SECOND, SyncedSource, Timing, automatic_max_age_s, usual_interval
from ingest.errors import DataError, counted
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.partitions import count_frames, estimate_seconds, partition_episodes

_GAP_INTERVALS = 1.75  # A longer step has most likely lost a message.
_ALIKE_RATIO = 3  # Limits within this factor of each other are written as one number.
_PARTITION_FRAMES = 200_000
_LISTED_UNUSED = 8


@dataclass(frozen=True)
class _Measured:
    """One topic in one episode. Times are in nanoseconds."""

    episode: int
    clock: str
    steps: int  # From one message to the next.
    duration: int
    interval: int | None
    gaps: int
    longest_step: int
    out_of_order: int
    delay: int | None
    usual_age: int
    oldest: int
    stale_rows: int


def check_topics(
    datasets: Sequence[DatasetEntry], reports: Sequence[DatasetReport], loader: LoaderConfig
) -> None:
    """Fills in the reports' `topics`, and proposes the limits in force if none is configured."""
    synced, tasks = [d for d in datasets if isinstance(d.source, SyncedSource)], []
    for dataset in synced:
        for slots in partition_episodes(dataset, _PARTITION_FRAMES):
            frames = count_frames(dataset, slots)
            seconds = estimate_seconds(dataset, len(slots), frames, 0)
            tasks.append(Task((dataset, loader), slots, frames, seconds))
    found: dict[tuple[int, str], list[_Measured]] = {}
    for task, measured in run_tasks(_measure_episodes, tasks, loader, "Timing topics"):
        for topic, one in measured:
            found.setdefault((task.shared[0].number, topic), []).append(one)
    for dataset in synced:
        report, limits = reports[dataset.number], _limits_in_use(dataset)
        for topic, keys in _source(dataset).topics().items():
            if episodes := sorted(found.get((dataset.number, topic), ()), key=lambda m: m.episode):
                is_used = any(key in dataset.features for key in keys)
                about = {"in_use": is_used, "max_age_s": limits.get(topic)}
                report.topics[topic] = about | _summary(episodes)
        if limits and report.setting(dataset.config, "max_age_s") is None:
            report.fix["max_age_s"] = _as_setting(limits)


def raised_max_age(dataset: DatasetEntry, fixes: Sequence[Mapping[str, Any]]) -> Any:
    """Returns the `max_age_s` that meets the faults' `fixes`, each of which names a topic."""
    given, limits = dataset.config.max_age_s, _limits_in_use(dataset)
    for topic, limit in (item for fix in fixes for item in fix["max_age_s"].items()):
        limits[topic] = max(limit, limits.get(topic, 0.0))
    if isinstance(given, dict):
        return given | {topic: limits[topic] for fix in fixes for topic in fix["max_age_s"]}
    return _as_setting(limits)


def topic_notes(report: DatasetReport) -> Iterator[str]:
    """Yields a line for each topic in use, and one for the rates of the others."""
    unused = [f"{name} {_rate(t)}" for name, t in report.topics.items() if not t["in_use"]]
    for name, topic in report.topics.items():
        if topic["in_use"]:
            yield f"{name}: {'; '.join(_describe(topic))}"
    if unused:
        more = len(unused) - _LISTED_UNUSED
        yield f"not in use: {', '.join(unused[:_LISTED_UNUSED])}" + f", and {more} more" * (
            more > 0
        )


def _source(dataset: DatasetEntry) -> SyncedSource:
    assert isinstance(dataset.source, SyncedSource)
    return dataset.source


def _limits_in_use(dataset: DatasetEntry) -> dict[str, float]:
    """Returns the limit of each topic that a stream reads, if it has one."""
    source = _source(dataset)
    used = {key: limit for key, limit in source.max_ages.items() if key in dataset.features}
    found = {t: [used[key] for key in keys if key in used] for t, keys in source.topics().items()}
    return {topic: max(limits) for topic, limits in found.items() if limits}


def _as_setting(limits: dict[str, float]) -> float | dict[str, float]:
    most, least = max(limits.values()), max(min(limits.values()), automatic_max_age_s(None))
    return most if most <= _ALIKE_RATIO * least else limits


def _measure_episodes(
    shared: tuple[DatasetEntry, LoaderConfig], episode_slots: list[int]
) -> list[tuple[str, _Measured]]:
    """Measures each topic by its stalest feature in use, or else by its first."""
    dataset, files, found = shared[0], FileCache(shared[1]), []
    for topic, keys in _source(dataset).topics().items():
        used = [key for key in keys if key in dataset.features]
        if chosen := used or [key for key in keys if key in dataset.info.features][:1]:
            found.append((topic, chosen))
    measured = []
    for slot in episode_slots:
        episode = int(dataset.episodes.index[slot])
        for topic, keys in found:
            with suppress(DataError):  # For a topic in use, the search for faults reports it.
                each = [_measure(episode, _source(dataset).timing(files, slot, k)) for k in keys]
                measured.append((topic, max(each, key=lambda m: (m.stale_rows, m.oldest))))
    return measured


def _measure(episode: int, timing: Timing) -> _Measured:
    steps, interval = np.diff(timing.stamps), usual_interval(timing.stamps)
    ages = timing.rows.age[timing.rows.age >= 0]
    return _Measured(
        episode=episode,
        clock=timing.clock,
        steps=len(steps),
        duration=int(steps.sum()),
        interval=interval,
        gaps=int((steps > _GAP_INTERVALS * (interval or 0)).sum()),
        longest_step=int(steps.max(initial=0)),
        out_of_order=timing.out_of_order,
        delay=timing.delay,
        usual_age=int(np.median(ages)) if len(ages) else 0,
        oldest=int(ages.max(initial=0)),
        stale_rows=int(timing.rows.is_stale.sum()),
    )


def _summary(episodes: list[_Measured]) -> dict[str, Any]:
    """Returns a topic's entry in the report."""
    duration, longest = (
        sum(m.duration for m in episodes),
        max(episodes, key=lambda m: m.longest_step),
    )
    intervals = [m.interval for m in episodes if m.interval]
    delays = [m.delay for m in episodes if m.delay is not None]
    return {
        "episodes": len(episodes),
        "clock": " or ".join(
            clock for clock, _ in Counter(m.clock for m in episodes).most_common()
        ),
        "rate_hz": SECOND * sum(m.steps for m in episodes) / duration if duration else None,
        "usual_rate_hz": SECOND / median(intervals) if intervals else None,
        "gaps": sum(m.gaps for m in episodes),
        "longest_gap_s": longest.longest_step / SECOND,
        "longest_gap_episode": longest.episode,
        "out_of_order": sum(m.out_of_order for m in episodes),
        "delay_s": median(delays) / SECOND if delays else None,
        "median_age_s": median(m.usual_age for m in episodes) / SECOND,
        "oldest_s": max(m.oldest for m in episodes) / SECOND,
        "stale_rows": sum(m.stale_rows for m in episodes),
    }


def _rate(topic: Mapping[str, Any]) -> str:
    return f"{topic['rate_hz']:.4g} Hz" if topic["rate_hz"] else "sent once"


def _describe(topic: Mapping[str, Any]) -> Iterator[str]:
    def ms(key: str) -> str:
        return f"{topic[key] * 1000:,.0f} ms"

    delay = f", logged {ms('delay_s')} later" if (topic["delay_s"] or 0) >= 5e-4 else ""
    yield f"{_rate(topic)} by {topic['clock']}{delay}"
    if topic["gaps"]:
        yield (
            f"{counted(topic['gaps'], 'gap')} in a usual {topic['usual_rate_hz']:.3g} Hz, the "
            f"longest {ms('longest_gap_s')} in episode {topic['longest_gap_episode']}"
        )
    else:
        yield "no gaps"
    if topic["out_of_order"]:
        yield f"{topic['out_of_order']:,} out of order"
    yield f"age usually {ms('median_age_s')}, at most {ms('oldest_s')}"
    if topic["stale_rows"]:
        yield f"stale in {counted(topic['stale_rows'], 'row')}"
