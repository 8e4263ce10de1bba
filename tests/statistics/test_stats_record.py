"""Statistics fit only the datasets and the settings that they were computed from."""

import json
import shutil

import numpy as np
import pytest

import ingest
from tests.support import config_for, in_order, marked_episode

STREAMS = {
    "state": {"source": "observation.state", "normalize": "zscore"},
    "actions": {"source": "action", "horizon": 4, "normalize": "zscore"},
}
MEND = r".*`ingest stats CONFIG`"


def write_robot(root, offset, lengths=(20, 30, 25)):
    episodes = [marked_episode(number, length, ()) for number, length in enumerate(lengths)]
    for episode in episodes:
        episode["observation.state"] += offset
    ingest.write_dataset(root, episodes, 30)
    return root


@pytest.fixture
def robots(tmp_path):
    """Two datasets that differ in nothing but their values and their parent folder."""
    return write_robot(tmp_path / "a/data", 0), write_robot(tmp_path / "b/data", 100)


@pytest.fixture
def config(tmp_path):
    def build(datasets, *overrides):
        return config_for(datasets, STREAMS, f"sample.norm_stats={tmp_path / 'stats'}", *overrides)

    return build


def assert_refused(config, message, dataset=None):
    for use in (in_order, lambda config: ingest.Preprocessor(config, dataset)):
        with pytest.raises(ingest.ConfigError, match=message + MEND):
            use(config)


def assert_fits(config, dataset=None):
    np.testing.assert_allclose(in_order(config)["state"].mean(0), 0, atol=1e-3)
    served = ingest.Preprocessor(config, dataset).observation({"state": np.zeros(3)})
    assert served["state"].shape == (3,)


@pytest.mark.parametrize("kept", [[1], [1, 0]])
def test_namesakes_that_change_places(robots, config, kept):
    ingest.stats(config(list(robots)))
    changed = config([robots[number] for number in kept])
    assert_refused(changed, "computed from .*a/data, but this dataset is .*b/data", "data")
    ingest.stats(changed)
    assert_fits(changed, "data")


def test_namesakes_when_serving_on_a_machine_without_the_data(robots, config):
    ingest.stats(config(list(robots)))
    right = ingest.Preprocessor(config(["/elsewhere/a/data", "/elsewhere/b/data"]), "data-2")
    assert right.observation({"state": np.full(3, 100.0)})["state"][2] == pytest.approx(0, abs=0.3)
    with pytest.raises(ingest.ConfigError, match="computed from .*a/data" + MEND):
        ingest.Preprocessor(config("/elsewhere/b/data"))


def test_two_selections_of_one_dataset_that_change_places(robots, config):
    entries = [{"path": robots[0], "episodes": episodes} for episodes in ([0], [1, 2])]
    ingest.stats(config(entries))
    assert_refused(config(entries[::-1]), "another selection", "data")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sample.streams.actions.delta=state", "delta: none for 'actions', which is now state"),
        ("sample.streams.actions.horizon=9", "horizon 4 for 'actions', which is now horizon 9"),
        ("sample.fps=10", "sample.fps: native for 'actions', which is now 10"),
        ("sample.streams.state.source=action", "source observation.state for 'state'"),
        ("sample.streams.state.source={key: observation.state, indices: [2, 1, 0]}", "source"),
        ("mixture.datasets.0.sources={state: action}", "which is now action"),
        ("mixture.datasets.0.transform=tests.plugins:double_state", "the transform none"),
    ],
)
def test_a_changed_setting(robots, config, override, message):
    ingest.stats(config(robots[0]))
    assert_refused(changed := config(robots[0], override), message)
    ingest.stats(changed)
    assert_fits(changed)


@pytest.mark.parametrize(
    ("code", "fits"),
    [
        (lambda state: state + state * np.float32(1 + 1e-7), True),
        (lambda state: state * 2.01, False),
        (lambda state: state[..., ::-1] * 2, False),
        (lambda state: state.clip(max=23) * 2, False),  # Only in an episode's last frame.
    ],
)
def test_a_transform_whose_code_has_changed(robots, config, monkeypatch, code, fits):
    entry = {"path": robots[0], "name": "arm", "transform": "tests.plugins:double_state"}
    ingest.stats(config(entry))
    monkeypatch.setattr("tests.plugins.double_state", lambda v: v | {"state": code(v["state"])})
    if fits:
        return assert_fits(config(entry))
    assert_refused(config(entry), message := "double_state gave other values for 'state'")
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.Preprocessor(config(entry | {"path": "/gone/data"}))


@pytest.mark.parametrize(
    "where",
    ["sample.streams.actions.delta_dims=[0]", "mixture.datasets.0.delta_dims={actions: [0]}"],
)
def test_changed_delta_dims(robots, config, where):
    delta = "sample.streams.actions.delta=state"
    ingest.stats(config(robots[0], delta))
    assert_refused(config(robots[0], delta, where), r"delta_dims: all .* now \[0\]")


def test_settings_that_do_not_change_the_statistics(robots, config, caplog):
    ingest.stats(config(robots[0]))
    entry = {"path": robots[0], "weight": 3, "rename": {"action": "command"}}
    overrides = [
        "source=command",
        "pad_to=8",
        "normalize=quantile",
        "horizon=null",
        "offsets=[0,1,2,3]",
    ]
    assert_fits(
        config(entry, "sample.fps=native", *(f"sample.streams.actions.{o}" for o in overrides))
    )
    assert not caplog.text


def test_a_dataset_that_is_moved_or_prepared_keeps_its_statistics(robots, config, tmp_path, caplog):
    entry = {"path": robots[0], "name": "arm", "exclude_episodes": [0]}
    ingest.stats(config(entry))
    assert_fits(ingest.load_config(ingest.prepare(config(entry), tmp_path / "small")["config"]))
    assert_fits(config(entry | {"path": shutil.move(robots[0], tmp_path / "moved")}))
    assert not caplog.text


def test_another_dataset_under_the_same_name_or_path(robots, config):
    ingest.stats(config(robots[0]))
    assert_refused(config(robots[1]), "but this dataset is")
    shutil.rmtree(robots[0])
    shutil.copytree(robots[1], robots[0])
    with pytest.raises(ingest.ConfigError, match="other values than" + MEND):
        in_order(config(robots[0]))


def test_a_dataset_that_joins_a_group(robots, config):
    entries = [{"path": path, "group": "arm"} for path in robots]
    ingest.stats(config(entries[:1]))
    assert_refused(config(entries), "but this dataset is", "data-2")
    ingest.stats(config(entries))
    assert_fits(config(entries[::-1]), "data")


def test_fewer_episodes_are_a_warning(robots, config, caplog):
    ingest.stats(config(robots[0]))
    assert len(in_order(config({"path": robots[0], "episodes": [1]}))["state"]) == 30
    assert "has 30 training frames, but had 75" in caplog.text


def test_statistics_that_are_borrowed_on_purpose(robots, config, tmp_path):
    ingest.stats(config(robots[0]))
    entry = {"path": robots[1], "norm_stats": str(tmp_path / "stats/data")}
    assert in_order(config(entry))["state"][:, 2].mean() > 50
    assert_refused(config(entry, "sample.streams.actions.delta=state"), "delta: none")


def test_a_file_without_the_record_fits_anything(robots, config, tmp_path):
    ingest.stats(config(robots[0]))
    path = tmp_path / "stats/data/norm_stats.json"
    path.write_text(json.dumps({"norm_stats": json.loads(path.read_text())["norm_stats"]}))
    assert in_order(config(robots[1]))["state"][:, 2].mean() > 50
