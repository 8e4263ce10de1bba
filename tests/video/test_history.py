"""A frame's pixels never depend on what its decoder did before."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchcodec.decoders import VideoDecoder

import ingest
from ingest.catalog import open_catalog
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.report import Report
from tests.support import TOP, config_for, ffmpeg, video_file

pytestmark = pytest.mark.slow

LENGTH, HEIGHT, WIDTH = 12, 64, 80  # Unless 32 divides the width, FFmpeg's filters convert colour.
FULL_RANGE = ["-color_range", "pc", "-colorspace", "bt709"]
BT601 = ["-color_range", "tv", "-colorspace", "smpte170m"]
X265 = "log-level=none:pools=none:frame-threads=1:repeat-headers=1:open-gop=0"
OPEN_GOP = ["-x264-params", "open-gop=1:bframes=2:b-adapt=0:scenecut=0"]
# The codec's options, then those of two unlike encodings.
CODECS = {
    "h264": (["libx264", "-g", "2"], ["-crf", "30"], ["-crf", "18"]),
    "h264 colours": (["libx264", "-g", "4"], [], ["-preset", "ultrafast", *FULL_RANGE]),
    "h264 matrix": (["libx264", "-g", "4"], [], ["-colorspace", "bt709"]),
    "h264 open gop": (["libx264", "-g", "4", *OPEN_GOP], ["-crf", "30"], ["-crf", "18"]),
    "hevc": (["libx265", "-g", "4", "-x265-params", X265], [], ["-preset", "ultrafast"]),
    "hevc colours": (["libx265", "-g", "4", "-x265-params", X265], [], FULL_RANGE),
    "av1": (["libaom-av1", "-g", "4", "-cpu-used", "8"], BT601, ["-enable-cdef", "0", *FULL_RANGE]),
}
# Each video file's parts. LeRobot's merge joins some files, and copies others whole.
FILES = ["ab", "a", "ba", "b"]


@dataclass(repr=False)
class Joined:
    catalog: object  # Has a dataset for each of FILES.
    alone: dict  # Each part's frames, decoded from its own file.


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """Datasets of one and of two episodes, whose videos are to be replaced."""
    roots = {count: tmp_path_factory.mktemp("blank") / "d" for count in (1, 2)}
    for count, root in roots.items():
        ingest.write_dataset(root, [{TOP: np.zeros((LENGTH, HEIGHT, WIDTH, 3), "u1")}] * count, 30)
    return roots


@pytest.fixture(scope="module", params=CODECS)
def joined(request, blank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    common, *unlike = CODECS[request.param]
    source = ["-f", "lavfi", "-i", f"testsrc2=s={WIDTH}x{HEIGHT}:r=30"]
    outputs = [
        ["-frames:v", LENGTH, "-c:v", *common, *options, folder / f"{part}.mp4"]
        for part, options in zip("ab", unlike, strict=True)
    ]
    ffmpeg(*source, *outputs[0], *outputs[1])
    roots, inputs, copies = [], [], []
    for number, parts in enumerate(FILES):
        roots.append(root := shutil.copytree(blank[len(parts)], folder / f"dataset-{number}"))
        (listed := folder / f"{parts}.txt").write_text("".join(f"file {p}.mp4\n" for p in parts))
        inputs += ["-f", "concat", "-i", listed] if parts[1:] else ["-i", folder / f"{parts}.mp4"]
        copies += ["-map", number, "-c", "copy", video_file(root)]
    ffmpeg(*inputs, *copies)
    alone = {part: VideoDecoder(folder / f"{part}.mp4")[:].numpy() for part in "ab"}
    return Joined(open_catalog(config_for(roots, {TOP: {}})), alone)


EPISODES = [(number, row) for number, parts in enumerate(FILES) for row in range(len(parts))]
CLIPS = st.tuples(
    st.sampled_from(EPISODES), st.sets(st.integers(0, LENGTH - 1), min_size=1, max_size=3)
)


@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(clips=st.lists(CLIPS, min_size=2, max_size=10))
def test_any_order_of_clips_gives_the_pixels_of_a_fresh_decoder(joined, each_decoder, clips):
    maker = BlockMaker(joined.catalog, build_transforms(joined.catalog))
    for (dataset, row), frames in clips:
        frames = np.array(sorted(frames))
        found = maker.make(Samples.of_episode(dataset, row, frames), Report())[TOP]
        np.testing.assert_array_equal(found, joined.alone[FILES[dataset][row]][frames])
