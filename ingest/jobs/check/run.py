"""Checks every dataset in parallel, then tries the settings that it is about to suggest."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ingest.catalog import Catalog, DatasetEntry, open_catalog, open_dataset
from ingest.catalog.build import for_each_dataset, join_datasets
from ingest.catalog.plain import plain_catalog
from ingest.config import Config, parse_config
from ingest.errors import ConfigError, DataError, IngestError
from ingest.formats.episodes import read_episodes
from ingest.formats.info import read_info
from ingest.jobs.check import fixes
from ingest.jobs.check.episodes import Fault, Findings, Portion, check_episodes
from ingest.jobs.check.fitting import fit_together
from ingest.jobs.check.report import CheckReport
from ingest.jobs.check.verdict import Verdict
from ingest.jobs.portions import episode_portions, frames_in
from ingest.runtime.tasks import Task, run_tasks
from ingest.sources.choose import open_store
from ingest.values.checked import transforms_for

_REPAIR = "No setting makes this dataset usable. Repair its files, or remove it."
_CORRECT = "Correct the setting that its fault names."
_SHARED = "To use this dataset, repair {}, or remove that from the streams of the whole mixture."
_CHOOSE = "This dataset can be read in two ways. Choose one of the settings that its faults name."


def check(
    target: Config | str | os.PathLike[str], *, deep: bool = False, sync: bool = False
) -> CheckReport:
    """Lists all faults of some datasets, and the settings that would make them usable.

    Args:
        target: A config, or one dataset's folder or URL.
        deep: Whether to decode every frame, and not only each episode's first and last.
        sync: Whether to compare the pictures' motion with the joints', in a sample of the episodes
            or with `deep` in all. That finds cameras that are late, frozen, black or swapped.

    Returns:
        A report. Faults of the data are in it, and are not raised.

    Raises:
        SetupError: Ray or a decoder cannot be started.
        StorageError: Reads kept failing.
    """
    bare = {"mixture": {"datasets": [{"path": target}]}}
    given = target if isinstance(target, Config) else parse_config(bare)
    names = given.mixture.names()
    verdicts = [Verdict(n, d.path) for n, d in zip(names, given.mixture.datasets, strict=True)]
    fitting = fit_together(given, verdicts)
    config = fixes.with_sample(given, fitting.sample)

    found = for_each_dataset(config, lambda number: _open(config, number, verdicts[number]))
    opened = {catalog.datasets[0].number: catalog for catalog in found if catalog}
    plain = {n: plain_catalog(c, c.datasets[0]) for n, c in opened.items()}
    for number, findings in find_faults(plain, config, deep, "Checking").items():
        verdicts[number].faults += findings.faults
        verdicts[number].warnings += findings.warnings
    _suggest(plain, verdicts, config)
    for verdict in verdicts:
        if not (verdict.fixable or verdict.advice):
            needs_choice = any(fault.needs_choice for fault in verdict.faults)
            verdict.advice = _CHOOSE if needs_choice else _REPAIR
    datasets = [catalog.datasets[0] for catalog in opened.values()]
    report = CheckReport(
        given, verdicts, fitting.faults, {m.name: m for m in datasets}, fitting.sample
    )
    if sync:
        from ingest.jobs.check.sync import check_sync  # Imported late, since SciPy is slow to load.

        report.sync = check_sync(_as_suggested(config, opened, verdicts), verdicts, config, deep)
    for number, verdict in enumerate(verdicts):
        config = fixes.with_settings(config, number, verdict.fix)
    _try_the_start(config, datasets, report)
    return report


def _as_suggested(
    config: Config, numbers: Iterable[int], verdicts: list[Verdict]
) -> dict[int, DatasetEntry]:
    """Those datasets that can be read with the suggested settings."""
    datasets = {}
    for number in numbers:
        with suppress(IngestError):  # Its faults say why.
            (dataset,) = _alone(config, number, verdicts[number]).datasets
            datasets[number] = dataset.narrowed(
                dataset.bindings.keys() - verdicts[number].drop_streams
            )
    return datasets


def _try_the_start(config: Config, datasets: list[DatasetEntry], report: CheckReport) -> None:
    """Does what a run does before its first batch, with the suggested settings."""
    is_whole = all(verdict.fixable for verdict in report.datasets)
    try:
        if is_whole:
            catalog = open_catalog(config.with_absolute_paths())
        elif datasets:
            catalog = join_datasets(config, datasets, partial=True)
        else:
            return
        transforms_for(catalog, statistics=False)
        if is_whole and config.mixture.has_validation:
            held_out = open_catalog(config, "validation").datasets
            for dataset, verdict in zip(held_out, report.datasets, strict=True):
                if not dataset.selection.frames and dataset.config.validation_episodes is None:
                    message = "it holds no episode out for validation."
                    verdict.warnings.append(Fault(None, "metadata", message))
    except IngestError as error:
        report.mixture_faults.append(str(error))
        return
    try:
        transforms_for(catalog, statistics=is_whole)
    except IngestError as error:
        report.needs_statistics = True
        if "norm_stats" not in report.sample_fix:  # Otherwise that has been said.
            report.mixture_faults.append(str(error))


def _open(config: Config, number: int, verdict: Verdict) -> Catalog | None:
    """One dataset alone. Past a fault in its metadata that a setting cures, it tries that."""
    while True:
        try:
            catalog = _alone(config, number, verdict)
        except IngestError as error:
            message = str(error).removeprefix(f"Dataset {verdict.name!r}: ")
            verdict.faults.append(Fault(None, "metadata", message, settings=error.settings))
            if verdict.fix | dict(error.settings) == verdict.fix:
                verdict.fixable = False
                if isinstance(error, ConfigError):
                    verdict.advice = _CORRECT
                _count_all(config, number, verdict)
                return None
            verdict.fix |= error.settings
            continue
        (dataset,) = catalog.datasets
        verdict.episodes, verdict.frames = (
            len(dataset.selection.episode_slots),
            dataset.selection.frames,
        )
        verdict.warnings = [Fault(None, "metadata", warning) for warning in dataset.warnings]
        return catalog


def _count_all(config: Config, number: int, verdict: Verdict) -> None:
    """The size of a dataset that cannot be opened with its settings."""
    entry = config.mixture.datasets[number].model_dump(
        include={"path", "commit", "storage_options"}
    )
    mixture = {"datasets": [entry], "storage_options": config.mixture.storage_options}
    with suppress(IngestError):
        bare = parse_config({"mixture": mixture})
        store = open_store(bare, 0)
        lengths = read_episodes(store, read_info(store, {}), [], True).length
        verdict.episodes, verdict.frames = len(lengths), int(lengths.sum())


def _alone(config: Config, number: int, verdict: Verdict) -> Catalog:
    """One dataset, with the settings that are to be suggested so far."""
    fixed = fixes.with_settings(config, number, verdict.fix)
    try:
        dataset = open_dataset(fixed, number, verdict.name, "all")
    except DataError:  # If the rules met a faulty episode, that is to be listed with all others.
        dataset = open_dataset(fixed, number, verdict.name, "all", applies_rules=False)
    return join_datasets(fixed, [dataset], partial=True)


def find_faults(
    catalogs: Mapping[int, Catalog], config: Config, deep: bool, title: str
) -> dict[int, Findings]:
    tasks = [
        Task(catalog, Portion(episode_slots, deep), frames_in(catalog.datasets[0], episode_slots))
        for catalog in catalogs.values()
        for episode_slots in episode_portions(catalog.datasets[0], 5000 if deep else 50_000)
    ]
    found = {number: Findings() for number in catalogs}
    for task, findings in run_tasks(check_episodes, tasks, config.loader, title):
        found[task.shared.datasets[0].number].faults += findings.faults
        found[task.shared.datasets[0].number].warnings += findings.warnings
    for findings in found.values():
        findings.faults.sort(key=lambda fault: fault.episode or 0)
        findings.warnings.sort(key=lambda warning: warning.episode or 0)
    return found


def _can_drop(names: list[str], config: Config) -> bool:
    """Not if other datasets would lose them too, or if other settings refer to them."""
    first, *others = config.mixture.datasets
    deltas = {stream.delta for stream in (config.sample.streams or {}).values()}
    return not others and not set(names) & {*first.sources, *first.delta_dims, *deltas}


def _suggest(catalogs: Mapping[int, Catalog], verdicts: list[Verdict], config: Config) -> None:
    trials, remaining = {}, {}
    for number, catalog in catalogs.items():
        verdict, (dataset,) = verdicts[number], catalog.datasets
        dead = fixes.dead_features(dataset, verdict.faults)
        verdict.drop_streams = [
            name for name, b in dataset.bindings.items() if dead & {p.feature.key for p in b.parts}
        ]
        remaining[number] = [fault for fault in verdict.faults if fault.key not in dead]
        looser = fixes.looser_settings(dataset, remaining[number])
        verdict.fix |= looser
        kept = [name for name in dataset.bindings if name not in verdict.drop_streams]
        verdict.fixable = bool(kept) and (not dead or _can_drop(verdict.drop_streams, config))
        if kept and not verdict.fixable:
            verdict.advice = _SHARED.format(" and ".join(map(repr, verdict.drop_streams)))
        if looser and kept:
            try:
                loosened = _alone(config, number, verdict)
                trials[number] = plain_catalog(loosened, loosened.datasets[0].narrowed(kept))
            except IngestError:  # The settings give a stream a kind that the config rules out.
                verdict.fixable, verdict.advice = False, _CORRECT
    for number, findings in find_faults(trials, config, False, "Trying settings").items():
        # The trial decodes few frames, and its settings must not settle what the user has to.
        remaining[number] = findings.faults + [
            fault
            for fault in remaining[number]
            if fault.needs_choice or (fault.kind == "decode" and not fault.settings)
        ]
    for number, faults in remaining.items():
        verdict, (dataset,) = verdicts[number], catalogs[number].datasets
        if bad := {fault.episode for fault in faults if fault.episode is not None}:
            verdict.fix["exclude_episodes"] = sorted({*bad, *dataset.config.exclude_episodes})
            verdict.fixable &= len(bad) < verdict.episodes
