"""Makes sure that the ranks of a job divide one plan, though each opens the datasets by itself."""

import json
import os

from ingest.config import Config
from ingest.delivery.identity import RankIdentity
from ingest.delivery.progress_store import first_claim, name_for
from ingest.errors import ConfigError
from ingest.plan.state import HubCommit
from ingest.samples.pipeline import Pipeline

# The fingerprints that this process last agreed on, by the settings that chose the frames.
_agreed: dict[str, dict[str, str]] = {}


def first_commits(config: Config, pipeline: Pipeline, who: RankIdentity) -> dict[str, HubCommit]:
    """Returns the Hub commits of the first rank to ask, as a push may come between two ranks."""
    found = {name: commit.model_dump() for name, commit in pipeline.plan.state.commits.items()}
    asked = name_for("commits", [(d.path, d.name, d.commit) for d in config.mixture.datasets])
    first = json.loads(first_claim(asked, json.dumps(found), who.world_size))
    return {name: HubCommit(**commit) for name, commit in first.items()}


def require_same_frames(pipeline: Pipeline, who: RankIdentity) -> None:
    """Refuses a rank that has selected other frames than the first one, from the same settings."""
    if who.world_size == 1:
        return
    catalog = pipeline.catalog
    local = {"storage_options": True, "datasets": {"__all__": {"path", "storage_options"}}}
    mixture = catalog.config.mixture.model_dump(mode="json", exclude=local)  # type: ignore[arg-type]
    settings = name_for(catalog.split, catalog.names, mixture)
    found = {d.name: d.selection.fingerprint(d.episodes) for d in catalog.datasets}
    if (before := _agreed.get(settings)) == found:
        return
    # The datasets may grow between two loaders of a job, or before torchrun restarts the ranks.
    name = name_for("frames", settings, before, os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    rank, first = json.loads(first_claim(name, json.dumps([who.rank, found]), who.world_size))
    if unlike := [dataset for dataset in found if found[dataset] != first[dataset]]:
        raise ConfigError(
            f"Dataset {unlike[0]!r}: ranks {rank} and {who.rank} have selected different frames, "
            "so some would come twice and others never. Give all nodes the same copy of the "
            "dataset and its tables, and start again once nothing is writing to it."
        )
    _agreed[settings] = found
