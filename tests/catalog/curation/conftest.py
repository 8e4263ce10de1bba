import functools

import numpy as np
import pytest

import ingest
from ingest.catalog.curation import engine
from tests.catalog.curation.support import LENGTHS
from tests.support import marked_episode


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """Like `marked`, with a person in control of rows 10 to 14. Shared, so do not change it."""
    episodes = [
        marked_episode(episode, length) | {"intervention": np.arange(length) // 5 == 2}
        for episode, length in enumerate(LENGTHS)
    ]
    root = tmp_path_factory.mktemp("curation") / "labelled"
    ingest.write_dataset(root, episodes, 30, episodes_per_data_file=2)
    return root


_database = functools.cache(engine.connect)


@pytest.fixture
def shared_database(monkeypatch):
    """Makes each evaluation a new connection to one DuckDB database, which is slow to open."""
    monkeypatch.setattr(engine, "connect", lambda **options: _database(**options).cursor())
