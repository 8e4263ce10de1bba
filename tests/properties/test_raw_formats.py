"""Every property holds as well when the robots are stored in raw formats, each in its own."""

import pytest

from tests.properties.conftest import SEEDS
from tests.properties.raw_formats import RawCase, write_copies
from tests.properties.test_histories import (  # noqa: F401
    small_blocks_can_be_split,
    test_a_run_that_is_stopped_and_changed_gives_each_frame_its_due,
    test_epochs_that_are_stopped_by_length_are_whole,
)
from tests.properties.test_samples import (  # noqa: F401
    test_each_sample_is_the_references_and_comes_as_often_as_it_should,
    test_serving_gives_trainings_inputs_and_returns_the_stored_action,
    test_the_splits_divide_the_selected_frames_by_episode,
    test_what_is_delivered_is_normalised_on_its_real_dimensions,
)


@pytest.fixture(scope="session")
def copies(robots, young_robots):
    write_copies(robots), write_copies(young_robots)


@pytest.fixture(scope="session", params=SEEDS[: len(SEEDS) * 2 // 5])
def case(request, robots, copies, tmp_path_factory):
    return RawCase.draw(request.param, robots, tmp_path_factory.mktemp("case"))
