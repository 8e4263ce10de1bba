"""What ingest is compared with on raw formats: a plain `DataLoader`, and bare decoding.

Each plain dataset opens its files as the format's own project does, and reads only what a sample
needs. Bare decoding has the pictures in memory, uses ingest's decoders, and makes no batches.
"""

import io
import itertools
from functools import cached_property
from pathlib import Path

import av
import h5py
import numcodecs
import numpy as np
import simplejpeg
import torch
import zarr
from av.video.reformatter import VideoReformatter
from imagecodecs.numcodecs import Jpegxl
from mcap_ros2.reader import read_ros2_messages
from PIL import Image

from tests.bench.contenders import CORES, Contender, episode_numbers, letterbox
from tests.bench.format_workloads import DISTINCT, HORIZON
from tests.formats.rlds import read_examples, shard_files


def camera_keys(task):
    return [task.tree["sample"]["streams"][f"cam{at}"]["source"] for at in range(task.cameras)]


class Plain(torch.utils.data.Dataset):
    """Makes the samples that ingest does. A subclass has `__getitem__`."""

    def __init__(self, task, lengths):
        self.streams, self.cameras = task.tree["sample"]["streams"], camera_keys(task)
        self.lengths = lengths
        self.steps = [(e, row) for e, length in enumerate(lengths) for row in range(length)]

    def __len__(self):
        return len(self.steps)

    def sample(self, arrays, episode, row, stop):
        """Reads a row of `arrays`, whose episode ends before the row `stop`."""
        actions = arrays[self.streams["actions"]["source"]][row : min(row + HORIZON, stop)]
        steps = np.arange(HORIZON)
        sample = {
            "state": np.float32(arrays[self.streams["state"]["source"]][row]),
            "actions": np.float32(actions[steps.clip(max=len(actions) - 1)]),
            "actions_is_pad": steps >= len(actions),
            "episode_index": episode,
        }
        for at, key in enumerate(self.cameras):
            pixels = arrays[key][row]
            if pixels.ndim == 1:
                pixels = np.array(Image.open(io.BytesIO(pixels)))
            frame = torch.from_numpy(pixels.astype(np.uint8, copy=False)).permute(2, 0, 1)
            sample[f"cam{at}"] = resized(frame) if "size" in self.streams["cam0"] else frame
        return sample


def resized(frame):
    """Gives the frame the strides with which torch is fastest, as ingest does."""
    return letterbox(frame.permute(1, 2, 0)[None].permute(0, 3, 1, 2))[0]


class Aloha(Plain):
    def __init__(self, task):
        self.paths, lengths = sorted(Path(task.root).glob("*.hdf5")), []
        for path in self.paths:
            with h5py.File(path) as file:
                lengths.append(len(file["action"]))
        super().__init__(task, lengths)

    def __getitem__(self, index):
        episode, row = self.steps[index]
        with h5py.File(self.paths[episode]) as file:
            return self.sample(file, episode, row, self.lengths[episode])


class Robomimic(Plain):
    def __init__(self, task):
        self.path = task.root
        with h5py.File(self.path) as file:
            lengths = [len(file[f"data/demo_{n}/actions"]) for n in range(len(file["data"]))]
        super().__init__(task, lengths)

    @cached_property
    def file(self):
        return h5py.File(self.path)

    def __getitem__(self, index):
        episode, row = self.steps[index]
        return self.sample(self.file[f"data/demo_{episode}"], episode, row, self.lengths[episode])


class ReplayBuffer(Plain):
    def __init__(self, task):
        numcodecs.register_codec(Jpegxl)
        self.path = task.root
        self.ends = self._open()["meta/episode_ends"][:]
        super().__init__(task, np.diff(self.ends, prepend=0).tolist())

    def _open(self):
        is_zip = self.path.endswith(".zip")
        store = zarr.storage.ZipStore(self.path, mode="r") if is_zip else self.path
        return zarr.open_group(store, mode="r")

    @cached_property
    def arrays(self):
        """The cameras on disk, and the numbers in memory."""
        data, keys = self._open()["data"], [stream["source"] for stream in self.streams.values()]
        return {key: data[key] if key in self.cameras else data[key][:] for key in keys}

    def __getitem__(self, index):
        episode, _ = self.steps[index]
        return self.sample(self.arrays, episode, index, self.ends[episode])


class Bare(torch.utils.data.IterableDataset):
    """Decodes and resizes `tracks` straight through. Each lists JPEG files or H.264 packets."""

    def __init__(self, task, tracks):
        self.tracks, self.frames_per_batch = tracks, task.batch_size * task.cameras

    def __iter__(self):
        for count, pixels in enumerate(self._frames(), 1):
            frame = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            torch.nn.functional.interpolate(frame, (168, 224), mode="bilinear", antialias=True)
            if count % self.frames_per_batch == 0:
                yield torch.zeros(1)

    def _frames(self):
        decoder, converter = av.CodecContext.create("h264", "r"), VideoReformatter()
        decoder.thread_count = 1
        for data in itertools.chain.from_iterable(itertools.cycle(self.tracks)):
            if data.startswith(b"\xff\xd8"):
                yield simplejpeg.decode_jpeg(data)
                continue
            for raw in decoder.decode(av.Packet(data)):
                yield converter.reformat(raw, format="rgb24", threads=1).to_ndarray()


def _shuffled(dataset, task):
    # With replacement, so that no epoch ends inside the measurement.
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    loader = torch.utils.data.DataLoader(dataset, task.batch_size, False, sampler, None, CORES)
    return Contender(episode_numbers(loader))


def _bare(task, tracks):
    return Contender(iter(torch.utils.data.DataLoader(Bare(task, tracks), None, num_workers=CORES)))


def bare_bags(task):
    paths = [Path(task.root, f"episode_{n}.mcap") for n in range(DISTINCT)]
    pairs = itertools.product(paths, camera_keys(task))
    tracks = [[bytes(m.ros_msg.data) for m in read_ros2_messages(p, [key])] for p, key in pairs]
    return _bare(task, tracks)


def bare_shards(task):
    examples = [e for shard in shard_files(task.root)[:DISTINCT] for e in read_examples(shard)]
    return _bare(task, [e[f"steps/{key}"].tolist() for e in examples for key in camera_keys(task)])


PEERS = {
    "aloha": lambda task: _shuffled(Aloha(task), task),
    "robomimic": lambda task: _shuffled(Robomimic(task), task),
    "replay_buffer": lambda task: _shuffled(ReplayBuffer(task), task),
    "bare_bags": bare_bags,
    "bare_shards": bare_shards,
}
