"""Finds every mismatch between the datasets and the streams, and the settings that fix it.

Opening a mixture stops at the first mismatch. So `check` fixes them all from the metadata first,
and then scans the episodes of the fixed mixture.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ingest.catalog.build import stream_configs
from ingest.catalog.dimension_order import BoundDataset, Conflict, first_conflict
from ingest.catalog.parallel import for_each_dataset
from ingest.catalog.streams import stream_kind
from ingest.config import Config, DatasetConfig, StreamConfig
from ingest.datasets.recordings.source import UnknownRateError
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.missing_streams import Inventory, infer_kind, read_inventory

_COMMON_SIZE = [224, 224]


class MismatchSearch:
    """A search of the metadata for mismatches. Those of one dataset go into its report.

    `rejected` has, by dataset number, the stored features that must not be proposed as sources.
    """

    def __init__(
        self, config: Config, reports: list[DatasetReport], rejected: Mapping[int, Collection[str]]
    ) -> None:
        self.faults: list[str] = []  # The mismatches that concern the whole mixture.
        self.sample_fix: dict[str, Any] = {}  # New values for keys of `sample`.
        # By dataset number and feature proposed for a missing stream: if it has an alternative.
        self.proposed: dict[tuple[int, str], bool] = {}

        def read(number: int) -> Inventory | None:
            with suppress(IngestError):  # Opening the dataset later reports the error.
                arguments = number, reports[number], rejected.get(number, ())
                try:
                    return read_inventory(config, *arguments)
                except UnknownRateError as error:  # It will be opened at the suggested rate.
                    rate = {f"mixture.datasets.{number}.fps": error.settings.get("fps")}
                    return read_inventory(config.replace(rate), *arguments)
            return None

        self._config, self._datasets = config, list(filter(None, for_each_dataset(config, read)))
        self._streams_changed = False
        self._streams = dict(stream_configs(config) or self._default_streams())

    def run(self) -> None:
        """Records every mismatch, with the settings that fix it."""
        if not self._datasets:
            return
        for dataset in self._datasets:
            dataset.bind(self._streams)
        kinds = {n: infer_kind(n, stream, self._datasets) for n, stream in self._streams.items()}
        by_number = {dataset.number: dataset for dataset in self._datasets}
        chosen = for_each_dataset(
            self._config, lambda n: self._choose(by_number[n], kinds) if n in by_number else {}
        )
        for dataset in self._datasets:
            self._use_sources(dataset, kinds, chosen[dataset.number])
        for name, kind in kinds.items():
            self._match_shapes(name, kind)
        self._match_deltas()
        self._match_orders()
        self._match_rates()
        if self._streams_changed:
            self.sample_fix["streams"] = {
                name: stream.model_dump(mode="json", exclude_unset=True)
                for name, stream in self._streams.items()
            }

    def _default_streams(self) -> dict[str, StreamConfig]:
        """Returns the streams of a config that lists none, which means every feature.

        If the datasets differ in their features, it keeps those that a policy would use.
        """
        available = [dataset.resolver.default_streams() for dataset in self._datasets]
        keys = list(dict.fromkeys(key for stored in available for key in stored))
        if partial := [key for key in keys if not all(key in stored for stored in available)]:
            first = self._datasets[0]
            likely = {"observation.state", "action", *first.unused("rgb")}
            keys = [key for key in keys if key in likely or key not in partial]
            self._streams_changed = True
            self.faults.append(
                "No sample.streams means every stream, but only some datasets have "
                f"{_quote(partial)}. The lines below list the streams: what all have, and the "
                f"cameras of {first.name!r}."
            )
        return dict.fromkeys(keys, StreamConfig())

    def _choose(self, dataset: Inventory, kinds: dict[str, str]) -> dict[str, list[str]]:
        """Chooses sources for the streams that a dataset lacks. This may read some episodes."""
        for name, binding in list(dataset.bindings.items()):
            if (kind := stream_kind(binding.feature)) != kinds[name]:
                del dataset.bindings[name]
                dataset.missing[name] = (
                    f"the stream {name!r} is {kind} here, but {kinds[name]} elsewhere."
                )
        return dataset.choose_sources(self._streams, kinds)

    def _use_sources(
        self, dataset: Inventory, kinds: dict[str, str], chosen: dict[str, list[str]]
    ) -> None:
        """Proposes the chosen sources, and makes each missing stream that has none optional."""
        bound = dict(dataset.bindings)
        messages = {n: dataset.explain(n, kinds[n], chosen.get(n)) for n in dataset.missing}
        entry, report = dataset.entry, dataset.report
        sources = dict(given := report.setting(entry, "sources"))
        for name, message in messages.items():
            if keys := chosen.get(name):
                sources[name] = keys[0] if len(keys) == 1 else keys
                dataset.bindings[name] = dataset.binding_of(keys)
                stored = [part.feature.key for part in dataset.bindings[name].parts]
                without = replace(dataset, rejected={*dataset.rejected, *stored}, bindings=bound)
                has_alternative = set(without.choose_sources(self._streams, kinds)) == set(chosen)
                self.proposed |= {(dataset.number, key): has_alternative for key in stored}
            else:
                sources.pop(name, None)
                self._change(name, optional=True)
                message += " The lines below make the stream optional, so that here it is blank."
                # A feature of the wrong kind would be bound to the stream, so it is renamed.
                if found := dataset.resolver.available_sources(self._streams[name], name):
                    hidden = {key: f"{key}.unused" for key in found}
                    report.fix["rename"] = report.setting(entry, "rename") | hidden
            report.add_fault(message)
        if sources != given:
            report.fix["sources"] = sources

    def _match_shapes(self, name: str, kind: str) -> None:
        """Gives a stream a `size` or `pad_to` if its shapes differ, or removes it if none helps."""
        stream = self._streams[name]
        shapes = {d.name: d.bindings[name].delivered_shape for d in self._holders(name)}
        if not shapes:
            if any(name in dataset.missing for dataset in self._datasets) and not stream.size:
                self._remove(name, f"No dataset has the stream {name!r}.")
        elif kind in ("rgb", "depth"):
            if not stream.size and len(set(shapes.values())) > 1:
                sizes = {d: "×".join(map(str, s[1:])) for d, s in shapes.items()}
                self.faults.append(f"The stream {name!r} is {_by_value(sizes)}. It needs a size.")
                self._change(name, size=_COMMON_SIZE)
        elif len({shape[:-1] for shape in shapes.values()}) > 1:
            self._remove(
                name, f"The stream {name!r} is {_by_value(shapes)}. No setting joins those."
            )
        else:
            self._match_widths(name, shapes)

    def _match_widths(self, name: str, shapes: dict[str, tuple[int, ...]]) -> None:
        pad_to = self._streams[name].pad_to
        widths = {d: (shape or (1,))[-1] for d, shape in shapes.items()}
        # A transform may yet make a stream narrower.
        fixed = [widths.get(d.name, 0) for d in self._datasets if not d.entry.transform]
        if max(fixed, default=0) > pad_to if pad_to else len(set(shapes.values())) > 1:
            self.faults.append(
                f"The width of the stream {name!r} is {_by_value(widths)}. It needs a pad_to of at "
                f"least {max(widths.values())}."
            )
            self._change(name, pad_to=max(widths.values()))

    def _match_deltas(self) -> None:
        """Makes a delta absolute if some dataset lacks the stream that it subtracts."""
        for name, stream in list(self._streams.items()):
            holders = self._holders(name) if stream.delta else []
            if missing := [d.name for d in holders if stream.delta not in d.bindings]:
                self.faults.append(
                    f"{name!r} is a delta from {stream.delta!r}, which {_quote(missing)} will "
                    "lack. The lines below make it absolute."
                )
                self._change(name, delta=None, delta_dims=None)
                continue
            for dataset in holders:
                self._match_delta_dims(dataset, name, stream)

    def _match_delta_dims(self, dataset: Inventory, name: str, stream: StreamConfig) -> None:
        """Limits `delta_dims` to the dimensions that both streams have in a dataset."""
        entry, report = dataset.entry, dataset.report
        width, other = ((dataset.bindings[n].shape or (1,))[-1] for n in (name, stream.delta or ""))
        dims = entry.delta_dims.get(name, stream.delta_dims)
        if dims is None:
            dims = () if entry.poses.get(name, stream.poses) else tuple(range(width))
        shared = [dim for dim in dims if dim < min(width, other)]
        if len(shared) < len(dims) and not entry.transform:
            report.add_fault(
                f"the delta of {name!r} ({width} wide) from {stream.delta!r} ({other} wide) "
                f"reaches dimension {max(dims)}. Its delta_dims can only list {shared}."
            )
            report.fix["delta_dims"] = report.setting(entry, "delta_dims") | {name: shared}

    def _match_orders(self) -> None:
        """Reorders dimensions by name. Opening the mixture reports any conflict that is left."""
        for dataset, conflict, stream in reorder(self._streams, self._datasets):
            dataset.report.add_fault(
                f"{conflict.problem} A sources entry can reorder {stream!r}. If the order is "
                f"meant, set sample.streams.{conflict.stream}.allow_name_mismatch: true instead."
            )

    def _match_rates(self) -> None:
        """Sets `sample.fps` if a window would span different times in different datasets."""
        for name, stream in self._streams.items():
            rates = {d.name: f"{d.info.fps:g} fps" for d in self._holders(name)}
            differs = any(stream.window or ()) and len(set(rates.values())) > 1
            if differs and self._config.sample.fps is None:
                self.faults.append(
                    f"The window of {name!r} would span unlike times, at {_by_value(rates)}. "
                    "sample.fps: native counts each dataset's own frames; a rate in Hz resamples."
                )
                self.sample_fix["fps"] = "native"
                return

    def _change(self, name: str, **settings: Any) -> None:
        given = self._streams[name].model_dump(exclude_unset=True)
        self._streams[name] = StreamConfig.model_validate(given | settings)
        self._streams_changed = True

    def _holders(self, name: str) -> list[Inventory]:
        return [dataset for dataset in self._datasets if name in dataset.bindings]

    def _remove(self, name: str, reason: str) -> None:
        self.faults.append(f"{reason} The lines below leave it out.")
        self._streams_changed = True
        del self._streams[name]
        for dataset in self._datasets:
            dataset.bindings.pop(name, None)
            for key in ("sources", "delta_dims", "poses", "rescale"):
                if name in (by_stream := dataset.report.setting(dataset.entry, key)):
                    dataset.report.fix[key] = {n: v for n, v in by_stream.items() if n != name}


def reorder(
    streams: Mapping[str, StreamConfig], datasets: list[Inventory]
) -> Iterator[tuple[Inventory, Conflict, str]]:
    """Adds `sources` to the datasets' fixes until their dimensions agree, or no order helps.

    Yields each dataset that it changes, with the conflict and the stream that was reordered.
    """
    by_name = {dataset.name: dataset for dataset in datasets}
    bound = {name: with_sources(dataset, streams) for name, dataset in by_name.items()}
    tried = []
    while conflict := first_conflict(streams, list(bound.values())):
        if (fix := conflict.fix) is None or fix in tried:
            return
        tried.append(fix)
        dataset = by_name[fix.dataset]
        given = dataset.report.setting(dataset.entry, "sources")
        dataset.report.fix["sources"] = given | {fix.stream: fix.source}
        bound[fix.dataset] = with_sources(dataset, streams)
        yield dataset, conflict, fix.stream


def with_sources(dataset: Inventory, streams: Mapping[str, StreamConfig]) -> BoundDataset:
    """Binds a dataset's streams again, with the settings that its report suggests so far."""
    given = dataset.entry.model_dump(exclude_unset=True)
    entry = DatasetConfig.model_validate(given | dataset.report.fix)
    again = replace(dataset, entry=entry, bindings={}, missing={})
    again.bind(streams)
    return BoundDataset(dataset.name, entry, again.bindings)


def _quote(names: Iterable[str], limit: int = 8) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if quoted[limit:] else ""
    return ", ".join(quoted[:limit]) + more


def _by_value(values: dict[str, Any]) -> str:
    """Groups datasets by value, as in: 6 in 'a', 'b'; 14 in 'c'."""
    return "; ".join(
        f"{value} in {_quote((name for name in values if values[name] == value), 3)}"
        for value in dict.fromkeys(values.values())
    )
