"""The `check` job: finds the faults of a mixture, and tests the fixes before it suggests them."""

import os
from collections.abc import Iterable
from contextlib import suppress

from ingest.catalog import Catalog, DatasetEntry, open_catalog
from ingest.catalog.build import for_each_dataset, join_datasets
from ingest.config import Config, parse_config
from ingest.datasets.choose import listed_lengths, open_store
from ingest.errors import ConfigError, IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.check.episodes import Fault
from ingest.jobs.check.fix_search import CORRECT_SETTING, FixSearch, open_with_fix
from ingest.jobs.check.mismatches import find_mismatches
from ingest.jobs.check.overrides import override_dataset, override_sample
from ingest.jobs.check.report import CheckReport
from ingest.jobs.check.scan import find_faults
from ingest.jobs.stats.files import validate_units
from ingest.samples.numbers.build import build_transforms

_REPAIR = "No setting makes this dataset usable. Repair its files, or remove it."
_CHOOSE = "This dataset can be read in two ways. Choose one of the settings that its faults name."


def check(
    target: Config | str | os.PathLike[str], *, deep: bool = False, sync: bool = False
) -> CheckReport:
    """Lists all faults of some datasets, and the settings that would make them usable.

    Args:
        target: A config, or one dataset's folder or URL.
        deep: Whether to decode every frame, and not only each episode's first and last.
        sync: Whether to run the picture checks, which find cameras that are late, frozen, black or
            swapped. They analyse a sample of the episodes, or all with `deep`.

    Returns:
        A report. Faults of the data are listed in it, and are not raised.

    Raises:
        SetupError: Ray or a decoder cannot be started.
        StorageError: Reads kept failing.
    """
    bare = {"mixture": {"datasets": [{"path": target}]}}
    given = target if isinstance(target, Config) else parse_config(bare)
    # A feature that is proposed for a missing stream may prove unreadable. It is then rejected, and
    # the check starts again.
    rejected: dict[int, set[str]] = {}
    while True:
        reports = [
            DatasetReport(name, dataset.path)
            for name, dataset in zip(given.mixture.names(), given.mixture.datasets, strict=True)
        ]
        mismatches = find_mismatches(given, reports, rejected)
        config = override_sample(given, mismatches.sample_fix)
        opened, search = _check_episodes(config, reports, deep)
        failed = [
            (number, key)
            for number, proposed in mismatches.proposed.items()
            for key, has_alternative in proposed.items()
            if key in (search.unreliable if has_alternative else search.unusable).get(number, ())
        ]
        if not failed:
            break
        for number, key in failed:
            rejected.setdefault(number, set()).add(key)
    for report in reports:
        if not (report.fixable or report.advice):
            needs_choice = any(fault.needs_choice for fault in report.faults)
            report.advice = _CHOOSE if needs_choice else _REPAIR
    entries = {catalog.datasets[0].name: catalog.datasets[0] for catalog in opened.values()}
    sample_fix = mismatches.sample_fix | search.sample_fix
    result = CheckReport(given, reports, mismatches.faults, entries, sample_fix)
    config = override_sample(config, search.sample_fix)
    if sync:
        from ingest.jobs.check.pictures.run import check_pictures  # SciPy is slow to import.

        result.pictures = check_pictures(_reopen(config, opened, reports), reports, config, deep)
    for number, report in enumerate(reports):
        config = override_dataset(config, number, report.fix)
    _dry_run(config, search.datasets(), result)
    return result


def _check_episodes(
    config: Config, reports: list[DatasetReport], deep: bool
) -> tuple[dict[int, Catalog], FixSearch]:
    """Opens each dataset, and adds the faults of its episodes and their fixes to its report."""
    found = for_each_dataset(config, lambda number: _open(config, number, reports[number]))
    opened = {catalog.datasets[0].number: catalog for catalog in found if catalog}
    for number, scan in find_faults(opened, config, deep).items():
        report = reports[number]
        report.faults += scan.faults
        report.warnings += scan.warnings
        if any(fault.episode is None for fault in scan.faults):
            report.fixable, report.advice = False, CORRECT_SETTING
    search = FixSearch(config, opened, reports, deep)
    search.run()
    return opened, search


def _reopen(
    config: Config, numbers: Iterable[int], reports: list[DatasetReport]
) -> dict[int, DatasetEntry]:
    """Opens the datasets with their suggested settings, leaving out those that still fail."""
    datasets = {}
    for number in numbers:
        with suppress(IngestError):  # Its faults say why.
            (dataset,) = open_with_fix(config, number, reports[number]).datasets
            kept = dataset.bindings.keys() - reports[number].drop_streams
            datasets[number] = dataset.with_streams(kept)
    return datasets


def _dry_run(config: Config, datasets: list[DatasetEntry], result: CheckReport) -> None:
    """Does what a run does before its first batch, and adds any error to the mixture's faults."""
    all_fixable = all(report.fixable for report in result.datasets)
    try:
        if all_fixable:
            catalog = open_catalog(config.with_absolute_paths())
        elif datasets:
            catalog = join_datasets(config, datasets, partial=True)
        else:
            return
        build_transforms(catalog, statistics=False)
        if all_fixable and config.mixture.has_validation:
            held_out = open_catalog(config, "validation").datasets
            for dataset, report in zip(held_out, result.datasets, strict=True):
                if not dataset.selection.frames and dataset.config.validation_episodes is None:
                    message = "it holds no episode out for validation."
                    report.warnings.append(Fault(None, "metadata", message))
    except IngestError as error:
        result.mixture_faults.append(str(error))
        return
    try:
        build_transforms(catalog, statistics=all_fixable)
    except IngestError as error:
        result.needs_statistics = True
        if "norm_stats" not in result.sample_fix:  # Otherwise it is reported already.
            result.mixture_faults.append(str(error))
    if result.needs_statistics and all_fixable and len(catalog.datasets) > 1:
        try:
            validate_units(config)
        except IngestError as error:
            result.mixture_faults.append(str(error))
            result.needs_statistics = False  # `stats` would fail, so it is not the next step yet.


def _open(config: Config, number: int, report: DatasetReport) -> Catalog | None:
    """Opens one dataset, retrying with the settings that each error suggests.

    Returns None if no setting helps.
    """
    while True:
        try:
            catalog = open_with_fix(config, number, report)
        except IngestError as error:
            report.add_fault(str(error), error.settings)
            if report.fix | dict(error.settings) == report.fix:
                report.fixable = False
                if isinstance(error, ConfigError):
                    report.advice = CORRECT_SETTING
                _record_stored_size(config, number, report)
                return None
            report.fix |= error.settings
            continue
        (dataset,) = catalog.datasets
        report.episodes = len(dataset.selection.episode_slots)
        report.frames = dataset.selection.frames
        report.warnings = [Fault(None, "metadata", warning) for warning in dataset.warnings]
        return catalog


def _record_stored_size(config: Config, number: int, report: DatasetReport) -> None:
    """Counts the stored episodes and frames of a dataset that does not open with its settings."""
    entry = config.mixture.datasets[number].model_dump(
        include={"path", "commit", "storage_options"}
    )
    mixture = {"datasets": [entry], "storage_options": config.mixture.storage_options}
    with suppress(IngestError):
        bare = parse_config({"mixture": mixture})
        lengths = listed_lengths(open_store(bare, 0))
        report.episodes, report.frames = len(lengths), int(lengths.sum())
