"""Opens every bag of a dataset: its files, its span, its facts, or else why it cannot be used."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ingest.datasets.file_cache import FileCache
from ingest.datasets.mcap.bag import Bag
from ingest.datasets.mcap.clocks import Clocks, Span
from ingest.datasets.mcap.folders import METADATA, BagFiles, find_bags
from ingest.datasets.mcap.survey import Survey, facts_of
from ingest.datasets.recordings.source import RecordingSource
from ingest.errors import DataError
from ingest.storage.files import Store

_NO_CLOCKS, _NO_SPAN = Clocks((), None), Span(0, 0, 0)


@dataclass(frozen=True)
class ListedBag:
    names: list[str]
    clocks: Clocks = _NO_CLOCKS
    span: Span = _NO_SPAN
    facts: Mapping[str, str] = field(default_factory=dict)
    texts: Mapping[str, str | None] = field(default_factory=dict)  # None for text that changes.
    fault: str | None = None


def bag_label(store: Store, names: Sequence[str]) -> str:
    """Names a bag by its file, or by its folder if it is split."""
    return store.label(names[0] if len(names) == 1 else posixpath.dirname(names[0]))


def list_bags(
    source: RecordingSource, files: FileCache, by_log_time: Collection[str]
) -> tuple[list[ListedBag], Survey]:
    """Scans the bags in parallel, unless they were before. Returns them in order."""
    survey, listed, config = Survey(), list[ListedBag](), source.config
    chosen, excluded = config.episodes and set(config.episodes), set(config.exclude_episodes)
    for bag, summaries in _scanned_bags(source, files):
        episode, label = len(listed), bag_label(source.store, bag.names)
        if fault := bag.fault or _fault(source.store, bag, summaries):
            listed.append(ListedBag(bag.names, fault=fault))
            continue
        overview = summaries[0]["overview"]
        if len(summaries) > 1:
            scans = [source.scanned(files, name) for name in bag.names]
            overview = Bag(label, scans).overview(by_log_time)
        if overview["span"] is None:
            listed.append(ListedBag(bag.names, fault=_why_empty(label, summaries)))
            continue
        is_used = episode not in excluded and (not chosen or episode in chosen)
        survey.add(episode, label, overview, is_used)
        span, (stamped, reference) = Span(*overview["span"]), overview["clocks"]
        if is_used and not summaries[-1]["is_finished"]:
            text = (
                f"{source.store.label(bag.names[-1])} has no end: its recorder died, or its copy "
                f"is truncated. Its whole chunks are used, {(span.last - span.start) / 1e9:.1f} s "
                "in all. Copy it again if the original is longer."
            )
            survey.note(episode, "", text, "unfinished")
        records = {name: values for one in summaries for name, values in one["metadata"].items()}
        facts = facts_of({"custom": bag.facts, **records})
        texts = {k: about["text"] for k, about in overview["features"].items() if "text" in about}
        listed.append(ListedBag(bag.names, Clocks(tuple(stamped), reference), span, facts, texts))
    return listed, survey


def _scanned_bags(
    source: RecordingSource, files: FileCache
) -> Iterator[tuple[BagFiles, list[Any]]]:
    """Yields each bag, with the summary of each file or the `DataError` that its scan raised."""
    store, names = source.store, source.list_files()
    bags = [BagFiles(names)]
    if names != [""]:
        listings = [name for name in store.files_under("") if posixpath.basename(name) == METADATA]
        metadata = dict(zip(listings, source.summaries(files, listings), strict=True))
        bags = find_bags(store, names, metadata)
    found = source.summaries(files, [name for bag in bags if not bag.fault for name in bag.names])
    for bag in bags:
        summaries = [] if bag.fault else [next(found) for _ in bag.names]
        # Only a recorder that died leaves splits without a metadata.yaml. Its last has no end.
        is_cut = [isinstance(one, dict) and not one["is_finished"] for one in summaries]
        if bag.fault or bag.is_closed or (is_cut[-1] and not any(is_cut[:-1])):
            yield bag, summaries
        else:
            yield from ((BagFiles([n]), [one]) for n, one in zip(bag.names, summaries, strict=True))


def _fault(store: Store, bag: BagFiles, summaries: list[Any]) -> str | None:
    for name, summary in zip(bag.names, summaries, strict=True):
        if isinstance(summary, DataError):
            return str(summary)
        if bag.is_closed and not summary["is_finished"]:
            return (
                f"{store.label(name)} is truncated: it has no end, though its recorder wrote "
                f"{METADATA}. Copy it again, or delete {METADATA} to use its whole chunks."
            )
    return None


def _why_empty(label: str, summaries: list[Any]) -> str:
    topics = {name: entry for summary in summaries for name, entry in summary["topics"].items()}
    for name, entry in topics.items():
        if entry["fault"]:
            return f"{label} has no topic that can be read: {name!r} {entry['fault']}. Convert it."
    if topics or summaries[-1]["is_finished"]:
        return f"{label} has no message that can be used. Remove the bag."
    return f"{label} is truncated before the end of its first chunk. Copy it again, or remove it."
