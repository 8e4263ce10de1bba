"""`load_policy`: which checkpoint and config it takes, its rates, and what it refuses."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import ingest
from ingest.training import load_policy
from tests import plugins
from tests.support import NUMBERS, ROOT, TOP, config_for, edit_json, write_marked

STATE, WRIST = "observation.state", "observation.images.wrist"
STREAMS = {
    "top": {"source": TOP, "size": [16, 48]},
    "wrist": {"source": WRIST, "size": [16, 48], "optional": True},
    "state": {"source": STATE, "history": 2, "normalize": "zscore"},
    "actions": {"source": "action", "horizon": 4, "delta": "state", "normalize": "zscore"},
}
IMAGE = np.zeros((32, 96, 3), np.uint8)
SEEN = {TOP: IMAGE, WRIST: IMAGE, STATE: [0, 1, 2]}
pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_marked(tmp_path_factory.mktemp("data") / "arm", [12, 12], cameras=(TOP, WRIST))


def train(dataset, run, *overrides, streams=STREAMS, model="Oracle"):
    settings = [f"train.run_dir={run}", "train.steps=1"]
    settings += [f"train.model=tests.training.models:{model}"] if model else []
    config = config_for(dataset, streams, *settings, *overrides, decode_workers=0, batch_size=4)
    ingest.training.run(config)
    return run


@pytest.mark.slow
def test_the_default_model_serves_in_a_process_without_ray(arm, tmp_path):
    run = train(arm, tmp_path / "run", "sample.fps=10", model=None)
    policy = load_policy(run)
    assert repr(policy) == (
        f"<Policy for 'arm', step 1, on cpu: takes {TOP} [32, 96, 3], {WRIST} [32, 96, 3], "
        f"{STATE} [3] at 30 Hz; returns [4, 3] to play at 10 Hz>"
    )
    assert policy.times == pytest.approx([0, 0.1, 0.2, 0.3])
    assert repr(ingest.Preprocessor(run / "config.json")) == (
        "<Preprocessor for 'arm': takes top, wrist, state; predicts actions>"
    )
    code = "import sys, numpy, ingest; policy = ingest.training.load_policy(sys.argv[1])\n"
    code += f"image = numpy.zeros((32, 96, 3), 'uint8'); seen = {{'{STATE}': [0, 1, 2]}}\n"
    code += f"print(policy(seen | {{'{TOP}': image, '{WRIST}': image}}).tolist())\n"
    code += "assert not {'ray', 'av'} & sys.modules.keys()"
    printed = subprocess.check_output([sys.executable, "-c", code, run])
    np.testing.assert_allclose(json.loads(printed), policy(SEEN), 1e-4, 1e-4)


def test_a_wrong_observation_is_refused_and_leaves_no_trace(arm, tmp_path, caplog):
    policy = load_policy(train(arm, tmp_path))
    for removed, added, message in [
        (TOP, {}, f"lacks '{TOP}'. Pass the keys"),
        (TOP, {"top": IMAGE}, "Is that its 'top'"),
        (WRIST, {"hand": IMAGE}, f"Is that its 'hand'.*'{WRIST}': None"),
        (STATE, {"observation.sate": [0, 1, 2]}, "Is that its 'observation.sate'"),
        (STATE, {STATE: [0, 1]}, rf"'{STATE}' has the shape \[2\], but training had \[3\]"),
        (STATE, {STATE: [[0, 1, 2]]}, "without a batch axis"),
        (STATE, {STATE: [0, np.nan, 2]}, "NaN"),
        (STATE, {STATE: "0, 1, 2"}, "Pass numbers"),
        (TOP, {TOP: IMAGE / 255}, f"'{TOP}'.*uint8"),
        (TOP, {TOP: IMAGE[None]}, "without a batch axis"),
        ("", {"task": ["wave"]}, "one string"),
    ]:
        with pytest.raises(ingest.ConfigError, match=message):
            policy({key: value for key, value in SEEN.items() if key != removed} | added)
    with pytest.raises(ingest.ConfigError, match="Nothing has been observed"):
        policy()
    policy.observe({STATE: torch.ones(3)})  # The cameras have no history.
    with pytest.raises(ingest.ConfigError, match=f"needs {TOP}"):
        policy()
    policy(SEEN | {WRIST: None, TOP: np.zeros((96, 96, 3), np.uint8), "battery": 0.5})
    assert not policy.model.batch["wrist_mask"] and not policy.model.batch["state_is_pad"].any()
    assert "blank and masked" in caplog.text and "another aspect ratio" in caplog.text
    for answer, message in [(torch.zeros(1, 2, 3), r"had \[4, 3\]"), (torch.zeros(4, 3), "of one")]:
        policy.model.answer = answer
        with pytest.raises(ingest.ConfigError, match=message):
            policy(SEEN)


def test_a_robot_may_observe_at_the_rate_of_the_chunk(arm, tmp_path, caplog):
    streams = {"state": {"source": STATE, "history": 2}, "actions": NUMBERS["actions"]}
    run = train(arm, tmp_path, "sample.fps=10", "sample.streams.actions.stride=2", streams=streams)
    for rate, before in [(None, 8), (10, 10), (20, 9)]:
        policy = load_policy(run, observation_fps=rate)
        for tick in range(12):
            policy({STATE: [tick] * 3, "timestamp": tick / 10})
        assert policy.fps == 5 and policy.model.batch["state"][0, :, 0].tolist() == [before, 11]
        assert ("observations come every 0.100 s" in caplog.text) == (rate != 10)
        caplog.clear()
    with pytest.raises(ingest.ConfigError, match=r"from 0\.100 s ago.*Observe at 30 Hz"):
        load_policy(run, observation_fps=4)


def test_some_of_a_features_dimensions_come_in_the_configs_order(arm, tmp_path):
    streams = NUMBERS | {"actions": {"source": {"key": "action", "indices": [2, 0]}}}
    policy = load_policy(train(arm, tmp_path, streams=streams))
    policy.model.answer = torch.tensor([[5.0, 7.0]])
    assert policy(SEEN).tolist() == [[5, 7]] and policy.fps == 30
    assert policy.action_columns == (("action", 2), ("action", 0))


def test_each_checkpoint_is_served_with_the_settings_that_trained_it(arm, tmp_path):
    def answer(**choice):
        policy = load_policy(choice.pop("run", tmp_path), **choice)
        policy.model.answer += 1
        return policy.step, policy(SEEN)[0, 0]

    for steps, scale in [(1, 1), (2, 1), (3, 2)]:
        entry = {"path": arm, "rescale": {"actions": {"scale": scale}}}
        train(entry, tmp_path, f"train.steps={steps}", streams=NUMBERS)
    assert len(list((tmp_path / "serving").iterdir())) == 2
    with pytest.raises(ingest.ConfigError, match="Cannot resume"):  # It rewrites config.json.
        train(arm, tmp_path, "train.steps=4", streams=NUMBERS, model="Linear")
    assert [answer(), answer(step=2)] == [(3, 0.5), (2, 1)]
    assert answer(run=tmp_path / "checkpoints/step-00000001") == (1, 1)
    assert answer(run=f"{tmp_path}/checkpoints/step-00000002/weights.pt") == (2, 1)
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08d}")
    train(arm, tmp_path, "train.steps=3", streams=NUMBERS)
    assert answer() == (3, 1)


def test_what_cannot_be_served_is_refused_when_loading(arm, tmp_path, monkeypatch):
    def refused(message, *arguments, **options):
        with pytest.raises(ingest.IngestError, match=message):
            load_policy(*arguments, **options)

    refused("no complete checkpoint", tmp_path)
    entries = [{"path": arm, "transform": "tests.plugins:double_state"}, {"path": arm, "name": "b"}]
    run = train(entries, tmp_path, streams=NUMBERS | {"goal": {"source": STATE, "offsets": [5]}})
    refused("Name the dataset.*arm, b", run)
    refused(r"at step 9.*\[1\]", run, "b", step=9)
    refused("Cannot use the device", run, "b", device="gpu")
    refused(
        "no method `predict`", run, "b", changes={"train.model": "tests.training.models:OnlyALoss"}
    )
    refused("'goal'.*future", run, "b", changes={"train.model_args": {"inputs": ["goal"]}})
    refused("other settings for the stream", run, "b", changes={"sample.streams.state.history": 2})
    monkeypatch.setattr(plugins, "double_state", lambda values: values)
    refused("other values for 'state' than in training", run, "arm")
    weights, manifest = run / "checkpoints/step-00000001/weights.pt", next(run.glob("serving/*"))
    weights.write_bytes(weights.read_bytes()[:200])
    refused(r"Cannot load .*weights\.pt", run, "b")
    edit_json(manifest, lambda content: content.update(version=2))
    refused("Upgrade ingest", run, "b")
    manifest.write_text("{")
    refused("is damaged", run, "b")


def test_the_task_comes_from_the_observation_the_policy_or_the_dataset(marked, arm, tmp_path):
    policy = load_policy(train(marked, tmp_path / "a", streams=NUMBERS, model="Linear"))
    with pytest.raises(ingest.ConfigError, match=r"reads 'task'.*policy\.task"):
        policy(SEEN)
    policy.task = "ab"
    np.testing.assert_allclose(policy(SEEN | {"task": "abcd"}), 2 * policy(SEEN))
    single = write_marked(tmp_path / "single", [5], cameras=())
    assert load_policy(train(single, tmp_path / "b", streams=NUMBERS)).task == "task 0"


def test_a_run_without_a_manifest_is_served_from_its_datasets(arm, tmp_path):
    data = shutil.copytree(arm, tmp_path / "data/arm")
    run = train(data, tmp_path / "run", model=None).rename(tmp_path / "moved")
    expected = load_policy(run)(SEEN)
    shutil.rmtree(run / "serving")
    np.testing.assert_array_equal(load_policy(run)(SEEN), expected)
    shutil.rmtree(data)
    with pytest.raises(ingest.IngestError, match="its datasets are needed"):
        load_policy(run)
    policy = load_policy(run, changes={"mixture.datasets.0.path": str(arm)})
    np.testing.assert_array_equal(policy(SEEN), expected)


def test_a_version_1_checkpoint_is_served(marked, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-1", tmp_path / "run")
    config = config_for(
        [marked, marked], NUMBERS | {TOP: {}}, "train.model=tests.training.models:Linear"
    )
    (run / "config.json").write_text(config.model_dump_json())
    policy = load_policy(run, "marked-2", task="a")
    assert policy.step == 7 and policy(SEEN | {STATE: [2, 3, 0]})[0, 0] == 5


def test_a_version_1_manifest_is_served():
    """Its dataset has a transform, a rename and reordered dimensions, and does not exist."""
    policy = load_policy(run := ROOT / "tests/stored/serving-1")
    stored = json.loads((run / "expected.json").read_text())  # From the validation loader.
    policy.model.answer = torch.tensor([stored["predicted"]])
    for state in stored["states"]:
        chunk = policy({TOP: IMAGE, STATE: state})
    np.testing.assert_allclose(policy.model.batch["state"][0], stored["input"], atol=1e-5)
    np.testing.assert_allclose(chunk, stored["actions"], atol=1e-4)
    assert policy.fps == 15 and policy.model.batch["top"].shape == (1, 3, 16, 48)


def test_a_run_on_object_storage_computes_its_statistics_resumes_and_serves(arm, s3):
    (s3.root / "served").mkdir()
    options = f"mixture.storage_options={json.dumps(s3.options())}"
    for steps in (1, 2):
        train(arm, "s3://served/run", options, f"train.steps={steps}", model=None)
    policy, folder = (
        load_policy("s3://served/run/", storage_options=s3.options()),
        s3.root / "served/run",
    )
    assert policy.step == 2 and (folder / "run_norm_stats/arm/norm_stats.json").exists()
    np.testing.assert_array_equal(policy(SEEN), load_policy(folder)(SEEN))
    assert "secret_key" not in next(folder.glob("serving/*")).read_text()
