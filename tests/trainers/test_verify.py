"""What `--ingest.verify` counts as compared, and as equal."""

import numpy as np
import pytest
import torch

import ingest
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.verify import (
    SampleCheck,
    Skipped,
    StatisticsCheck,
    draw_only_from,
    run_checks,
)
from tests.trainers.support import CAMERAS

TOP, SIDE = CAMERAS
STOCK = {"action": {"min": [0.0, -5], "max": [1.0, 5], "q99": [0.9, 4], "count": [80]}}


@pytest.fixture
def samples_of(robot):
    datasets = [{"path": str(robot(name, size=(16, 16)))} for name in ("one", "two")]
    streams = {TOP: {}, "action": {}}
    loader = {"decode_workers": 0, "batch_size": 4}
    tree = {"mixture": {"datasets": datasets}, "sample": {"streams": streams}, "loader": loader}
    config = ingest.parse_config(tree)
    rows = ingest.dataset(config)

    def make(number, wrong=lambda place: False, **others):
        def stock(places):
            assert {place.dataset_index for place in places} == {number}
            found = [rows[80 * number + 20 * p.episode_index + p.frame_index] for p in places]
            batch = torch.utils.data.default_collate(found)
            batch["action"] += torch.tensor([[wrong(place)] for place in places])
            return batch

        ours = TrainerLoader(ingest.loader(draw_only_from(config, number)), dict)
        return SampleCheck(f"robot {number}", ours, stock, {"position": "it is ours"}, **others)

    return make


@pytest.fixture
def verdict(capsys):
    def run(*checks, cameras=()):
        with pytest.raises(SystemExit) as ended:
            run_checks(checks, 3, cameras)
        return ended.value.code, capsys.readouterr().out

    return run


def test_it_says_what_it_compared_and_needs_every_camera(samples_of, verdict):
    code, text = verdict(samples_of(0), samples_of(1), Skipped("old", "It is v2.1."), cameras=[TOP])
    assert code == 0
    for words in ("12 samples of robot 1", "NOT compared: old. It is v2.1.", f"compared: {TOP}."):
        assert words in text
    code, text = verdict(samples_of(0), cameras=CAMERAS)
    assert code == 1 and f"takes {SIDE}, of which no pixel" in text
    code, text = verdict(Skipped("old", "It is v2.1."), StatisticsCheck("all", STOCK, STOCK))
    assert code == 1 and "no sample was compared" in text


def test_a_known_difference_excuses_only_its_own_samples(samples_of, verdict):
    known = {"It wraps.": lambda key, place: key == "action" and place.position < 2}
    code, text = verdict(samples_of(0, lambda place: place.position < 2, exemptions=known))
    assert code == 0 and "in 2 samples: It wraps." in text
    assert verdict(samples_of(0, lambda place: place.position < 3, exemptions=known))[0] == 1


def test_statistics_are_compared_within_a_part_of_the_range(samples_of, verdict):
    def code_for(**changed):
        ours = {"action": STOCK["action"] | changed}
        return verdict(samples_of(0), StatisticsCheck("all", ours, STOCK, {"q99": 0.01}))[0]

    assert code_for(q99=np.array([0.905, 4.05]), max=torch.tensor([1.00001, 5])) == 0
    for wrong in ({"q99": [0.95, 4]}, {"max": [1, np.nan]}, {"min": None}, {"count": [79]}):
        assert code_for(**wrong) == 1


def test_a_still_joints_std_may_be_off_by_rounding(samples_of, verdict):
    ours = {"mean": [2048.0], "std": [0.0], "min": [2048.0], "max": [2048.0]}
    for std, code in ((0.7, 0), (20.0, 1)):
        still = StatisticsCheck("all", {"state": ours}, {"state": ours | {"std": [std]}})
        assert verdict(samples_of(0), still)[0] == code


def test_a_batch_that_the_stock_loader_fails_on_is_named(samples_of, verdict):
    code, text = verdict(samples_of(0, lambda place: place.position == 0 and 1 / 0))
    assert code == 0 and "8 samples of robot 0" in text
    assert "1 of the batches of robot 0. The stock loader failed with ZeroDivisionError" in text
    assert verdict(samples_of(0, lambda place: 1 / 0))[0] == 1
