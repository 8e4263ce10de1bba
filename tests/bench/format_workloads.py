"""Writes the real recording's frames in each raw format, for formats.py."""

import functools
import itertools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import av
import numpy as np
from PIL import Image

from tests.bench.workloads import WORK, footage
from tests.formats import hdf5, mcap, rlds, zarr
from tests.support import edit_json

STEPS, FPS, GOP, HORIZON = 60, 30, 30, 50
# A format with a file per episode has a few distinct files, and hard links to them.
DISTINCT, EPISODES, EPISODES_IN_ONE_FILE = 4, 64, 24
NAMES = "high", "left", "right"


@dataclass(frozen=True)
class Workload:
    title: str
    peer: str  # A loader of format_loaders.py.
    write: Callable | None  # It takes the path. None for a real dataset.
    name: str  # Of its file or folder.
    cameras: tuple[str, ...]
    state: str
    action: str
    is_resized: bool = True  # From 4:3 to 224×224.


@functools.cache
def _recorded(size):
    """Returns the recording's first frames, at a height and a width."""
    paths = sorted(footage().glob("videos/*/*/*.mp4"))
    decoded = itertools.chain.from_iterable(av.open(path).decode(video=0) for path in paths)
    images = (frame.to_image() for frame in itertools.islice(decoded, DISTINCT * STEPS))
    return np.stack([image.resize(size[::-1], Image.Resampling.BILINEAR) for image in images])


def frames(episode, length, camera=0, size=(480, 640)):
    return _recorded(size)[(episode + camera) % DISTINCT * STEPS :][:length]


def sized(height, width):
    return functools.partial(frames, size=(height, width))


def _link(root, name):
    for episode in range(DISTINCT, EPISODES):
        os.link(root / name.format(episode % DISTINCT), root / name.format(episode))


def _aloha(root, **options):
    hdf5.write_aloha(root, [STEPS] * DISTINCT, NAMES, frames=frames, **options)
    _link(root, "episode_{}.hdf5")


def _bags(root, form):
    def cameras(episode, length):
        return {f"/{name}": frames(episode, length, at) for at, name in enumerate(NAMES)}

    mcap.write_bags(root, [STEPS] * DISTINCT, FPS, form, cameras, GOP)
    _link(root, "episode_{}.mcap")


def _rlds(root):
    keys = [f"observation/{name}" for name in NAMES]
    episodes = (rlds.rlds_episode(n, STEPS, keys, frames(n, STEPS)) for n in range(DISTINCT))
    rlds.write_rlds(root, episodes, 1, "", "{SPLIT}.tfrecord-{SHARD_INDEX}")
    _link(root, "train.tfrecord-{:05}")
    lengths = {"shardLengths": [1] * EPISODES}
    edit_json(root / "dataset_info.json", lambda info: info["splits"][0].update(lengths))


def _in_one_file(writer, cameras, size, **options):
    lengths = [STEPS] * EPISODES_IN_ONE_FILE
    return lambda path: writer(path, lengths, cameras, frames=sized(*size), **options)


_ALOHA = tuple(f"observations/images/{name}" for name in NAMES), "observations/qpos", "action"
_BAGS = tuple(f"/{name}" for name in NAMES), mcap.STATE, mcap.ACTION
WORKLOADS = {
    "aloha_raw": Workload("ALOHA, 3 raw cameras", "aloha", _aloha, "aloha_raw", *_ALOHA),
    "aloha_jpeg": Workload(
        "ALOHA, 3 JPEG cameras",
        "aloha",
        functools.partial(_aloha, jpeg="padded", quality=50),
        "aloha_jpeg",
        *_ALOHA,
    ),
    "robomimic": Workload(
        "robomimic, gzip, 2 cameras of 84×84",
        "robomimic",
        _in_one_file(hdf5.write_robomimic, NAMES[:2], (84, 84), compression="gzip"),
        "robomimic.hdf5",
        tuple(f"obs/{name}" for name in NAMES[:2]),
        "obs/joint_pos",
        "actions",
        is_resized=False,
    ),
    "zarr": Workload(
        "Zarr, Blosc, 1 camera of 320×240",
        "replay_buffer",
        _in_one_file(zarr.write_diffusion_policy, ["img"], (240, 320), chunk=8),
        "blosc.zarr",
        ("img",),
        "state",
        "action",
    ),
    "pusht": Workload(
        "The real PushT, 4 episodes",
        "replay_buffer",
        None,
        "pusht.zarr",
        ("img",),
        "state",
        "action",
        is_resized=False,
    ),
    "umi": Workload(
        "UMI, JPEG XL in a zip, 1 camera of 224×224",
        "replay_buffer",
        _in_one_file(zarr.write_umi, ["camera0_rgb"], (224, 224)),
        "umi.zarr.zip",
        ("camera0_rgb",),
        "robot0_eef_pos",
        "robot0_eef_rot_axis_angle",
        is_resized=False,
    ),
    "mcap_jpeg": Workload(
        "MCAP, 3 JPEG cameras",
        "bare_bags",
        functools.partial(_bags, form="jpeg"),
        "mcap_jpeg",
        *_BAGS,
    ),
    "mcap_h264": Workload(
        f"MCAP, 3 H.264 cameras, GOP {GOP}",
        "bare_bags",
        functools.partial(_bags, form="h264"),
        "mcap_h264",
        *_BAGS,
    ),
    "rlds": Workload(
        "RLDS, 3 JPEG cameras",
        "bare_shards",
        _rlds,
        "rlds",
        tuple(f"observation/{name}" for name in NAMES),
        "observation/state",
        "action",
    ),
}


def build(name):
    """Writes a workload, unless that has been done, and returns its path."""
    workload, folder = WORKLOADS[name], WORK / "formats" / name
    if workload.write is None:
        return footage().parent / "raw" / workload.name
    if not folder.exists():
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        partial.mkdir(parents=True)
        workload.write(partial / workload.name)
        partial.rename(folder)
    return folder / workload.name


def task(name, overrides, cameras=None):
    """Returns a `contenders.Task` as JSON data. With `cameras`, it has so many, all at 224×224."""
    workload, root = WORKLOADS[name], str(build(name))
    size = {"size": [224, 224]} if cameras or workload.is_resized else {}
    sources = itertools.islice(itertools.cycle(workload.cameras), cameras or len(workload.cameras))
    streams = {f"cam{at}": {"source": source, **size} for at, source in enumerate(sources)}
    streams["state"] = {"source": workload.state}
    streams["actions"] = {"source": workload.action, "horizon": HORIZON}
    tree = {
        "mixture": {"datasets": [{"path": root, "fps": FPS}]},
        "sample": {"streams": streams},
        "loader": {"batch_size": 32},
    }
    given = {"root": root, "cameras": len(streams) - 2, "offsets": [], "batch_size": 32}
    return given | {"tree": tree, "overrides": overrides}
