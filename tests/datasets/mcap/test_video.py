"""No frame of an H.264 topic is used after one that it may refer to has been lost."""

import numpy as np
import pytest

from ingest.datasets.mcap.video import decodable
from ingest.video import h264
from tests.datasets.mcap.support import SKIP, STATE, TOP, counting_joints, read
from tests.formats import mcap
from tests.support import marked_frames, read_marks

COUNT = 100
STAMPS = np.array(mcap.times(COUNT, 30))


@pytest.mark.parametrize("gop", [12, 33])
@pytest.mark.parametrize("bframes", [0, 1, 3, 7])
def test_any_run_of_lost_packets(gop, bframes):
    packets = mcap.h264_packets(marked_frames(0, COUNT), gop, f"bframes={bframes}:b-adapt=0")
    reader, shown = h264.HeaderReader(), np.array([number for _, number in packets])
    headers = np.array([[*reader.read(data), 0] for data, _ in packets])

    def used(left, stamps=STAMPS):
        found = decodable(headers[left], [reader.parameter_sets], left, stamps[shown[left]])
        return left[found.messages].tolist()

    jitter = np.random.default_rng(gop).integers(-5 * 10**6, 5 * 10**6, COUNT)
    assert used(np.arange(COUNT), STAMPS + jitter) == list(range(COUNT))
    for start in range(1, 45):
        for stop in range(start + 1, start + 40):
            next_keyframe = -(-stop // gop) * gop
            spoiled = headers[max(start, next_keyframe - gop) : stop, 1].any()
            found = set(used(np.r_[:start, stop:COUNT]))
            # A missing B-frame can look like a lost keyframe, which costs its P-frame too.
            assert found >= {*range(start - bframes), *range(next_keyframe, COUNT)}, (start, stop)
            assert not (spoiled and found & set(range(stop, next_keyframe))), (start, stop)


def test_rows_after_a_whole_lost_gop_with_b_frames_show_their_own_frames(tmp_path):
    packets = mcap.h264_packets(marked_frames(0, COUNT), 12, "bframes=3:b-adapt=0")
    stamps = STAMPS.tolist()
    topic = [
        mcap.Message(mcap.CAMERA, "video", {"format": "h264", "data": data}, stamps[n], log + 10**8)
        for (data, n), log in zip(packets, stamps, strict=True)
    ]
    bag = mcap.write_bag(tmp_path / "a.mcap", topic[:13] + topic[25:], counting_joints(stamps))
    found = read(bag, TOP | STATE, SKIP, max_age_s=0.02)
    rows = [*range(13), *range(36, COUNT)]
    assert read_marks(found["top"])[:, 0].tolist() == found["state"][:, 0].tolist() == rows
