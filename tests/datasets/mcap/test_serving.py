"""A live robot's messages give the observations that its bag gave in training."""

import numpy as np
import pytest

import ingest
from tests.datasets.mcap.support import SKIP, STATE, TOP, config_of
from tests.formats import mcap
from tests.support import in_order, marked_frames


def test_served_rows_equal_trained_rows(tmp_path):
    random, frames = np.random.default_rng(0), marked_frames(0, 50)
    shots = [stamp for n, stamp in enumerate(mcap.times(50, 25)) if not 20 <= n < 27]
    arm, hand = random.normal(size=(200, 2)), random.normal(size=(20, 1))
    joints = mcap.joints("/joint_states", arm, mcap.times(200, 100), mcap.JOINTS[:2], seed=0)
    joints += mcap.joints("/joint_states", hand, mcap.times(20, 10), mcap.JOINTS[2:])
    camera = mcap.camera(mcap.CAMERA, frames[: len(shots)], shots, "bgr8")
    bag = mcap.write_bag(tmp_path / "arm.mcap", camera, joints)
    streams = TOP | STATE | {"actions": {"source": mcap.STATE, "horizon": 2}}
    config = config_of(bag, streams, SKIP, pictures={mcap.CAMERA: {"rotate": 180}})
    trained, robots = in_order(config), ingest.OpenMixture(config).robots()
    bag.unlink()

    session = ingest.Preprocessor(config, robot=robots["arm.mcap"]).session()
    live, served = session.synchronizer(), {}
    assert live.max_age_s == {mcap.CAMERA: 0.1, mcap.STATE: 0.25}
    for at in random.permutation(len(joints)):
        fields = joints[at].fields
        live.add(mcap.STATE, fields["position"], joints[at].stamp, fields["name"])
    for frame, stamp in zip(frames, shots, strict=False):
        live.add(mcap.CAMERA, frame, stamp)
    frames[:] = 0
    for row in range(60):
        try:
            served[row] = session.inputs(live.row(mcap.START - (-row * 10**9 // 30)))
        except ingest.DataError as error:
            assert "'/camera/top' is 0." in str(error)
    assert list(served) == trained["frame_index"].tolist() != list(range(60))
    for name in ("top", "state"):
        np.testing.assert_array_equal([inputs[name] for inputs in served.values()], trained[name])


def test_what_a_synchronizer_refuses():
    live = ingest.Synchronizer({"q": 0.1, "text": None, "eye": 1}, {"q": ["a", "b"]}, ["eye"])
    for arguments, message in [
        (("x", 1, 0), "takes no 'x'"),
        (("q", [1, 2], 0.5), "whole nanoseconds"),
        (("q", [1, 2], 0, ["a"]), "one value for each name"),
        (("q", [1, 2], 0, ["a", "a"]), "each name once"),
        (("eye", [1], 0, ["a"]), "had no names"),
    ]:
        with pytest.raises(ingest.ConfigError, match=message):
            live.add(*arguments)
    live.add("text", "go", 0)
    live.add("q", [9, 1], 10**12, ["other", "a"])
    with pytest.raises(ingest.DataError, match="'a' of 'q' is stamped 1 s after time_ns"):
        live.row(999 * 10**9)
    with pytest.raises(ingest.DataError, match="'b' of 'q' has had no message"):
        live.row(10**12)
    live.add("q", [2], 10**12, ["b"])
    np.testing.assert_equal(live.row(10**12), {"q": [1, 2], "text": "go", "eye": None})
    with pytest.raises(ingest.ConfigError, match="goes back"):
        live.row(0)
    live.reset()
    with pytest.raises(ingest.DataError, match="no message"):
        live.row(0)
