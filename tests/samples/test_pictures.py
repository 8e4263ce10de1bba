"""A dataset's `pictures`: the channel order, rotation and flip of its cameras."""

import numpy as np
import pytest
from PIL import Image

import ingest
from ingest.catalog import open_catalog
from ingest.samples.serving.robot import describe_robots
from tests.support import TOP, config_for, in_order, with_images, write_marked

DEPTH, LENGTH = "observation.images.depth", 4
CLOCKWISE = {90: Image.ROTATE_270, 180: Image.ROTATE_180, 270: Image.ROTATE_90}
FLIPS = {"vertical": Image.FLIP_TOP_BOTTOM, "horizontal": Image.FLIP_LEFT_RIGHT}
SETTINGS = [
    {"channels": "bgr"},
    {"rotate": 90},
    {"rotate": 180, "channels": "bgr"},
    {"rotate": 270, "flip": "vertical"},
    {"rotate": 90, "flip": "horizontal", "channels": "bgr"},
    {"flip": "vertical"},
]


def by_pillow(frames, channels="rgb", rotate=0, flip=None):
    """Corrects [N, C, H, W], a channel at a time."""

    def moved(plane):
        image = Image.fromarray(plane)
        for step in (CLOCKWISE.get(rotate), FLIPS.get(flip)):
            image = image if step is None else image.transpose(step)
        return np.asarray(image)

    found = np.array([[moved(plane) for plane in frame] for frame in frames])
    return found[:, ::-1] if channels == "bgr" else found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    random = np.random.default_rng(0)
    episode = {
        TOP: random.integers(0, 256, (LENGTH, 32, 48, 3), np.uint8),
        "action": random.random((LENGTH, 2), np.float32),
        "task": "turn",
    }
    ingest.write_dataset(path := tmp_path_factory.mktemp("pictures") / "d", [episode], fps=10)
    depth = random.integers(100, 4000, (LENGTH, 16, 24), np.uint16)
    with_images(path, DEPTH, depth, "PNG", shape=[16, 24, 1])
    return path


STREAMS = {"top": {"source": TOP}, "small": {"source": TOP, "size": [20, 14]}}
STREAMS |= {"depth": {"source": DEPTH}, "actions": {"source": "action"}}


def corrected(root, settings, **more):
    turn = {key: value for key, value in settings.items() if key != "channels"}
    return config_for({"path": root, "pictures": {TOP: settings, DEPTH: turn}, **more}, STREAMS)


def test_pictures_are_corrected_before_the_resize_and_cached_apart(root):
    stored = in_order(config_for(root, STREAMS))
    for settings in [*SETTINGS, *SETTINGS]:  # The second round finds all frames in the cache.
        found = in_order(corrected(root, settings), reuses_cache=True)
        expected = by_pillow(stored["top"], **settings)
        np.testing.assert_array_equal(found["top"], expected)
        np.testing.assert_array_equal(found["small"], ingest.resize(expected, (20, 14)))
        turned = by_pillow(stored["depth"], **settings | {"channels": "rgb"})
        np.testing.assert_array_equal(found["depth"], turned)


@pytest.mark.parametrize("settings", SETTINGS)
def test_serving_repeats_the_rotation_and_flip_but_not_the_channels(root, settings):
    stored, config = in_order(config_for(root, STREAMS)), corrected(root, settings)
    trained = ingest.dataset(config)[1]
    seen = stored["top"][1, ::-1] if "channels" in settings else stored["top"][1]
    seen, depth = seen.transpose(1, 2, 0), stored["depth"][1]
    served = ingest.Preprocessor(config, predicted=["actions"])
    by_stream = served.observation({"top": seen, "small": seen, "depth": depth})
    (robot,) = describe_robots(open_catalog(config)).values()
    session = ingest.Preprocessor(config, predicted=["actions"], robot=robot).session()
    assert session.observation_shapes == {TOP: (32, 48, 3), DEPTH: (16, 24, 1)}
    for inputs in (by_stream, session.inputs({TOP: seen, DEPTH: depth})):
        for name in ("top", "small", "depth"):
            np.testing.assert_array_equal(inputs[name], trained[name])


def test_frames_that_are_stored_turned_are_turned_only_when_serving(root):
    stored = in_order(config_for(root, STREAMS))
    config = corrected(root, {"rotate": 90, "applied": True})
    np.testing.assert_array_equal(in_order(config)["top"], stored["top"])
    seen = {name: by_pillow(stored[name], rotate=270)[0] for name in ("top", "depth")}
    inputs = ingest.Preprocessor(config, predicted=["actions", "small"]).observation(seen)
    for name in seen:
        np.testing.assert_array_equal(inputs[name], stored[name][0])


def test_serving_finds_the_camera_behind_a_rename_or_an_alias(tmp_path):
    root = write_marked(tmp_path / "d", [3])
    (root / "meta/modality.json").write_text(f'{{"video": {{"ego": {{"original_key": "{TOP}"}}}}}}')
    seen = in_order(config_for(root, {TOP: {}}))[TOP][:1]
    for source, more in (("video.ego", {}), ("eye", {"rename": {TOP: "eye"}})):
        entry = {"path": root, "pictures": {TOP: {"rotate": 180}}, **more}
        config = config_for(entry, {"top": {"source": source}})
        served = ingest.Preprocessor(config).observation({"top": seen[0]})
        np.testing.assert_array_equal(served["top"], by_pillow(seen, rotate=180)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pictures": {"top": {"rotate": 90}}}, "'top', which is not a stored camera"),
        ({"pictures": {TOP: {"rotate": 45}}}, "0, 90, 180 or 270"),
        ({"pictures": {DEPTH: {"channels": "bgr"}}}, "has only one"),
        ({"fps": 30}, "fps is 30, but meta/info.json states 10"),
        ({"format": "HDF5"}, "Did you mean 'hdf5'"),
    ],
)
def test_settings_that_cannot_apply_are_refused(root, settings, message):
    with pytest.raises(ingest.ConfigError, match=message):
        ingest.describe(config_for({"path": root, **settings}))
