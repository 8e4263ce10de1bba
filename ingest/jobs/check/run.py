"""The `check` job: finds the faults of a mixture, and tests the fixes before it suggests them."""

from ingest.catalog import DatasetEntry, open_catalog
from ingest.catalog.build import join_datasets
from ingest.config import Config, ConfigLike, as_config
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport, with_fixes
from ingest.jobs.check.fix_search import FixSearch
from ingest.jobs.check.mismatches import MismatchSearch
from ingest.jobs.check.report import CheckReport
from ingest.jobs.faults import Fault
from ingest.jobs.stats.files import validate_units
from ingest.samples.numbers.build import build_transforms

_REPAIR = "No setting makes this dataset usable. Repair its files, or remove it."
_CHOOSE = "This dataset can be read in two ways. Choose one of the settings that its faults name."


def check(target: ConfigLike, *, deep: bool = False, sync: bool = False) -> CheckReport:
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
    given = as_config(target)
    mismatches, search, reports = search_fixes(given, deep)
    result = CheckReport(given, reports, mismatches.faults, search.entries, search.sample_fix)
    config = with_fixes(given, search.sample_fix, dict(enumerate(reports)))
    if sync:
        from ingest.jobs.check.pictures.run import check_pictures  # SciPy is slow to import.

        result.pictures = check_pictures(search.fixed_datasets(), reports, config, deep)
    _dry_run(config, search.datasets(), result)
    return result


def search_fixes(
    given: Config, deep: bool = False
) -> tuple[MismatchSearch, FixSearch, list[DatasetReport]]:
    """Finds the faults and their fixes. Returns the two finished searches, and the reports."""
    # A feature that is proposed for a missing stream may prove unreadable. It is then rejected, and
    # the check starts again.
    rejected: dict[int, set[str]] = {}
    while True:
        reports = [
            DatasetReport(name, dataset.path)
            for name, dataset in zip(given.mixture.names(), given.mixture.datasets, strict=True)
        ]
        mismatches = MismatchSearch(given, reports, rejected)
        mismatches.run()
        search = FixSearch(given, mismatches.sample_fix, reports, deep)
        search.run()
        failed = [
            (number, key)
            for (number, key), has_alternative in mismatches.proposed.items()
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
    return mismatches, search, reports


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
