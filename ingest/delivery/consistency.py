"""Checks that the ranks of a job read consistent data, though each opens the datasets itself."""

import json
import os

from ingest.config import Config
from ingest.delivery.progress_store import set_if_absent, shared_key
from ingest.delivery.rank import RankIdentity
from ingest.errors import ConfigError
from ingest.plan.samplers import SamplerIndices
from ingest.plan.state import HubCommit
from ingest.samples.pipeline import Pipeline

# The fingerprints that this process last agreed on, by the settings that chose the frames.
_agreed: dict[str, dict[str, str]] = {}


def agree_on_commits(
    config: Config, pipeline: Pipeline, identity: RankIdentity
) -> dict[str, HubCommit]:
    """Returns the Hub commit of each dataset, as resolved by the first rank to call this.

    Otherwise a push between the starts of two ranks would give them different data.
    """
    found = {name: commit.model_dump() for name, commit in pipeline.plan.state.commits.items()}
    key = shared_key("commits", [(d.path, d.name, d.commit) for d in config.mixture.datasets])
    first = json.loads(set_if_absent(key, json.dumps(found), identity.world_size))
    return {name: HubCommit(**commit) for name, commit in first.items()}


def require_same_frames(pipeline: Pipeline, identity: RankIdentity) -> None:
    """Raises if this rank has selected other frames than the first rank with the same settings."""
    if identity.world_size == 1:
        return
    catalog = pipeline.catalog
    per_node = {"storage_options": True, "datasets": {"__all__": {"path", "storage_options"}}}
    mixture = catalog.config.mixture.model_dump(mode="json", exclude=per_node)  # type: ignore[arg-type]
    margins = [dataset.window_margins for dataset in catalog.datasets]
    settings = shared_key(catalog.split, catalog.names, mixture, margins)
    found = {d.name: d.selection.fingerprint(d.episodes) for d in catalog.datasets}
    if (previous := _agreed.get(settings)) == found:
        return
    # Datasets may grow between two loaders of a job, or across a restart, so each gets a new key.
    name = shared_key("frames", settings, previous, os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    claim = json.dumps([identity.rank, found])
    rank, first = json.loads(set_if_absent(name, claim, identity.world_size))
    if mismatched := [dataset for dataset in found if found[dataset] != first[dataset]]:
        raise ConfigError(
            f"Dataset {mismatched[0]!r}: ranks {rank} and {identity.rank} have selected different "
            "frames, so some would come twice and others never. Give all nodes the same copy of "
            "the dataset and its tables, and start again once nothing is writing to it."
        )
    _agreed[settings] = found


def require_distinct_samplers(
    pipeline: Pipeline, indices: SamplerIndices, identity: RankIdentity
) -> None:
    """Raises if another rank's training sampler has given the same indices as this rank's.

    A sampler with several replicas, such as a `DistributedSampler`, is trusted to differ.
    """
    must_differ = pipeline.catalog.split == "train" and indices.replicas <= 1
    if not (must_differ and (digest := indices.digest())):
        return
    key = shared_key("sampler", pipeline.plan.state.to_dict(), digest)
    first = int(set_if_absent(key, str(identity.rank), identity.world_size))
    if first != identity.rank:
        raise ConfigError(
            f"The samplers of ranks {first} and {identity.rank} give the same indices, so each "
            "batch would be trained on more than once. Use a DistributedSampler, or seed each "
            "rank's sampler differently. If this is meant, pass rank=0 and world_size=1."
        )
