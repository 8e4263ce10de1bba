"""A dataset's streams as stored, for jobs that go through episodes rather than samples."""

import dataclasses

from ingest.catalog.build import Catalog, Member, join_members
from ingest.config import Config, SampleConfig, StreamConfig


def plain_catalog(catalog: Catalog, member: Member) -> Catalog:
    """One dataset's streams at their sizes, with no windows, padding, transform or hook."""
    config = catalog.config
    streams = {
        name: StreamConfig(size=stream.config.size, fit=stream.config.fit)
        for name, stream in catalog.streams.items()
        if name in member.bindings
    }
    dataset = member.config.model_copy(update={"transform": None, "weight": None})
    bindings = {k: dataclasses.replace(b, offsets=None) for k, b in member.bindings.items()}
    plain = Config(
        mixture=config.mixture.model_copy(update={"on_error": "fail", "datasets": (dataset,)}),
        sample=SampleConfig(streams=streams),
        loader=config.loader.model_copy(update={"batch_size": 1, "decode_device": "cpu"}),
    )
    return join_members(plain, [dataclasses.replace(member, config=dataset, bindings=bindings)])
