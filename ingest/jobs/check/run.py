"""Checks every dataset in parallel, then tries the settings that it is about to suggest."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ingest.catalog import Catalog, DatasetEntry, open_catalog
from ingest.catalog.build import join_datasets
from ingest.catalog.parallel import for_each_dataset
from ingest.catalog.unprocessed import unprocessed_catalog
from ingest.config import Config, parse_config
from ingest.datasets.choose import open_store
from ingest.datasets.lerobot.episodes import read_episodes
from ingest.datasets.lerobot.info import read_info
from ingest.errors import ConfigError, IngestError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check import fixes
from ingest.jobs.check.episodes import Fault, Findings, Portion, Subject, check_episodes
from ingest.jobs.check.fitting import fit_together
from ingest.jobs.check.report import CheckReport
from ingest.jobs.check.trials import CORRECT, Trials, open_alone
from ingest.jobs.check.verdict import Verdict
from ingest.jobs.portions import episode_portions, frames_in
from ingest.samples.numbers.build import transforms_for
from ingest.samples.numbers.checks import NumberChecks

_REPAIR = "No setting makes this dataset usable. Repair its files, or remove it."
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
    useless: dict[int, set[str]] = {}  # By dataset: features that were offered, tried and failed.
    while True:
        verdicts = [
            Verdict(name, dataset.path)
            for name, dataset in zip(given.mixture.names(), given.mixture.datasets, strict=True)
        ]
        fitting = fit_together(given, verdicts, useless)
        config = fixes.with_sample(given, fitting.sample)
        opened, trials = _check_episodes(config, verdicts, deep)
        failed = {
            number: {
                key
                for key, has_rival in offered.items()
                if key in (trials.weak if has_rival else trials.dead).get(number, ())
            }
            for number, offered in fitting.offered.items()
        }
        if not any(failed.values()):
            break
        for number, keys in failed.items():
            useless.setdefault(number, set()).update(keys)
    for verdict in verdicts:
        if not (verdict.fixable or verdict.advice):
            needs_choice = any(fault.needs_choice for fault in verdict.faults)
            verdict.advice = _CHOOSE if needs_choice else _REPAIR
    datasets = [catalog.datasets[0] for catalog in opened.values()]
    members = {dataset.name: dataset for dataset in datasets}
    report = CheckReport(given, verdicts, fitting.faults, members, fitting.sample | trials.sample)
    config = fixes.with_sample(config, trials.sample)
    if sync:
        from ingest.jobs.check.sync import check_sync  # Imported late, since SciPy is slow to load.

        report.sync = check_sync(_as_suggested(config, opened, verdicts), verdicts, config, deep)
    for number, verdict in enumerate(verdicts):
        config = fixes.with_settings(config, number, verdict.fix)
    _try_the_start(config, trials.datasets(), report)
    return report


def _check_episodes(
    config: Config, verdicts: list[Verdict], deep: bool
) -> tuple[dict[int, Catalog], Trials]:
    """Adds the episodes' faults and their remedies to the verdicts of the datasets that open."""
    found = for_each_dataset(config, lambda number: _open(config, number, verdicts[number]))
    opened = {catalog.datasets[0].number: catalog for catalog in found if catalog}
    for number, findings in find_faults(opened, config, deep, "Checking").items():
        verdict = verdicts[number]
        verdict.faults += findings.faults
        verdict.warnings += findings.warnings
        if any(fault.episode is None for fault in findings.faults):
            verdict.fixable, verdict.advice = False, CORRECT
    trials = Trials(config, opened, verdicts, find_faults, deep)
    trials.run()
    return opened, trials


def _as_suggested(
    config: Config, numbers: Iterable[int], verdicts: list[Verdict]
) -> dict[int, DatasetEntry]:
    """Those datasets that can be read with the suggested settings."""
    datasets = {}
    for number in numbers:
        with suppress(IngestError):  # Its faults say why.
            (dataset,) = open_alone(config, number, verdicts[number]).datasets
            datasets[number] = dataset.with_streams(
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
            catalog = open_alone(config, number, verdict)
        except IngestError as error:
            message = str(error).removeprefix(f"Dataset {verdict.name!r}: ")
            verdict.faults.append(Fault(None, "metadata", message, settings=error.settings))
            if verdict.fix | dict(error.settings) == verdict.fix:
                verdict.fixable = False
                if isinstance(error, ConfigError):
                    verdict.advice = CORRECT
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


def find_faults(
    catalogs: Mapping[int, Catalog], config: Config, deep: bool, title: str
) -> dict[int, Findings]:
    """Checks each of the `catalogs`, which hold one dataset and are given by its number."""
    tasks = [
        Task(subject, Portion(episode_slots, deep), frames_in(subject.dataset, episode_slots))
        for subject in map(_subject, catalogs.values())
        for episode_slots in episode_portions(subject.dataset, 5000 if deep else 50_000)
    ]
    found = {number: Findings() for number in catalogs}
    for task, findings in run_tasks(check_episodes, tasks, config.loader, title):
        own = found[task.shared.dataset.number]
        own.faults += [f for f in findings.faults if f.episode is not None or f not in own.faults]
        own.warnings += findings.warnings
    for findings in found.values():
        findings.faults.sort(key=lambda fault: fault.episode or 0)
        findings.warnings.sort(key=lambda warning: warning.episode or 0)
    return found


def _subject(catalog: Catalog) -> Subject:
    (dataset,) = catalog.datasets
    numbers = None
    with suppress(IngestError):  # The job meets this error again when it starts.
        transforms = transforms_for(catalog, statistics=False)[dataset.number]
        numbers = NumberChecks(catalog.streams, dataset, transforms)
    return Subject(unprocessed_catalog(catalog, dataset), catalog.streams, numbers)
