"""All the ways in which datasets do not fit the streams or each other, and settings that mend them.

Opening a mixture stops at the first of these. So `check` mends them all beforehand, from metadata,
and then goes through the episodes of the mended mixture.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ingest.catalog.bindings import FeatureResolver
from ingest.catalog.build import stream_configs
from ingest.catalog.dimension_order import BoundDataset, first_conflict
from ingest.catalog.parallel import for_each_dataset
from ingest.catalog.streams import stream_kind
from ingest.config import Config, StreamConfig
from ingest.jobs.check import fixes, sources
from ingest.jobs.check.episodes import Fault
from ingest.jobs.check.sources import Offer
from ingest.jobs.check.verdict import Verdict

_COMMON_SIZE = [224, 224]
_STATS_FOLDER = "norm_stats"


@dataclass
class Fitting:
    faults: list[str] = field(default_factory=list)  # Of the datasets together.
    sample: dict[str, Any] = field(default_factory=dict)  # Settings that replace the config's.
    # By dataset: the stored features that were chosen for the streams that it lacks, and for each
    # whether another could take its place.
    offered: dict[int, dict[str, bool]] = field(default_factory=dict)


def fit_together(
    config: Config, verdicts: list[Verdict], useless: Mapping[int, Collection[str]]
) -> Fitting:
    """Adds each dataset's own faults and settings to its verdict, and returns the others.

    `useless` has, by dataset, the stored features that are not to be offered as sources.
    """
    read = for_each_dataset(
        config, lambda n: sources.read_offer(config, n, verdicts[n].name, useless.get(n, ()))
    )
    offers = [offer for offer in read if offer]
    return _Fitter(config, verdicts, offers).fit() if offers else Fitting()


class _Fitter:
    def __init__(self, config: Config, verdicts: list[Verdict], offers: list[Offer]) -> None:
        self._config, self._verdicts, self._offers = config, verdicts, offers
        self._result = Fitting()
        self._is_changed = False
        self._streams = dict(stream_configs(config) or self._without_a_list())

    def fit(self) -> Fitting:
        for offer in self._offers:
            offer.bind(self._streams, self._config.mixture.datasets[offer.number].sources)
        kinds = {n: sources.kind_of(n, stream, self._offers) for n, stream in self._streams.items()}
        for offer in self._offers:
            self._find_sources(offer, kinds)
        for name, kind in kinds.items():
            self._fit_shapes(name, kind)
        self._fit_deltas()
        self._fit_orders()
        self._fit_rates()
        self._name_statistics()
        if self._is_changed:
            self._result.sample["streams"] = {
                name: stream.model_dump(mode="json", exclude_unset=True)
                for name, stream in self._streams.items()
            }
        return self._result

    def _without_a_list(self) -> dict[str, StreamConfig]:
        """No list means every stream. If datasets differ, this lists what a policy would use."""
        each = [offer.names.default_streams() for offer in self._offers]
        keys = list(dict.fromkeys(key for own in each for key in own))
        if odd := [key for key in keys if not all(key in own for own in each)]:
            first = self._offers[0]
            likely = {"observation.state", "action", *first.unused("rgb")}
            keys = [key for key in keys if key in likely or key not in odd]
            self._is_changed = True
            self._result.faults.append(
                f"No sample.streams means every stream, but only some datasets have {_some(odd)}. "
                "The lines below list the streams: what all have, and the cameras of "
                f"{first.name!r}."
            )
        return dict.fromkeys(keys, StreamConfig())

    def _find_sources(self, offer: Offer, kinds: dict[str, str]) -> None:
        for name, binding in list(offer.bindings.items()):
            if (kind := stream_kind(binding.feature)) != kinds[name]:
                del offer.bindings[name]
                offer.lacking[name] = f"the stream {name!r} is {kind} here, and else {kinds[name]}."
        chosen, bound = sources.choose_sources(offer, self._streams, kinds), dict(offer.bindings)
        messages = {n: sources.explain(offer, n, kinds[n], chosen.get(n)) for n in offer.lacking}
        entry = self._config.mixture.datasets[offer.number].model_dump(mode="json")
        own, verdict = dict(entry["sources"]), self._verdicts[offer.number]
        for name, message in messages.items():
            if keys := chosen.get(name):
                own[name] = keys[0] if len(keys) == 1 else keys
                offer.bindings[name] = offer.binding_of(keys)
                stored = [part.feature.key for part in offer.bindings[name].parts]
                rivals = replace(offer, useless={*offer.useless, *stored}, bindings=bound)
                has_rival = (
                    sources.choose_sources(rivals, self._streams, kinds).keys() == chosen.keys()
                )
                offered = self._result.offered.setdefault(offer.number, {})
                offered |= dict.fromkeys(stored, has_rival)
            else:
                own.pop(name, None)
                self._change(name, optional=True)
                message += " The lines below make the stream optional, so that here it is blank."
                if found := offer.names.available_sources(
                    self._streams[name], name
                ):  # Of the wrong kind.
                    hidden = {key: f"{key}.unused" for key in found}
                    verdict.fix["rename"] = verdict.fix.get("rename", entry["rename"]) | hidden
            verdict.faults.append(Fault(None, "metadata", message))
        if own != entry["sources"]:
            verdict.fix["sources"] = own

    def _fit_shapes(self, name: str, kind: str) -> None:
        stream = self._streams[name]
        having = [offer for offer in self._offers if name in offer.bindings]
        shapes = {offer.name: offer.bindings[name].delivered_shape for offer in having}
        if not shapes:
            if any(name in offer.lacking for offer in self._offers) and not stream.size:
                self._remove(name, f"No dataset has the stream {name!r}.")
        elif kind in ("rgb", "depth"):
            if not stream.size and len(set(shapes.values())) > 1:
                sizes = {dataset: "×".join(map(str, s[1:])) for dataset, s in shapes.items()}
                self._result.faults.append(
                    f"The stream {name!r} is {_by_value(sizes)}. It needs a size."
                )
                self._change(name, size=_COMMON_SIZE)
        elif len({shape[:-1] for shape in shapes.values()}) > 1:
            self._remove(
                name, f"The stream {name!r} is {_by_value(shapes)}. No setting joins those."
            )
        else:
            self._fit_widths(name, shapes)

    def _fit_widths(self, name: str, shapes: dict[str, tuple[int, ...]]) -> None:
        pad_to, datasets = self._streams[name].pad_to, self._config.mixture.datasets
        widths = {dataset: (shape or (1,))[-1] for dataset, shape in shapes.items()}
        # A transform may yet make a stream narrower.
        fixed = [widths.get(o.name, 0) for o in self._offers if not datasets[o.number].transform]
        if max(fixed, default=0) > pad_to if pad_to else len(set(shapes.values())) > 1:
            self._result.faults.append(
                f"The width of the stream {name!r} is {_by_value(widths)}. It needs a pad_to of at "
                f"least {max(widths.values())}."
            )
            self._change(name, pad_to=max(widths.values()))

    def _fit_deltas(self) -> None:
        for name, stream in list(self._streams.items()):
            having = [offer for offer in self._offers if name in offer.bindings and stream.delta]
            if lacking := [offer.name for offer in having if stream.delta not in offer.bindings]:
                self._result.faults.append(
                    f"{name!r} is a delta from {stream.delta!r}, which {_some(lacking)} will lack. "
                    "The lines below make it absolute."
                )
                self._change(name, delta=None, delta_dims=None)
                continue
            for offer in having:
                self._fit_delta_dims(offer, name, stream)

    def _fit_delta_dims(self, offer: Offer, name: str, stream: StreamConfig) -> None:
        dataset, verdict = self._config.mixture.datasets[offer.number], self._verdicts[offer.number]
        width, other = ((offer.bindings[n].shape or (1,))[-1] for n in (name, stream.delta or ""))
        dims = dataset.delta_dims.get(name, stream.delta_dims)
        if dims is None:
            dims = () if dataset.poses.get(name, stream.poses) else tuple(range(width))
        shared = [dim for dim in dims if dim < min(width, other)]
        if len(shared) < len(dims) and not dataset.transform:
            message = (
                f"the delta of {name!r} ({width} wide) from {stream.delta!r} ({other} wide) "
                f"reaches dimension {max(dims)}. The lines below keep those that both have."
            )
            verdict.faults.append(Fault(None, "metadata", message))
            given = {key: list(value) for key, value in dataset.delta_dims.items()}
            verdict.fix["delta_dims"] = verdict.fix.get("delta_dims", given) | {name: shared}

    def _fit_orders(self) -> None:
        """Reorders dimensions by their names. Opening reports a conflict that this cannot cure."""
        offers = {offer.name: offer for offer in self._offers}
        members = {name: self._member(offer) for name, offer in offers.items()}
        tried = []
        while conflict := first_conflict(self._streams, list(members.values())):
            if (cure := conflict.fix) is None or cure in tried:
                return
            tried.append(cure)
            verdict = self._verdicts[offers[cure.dataset].number]
            message = conflict.problem.removeprefix(f"Dataset {cure.dataset!r}: ")
            message += (
                f" The lines below reorder {cure.stream!r}. If the order is meant, set "
                f"sample.streams.{conflict.stream}.allow_name_mismatch: true instead."
            )
            verdict.faults.append(Fault(None, "metadata", message))
            given = members[cure.dataset].config.model_dump(mode="json")["sources"]
            verdict.fix["sources"] = given | {cure.stream: cure.source}
            members[cure.dataset] = self._member(offers[cure.dataset])

    def _member(self, offer: Offer) -> BoundDataset:
        """Binds a dataset's streams again, with the settings that are to be suggested so far."""
        fixed = fixes.with_settings(self._config, offer.number, self._verdicts[offer.number].fix)
        entry = fixed.mixture.datasets[offer.number]
        names = FeatureResolver(offer.info, entry, offer.extras)
        again = replace(offer, names=names, bindings={}, lacking={})
        again.bind(self._streams, entry.sources)
        return BoundDataset(offer.name, entry, again.bindings)

    def _fit_rates(self) -> None:
        for name, stream in self._streams.items():
            rates = {o.name: f"{o.info.fps:g} fps" for o in self._offers if name in o.bindings}
            is_unlike = any(stream.window or ()) and len(set(rates.values())) > 1
            if is_unlike and self._config.sample.fps is None:
                self._result.faults.append(
                    f"The window of {name!r} would span unlike times, at {_by_value(rates)}. "
                    "sample.fps: native counts each dataset's own frames; a rate in Hz resamples."
                )
                self._result.sample["fps"] = "native"
                return

    def _name_statistics(self) -> None:
        normalised = [name for name, stream in self._streams.items() if stream.normalize]
        datasets = self._config.mixture.datasets
        if normalised and not (
            self._config.sample.norm_stats or all(d.norm_stats for d in datasets)
        ):
            self._result.faults.append(
                f"sample.streams.{normalised[0]}.normalize needs statistics, and sample.norm_stats "
                "does not say where they are. `ingest stats` will write them there."
            )
            self._result.sample["norm_stats"] = _STATS_FOLDER

    def _change(self, name: str, **settings: Any) -> None:
        given = self._streams[name].model_dump(exclude_unset=True)
        self._streams[name], self._is_changed = StreamConfig.model_validate(given | settings), True

    def _remove(self, name: str, reason: str) -> None:
        self._result.faults.append(f"{reason} The lines below leave it out.")
        self._is_changed = True
        del self._streams[name]
        for offer in self._offers:
            offer.bindings.pop(name, None)
            entry = self._config.mixture.datasets[offer.number].model_dump(mode="json")
            fix = self._verdicts[offer.number].fix
            for setting in ("sources", "delta_dims", "poses", "rescale"):
                if name in (own := fix.get(setting, entry[setting])):
                    fix[setting] = {key: value for key, value in own.items() if key != name}


def _some(names: Iterable[str], most: int = 8) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if quoted[most:] else "")


def _by_value(facts: dict[str, Any]) -> str:
    """Such as: 6 in 'a', 'b'; 14 in 'c'."""
    return "; ".join(
        f"{value} in {_some((name for name in facts if facts[name] == value), 3)}"
        for value in dict.fromkeys(facts.values())
    )
