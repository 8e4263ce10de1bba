"""Builds each dataset's value transforms, and refuses those that cannot work."""

import functools
from collections.abc import Container
from contextlib import suppress

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.parallel import io_map, shared_by_ranks
from ingest.config.imports import import_callable
from ingest.errors import DataError
from ingest.samples.numbers.transforms import ValueTransforms
from ingest.samples.sample_transforms import SampleTransforms
from ingest.statistics.check import StatsTarget, validate_statistics
from ingest.statistics.norm_stats import StatsFiles


def build_transforms(
    catalog: Catalog, *, statistics: bool = True, resumed: Container[str] = ()
) -> dict[int, ValueTransforms]:
    """Returns each dataset's steps, by its number, after a trial run on zeros.

    Without `statistics`, they do not normalise. `resumed` names the datasets whose statistics a run
    has trained with, and has to keep even if they are stale. So they get no warning, and nor does
    the validation split, which follows training.
    """
    config = catalog.config
    if not config.loader.runtime_env:  # Otherwise the workers may have modules that we lack.
        paths = {config.sample.hook, *(dataset.config.transform for dataset in catalog.datasets)}
        for path in filter(None, paths):
            import_callable(path, "the transform or hook")
        if statistics:
            SampleTransforms(config.sample.transforms)
    is_resumed = [name in resumed for name in catalog.names]
    build = functools.partial(_build, catalog, statistics, resumed)
    return shared_by_ranks(catalog, build, catalog.split, statistics, is_resumed)


def _build(
    catalog: Catalog, statistics: bool, resumed: Container[str]
) -> dict[int, ValueTransforms]:
    """Does the part of `build_transforms` that reads the statistics and the datasets."""
    config = catalog.config
    transforms, files = {}, StatsFiles(config)
    normalised = {name for name, s in (config.sample.streams or {}).items() if s.normalize}
    by_file = {
        files.location(dataset.number, dataset.name): dataset
        for dataset in catalog.datasets
        if statistics and normalised & dataset.bindings.keys()
    }
    list(io_map(config)(lambda d: files.find(d.number, d.name), by_file.values()))  # In parallel.
    for dataset in catalog.datasets:
        present = list(dataset.bindings) if statistics else []
        steps = ValueTransforms.of(config, dataset.number, dataset.name, present, files)
        transforms[dataset.number] = steps
        has_steps = steps.rescale or any(s.delta or s.normalize for s in steps.streams.values())
        if has_steps and not steps.transform:
            zeros = {
                name: np.zeros((1, *catalog.streams[name].time_axis, *binding.shape))
                for name, binding in dataset.bindings.items()
                if binding.feature.kind == "number"
            }
            with suppress(DataError):  # Zeros are no quaternion.
                steps.apply(zeros)

    def check_statistics(dataset: DatasetEntry) -> None:
        number, name = dataset.number, dataset.name
        if transforms[number].normalisers and (file := files.find(number, name)):
            target = StatsTarget(config, number, name, dataset)
            warn = name not in resumed and catalog.split != "validation"
            validate_statistics(file, target, warn=warn)

    list(io_map(config)(check_statistics, catalog.datasets))
    return transforms
