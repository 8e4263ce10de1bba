"""A dataset's streams as stored, for jobs that go through episodes rather than samples."""

import dataclasses

from ingest.catalog.build import Catalog, DatasetEntry, join_datasets
from ingest.config import Config, SampleConfig, StreamConfig


def unprocessed_catalog(catalog: Catalog, dataset: DatasetEntry) -> Catalog:
    """One dataset's streams at their sizes, with no windows, lag, padding, transforms or hook.

    Their numbers are not checked, since such a job also reads the rows that no sample sees.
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
    plain = Config(
        mixture=config.mixture.model_copy(update={"on_error": "fail", "datasets": (settings,)}),
        sample=SampleConfig(streams=streams),
        loader=config.loader.model_copy(update={"batch_size": 1, "decode_device": "cpu"}),
    )
    entry = dataclasses.replace(dataset, config=settings, bindings=bindings, camera_lag={})
    return join_datasets(plain, [entry])
