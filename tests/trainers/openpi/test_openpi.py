"""The openpi launcher, on a stand-in for openpi, which is not on PyPI."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import ingest
from ingest.trainers.batches import unpack
from ingest.trainers.openpi import statistics as openpi_statistics
from ingest.trainers.openpi.data import TrainingData
from ingest.trainers.openpi.serving import is_served_alike, require_servable
from ingest.trainers.openpi.verify import verify_data
from ingest.trainers.options import Options
from tests.formats.hdf5 import write_aloha
from tests.servers import torchrun
from tests.support import config_for, edit_json, saved
from tests.trainers.openpi import stand_in as openpi
from tests.trainers.openpi.stand_in import SIDE, STATE, TOP, Group, RepackTransform
from tests.trainers.support import shown

HERE = "tests.trainers.openpi.test_openpi"
PADDED = {STATE: {"pad_to": 4}, "action": {"pad_to": 4}, SIDE: {"optional": True}, TOP: {}}


def write(root, action, cameras=(TOP, SIDE), **others):
    """Each dimension of the action is its value ± 1, and the state is 1 less."""
    actions = np.float32(action) + np.resize(np.float32([[-1], [1]]), (10, 1))
    frames = dict.fromkeys(cameras, np.full((10, 32, 48, 3), 99, np.uint8))
    episode = frames | {STATE: actions - 1, "action": actions} | others
    ingest.write_dataset(root, [episode] * 2, 30, version="v2.1")
    return root


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    return write(folder / "narrow", [2, 3], [TOP]), write(folder / "wide", [2, 3, 9], prompt="go")


@pytest.fixture
def opened(robots, tmp_path, monkeypatch):
    """Opens the wide robot with flags, or with `streams` both robots."""
    for name, module in openpi.modules().items():
        monkeypatch.setitem(sys.modules, name, module)

    def open_data(*flags, streams=None, serve=None, **data):
        path = streams and str(saved(config_for(list(robots), streams), tmp_path))
        options = Options(path, overrides=("loader.decode_workers=0", *flags), serve=serve)
        return TrainingData(openpi.config(tmp_path, **{"repo_id": robots[1]} | data), options, 40)

    return open_data


def means(data, **arguments):
    openpi_statistics.set_statistics(data, **arguments)
    return data.data_config.norm_stats["state"].mean.tolist()


def by_dataset(data):
    """Returns the first sample of each dataset, as the model gets it."""
    openpi_statistics.set_statistics(data)
    samples, ours = ingest.dataset(data.config), {"episode_row": 0, "position": 0}
    return [unpack(data.make_mapper()(samples[at] | ours)) for at in range(0, len(samples), 20)]


def test_hdf5_is_mixed_with_a_lerobot_dataset(opened, robots, tmp_path):
    keys = {TOP: "observations/images/top", STATE: "observations/qpos", "action": "action"}
    sources = {k: v if k == TOP else {"key": v, "indices": [0, 1]} for k, v in keys.items()}
    recorded = {"path": write_aloha(tmp_path / "aloha", [10, 10]), "fps": 30, "sources": sources}
    streams = {TOP: {"size": [224, 224]}, SIDE: {"optional": True, "size": [224, 224]}}
    streams |= {key: {"pad_to": 4, "allow_unlike_units": True} for key in (STATE, "action")}
    path = str(saved(config_for([recorded, robots[1]], streams), tmp_path))
    options = Options(path, overrides=("loader.decode_workers=0",))
    data = TrainingData(openpi.config(tmp_path), options, 40)
    require_servable(data)
    assert [sample["image_mask"]["side"] for sample in by_dataset(data)] == [False, True]
    assert means(data) == pytest.approx([0.75, 3.25, 8])


def test_a_narrow_robot_without_a_camera_trains_as_it_is_served(opened):
    data = opened(streams=PADDED)
    narrow, wide = by_dataset(data)
    assert means(data) == pytest.approx([1, 2, 8])
    assert (narrow["image_mask"]["side"], wide["image_mask"]["side"]) == (False, True)
    # Padding comes after the normalising, as when the robot is served.
    assert narrow["state"].tolist() == pytest.approx([-1, -1, 0, 0, 0, 0])
    assert wide["state"].tolist() == pytest.approx([-1, -1, -1, 0, 0, 0])
    assert not narrow["actions"][:, 2:].any()


def needs_both_cameras(item):
    return item | {"side": item["images"]["side"]}


def needs_four_joints(item):
    """Moves the dimensions, and takes a delta in place."""
    item["actions"][:, 0] -= item["state"][0]
    return item | {"state": item["state"][[3, 2, 1, 0]]}


def test_padding_and_cameras_that_serving_would_lack_are_refused(opened):
    for first, message in (
        (needs_both_cameras, f"'narrow' has no {SIDE}.*image_mask"),
        (needs_four_joints, "without pad_to, which serving does not repeat"),
    ):
        with pytest.raises(ingest.ConfigError, match=message):
            means(opened(streams=PADDED, data_transforms=Group([first, openpi.robot_inputs])))
    with pytest.raises(ingest.ConfigError, match="do not pad the"):
        by_dataset(opened(streams=PADDED, model_transforms=Group()))


def test_padding_that_the_user_serves_is_neither_counted_nor_learned(opened):
    steps = Group([needs_four_joints, openpi.robot_inputs])
    data = opened(streams=PADDED, serve="none", data_transforms=steps)
    narrow, wide = by_dataset(data)
    assert means(data) == pytest.approx([0, 8, 2, 1])
    assert narrow["actions"][:, 2].tolist() == [0, 0]
    assert np.ptp(wide["actions"][:, 2]) == 2


def doubled(sample, rng=None):
    return sample | {STATE: sample[STATE] * 2}


def unchanged(sample):
    return sample


@pytest.mark.slow
def test_stored_statistics_are_kept_only_while_they_fit(opened, tmp_path):
    assert means(opened("mixture.where=frame_index % 2 = 0")) == pytest.approx([0, 1, 7])
    assert not (tmp_path / "assets").exists()  # Other runs would take them for the dataset's.
    assert means(opened()) == pytest.approx([1, 2, 8])
    edit_json(tmp_path / "assets/arm/norm_stats.json", lambda s: s["state"].update(mean=[5] * 3))
    for flag in (f"sample.hook={HERE}:unchanged", "sample.transforms=[ingest.augment:ColorJitter]"):
        assert means(opened(flag)) == [5, 5, 5]
    for flag in (
        f"sample.hook={HERE}:doubled",
        f"sample.transforms=[{HERE}:doubled]",
        f"mixture.datasets.0.transform={HERE}:doubled",
        f"mixture.datasets.0.rescale={{{STATE}: {{scale: 2}}}}",
    ):
        assert means(opened(flag)) == pytest.approx([2, 4, 16])
        with pytest.raises(ingest.ConfigError, match="serve=none"):
            require_servable(opened(flag))
        require_servable(opened(flag, serve="none"))
        with pytest.raises(ingest.ConfigError, match="Other runs would use the file"):
            openpi_statistics.write_assets(opened(flag), 100)
    assert means(opened(f"sample.streams.{STATE}.source=action")) == pytest.approx([2, 3, 9])
    padded = opened(f"sample.streams.{STATE}.pad_to=4", serve="none")
    assert means(padded) == pytest.approx([1, 2, 8, 0])
    assert means(opened()) == [5, 5, 5]
    # A checkpoint of the stock loader has them in the same place.
    shutil.move(tmp_path / "assets", (checkpoint := tmp_path / "7") / "assets")
    assert means(opened(streams=PADDED), checkpoint=checkpoint) == [5, 5, 5]


def test_a_nan_from_the_transforms_and_unlike_units_are_refused(opened):
    broken = Group([lambda item: item | {"state": item["state"] / 0}])
    with pytest.raises(ingest.DataError, match="'state' is NaN or infinite in episode 0, frame"):
        means(opened(data_transforms=broken))
    with pytest.raises(ingest.ConfigError, match="unlike units"):
        means(opened("mixture.datasets.0.rescale={action: {scale: 650}}", streams=PADDED))


@pytest.mark.parametrize(
    ("size", "fit", "is_alike"),
    [
        ((224, 224), "pad_center", True),
        ((240, 320), "stretch", True),
        ((960, 1280), "crop", True),
        ((224, 224), "stretch", False),
        ((224, 224), "crop", False),
        ((224, 224), "pad_top_left", False),
        ((360, 640), "pad_center", False),
        ((120, 160), "pad_center", False),
    ],
)
def test_which_resizes_of_a_vga_camera_serving_repeats(size, fit, is_alike):
    assert is_served_alike((480, 640), size, fit, (224, 224)) == is_alike


def test_a_picture_or_an_asset_id_that_serving_would_lack_is_refused(opened):
    sized = f"sample.streams.{TOP}.size=[32,32]"
    require_servable(opened(sized, "sample.transforms=[ingest.augment:ColorJitter]"))
    crop = "sample.transforms=[{call: 'ingest.augment:RandomCrop', args: {size: [16, 16]}}]"
    for data, message in (
        (opened(sized, f"sample.streams.{TOP}.fit=crop"), r"frames of \[32, 48\]"),
        (opened(crop), "sample.transforms that crop"),
        (opened(asset_id=None), "--data.assets.asset-id"),
    ):
        with pytest.raises(ingest.ConfigError, match=message):
            require_servable(data)


def test_what_the_stock_loader_reads_is_read(opened, robots, tmp_path):
    root = shutil.copytree(robots[1], tmp_path / "declared-wrongly")
    edit_json(
        root / "meta/info.json", lambda i: i["features"][TOP].update(shape=[9, 9, 3], info={})
    )
    repack = Group([RepackTransform(openpi.REPACK | {"prompt": "prompt"})])
    data = opened(repo_id=root, repack_transforms=repack)
    require_servable(data)
    sample = ingest.dataset(data.config)[0]
    assert (sample[TOP].shape, sample["prompt"]) == ((3, 32, 48), "go")


def test_only_what_is_known_to_reach_the_model_is_checked(opened):
    def unchecked(*steps):
        streams = opened(repack_transforms=Group(steps)).config.sample.streams
        return {key for key, stream in streams.items() if stream.allow_nonfinite}

    assert unchecked(RepackTransform({"state": "timestamp", "actions": "action"})) == set()
    assert "timestamp" in unchecked() and not {STATE, "action"} & unchecked()


def test_verify_compares_each_dataset_with_our_extensions_off(opened, capsys):
    data = opened(f"sample.hook={HERE}:doubled", "mixture.datasets.1.drop_last=2", streams=PADDED)
    openpi_statistics.set_statistics(data)
    data.options = replace(data.options, verify=1)
    with pytest.raises(SystemExit) as ended:
        verify_data(sys.modules["openpi.training.data_loader"], data)
    text = capsys.readouterr().out
    assert ended.value.code == 0, text
    assert "NOT compared: hook." in text and "Cameras compared: image/side, image/top." in text
    for name in ("narrow", "wide"):
        assert f"40 samples of {name}" in text and f"{name}'s actions in 10 frames" in text


SCRIPT = """
import json, os, ray
import ingest
import torch.distributed as dist
from openpi.shared import normalize
from openpi.training import data_loader
from ingest.trainers.openpi.data import TrainingData
from tests.trainers.openpi.stand_in import config

dist.init_process_group("gloo")
measure, found = TrainingData.measure, {"measured": 0, "batches": []}
def counted(*arguments):
    found["measured"] += 1
    return measure(*arguments)
TrainingData.measure = counted

for resume in (False, True):
    cfg = config(".", resume)
    loader = data_loader.create_data_loader(cfg, framework="pytorch", shuffle=True)
    if dist.get_rank() == 0 and not resume:
        other = data_loader.create_data_loader(cfg, framework="pytorch", num_batches=2)
        found["unshuffled"] = [batch["image_mask"]["side"].tolist() for batch, _ in other]
    found["batches"].append([])
    for step, (batch, actions) in zip(range(2 * resume + 1, 4), loader):
        found["batches"][-1].append(batch["state"].tolist() + actions.tolist())
        if step == 2 and dist.get_rank() == 0:
            normalize.save("run/2/assets/arm", loader.data_config().norm_stats)
        dist.barrier()
loader.data.config = ingest.parse_config(loader.data.config, ["loader.decode_workers=1"])
next(iter(data_loader.create_data_loader(cfg, framework="pytorch")))
found["has_ray"] = ray.is_initialized()
found["serve"] = [loader.data.options.serve]
if dist.get_rank() == 0:
    os.rename("run/2/assets/arm/ingest_mixture.yaml", "record.yaml")  # As in a run of 0.1.
dist.barrier()
loader = data_loader.create_data_loader(cfg, framework="pytorch", shuffle=True)
found["serve"].append(loader.data.options.serve)
open(f"{dist.get_rank()}.json", "w").write(json.dumps(found))
"""


def test_two_ranks_compute_statistics_once_and_resume(robots, run_inside, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    config = saved(config_for(list(robots), PADDED, decode_workers=0), tmp_path)
    launcher = "-m", "tests.trainers.openpi.stand_in", "train.py", f"--ingest.config={config}"
    result = run_inside("openpi", *torchrun(), *launcher)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [rank["measured"] for rank in ranks] == [1, 0]
    for rank in ranks:
        first, resumed = rank["batches"]
        assert resumed == first[2:] != first[:1]
        assert rank["serve"] == [None, "none"]
        assert not rank["has_ray"]
    for step in range(3):  # The last was trained twice. The state alternates with the frame.
        report, places = shown(tmp_path / "run", step)
        states = [state for rank in ranks for state in rank["batches"][0][step][:4]]
        assert [(name == "wide", frame % 2 == 1) for name, _, frame in places] == [
            (state[2] != 0, state[0] > 0) for state in states
        ]
    assert "openpi's transforms" in report.notes[0]
    assert len(ranks[0]["unshuffled"]) == 2
    recorded = ingest.load_config(tmp_path / "record.yaml")
    assert recorded.mixture.names() == ["narrow", "wide"]
    assert "ingest: Loading batches of 4 on each of 2 ranks" in result.stderr
