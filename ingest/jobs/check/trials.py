"""Tries settings on the faulty datasets, round by round, until their episodes pass."""

from collections.abc import Callable, Mapping
from typing import Any

from ingest.catalog import Catalog, DatasetEntry, open_dataset
from ingest.catalog.build import join_datasets
from ingest.config import Config
from ingest.errors import ConfigError, DataError, IngestError
from ingest.jobs.check import fixes, remedies
from ingest.jobs.check.episodes import Fault, Findings
from ingest.jobs.check.verdict import Verdict

CORRECT = "Correct the setting that its fault names."
_SHARED = "To use this dataset, repair {}, or remove that from the streams of the whole mixture."
_ROUNDS = 8  # Each cures a kind of fault, which may have hidden another.
FindFaults = Callable[[Mapping[int, Catalog], Config, bool, str], dict[int, Findings]]


def open_alone(config: Config, number: int, verdict: Verdict) -> Catalog:
    """Opens one dataset, with the settings that are to be suggested so far."""
    fixed = fixes.with_settings(config, number, verdict.fix)
    # If the rules meet a faulty episode, that is to be listed with all others.
    lenient = fixed.mixture.model_copy(update={"on_error": "skip", "max_skipped_episodes": 2**31})
    try:
        dataset = open_dataset(
            fixed.model_copy(update={"mixture": lenient}), number, verdict.name, "all"
        )
    except DataError:
        dataset = open_dataset(fixed, number, verdict.name, "all", applies_rules=False)
    return join_datasets(fixed, [dataset], partial=True)


class Trials:
    """Writes the settings that pass to the verdicts, and to `sample` if they are a stream's."""

    def __init__(
        self,
        config: Config,
        catalogs: Mapping[int, Catalog],
        verdicts: list[Verdict],
        find_faults: FindFaults,
        deep: bool,
    ) -> None:
        self._config, self._catalogs, self._verdicts = config, dict(catalogs), verdicts
        self._find_faults, self._deep = find_faults, deep
        self.sample: dict[str, Any] = {}
        self.dead: dict[int, set[str]] = {}  # By dataset: stored features that are of no use.
        self.weak: dict[int, set[str]] = {}  # Those that fail in half of the episodes or more.

    def run(self) -> None:
        faults = {n: self._verdicts[n].faults for n in self._catalogs}
        faults = {n: [f for f in own if f.episode is not None] for n, own in faults.items()}
        for _ in range(_ROUNDS):
            untried = [n for n, own in faults.items() if own and self._verdicts[n].fixable]
            changed = [number for number in untried if self._remedy(number, faults[number])]
            if not changed:
                break
            faults |= self._try(changed, faults)
        for number, own in faults.items():
            self._exclude(number, own)

    def datasets(self) -> list[DatasetEntry]:
        """Returns the datasets, each as it was last opened."""
        return [catalog.datasets[0] for catalog in self._catalogs.values()]

    def _remedy(self, number: int, faults: list[Fault]) -> bool:
        """Takes the mildest settings that are left, and tells whether there were any."""
        catalog, verdict = self._catalogs[number], self._verdicts[number]
        (dataset,) = catalog.datasets
        before = dict(verdict.fix)
        verdict.fix |= remedies.looser_settings(dataset, faults)
        for name, dims in remedies.unwrapped_dims(faults).items():
            self._set_delta_dims(number, name, dims)
        is_alone = len(self._config.mixture.datasets) == 1
        changes = remedies.stream_settings(catalog, faults, is_alone)
        changes = {
            name: own
            for name, own in changes.items()
            if not any(name in entry.poses for entry in self._config.mixture.datasets)
            and not catalog.streams[name].config.poses
        }
        for name, own in changes.items():
            self._set_streams(self._streams() | {name: self._streams()[name] | own})
        if changes or verdict.fix != before:
            return True
        self.weak[number] = weak = remedies.dead_features(dataset, faults, 0.5)
        dead = remedies.dead_features(dataset, faults)
        if is_alone and not self._config.sample.streams:  # Then nobody has asked for them.
            dead |= remedies.dispensable(dataset, weak - dead)
        if dead:
            return self._drop(number, dead)
        verdict.fix |= remedies.without_samples(dataset, faults)
        return verdict.fix != before

    def _try(self, numbers: list[int], old: Mapping[int, list[Fault]]) -> dict[int, list[Fault]]:
        """Checks the datasets again, and returns the faults that are left."""
        config, opened = fixes.with_sample(self._config, self.sample), {}
        for number in numbers:
            verdict = self._verdicts[number]
            try:
                opened[number] = open_alone(config, number, verdict)
            except IngestError as error:  # Such as a kind of stream that the config rules out.
                message = str(error).removeprefix(f"Dataset {verdict.name!r}: ")
                verdict.faults.append(Fault(None, "metadata", message))
                verdict.fixable = False
                verdict.advice = CORRECT if isinstance(error, ConfigError) else None
        self._catalogs |= opened
        # Only decoding every frame again shows whether what it found is cured.
        deep = self._deep and any(f.kind == "decode" for number in opened for f in old[number])
        left = {}
        for number, findings in self._find_faults(opened, config, deep, "Trying settings").items():
            features = opened[number].datasets[0].features
            # The settings must not settle what the user has to.
            choices = [f for f in old[number] if f.needs_choice and f.key in (None, *features)]
            left[number] = findings.faults + [f for f in choices if f not in findings.faults]
            listed = {(f.episode, f.kind) for f in self._verdicts[number].faults}
            self._verdicts[number].faults += [
                fault
                for fault in findings.faults
                if fault.kind == "values" and (fault.episode, fault.kind) not in listed
            ]
        return left

    def _exclude(self, number: int, faults: list[Fault]) -> None:
        verdict, (dataset,) = self._verdicts[number], self._catalogs[number].datasets
        if bad := {fault.episode for fault in faults if fault.episode is not None}:
            verdict.fix["exclude_episodes"] = sorted({*bad, *dataset.config.exclude_episodes})
            verdict.fixable &= len(bad) < len(dataset.selection.episode_slots)

    def _set_delta_dims(self, number: int, stream: str, dims: list[int]) -> None:
        """Sets them in every dataset of the same robot, so that a dimension keeps one meaning."""
        (dataset,) = self._catalogs[number].datasets
        for other in self.datasets():
            if remedies.is_same_robot(dataset, other, stream):
                fix = self._verdicts[other.number].fix
                given = {key: list(own) for key, own in other.config.delta_dims.items()}
                given = fix.get("delta_dims", given)
                kept = [dim for dim in dims if dim in given.get(stream, dims)]
                fix["delta_dims"] = given | {stream: kept}

    def _drop(self, number: int, dead: set[str]) -> bool:
        """Leaves out the streams of faulty features, if nothing needs them."""
        verdict, (dataset,) = self._verdicts[number], self._catalogs[number].datasets
        self.dead.setdefault(number, set()).update(dead)
        names = [n for n, b in dataset.bindings.items() if dead & {p.feature.key for p in b.parts}]
        verdict.drop_streams += names
        entry, streams = dataset.config, self._streams()
        needed = {*entry.sources, *entry.delta_dims, *entry.poses, *entry.rescale}
        needed |= {stream.get("delta", "") for name, stream in streams.items() if name not in names}
        needed |= {entry.drop_idle.stream} if entry.drop_idle else set()
        if len(names) == len(dataset.bindings):
            verdict.fixable = False
        elif len(self._config.mixture.datasets) > 1 or needed & set(names):
            verdict.fixable = False
            verdict.advice = _SHARED.format(" and ".join(map(repr, names)))
        else:
            self._set_streams({name: own for name, own in streams.items() if name not in names})
        return verdict.fixable

    def _streams(self) -> dict[str, dict[str, Any]]:
        """Returns the streams as they are to be written. No list means every stream."""
        given = self._config.sample.model_dump(mode="json", exclude_unset=True) | self.sample
        return given.get("streams") or {
            name: {} for own in self.datasets() for name in own.bindings
        }

    def _set_streams(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self.sample["streams"] = {
            name: {key: value for key, value in own.items() if value is not None}
            for name, own in streams.items()
        }
