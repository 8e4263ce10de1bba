import json

import pytest

import ingest

TEXT = """
mixture:
  tolerance_s: 1e-3
  datasets:
    - {path: data/a, episodes: [010, 2], tactile: no}
    - {path: 2025-01-31, name: 7}
sample:
  fps: "12.5"
  streams:
    observation.state: {offsets: [-2, 0]}
    action:
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "run.yaml").write_text(TEXT)
    return tmp_path / "run.yaml"


def test_yaml_means_what_it_looks_like(file):
    config = ingest.load_config(file)
    first, second = config.mixture.datasets
    assert (config.mixture.tolerance_s, first.episodes, first.tactile) == (0.001, (10, 2), False)
    assert (second.path, second.name) == ("2025-01-31", "7")
    assert (config.sample.fps, config.sample.streams["action"]) == (12.5, ingest.StreamConfig())


def test_defaults():
    config = ingest.parse_config({"mixture": {"datasets": [{"path": "a"}]}})
    assert (config.mixture.tolerance_s, config.mixture.skip_timestamp_check) == (1e-4, False)
    assert (config.loader.passes, config.loader.strict_batch_order) == (None, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".yaml", ".JSON"])
def test_files_as_editors_save_them(file, tmp_path, encoding, suffix):
    expected = ingest.load_config(file)
    as_json = json.dumps(expected.model_dump(mode="json", exclude_unset=True), indent="\t")
    text = (TEXT if suffix == ".yaml" else as_json).replace("\n", "\r\n")
    (path := tmp_path / f"other{suffix}").write_bytes(text.encode(encoding))
    assert ingest.load_config(path) == expected


def test_overrides(file):
    overrides = [
        "--mixture.datasets.0.tolerance_s=1e-2",
        "loader.seed=3",
        "sample.streams.observation.state.pad_to=32",
        "sample.streams.top={source: cam, size: [8, 9]}",
        "train.run_dir=runs/a=b ü",
    ]
    config = ingest.load_config(file, overrides)
    streams = config.sample.streams
    assert (config.mixture.datasets[0].tolerance_s, config.loader.seed) == (0.01, 3)
    assert streams["observation.state"] == ingest.StreamConfig(offsets=(-2, 0), pad_to=32)
    assert (streams["top"].size, config.train.run_dir) == ((8, 9), "runs/a=b ü")


def test_overrides_take_brackets_negative_indices_and_wildcards(file):
    overrides = [
        "mixture.datasets.*.weight=1",
        "mixture.datasets[0].drop_first=2",
        "mixture.datasets.-1.weight=3",
        "sample.streams[observation.effort].horizon=4",
    ]
    config = ingest.load_config(file, overrides)
    assert [(d.weight, d.drop_first) for d in config.mixture.datasets] == [(1, 2), (3, 0)]
    assert config.sample.streams["observation.effort"].horizon == 4


def test_an_override_turns_a_short_form_into_a_section(file):
    overrides = ["sample.streams.x.source=cam", "sample.streams.x.source.key=wrist"]
    assert ingest.load_config(file, overrides) == ingest.load_config(
        file, ["sample.streams.x.source={key: wrist}"]
    )


@pytest.mark.parametrize("path", ["${HOME}/a", "a${b", "???", "a # b: c"])
def test_paths_stay_text_through_overrides_and_saving(path, tmp_path):
    config = ingest.parse_config({"mixture": {"datasets": [{"path": path}]}}, ["loader.seed=1"])
    ingest.save_config(config, tmp_path / "saved.yaml")
    assert ingest.load_config(tmp_path / "saved.yaml").mixture.datasets[0].path == path


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loader.batchsize=8", "loader.batchsize: unknown key. Did you mean 'batch_size'"),
        ("mixture.datasets.1.tolerence_s=1", "datasets.1.tolerence_s: unknown key.*'tolerance_s'"),
        ("lodaer.seed=1", "lodaer: unknown key. Did you mean 'loader'"),
        ("loader.batch_size=many", "loader.batch_size: .*integer.*'many'"),
        ("loader.batch_size=true", "loader.batch_size: should be a number"),
        ("mixture.datasets.0.episodes=3", "mixture.datasets.0.episodes: should be a list"),
        ("mixture.tolerance_s=-1", "mixture.tolerance_s: .*greater than or equal to 0"),
        ("mixture.datasets.0.tolerance_s=.nan", "mixture.datasets.0.tolerance_s"),
        ("mixture.datasets.5.weight=1", "Cannot set mixture.datasets.5.weight: a list of 2"),
        ("mixture.datasets.0.weight=1", "datasets.1 has no weight"),
        ("mixture.datasets.0.name=7", "2 datasets are named '7'"),
        ("sample.fps=fast", "sample.fps: should be 'native' or a positive rate"),
        ("sample.streams.observation.state.horizon=3", "both offsets and horizon"),
        ("sample.streams.a={horizon: 2, history: 2}", "a: has both horizon and history"),
        ("sample.streams.observation.state.stride=2", "both offsets and stride"),
        ("sample.streams.a.stride=2", "a: has a stride but no horizon or history"),
        ("sample.streams.a={horizon: 2, stride: 0}", "a.stride: .*greater than or equal to 1"),
        ("sample.streams.a={horizon: 3, stride: 500001}", "1,000,002 steps.*Lower horizon"),
        ("sample.streams.a={history: 3, stride: 500001}", "1,000,002 steps.*Lower history"),
        ("sample.streams.a.history=4097", "sample.streams.a.history: .*4096"),
        ("sample.streams.a.horizon=100000", "sample.streams.a.horizon: .*4096"),
        ("sample.streams.a.size=[9000, 8]", "sample.streams.a.size.0: .*8192"),
        ("sample.streams.a.delta=acton", "Did you mean 'action'"),
        ("loader.seed=[1", "override 'loader.seed=.1'.*The value is YAML"),
        ("loader.seed", "not of the form key=value"),
    ],
)
def test_mistakes_are_named(file, override, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.load_config(file, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "mixture: is required"),
        ("a: [", "not valid YAML"),
        ("a: 1\na: 2", "duplicate key"),
        ("- 1", "mapping"),
    ],
)
def test_broken_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.load_config(tmp_path / "c.yaml")


def test_negative_tolerance_on_a_dataset_built_alone():
    with pytest.raises(ValueError, match="tolerance_s"):
        ingest.DatasetConfig(path="a", tolerance_s=-1e-4)


def test_repeated_folder_names_are_told_apart():
    datasets = [{"path": "a/data"}, {"path": "s3://b/data/"}, {"path": "c", "name": "data-2"}]
    assert ingest.MixtureConfig(datasets=datasets).names() == ["data", "data-3", "data-2"]


def test_the_default_policy_loads_under_its_old_path(file):
    old, current = "train.policy:ChunkPolicy", ingest.TrainConfig().model
    assert ingest.load_config(file, [f"train.model={old}"]).train.model == current
    tree = {"mixture": {"datasets": [{"path": "a"}]}, "train": {"model": old}}
    (saved := file.with_name("config.json")).write_text(json.dumps(tree))
    assert ingest.load_config(saved).train.model == ingest.parse_config(tree).train.model == current
