"""A dataset's streams as stored, for jobs that go through episodes rather than samples."""

import dataclasses

from ingest.catalog.build import join_datasets
from ingest.catalog.catalog import Catalog, DatasetEntry
from ingest.config import Config, SampleConfig, StreamConfig


def unprocessed_catalog(catalog: Catalog, dataset: DatasetEntry) -> Catalog:
    """Returns a catalog of one dataset, with no windows, lag, padding, transforms or hook.

    Cameras keep their size. Numbers are not checked, since such a job also reads rows that no
    sample includes.
    """
    config = catalog.config
    streams = {
        name: StreamConfig(
            size=stream.config.size,
            fit=stream.config.fit,
            float_dtype=stream.config.float_dtype or "float32",
            allow_nonfinite=True,
        )
        for name, stream in catalog.streams.items()
        if name in dataset.bindings
    }
    settings = dataset.config.model_copy(
        update={"transform": None, "rescale": {}, "weight": None, "prompts": {}}
    )
    bindings = {
        k: dataclasses.replace(b, offsets=None, poses=()) for k, b in dataset.bindings.items()
    }
    unprocessed = Config(
        mixture=config.mixture.model_copy(update={"on_error": "fail", "datasets": (settings,)}),
        sample=SampleConfig(streams=streams),
        loader=config.loader.model_copy(update={"batch_size": 1, "decode_device": "cpu"}),
    )
    entry = dataclasses.replace(dataset, config=settings, bindings=bindings, camera_lag={})
    return join_datasets(unprocessed, [entry])
