"""Checks all selected episodes of some datasets, in parallel."""

from collections.abc import Mapping
from contextlib import suppress

from ingest.catalog import Catalog
from ingest.catalog.build import unprocessed_catalog
from ingest.config import Config
from ingest.errors import IngestError
from ingest.graph.cluster.tasks import Task, run_tasks
from ingest.jobs.check.episodes import ScanResult, ScanTarget, check_episodes
from ingest.jobs.partitions import count_frames, partition_episodes
from ingest.samples.numbers.build import build_transforms
from ingest.samples.numbers.checks import NumberChecks


def find_faults(
    catalogs: Mapping[int, Catalog], config: Config, deep: bool = False, title: str = "Checking"
) -> dict[int, ScanResult]:
    """Returns the faults and warnings of each dataset, sorted by episode.

    `catalogs` and the result are keyed by dataset number, and each catalog holds one dataset.
    `title` labels the progress bar.
    """
    tasks = []
    for catalog in catalogs.values():
        (dataset,), numbers = catalog.datasets, None
        with suppress(IngestError):  # The caller gets this error when it opens the whole mixture.
            transforms = build_transforms(catalog, statistics=False)[dataset.number]
            numbers = NumberChecks(catalog.streams, dataset, transforms)
        target = ScanTarget(unprocessed_catalog(catalog, dataset), catalog.streams, numbers, deep)
        for slots in partition_episodes(dataset, 5000 if deep else 50_000):
            tasks.append(Task(target, slots, count_frames(dataset, slots)))
    found = {number: ScanResult() for number in catalogs}
    for task, scan in run_tasks(check_episodes, tasks, config.loader, title):
        total = found[task.shared.catalog.datasets[0].number]
        total.faults += [f for f in scan.faults if f.episode is not None or f not in total.faults]
        total.warnings += scan.warnings
    for scan in found.values():
        scan.faults.sort(key=lambda fault: fault.episode or 0)
        scan.warnings.sort(key=lambda warning: warning.episode or 0)
    return found
