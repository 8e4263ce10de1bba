"""The rows of the benchmark: which loader runs on which workload, and what it needs first."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import ingest
from tests.bench import processes, workloads
from tests.hub import REPOSITORY, Hub
from tests.servers import Proxy, S3Server

CAMERAS = "av1", "three_of_seven", "h264_gop250", "av1_windows"
CLIPS = "clips_16", "clips_33"
FRAMES = *CAMERAS, "no_cameras"
ALL = *FRAMES, *CLIPS
DELAY_S = 0.05
ROOM_FOR_ALL = "loader.frame_cache_gb=20"


@dataclass(frozen=True)
class Entry:
    label: str
    loader: str  # A function of contenders.py.
    workloads: tuple[str, ...]

    @property
    def is_peer(self):
        return self.loader not in ("ours", "bare")


ENTRIES = {
    "ours": Entry("ingest, cache off", "ours", (*ALL, "av1_pass")),
    "lerobot_streaming": Entry("StreamingLeRobotDataset", "lerobot_streaming", ALL),
    "cached": Entry("ingest, cached", "ours", (*CAMERAS, *CLIPS)),
    "lance": Entry("LeRobot's Lance reader", "lance", ALL),
    "filling": Entry("ingest, filling the cache", "ours", ("av1_pass",)),
    "half": Entry("ingest, half cached", "ours", ("av1",)),
    "cold": Entry("ingest, cached, page cache cold", "ours", ("av1",)),
    "prepared": Entry("ingest, prepared, cache off", "ours", ("av1",)),
    "s3": Entry("ingest from S3, first pass", "ours", ("av1_pass",)),
    "s3_again": Entry("ingest from S3, a later run", "ours", ("av1_pass",)),
    "s3_no_room": Entry("ingest from S3, no room for copies", "ours", ("av1",)),
    "hub": Entry("ingest from the Hub, first pass", "ours", ("av1_pass",)),
    "lance_s3": Entry("LeRobot's Lance reader from S3", "lance", ("av1",)),
    "lerobot": Entry("LeRobotDataset", "lerobot", ALL),
    "ray_lerobot": Entry("ray.data.read_lerobot", "ray_lerobot", FRAMES),
    "bare": Entry("bare decode and resize", "bare", ("av1", "h264_gop250")),
}

# After the first round only these run: the base of the ratios, and the close comparisons.
EVERY_ROUND = "ours", "lerobot_streaming", "cached", "lance", "filling", "half", "s3"


class Resources(ExitStack):
    """The servers and the folders that the entries use."""

    def __init__(self, peers, episodes):
        super().__init__()
        self._peers, self._episodes, self._proxy, self._hub = Path(peers), episodes, None, None
        self._filled = set()
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir=workloads.WORK)))

    def requests(self):
        """Returns how many requests the storage servers have had."""
        from_hub = self._hub.requests.total() if self._hub else 0
        return from_hub + (self._proxy.requests if self._proxy else 0)

    def task(self, entry, workload, code=None):
        """Sets up what an entry needs, and returns its task. `code` is as for `processes.run`."""
        root, options = workloads.build(workload, self._episodes), {}
        if entry == "prepared":
            root = _prepared(workload, self._episodes)
        elif entry == "lance":
            root = self._as_lance(root)
        elif entry == "lance_s3":
            options["url"], options["storage"] = self._on_s3(self._as_lance(root))
        elif entry == "cold":
            options["cold"] = True
        overrides = [workloads.CACHE_OFF, *self._overrides(entry, root, code)]
        if workload == "av1_pass":
            overrides.append(f"mixture.datasets.0.episodes={[*range(min(10, self._episodes))]}")
        return workloads.task(workload, root, *overrides) | {"options": options}

    def _overrides(self, entry, root, code):
        if entry == "filling":
            return [self._empty_cache(), ROOM_FOR_ALL]
        if entry in ("cached", "cold"):
            return [f"loader.cache_dir={self._full_cache(root, code)}", ROOM_FOR_ALL]
        if entry == "half":
            return self._half_cache(self._full_cache(root, code))
        if entry == "hub":
            return [self._empty_cache(), *self._on_hub(root)]
        if entry.startswith("s3"):
            url, options = self._on_s3(root)
            where = [f"mixture.datasets.0.path={url}", f"mixture.storage_options={options}"]
            cache = {
                "s3_again": f"loader.cache_dir={self._scratch / 'cache'}",  # As "s3" left it.
                "s3_no_room": "loader.cache_dir_gb=0.01",
            }.get(entry)
            return [cache or self._empty_cache(), *where]
        return []

    def _full_cache(self, root, code):
        """Returns a cache of all of a dataset's frames. It is kept for later runs."""
        folder = workloads.WORK / "caches" / root.name
        if (root, code) not in self._filled:  # Another release may store the frames differently.
            task = workloads.task("av1", root, f"loader.cache_dir={folder}", ROOM_FOR_ALL)
            processes.run("timing:fill_cache", {"task": task}, code=code)
            self._filled.add((root, code))
        return folder

    def _empty_cache(self):
        shutil.rmtree(folder := self._scratch / "cache", ignore_errors=True)
        return f"loader.cache_dir={folder}"

    def _half_cache(self, full):
        """Links to a full cache's files, and sets a limit at which ingest evicts half of them."""
        setting = self._empty_cache()
        shutil.copytree(full, self._scratch / "cache", copy_function=_link_or_copy)
        size = ingest.cache_usage(ingest.LoaderConfig(cache_dir=str(full)))["frames"]["bytes"]
        return [setting, f"loader.frame_cache_gb={size / 2 / 2**30}"]

    def _on_s3(self, root):
        if not self._proxy:
            (self._scratch / "s3/bench").mkdir(parents=True)
            self._s3 = self.enter_context(S3Server(self._scratch / "s3"))
            self._proxy = self.enter_context(Proxy(self._s3.port, DELAY_S))
        if not (link := self._scratch / "s3/bench" / root.name).exists():
            link.symlink_to(root)
        return f"s3://bench/{root.name}", json.dumps(self._s3.options(self._proxy.port))

    def _on_hub(self, root):
        self._hub = self._hub or self.enter_context(Hub(DELAY_S))
        self._hub.push(root)
        options = json.dumps(self._hub.options)
        return [f"mixture.datasets.0.path=hf://{REPOSITORY}", f"mixture.storage_options={options}"]

    def _as_lance(self, root):
        if not (copy := root.with_name(f"{root.name}-lance")).exists():
            convert = self._peers.with_name("lerobot-lance-convert")
            subprocess.run([convert, "--root", root, "--out", self._scratch / "lance"], check=True)
            # Lance takes the first version that S3 lists for the newest. rclone lists by date.
            for versions in self._scratch.glob("lance/*.lance/_versions"):
                for older in sorted(versions.glob("*.manifest"))[1:]:
                    older.unlink()
            (self._scratch / "lance").rename(copy)
        return copy


def _link_or_copy(source, target):
    """Links large files. The small one that counts bytes is copied, as it will change."""
    (os.link if os.path.getsize(source) > 1 << 16 else shutil.copy)(source, target)


def _prepared(workload, episodes):
    name = workloads.build(workload, episodes).name
    folder = workloads.WORK / "prepared" / name
    if not (folder / "config.yaml").exists():
        script = f"from tests.bench import workloads; workloads.prepared({workload!r}, {episodes})"
        subprocess.run([sys.executable, "-c", script], check=True)
    return folder / name
