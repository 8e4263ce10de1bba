"""Checks every dataset in parallel, then tries the settings that it is about to suggest."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ingest.blocks.maker import steps_for
from ingest.catalog import Catalog, Member, open_member
from ingest.catalog.build import for_each_dataset, join_members
from ingest.catalog.plain import plain_catalog
from ingest.config import Config, parse_config
from ingest.config.load import to_yaml
from ingest.errors import IngestError
from ingest.graph.tasks import Task, run_tasks
from ingest.jobs.check import fixes
from ingest.jobs.check.episodes import Fault, Share, check_episodes
from ingest.jobs.shares import episode_shares, frames_in


@dataclass
class Verdict:
    """One dataset's."""

    name: str
    path: str
    episodes: int = 0
    frames: int = 0
    faults: list[Fault] = field(default_factory=list)
    fix: dict[str, Any] = field(default_factory=dict)  # Settings for its entry in the config.
    drop_streams: list[str] = field(default_factory=list)  # Faulty in every episode.
    fixable: bool = True


@dataclass(repr=False)
class CheckReport:
    config: Config
    datasets: list[Verdict]
    mixture_faults: list[str]  # Ways in which sound datasets do not fit together.
    members: dict[str, Member]

    @property
    def usable(self) -> bool:
        return not self.mixture_faults and not any(dataset.faults for dataset in self.datasets)

    def suggestion(self) -> str:
        """YAML to merge into the config: the entries that need a change, and the sound streams."""
        entries = [
            {"path": given.path, "name": verdict.name, **verdict.fix}
            for given, verdict in zip(self.config.mixture.datasets, self.datasets, strict=True)
            if verdict.faults and verdict.fixable
        ]
        tree: dict[str, Any] = {"mixture": {"datasets": entries}} if entries else {}
        if dropped := {name for d in self.datasets if d.fixable for name in d.drop_streams}:
            given = self.config.model_dump(mode="json", exclude_unset=True).get("sample", {})
            streams = given.get("streams") or {
                n: {} for m in self.members.values() for n in m.bindings
            }
            tree["sample"] = {"streams": {k: v for k, v in streams.items() if k not in dropped}}
        return to_yaml(tree) if tree else ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "usable": self.usable,
            "datasets": [asdict(dataset) for dataset in self.datasets],
            "mixture_faults": self.mixture_faults,
            "suggestion": self.suggestion(),
        }

    def to_html(self) -> str:
        """A whole page, with plots and sample frames inside it."""
        from ingest.jobs.check.page import render

        return render(self)

    def _repr_html_(self) -> str:
        from ingest.jobs.check.page import render

        return render(self, fragment=True)

    def __repr__(self) -> str:
        faults = len(self.mixture_faults) + sum(len(dataset.faults) for dataset in self.datasets)
        return f"<CheckReport: {len(self.datasets)} datasets, {faults} faults>"


def check(target: Config | str | os.PathLike[str], *, deep: bool = False) -> CheckReport:
    """Lists all faults of a config's datasets, or of the dataset at a path.

    Each camera's first and last frame of each episode is decoded; with `deep`, every frame.
    """
    bare = {"mixture": {"datasets": [{"path": target}]}}
    config = target if isinstance(target, Config) else parse_config(bare)
    names = config.mixture.names()
    verdicts = [Verdict(n, d.path) for n, d in zip(names, config.mixture.datasets, strict=True)]

    def open_one(number: int) -> Catalog | None:
        try:
            member = open_member(config, number, names[number], "all")
            alone = join_members(config, [member], partial=True)
        except IngestError as error:
            message = str(error).removeprefix(f"Dataset {names[number]!r}: ")
            verdicts[number].faults.append(Fault(None, "metadata", message))
            verdicts[number].fixable = False
            return None
        verdicts[number].episodes = len(member.selection.rows)
        verdicts[number].frames = member.selection.frames
        return alone

    opened = {c.members[0].number: c for c in for_each_dataset(config, open_one) if c}
    plain = {n: plain_catalog(c, c.members[0]) for n, c in opened.items()}
    for number, faults in find_faults(plain, config, deep, "Checking").items():
        verdicts[number].faults = faults
    _suggest(plain, verdicts, config)
    members = [catalog.members[0] for catalog in opened.values()]
    try:
        if members:
            steps_for(
                join_members(config, members, partial=len(members) < len(names)), statistics=False
            )
        mixture_faults = []
    except IngestError as error:
        mixture_faults = [str(error)]
    return CheckReport(config, verdicts, mixture_faults, {m.name: m for m in members})


def find_faults(
    catalogs: Mapping[int, Catalog], config: Config, deep: bool, title: str
) -> dict[int, list[Fault]]:
    tasks = [
        Task(catalog, Share(rows, deep), frames_in(catalog.members[0], rows))
        for catalog in catalogs.values()
        for rows in episode_shares(catalog.members[0], 5000 if deep else 50_000)
    ]
    found: dict[int, list[Fault]] = {number: [] for number in catalogs}
    for task, faults in run_tasks(check_episodes, tasks, config.loader, title):
        found[task.shared.members[0].number] += faults
    return {n: sorted(faults, key=lambda f: f.episode or 0) for n, faults in found.items()}


def _can_drop(names: list[str], config: Config) -> bool:
    """Not if other datasets would lose them too, or if other settings refer to them."""
    first, *others = config.mixture.datasets
    deltas = {stream.delta for stream in (config.sample.streams or {}).values()}
    return not others and not set(names) & {*first.sources, *first.delta_dims, *deltas}


def _suggest(catalogs: Mapping[int, Catalog], verdicts: list[Verdict], config: Config) -> None:
    trials, remaining = {}, {}
    for number, catalog in catalogs.items():
        verdict, (member,) = verdicts[number], catalog.members
        dead = fixes.dead_features(member, verdict.faults)
        verdict.drop_streams = [
            name for name, b in member.bindings.items() if dead & {p.feature.key for p in b.parts}
        ]
        remaining[number] = [fault for fault in verdict.faults if fault.key not in dead]
        verdict.fix = fixes.looser_settings(member, remaining[number])
        kept = [name for name in member.bindings if name not in verdict.drop_streams]
        verdict.fixable = bool(kept) and (not dead or _can_drop(verdict.drop_streams, config))
        if verdict.fix and kept:
            loosened = fixes.with_settings(member.narrowed(kept), verdict.fix)
            trials[number] = plain_catalog(catalog, loosened)
    for number, faults in find_faults(trials, config, False, "Trying settings").items():
        remaining[number] = faults + [f for f in remaining[number] if f.kind == "decode"]
    for number, faults in remaining.items():
        verdict, (member,) = verdicts[number], catalogs[number].members
        if bad := {fault.episode for fault in faults if fault.episode is not None}:
            verdict.fix["exclude_episodes"] = sorted({*bad, *member.config.exclude_episodes})
            verdict.fixable &= len(bad) < verdict.episodes
