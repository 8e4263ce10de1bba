import pickle

import pytest

import ingest
from ingest.training import local


class NoChild:
    """Runs the child's calls in this process, on copies of their arguments."""

    def __init__(self, *_):
        pass

    def call(self, function, *arguments):
        function(*pickle.loads(pickle.dumps(arguments)))

    def close(self):
        pass


@pytest.fixture
def no_child(monkeypatch):
    monkeypatch.setattr(ingest, "has_cluster", lambda: False)  # Other tests may have started Ray.
    monkeypatch.setattr(local, "Child", NoChild)
