import os

import pytest

from tests.properties.cases import write_robots
from tests.properties.checks import Case

# For a longer search, set INGEST_TEST_SEEDS to a larger number.
SEEDS = range(int(os.getenv("INGEST_TEST_SEEDS", "20")))


@pytest.fixture(scope="session")
def robots(tmp_path_factory):
    return write_robots(tmp_path_factory.mktemp("robots"))


@pytest.fixture(scope="session")
def young_robots(tmp_path_factory):
    """The same datasets before their last episode was collected."""
    return write_robots(tmp_path_factory.mktemp("young"), missing=1)


@pytest.fixture(scope="session", params=SEEDS)
def case(request, robots, tmp_path_factory):
    return Case.draw(request.param, robots, tmp_path_factory.mktemp("case"))
