"""The `check` job: finds the faults of a mixture, and tests the fixes before it suggests them."""

from ingest.config import Config, ConfigLike, as_config
from ingest.jobs.check.dataset_report import DatasetReport, with_fixes
from ingest.jobs.check.dry_run import dry_run
from ingest.jobs.check.fix_search import FixSearch
from ingest.jobs.check.mismatches import MismatchSearch
from ingest.jobs.check.numbers.run import check_numbers
from ingest.jobs.check.orientation import suggest_pictures
from ingest.jobs.check.report import CheckReport
from ingest.jobs.check.topics import check_topics

_STATS_FOLDER = "norm_stats"
_REPAIR = "No setting makes this dataset usable. Repair its files, or remove it."
_CHOOSE = "This dataset can be read in two ways. Choose one of the settings that its faults name."


def check(target: ConfigLike, *, deep: bool = False, sync: bool = False) -> CheckReport:
    """Lists all faults of some datasets, and the settings that would make them usable.

    It also warns of numbers that never change, jump or lie far out, and ranks the episodes.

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
    for entry in search.entries.values():
        suggest_pictures(entry, reports[entry.number])
    datasets = search.fixed_datasets()
    check_topics(datasets, reports, given.loader)
    config = with_fixes(given, search.sample_fix, dict(enumerate(reports)))
    if sync:
        from ingest.jobs.check.pictures.run import check_pictures  # SciPy is slow to import.

        result.pictures = check_pictures(datasets, reports, config, deep)
    tried = dry_run(config, search.datasets(), reports)
    numbers = check_numbers(datasets, reports, config, tried.normalisers)
    result.rankings, result.mixture_warnings = numbers.rankings, numbers.warnings
    result.unfixed = tried.faults + numbers.faults
    result.mixture_faults += result.unfixed
    # With unlike units `stats` would fail, so it is not the next step yet.
    result.needs_statistics = tried.needs_statistics and not numbers.faults
    has_location = config.sample.norm_stats or all(d.norm_stats for d in config.mixture.datasets)
    if tried.needs_statistics and not has_location and result.changes():
        # `ingest train` needs no folder, so this alone is no reason to change a config.
        result.sample_fix["norm_stats"] = _STATS_FOLDER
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
