"""`Config.replace` changes the named settings, and nothing else."""

import pytest

import ingest

TREE = {
    "mixture": {
        "datasets": [{"path": "a", "frame_ranges": {3: [[0, 5]]}}, {"path": "b"}],
        "storage_options": {"secret_key": "abcdef"},
    },
    "sample": {"streams": {"observation.state": {"horizon": 2}, "action": {"offsets": [0]}}},
}
CONFIG = ingest.parse_config(TREE)


def given(config):
    return config.model_dump(mode="json", exclude_unset=True)


def test_only_the_named_settings_become_given():
    before = given(CONFIG)
    assert given(CONFIG.replace({"loader.seed": 3})) == before | {"loader": {"seed": 3}}
    assert given(CONFIG.replace({})) == given(CONFIG) == before


def test_python_objects_are_kept():
    def transform(batch):
        return batch

    config = CONFIG.replace({"sample.transforms": [transform]}).replace({"sample.fps": 10})
    assert config.sample.transforms == (transform,)


def test_paths():
    config = CONFIG.replace(
        {
            "mixture.datasets.*.weight": 1,
            "mixture.datasets.1.weight": 2,
            "mixture.datasets.0.frame_ranges.3": [[1, 2]],
            "mixture.datasets.1.drop_idle.stream": "action",
            "sample.streams.*.offsets": None,
            "sample.streams.observation.state.pad_to": 8,
            ("sample", "streams", "observation.effort", "optional"): True,
        }
    )
    first, second = config.mixture.datasets
    assert (first.weight, first.frame_ranges) == (1, {3: ((1, 2),)})
    assert (second.weight, second.drop_idle.stream) == (2, "action")
    assert config.sample.streams == {
        "observation.state": ingest.StreamConfig(horizon=2, pad_to=8),
        "action": ingest.StreamConfig(),
        "observation.effort": ingest.StreamConfig(optional=True),
    }


def test_a_wildcard_over_no_streams_changes_nothing():
    config = CONFIG.replace({"sample.streams": None})
    assert config.replace({"sample.streams.*.horizon": 2}) == config


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("loader.batchsize", 8, "loader.batchsize: unknown key. Did you mean 'batch_size'"),
        ("loader.batch_size", 0, "loader.batch_size: .*greater than or equal to 1"),
        ("loader.seed.x", 0, "loader.seed: Input should be a valid integer"),
        ("mixture.datasets.2.weight", 1, "a list of 2 has no such entry"),
        ("mixture.datasets.0.weight", 1, "datasets.1 has no weight"),
    ],
)
def test_mistakes_are_named(path, value, message):
    with pytest.raises(ingest.ConfigError, match=message):
        CONFIG.replace({path: value})
