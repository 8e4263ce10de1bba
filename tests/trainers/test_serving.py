"""Which settings a checkpoint can redo when it is served."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import ingest
from ingest.trainers.lerobot.robots import describe_streams
from ingest.trainers.options import Options, split_flags
from ingest.trainers.serving import centre_crops, refuse_unservable, require_stock_serving
from tests.support import TOP, config_for
from tests.trainers.support import CAMERAS


def test_the_users_code_is_refused_unless_they_serve_it(tmp_path, caplog):
    for override, name in [
        ("sample.hook=tests.plugins:scale_action", "sample.hook"),
        ("mixture.datasets.0.transform=tests.plugins:scale_action", "transform"),
    ]:
        config = ingest.parse_config(config_for(tmp_path), [override])
        with pytest.raises(ingest.ConfigError, match=rf"{name} when.*--ingest\.serve=none"):
            refuse_unservable(config, Options(), {})
    options, _ = split_flags(["--ingest.serve=none"])
    options.save({}, tmp_path / "state.json")
    refuse_unservable(config, Options().resumed(tmp_path / "state.json"), {})
    assert not caplog.text
    refuse_unservable(config, replace(Options(), state={"done": []}), {})
    assert "apply a dataset's transform yourself" in caplog.text


def test_only_random_transforms_and_crops_need_no_code(robot):
    config = config_for([robot("one", episodes=1, size=(16, 24)), robot("two", size=(16, 24))])

    def crops(*transforms):
        return centre_crops(
            ingest.parse_config(config, [f"sample.transforms=[{','.join(transforms)}]"])
        )

    jitter = "ingest.augment:ColorJitter"
    crop = "{call: ingest.augment:RandomCrop, args: {size: [9, 20]}}"
    assert crops() == crops(jitter) == {}
    assert crops(jitter, crop) == {camera: [9, 20] for camera in CAMERAS}
    assert crops(crop, "tests.plugins:darken") is None


@pytest.mark.parametrize(
    ("transform", "is_refused"),
    [
        ("ingest.augment:ColorJitter", False),
        ("tests.plugins:darken_at_random", False),
        ("tests.plugins:darken", True),
        ({"call": "ingest.augment:RandomCrop", "args": {"size": [8, 8]}}, True),
    ],
)
def test_a_transform_that_serving_would_lack_is_refused(marked, transform, is_refused):
    tree = config_for(marked, {TOP: {"offsets": [0]}}).model_dump(mode="json", exclude_unset=True)
    tree["sample"]["transforms"] = [transform]
    config = ingest.parse_config(tree)
    require_stock_serving(config, Options(serve="none"), {})
    with pytest.raises(ingest.ConfigError, match="transforms") if is_refused else nullcontext():
        require_stock_serving(config, Options(), {})


def test_turned_pictures_are_refused_where_serving_would_not_turn_them(marked):
    def config(**picture):
        return config_for({"path": marked, "pictures": {TOP: picture}}, {TOP: {}})

    require_stock_serving(config(channels="bgr"), Options(), {})
    for turned in config(rotate=180), config(flip="vertical", applied=True):
        require_stock_serving(turned, Options(serve="none"), {})
        with pytest.raises(ingest.ConfigError, match="rotate or flip"):
            require_stock_serving(turned, Options(), {})


@pytest.mark.parametrize("flip", [None, "vertical", "horizontal"])
def test_lerobots_checkpoints_turn_a_frame_as_training_did(marked, flip):
    stored = torch.as_tensor(ingest.dataset(config_for(marked))[5][TOP])
    for rotate in 0, 90, 180, 270:
        entry = {"path": marked, "pictures": {TOP: {"rotate": rotate, "flip": flip}}}
        config = config_for(entry, {TOP: {"size": [20, 30]}})
        served = describe_streams(config, 0, [TOP], {})[TOP].apply({TOP: stored})
        assert (served - torch.as_tensor(ingest.dataset(config)[5][TOP]).int()).abs().max() <= 1
