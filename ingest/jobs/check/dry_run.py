"""Does what a run does before its first batch, and collects the errors."""

from dataclasses import dataclass, field, replace

from ingest.catalog import Catalog, DatasetEntry, open_catalog
from ingest.catalog.build import join_datasets
from ingest.config import Config
from ingest.errors import IngestError
from ingest.jobs.check.dataset_report import DatasetReport
from ingest.jobs.faults import Fault
from ingest.samples.numbers.build import build_transforms
from ingest.samples.trial import try_user_code
from ingest.statistics.norm_stats import StatsFiles
from ingest.statistics.normalise import Normaliser


@dataclass
class DryRun:
    faults: list[str] = field(default_factory=list)
    needs_statistics: bool = False  # Whether some are absent or stale.
    # By dataset number and stream, for the datasets whose statistics exist and are valid.
    normalisers: dict[int, dict[str, Normaliser]] = field(default_factory=dict)


def dry_run(config: Config, datasets: list[DatasetEntry], reports: list[DatasetReport]) -> DryRun:
    """Tries a config that has its fixes. If some datasets have none, it tries the opened ones."""
    all_fixable, result = all(report.fixable for report in reports), DryRun()
    try:
        if all_fixable:
            catalog = open_catalog(config.with_absolute_paths())
        elif datasets:
            catalog = join_datasets(config, datasets, partial=True)
        else:
            return result
        build_transforms(catalog, statistics=False)
        if not all_fixable:
            return result
        if config.mixture.has_validation:
            held_out = open_catalog(config, "validation").datasets
            for dataset, report in zip(held_out, reports, strict=True):
                if not dataset.selection.frames and dataset.config.validation_episodes is None:
                    message = "it holds no episode out for validation."
                    report.warnings.append(Fault(None, "metadata", message))
        build_transforms(replace(catalog, datasets=()))  # This builds `sample.transforms` alone.
    except IngestError as error:
        result.faults.append(str(error))
        return result
    try:
        absent = _without_statistics(catalog)
        present = tuple(dataset for dataset in catalog.datasets if dataset.number not in absent)
        transforms = build_transforms(replace(catalog, datasets=present))
    except IngestError as error:
        return DryRun([str(error)], needs_statistics=True)
    try:
        if not absent:  # The user's code is to see normalised values.
            try_user_code(catalog, transforms, workers_may_differ=True)
    except IngestError as error:
        result.faults.append(str(error))
    normalisers = {n: steps.normalisers for n, steps in transforms.items() if steps.normalisers}
    return DryRun(result.faults, bool(absent), normalisers)


def _without_statistics(catalog: Catalog) -> set[int]:
    """Returns the datasets whose statistics are absent, and which `ingest train` would compute."""
    if (catalog.config.sample.norm_stats or "").startswith("hf://"):
        return set()
    files = StatsFiles(catalog.config)
    return {
        dataset.number
        for dataset in catalog.datasets
        if any(catalog.streams[name].config.normalize for name in dataset.bindings)
        and not (dataset.config.norm_stats or files.find(dataset.number, dataset.name))
    }
