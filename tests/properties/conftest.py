import pytest

from tests.properties.cases import SEED_COUNT, write_robots
from tests.properties.checks import Case

# `make quick` runs the first two.
SEEDS = [
    pytest.param(seed, marks=pytest.mark.slow if seed >= 2 else ()) for seed in range(SEED_COUNT)
]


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
