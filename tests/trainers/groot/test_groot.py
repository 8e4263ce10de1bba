import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import ingest
from ingest.trainers.groot.batches import StepFields
from ingest.trainers.groot.data import TrainingData
from ingest.trainers.groot.statistics import RelativeActions
from ingest.trainers.groot.stock import StockData
from ingest.trainers.options import Options
from ingest.trainers.record import MIXTURE_FILE
from tests.formats.hdf5 import write_robomimic
from tests.support import config_for, saved
from tests.trainers.groot.stand_ins import TEXT, groot_config, with_modality
from tests.trainers.support import shown

IN_PROCESS = "loader.decode_workers=0"


def data_of(*roots, overrides=(), **flags):
    return TrainingData(groot_config(*roots, **flags), Options(overrides=(IN_PROCESS, *overrides)))


def stored(root):
    """States and actions as [episodes, frames, 4]."""
    streams = {"observation.state": {}, "action": {}}
    tree = {"mixture": {"datasets": [{"path": root}]}, "sample": {"streams": streams}}
    rows = ingest.dataset(ingest.parse_config(tree))
    samples = [rows[at] for at in range(len(rows))]
    return (np.reshape([np.asarray(s[key]) for s in samples], (-1, 20, 4)) for key in streams)


def test_our_side_of_groot_under_its_pins(robot, run_inside, tmp_path):
    roots = with_modality(robot("one")), with_modality(robot("two", size=(64, 64), version="v2.1"))
    result = run_inside("groot", "-m", "tests.trainers.groot.pins", *roots)
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["grids"] == [[1, 4, 4], [1, 4, 6]]
    assert "its collator makes other batches" in found["refusal"]
    assert len(found["whole"]) == 32 and found["resumed"] == found["whole"][16:]
    assert found["keeps_statistics"] and found["numpy"] == "1.26.4"
    recorded = ingest.load_config(tmp_path / "run/checkpoint-2" / MIXTURE_FILE)
    assert recorded.mixture.names() == ["one", "two"]
    for step in (1, 3, 4):  # Each has two batches.
        report, places = shown(tmp_path / "run", step)
        assert [[e, f] for _, e, f in places] == found["whole"][8 * step - 8 : 8 * step]
    assert report.loss is not None and "GR00T's processor" in report.notes[0]
    assert "ingest: Loading batches of 4" in result.stderr


def test_a_raw_recording_needs_only_sources(tmp_path):
    path = write_robomimic(tmp_path / "lift.hdf5", [10, 10], cameras=("top", "side"))
    sources = {f"video.{view}": f"obs/{view}" for view in ("top", "side")} | {TEXT: "task"}
    for modality, key in ("state", "obs/joint_pos"), ("action", "actions"):
        for part, indices in ("place", [0, 1]), ("arm", [2, 3]):
            sources[f"{modality}.{part}"] = {"key": key, "indices": indices}
    file = saved(config_for({"path": path, "task": "lift", "sources": sources}), tmp_path)
    data = TrainingData(groot_config(), Options(str(file), overrides=(IN_PROCESS,)))
    data.require_servable()
    assert data.merged_statistics()["state"]["place"]["mean"] == pytest.approx([0.5, 4.5])
    assert [(d["frames"], d["tasks"]) for d in data.datasets] == [(2 * 7, ["lift"])]


def test_statistics_are_each_datasets_own_merged_by_groots_rule(robot):
    roots = with_modality(robot("one")), with_modality(robot("two", episodes=2, level=2.0))
    data = data_of(*roots)
    assert [d["frames"] for d in data.datasets] == [4 * 17, 2 * 17]
    assert [d["share"] for d in data.datasets] == [0.6, 0.4]  # 3 and 2 shards of 32.
    each = {"state": [], "action": [], "relative_action": []}
    for states, actions in map(stored, roots):
        steps = np.arange(17)[:, None] + np.arange(4)
        each["state"].append(states[..., 2:].reshape(-1, 2))
        each["action"].append(actions[..., 2:].reshape(-1, 2))
        moves = actions[:, steps] - states[:, :17, None]
        each["relative_action"].append(moves[..., 2:].reshape(-1, 4, 2))
    found = data.merged_statistics()
    assert list(found["relative_action"]) == ["arm"]
    for modality, (one, two) in each.items():
        mean = 0.6 * one.mean(0) + 0.4 * two.mean(0)
        expected = {
            "min": np.minimum(one.min(0), two.min(0)),
            "max": np.maximum(one.max(0), two.max(0)),
            "mean": mean,
            "std": np.sqrt(0.6 * (one**2).mean(0) + 0.4 * (two**2).mean(0) - mean**2),
            "q01": np.minimum(np.quantile(one, 0.01, 0), np.quantile(two, 0.01, 0)),
            "q99": np.maximum(np.quantile(one, 0.99, 0), np.quantile(two, 0.99, 0)),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(found[modality]["arm"][name], values, atol=1e-5)
    assert [d["share"] for d in data_of(*roots, alpha=0).datasets] == [0.5, 0.5]


@pytest.mark.parametrize("form", ["xyz+rot6d", "xyz+rotvec"])
def test_a_relative_pose_is_the_move_in_the_grippers_frame(form):
    def numbers(position, rotation):
        values = rotation.as_matrix()[:2].ravel() if form == "xyz+rot6d" else rotation.as_rotvec()
        return np.r_[position, values].reshape(1, 1, -1)

    start, turn = Rotation.from_rotvec([0.3, -1, 0.5]), Rotation.from_rotvec([0.2, 0.1, -0.4])
    batch = {
        "state.hand": numbers([1, 2, 3], start),
        "action.hand": numbers(start.apply([0.1, 0, 0.2]) + np.r_[1, 2, 3], start * turn),
    }
    found = RelativeActions({"hand": ["hand", form]})(batch)["action.hand"]
    np.testing.assert_allclose(found, numbers([0.1, 0, 0.2], turn), atol=1e-6)


def test_whole_windows_cut_groots_samples_but_not_its_statistics(robot):
    root = with_modality(robot("one"))
    data = data_of(root, overrides=["sample.whole_windows=true"])
    found, (states, actions) = data.merged_statistics(), stored(root)
    assert data.datasets[0]["frames"] == 4 * 15
    np.testing.assert_allclose(found["state"]["place"]["mean"], [1.5, 9.5])
    moves = (actions[:, 3:18] - states[:, 2:17])[..., 2:].mean((0, 1))
    np.testing.assert_allclose(found["relative_action"]["arm"]["mean"][1], moves, atol=1e-5)


def test_a_step_has_paired_cameras_clamped_history_and_paraphrased_text(robot, caplog):
    data = data_of(with_modality(robot("one"), cameras=("left", "right")))
    assert "paired by order" in caplog.text
    with ingest.loader(
        ingest.parse_config(data.config, ["loader.shuffle=false"]), format="numpy"
    ) as loader:
        batch = next(iter(loader))
    step_fields = StepFields(data.modalities, [False], [{"task 0": ["do it"]}])
    first, second = (
        step_fields({key: values[row] for key, values in batch.items()}) for row in (0, 1)
    )
    assert second["text"] == "do it" and second["states"]["place"].tolist() == [[0, 1]]
    assert second["actions"]["place"][:, 1].tolist() == [2, 3, 4, 5]
    assert second["images"]["top"][0].shape == (64, 96, 3)
    np.testing.assert_array_equal(second["images"]["top"][0], first["images"]["top"][1])
    assert not np.array_equal(second["images"]["top"][1], second["images"]["side"][1])


def test_unlike_units_are_refused_until_they_are_rescaled(robot):
    roots = with_modality(robot("one")), with_modality(robot("ticks", level=4000.0))
    with pytest.raises(ingest.ConfigError, match=r"state\.arm.*(?s:.*)rescale"):
        data_of(*roots).merged_statistics()
    shift = "{state.arm: {offset: -4000}, action.arm: {offset: -4000}}"
    found = data_of(*roots, overrides=[f"mixture.datasets.1.rescale={shift}"]).merged_statistics()
    assert max(found["action"]["arm"]["max"]) < 10


@pytest.mark.parametrize(
    ("sample", "refused"),
    [
        ("streams: {video.top: {size: [32, 32]}}", "cannot redo a camera's size"),
        ("streams: {video.top: {optional: true}}", "video.top.optional"),
        ("streams: {state.arm: {pad_to: 8}}", "state.arm.pad_to"),
        ("streams: {action.arm: {delta: state.arm}, state.arm: {}}", "action.arm.delta"),
        ("hook: 'builtins:dict'", "cannot redo sample.hook"),
    ],
)
def test_what_the_processor_could_not_repeat_is_refused(robot, tmp_path, sample, refused):
    root, file = with_modality(robot("one", episodes=1)), tmp_path / "mix.yaml"
    file.write_text(f"mixture: {{datasets: [{{path: {root}}}]}}\nsample: {{{sample}}}")
    options = Options(config=str(file))
    with pytest.raises(ingest.ConfigError, match=refused):
        TrainingData(groot_config(), options).require_servable()


def test_a_dataset_without_modality_json_joins_by_its_sources(robot, tmp_path):
    sources = {f"video.{view}": f"observation.images.{view}" for view in ("top", "side")}
    for modality, key in {"state": "observation.state", "action": "action"}.items():
        sources[f"{modality}.place"] = {"key": key, "indices": [0, 1]}
        sources[f"{modality}.arm"] = {"key": key, "indices": [2, 3]}
    plain = {"path": str(robot("plain", size=(32, 48))), "sources": sources | {TEXT: "task"}}
    plain["prompts"] = {"task 0": ["zero"], "task 1": ["one"]}
    datasets = [{"path": str(with_modality(robot("one")))}, plain]
    (file := tmp_path / "mix.yaml").write_text(json.dumps({"mixture": {"datasets": datasets}}))
    data = TrainingData(groot_config(), Options(config=str(file), overrides=(IN_PROCESS,)))
    assert data.merged_statistics()["state"]["place"]["max"] == [3, 19]
    samples = ingest.dataset(data.config)
    steps = [
        data.step_fields({k: np.asarray(v)[()] for k, v in samples[at].items()}) for at in (0, 68)
    ]
    found = [(step["text"], step["images"]["side"][0].shape) for step in steps]
    assert found == [("task 0", (64, 96, 3)), ("zero", (32, 48, 3))]
    ingest.save_config(data.to_record, file)
    again = TrainingData(groot_config(), Options(config=str(file)))
    assert again.config.sample == data.config.sample and again.step_fields == data.step_fields


def test_verify_names_the_settings_that_the_stock_loader_lacks(robot, tmp_path):
    roots = [with_modality(robot(name, version="v2.1")) for name in ("one", "two")]
    flags = "mixture.datasets.1.rescale={state.arm: {scale: 2}}", "sample.fps=15"
    dataset = SimpleNamespace(episode_loader=[None], set_processor=lambda _: None)
    opened = SimpleNamespace(datasets=[dataset]), None
    data = data_of(*roots, overrides=flags)
    factory = SimpleNamespace(config=groot_config(*roots))
    stock = StockData(lambda *_: opened, factory, None, data, tmp_path)
    reasons = [check.reason.partition("nothing like its ")[2] for check in stock.checks(None)]
    assert reasons == ["sample.fps.", "rescale and sample.fps."]
