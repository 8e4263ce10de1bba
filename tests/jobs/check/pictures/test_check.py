import json
import re

import numpy as np
import pytest
from ruamel.yaml import YAML

import ingest
from tests.jobs.check.pictures.planting import (
    REAL,
    STATE,
    WRIST,
    drawn_episode,
    findings,
    frozen,
    late,
    real_episodes,
    swapped,
    with_joints_of,
)
from tests.jobs.support import WITHOUT_RAY, config_for
from tests.support import TOP, command_here, saved

pytestmark = pytest.mark.slow


@pytest.fixture
def check(tmp_path_factory):
    def written_and_checked(episodes, fps=30, deep=False, **settings):
        ingest.write_dataset(root := tmp_path_factory.mktemp("robot"), episodes, fps)
        return ingest.check(config_for({"path": root} | settings), sync=True, deep=deep)

    return written_and_checked


def lags(report):
    return {key: lag["frames"] for key, lag in report.datasets[0].camera_lag.items()}


def suggested(report):
    """The dataset's entry, with the lines of its lag uncommented."""
    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True
    as_printed, uncommented = (
        yaml.load(text)["mixture"]["datasets"][0]
        for text in (report.suggestion(), re.sub("# (?=camera_lag|  )", "", report.suggestion()))
    )
    assert as_printed.get("camera_lag", {}) == report.config.mixture.datasets[0].camera_lag
    return uncommented


def test_the_suggested_lag_fixes_the_finding(check):
    episodes = [late(late(drawn_episode(seed), 3), -2, WRIST) for seed in range(2)]
    report = check(episodes)
    assert report.usable and lags(report) == {TOP: 3, WRIST: -2}
    top = report.to_dict()["datasets"][0]["camera_lag"][TOP]
    assert top["ms"] == 100 and top["confidence"] > 0.9
    assert [episode["frames"] for episode in top["episodes"]] == [3, 3]
    config = config_for(suggested(report))
    again = ingest.check(config, sync=True)
    assert lags(again) == lags(report) and not (again.datasets[0].warnings or again.suggestion())
    sample, original = ingest.dataset(config)[40], drawn_episode(0)
    for key in (TOP, WRIST):
        errors = np.abs(original[key].astype(int) - sample[key].transpose(1, 2, 0))
        assert errors.mean(axis=(1, 2, 3)).argmin() == sample["frame_index"]


def test_a_wrong_correction_is_taken_back(check):
    report = check([drawn_episode(0)], rename={TOP: "above"}, camera_lag={"above": 2})
    assert suggested(report) and "# camera_lag: {}" in report.suggestion()
    assert report.fixed_config(camera_lag=True).mixture.datasets[0].camera_lag == {}
    assert "but its camera_lag is 2" in report.datasets[0].warnings[0].message


def test_each_faulty_episode_is_found_shown_and_excluded(check):
    episodes = [late(drawn_episode(seed), 1) for seed in range(10)]
    episodes[1] = frozen(episodes[1], 50, 70)
    episodes[2] = frozen(episodes[2], 100, 160, WRIST)
    episodes[3][WRIST][30:60] = 0
    episodes[4] = swapped(episodes[4])
    episodes[5] = late(episodes[5], 2)
    episodes[6] = late(episodes[6], np.arange(160) // 28)
    report = check(episodes, exclude_episodes=[9], name="<b>$x$")
    kinds = ["frozen", "frozen", "black", "swapped", "lag", "drift"]
    assert findings(report.datasets[0]) == list(enumerate(kinds, 1))
    assert lags(report) == {TOP: 1, WRIST: 0}
    assert suggested(report)["exclude_episodes"] == [1, 2, 3, 4, 5, 6, 9]
    page = report.to_html()
    assert page.count("<h3>Episode ") == 6 and page.count("<h3>Motion and lag") == 2
    assert "black from row 30 to row 59" in page and "<b>" not in page


def test_a_camera_that_keeps_freezing_is_one_finding(check):
    episodes = [drawn_episode(seed) for seed in (0, 2, 2)]
    for start in (20, 70, 120):
        episodes[1:] = [frozen(episode, start, start + 12) for episode in episodes[1:]]
    report = check(episodes)
    assert findings(report.datasets[0]) == [(1, "frozen"), (2, "frozen")]
    (finding,) = report.findings(report.datasets[0])
    assert finding.episodes == [1, 2] and re.search(r"is frozen [23] times", finding.line)
    assert report.to_html().count("<h3>Episode ") == 1


def test_the_lag_is_written_only_if_asked_for(tmp_path):
    ingest.write_dataset(tmp_path / "d", [late(drawn_episode(0), 2)], 30)
    text = (file := saved(config_for(tmp_path / "d"), tmp_path)).read_text()
    assert "--apply-lag" in command_here("check", file, "--sync", "--write").stdout
    assert file.read_text() == text
    command_here("check", file, "--sync", "--write", "--apply-lag")
    assert ingest.load_config(file).mixture.datasets[0].camera_lag == {TOP: 2}


def test_wrists_that_look_alike_are_told_apart_by_their_joints(check):
    episodes = []
    for seed in range(4):
        left, right = drawn_episode(seed), drawn_episode(seed + 10)
        state = np.hstack([left[STATE][:, :2], right[STATE][:, :2]])
        episodes.append({TOP: left[WRIST], WRIST: right[WRIST], STATE: state})
    episodes[2] = swapped(episodes[2])
    assert findings(check(episodes).datasets[0]) == [(2, "swapped")]


def test_a_camera_that_does_not_see_the_moving_joints_is_not_frozen(check):
    state = drawn_episode(0)[STATE]
    state[110:, :2] += state[60, :2] - state[110, :2]
    state[60:110, :2] = state[60, :2]
    state[130:] = state[130]
    report = check([late(drawn_episode(0, state=state), 4)])
    assert not findings(report.datasets[0]) and lags(report) == {TOP: 4, WRIST: 0}


WITHOUT_A_LAG = {
    "regular": drawn_episode(0, state=np.sin(np.arange(160)[:, None] / 2 + np.arange(4))),
    "still": drawn_episode(0, state=np.zeros((160, 4))),
    "other joints": with_joints_of(drawn_episode(0), drawn_episode(1)),
    "short": drawn_episode(0, length=30),
    "one row": drawn_episode(0, length=1),
    "no state": {key: rows for key, rows in drawn_episode(0).items() if key != STATE},
}


@pytest.mark.parametrize("name", WITHOUT_A_LAG)
def test_an_unclear_lag_gets_a_reason_and_no_estimate(check, name):
    report = check([WITHOUT_A_LAG[name]])
    assert [w.kind for w in report.datasets[0].warnings] == ["constant"] * (name == "still")
    for lag in report.datasets[0].camera_lag.values():
        assert lag["frames"] is lag["ms"] is None and lag["confidence"] < 0.5 and lag["reason"]


@pytest.mark.parametrize("name", WITHOUT_A_LAG)
def test_the_page_says_why_there_is_no_estimate(check, name):
    assert "Cannot tell, as" in check([WITHOUT_A_LAG[name]]).to_html()


def test_episodes_that_disagree_get_no_lag_and_are_not_excluded(check):
    report = check([late(drawn_episode(seed), 4 * (seed % 2)) for seed in range(4)])
    assert lags(report) == {TOP: None, WRIST: 0} and not report.suggestion()
    assert "0 in episodes [0, 2]; 4 in episodes [1, 3]" in report.datasets[0].warnings[0].message


def test_each_dataset_of_a_mixture_has_its_own_findings(tmp_path):
    ingest.write_dataset(tmp_path / "a", [late(drawn_episode(0), 2)], 30)
    ingest.write_dataset(tmp_path / "b", [drawn_episode(1), frozen(drawn_episode(2), 40, 80)], 30)
    config = config_for([tmp_path / "a", tmp_path / "b"], {"above": {"source": TOP}})
    report = ingest.check(config, sync=True)
    fixes = [dataset.sync_fix for dataset in report.datasets]
    assert fixes == [{"camera_lag": {TOP: 2}}, {"exclude_episodes": [1]}]
    assert "<h3>Episode 1: " in report.to_html()


def test_a_sample_is_analysed_unless_deep(check, monkeypatch):
    monkeypatch.setattr("ingest.jobs.check.pictures.episodes._MAX_EPISODES", 6)
    monkeypatch.setattr("ingest.jobs.check.pictures.episodes._MAX_ROWS", 20)
    episodes = [drawn_episode(seed, 40) for seed in range(7)]
    episodes[0][TOP][12:] = 0
    some, every = (check(episodes, deep=deep).datasets[0] for deep in (False, True))
    assert (some.watched_episodes, every.watched_episodes) == (6, 7)
    assert "row 12 to row 29" in some.warnings[0].message
    assert "row 12 to row 39" in every.warnings[0].message


@pytest.mark.parametrize(
    ("name", "expected"), [("cr5", {TOP: 1}), ("piper", {TOP: 1, WRIST: 2})], ids=["cr5", "piper"]
)
def test_a_real_lag_moves_with_a_planted_shift(data, check, name, expected):
    untouched = ingest.check(config_for(data / name), sync=True)
    assert lags(untouched) == expected and not findings(untouched.datasets[0])
    episodes = [late(episode, -4) for episode in real_episodes(data, name)]
    assert lags(check(episodes, REAL[name][0])) == expected | {TOP: expected[TOP] - 4}


@pytest.mark.parametrize("name", ["g1", "gr1"])
def test_untouched_recordings_have_no_faulty_episode(data, name):
    (dataset,) = ingest.check(config_for(data / name), sync=True).datasets
    assert dataset.watched_episodes == dataset.episodes and not findings(dataset)


@pytest.mark.parametrize("name", ["tactile", "rgbd"])
def test_depth_images_and_tactile_cameras_raise_nothing(data, name):
    (dataset,) = ingest.check(config_for(data / name), sync=True).datasets
    assert not dataset.warnings and len(dataset.camera_lag) == 3


def test_findings_change_the_exit_status_only_when_strict(tmp_path):
    ingest.write_dataset(tmp_path, [late(drawn_episode(0), 2)], 30)
    plain = command_here("check", tmp_path, WITHOUT_RAY, "--sync")
    assert plain.exit_code == 0 and f"lag of {TOP}: 2 frames (67 ms)" in plain.stdout
    strict = command_here("check", tmp_path, WITHOUT_RAY, "--sync", "--strict", "--json")
    assert strict.exit_code == 1
    assert json.loads(strict.stdout)["datasets"][0]["camera_lag"][TOP]["frames"] == 2
