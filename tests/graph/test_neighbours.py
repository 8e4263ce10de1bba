import pytest

import ingest
from tests.support import NUMBERS, config_for


def test_one_ranks_own_loader_joins_the_ray_of_the_other_ranks(marked, monkeypatch):
    def connect_rank(world_size):
        raise ingest.SetupError(f"One of {world_size} ranks")

    monkeypatch.setattr("ingest.graph.execution.connect_rank", connect_rank)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    loader = ingest.loader(config_for(marked, NUMBERS), rank=0, world_size=1)
    with pytest.raises(ingest.SetupError, match="One of 8 ranks"):
        next(iter(loader))
