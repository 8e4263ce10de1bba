"""What the raw formats share: recognition, grouping into datasets, and scans that are kept."""

import io
import json
import os
import pickle
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ingest
from ingest.catalog import open_catalog
from ingest.datasets import choose
from ingest.datasets.discover import find_datasets
from ingest.datasets.file_cache import FileCache
from ingest.datasets.recordings import layouts, scan_processes, seekable_file
from ingest.datasets.recordings.scans import Scan
from ingest.datasets.recordings.source import Description, Recording, RecordingSource
from ingest.errors import DataError
from ingest.storage.files import File, Store
from tests.formats.hdf5 import write_robomimic
from tests.hub import REPOSITORY, Hub
from tests.support import assert_shows_its_row, config_for, in_order, joined, write_marked


class Lines(RecordingSource):
    """A file for each episode, with a number on each line. It logs every scan."""

    format = "mcap"

    def __init__(self, store, config, loader, *, log):
        self._log = log
        super().__init__(store, config, loader)

    def describe(self, files):
        return Description({"action": {"dtype": "int64", "shape": [1]}}, usual_fps=25)

    def scan(self, file):
        with open(self._log, "a") as log:
            log.write(f"{file.name} {os.getpid()}\n")
        if not (lines := file.read(0, file.size).split()):
            raise file.damaged("lines", "it has none")
        return Scan({"length": len(lines)}, {"action": np.array(list(map(int, lines)))})

    def list_episodes(self, files, cameras):
        names = self.list_files()
        for name, found in zip(names, self.summaries(files, names), strict=True):
            if isinstance(found, DataError):
                yield Recording(name, fault=str(found))
            else:
                yield Recording(name, found["length"], facts={"note": "long " * 200})

    def read(self, files, episode_slot, keys):
        return self.scanned(files, self.file_name(episode_slot)).arrays

    def pictures(self, files, episode_slot, camera, frames):
        raise AssertionError


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """Returns a function that writes episodes by their numbers, and returns their config."""
    monkeypatch.setattr(choose, "_import_built_in", lambda name: Lines)
    (tmp_path / "d").mkdir()

    def write(numbers, *overrides, **settings):
        for n in numbers:
            (tmp_path / f"d/run_{n}.mcap").write_text(f"{n} {n} {n}")
        arguments = {"log": str(tmp_path / "log")}
        entry = {"path": tmp_path / "d", "fps": 10, "format_args": arguments} | settings
        return config_for(entry, {"action": {}}, *overrides, decode_workers=0, batch_size=3)

    return write


def scans(folder):
    """Returns the scans since the last call, as (file, process)."""
    log = folder / "log"
    found = [tuple(line.split()) for line in log.read_text().splitlines()]
    log.write_text("")
    return found


def test_episodes_count_in_natural_order_with_the_configs_rate_and_task(lines):
    config = lines([10, 2, 1], task="wave").replace({"sample.streams.timestamp": {"horizon": 1}})
    found = in_order(config)
    assert found["action"].tolist() == [1] * 3 + [2] * 3 + [10] * 3
    np.testing.assert_allclose(found["timestamp"].ravel(), [0, 0.1, 0.2] * 3)
    assert set(found["task"]) == {"wave"}
    assert not ingest.describe(config)["datasets"][0]["warnings"]
    assert set(in_order(lines([], where="file = 'run_10.mcap'"))["episode_index"]) == {2}
    with pytest.raises(ingest.ConfigError, match=r"states no frame rate. Set fps.*usually 25"):
        ingest.describe(lines([], fps=None))


def test_a_file_is_scanned_once_for_each_version(lines, tmp_path, cache_dir):
    config = lines(range(4))
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: in_order(config, reuses_cache=True), range(4)))
    assert len(scans(tmp_path)) == 4
    (tmp_path / "d/run_2.mcap").write_text("7 7 7")
    assert in_order(config, reuses_cache=True)["action"][6] == 7
    assert [name for name, _ in scans(tmp_path)] == ["run_2.mcap"]
    for entry in Path(cache_dir).glob("**/ingest-scans-*/*/" + "?" * 32):
        entry.write_bytes(entry.read_bytes().replace(b"\x07\0\0\0\0\0\0\0" * 3, bytes(24)))
    assert in_order(config, reuses_cache=True)["action"][6] == 7
    assert [name for name, _ in scans(tmp_path)] == ["run_2.mcap"]


@pytest.mark.parametrize("setting", ["loader.cache_dir=/dev/null", "loader.cache_dir_gb=1e-9"])
def test_scans_work_without_room_in_the_cache(lines, setting):
    assert in_order(lines(range(2), setting))["action"].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_a_long_scan_is_shared_with_other_processes(lines, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_processes, "cores_for_rank", lambda _: 2)
    config = lines([0], f"loader.cache_dir={tmp_path}/cache")
    (source,) = (dataset.source for dataset in open_catalog(config).datasets)
    lines(range(1, 40))
    log, scan = tmp_path / "log", Lines.scan

    def slow_until_another_process_helps(self, file):
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline and "run_39" not in log.read_text():
            time.sleep(0.05)
        return scan(self, file)

    monkeypatch.setattr(Lines, "scan", slow_until_another_process_helps)
    source.read_metadata([])
    names, processes = zip(*scans(tmp_path), strict=True)
    assert source.episodes.length.tolist() == [3] * 40
    assert len(set(names)) == len(names) == 40 and len(set(processes)) == 2


def test_workers_get_a_few_bytes_for_each_episode_and_no_scan(lines):
    def size(count):
        return len(pickle.dumps(open_catalog(lines(range(count))).datasets[0].source))

    assert (size(210) - size(10)) / 200 < 100


def test_a_damaged_file_keeps_its_number_and_can_be_skipped_or_excluded(lines, tmp_path):
    config = lines(range(4))
    (tmp_path / "d/run_1.mcap").write_text("")
    with pytest.raises(ingest.DataError, match=r"episode 1: .*run_1.mcap is empty"):
        ingest.describe(config)
    skipping = config.replace({"mixture.on_error": "skip"})
    found = in_order(skipping)
    assert found["episode_index"].tolist() == found["action"].tolist() == [*np.repeat([0, 2, 3], 3)]
    assert "run_1.mcap is empty" in ingest.describe(skipping)["datasets"][0]["warnings"][0]
    with pytest.raises(ingest.DataError, match="over the cap of 0"):
        ingest.describe(skipping.replace({"mixture.max_skipped_episodes": 0}))
    (report,) = ingest.check(config).datasets
    assert [fault.episode for fault in report.faults] == [1]
    assert report.fix == {"exclude_episodes": [1]} and report.fixable


def test_a_resume_takes_in_later_or_repaired_files_but_refuses_renumbered_ones(lines, tmp_path):
    config = lines([0, 2, 4, 6], "mixture.on_error=skip", "loader.passes=1")
    (tmp_path / "d/run_2.mcap").write_text("")
    with ingest.loader(config) as loader:
        first = next(batches := iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
        del batches

    def resumed():
        with ingest.loader(config) as loader:
            loader.load_state_dict(state)
            return sorted(joined([first, *loader])["action"].tolist())

    lines([2, 8])
    assert resumed() == [*np.repeat([0, 2, 4, 6, 8], 3)]
    lines([1])
    with pytest.raises(ingest.ConfigError, match="since the data state was saved"):
        resumed()


def test_a_file_that_changes_during_a_run_is_refused(lines, tmp_path):
    config = lines([0])
    (dataset,) = open_catalog(config).datasets
    (tmp_path / "d/run_0.mcap").write_text("1 1 1")
    with pytest.raises(ingest.DataError, match="changed while it was in use"):
        dataset.rows(FileCache(config.loader), 0)


def touch(root, names):
    for name in names.split():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".zip"):
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("notes.txt" if "notes" in name else "data/.zgroup", "{}")
        else:
            path.write_bytes(b"\x89HDF\r\n\x1a\n" if name == "nameless" else b"")
    return root


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ("a/episode_0.HDF5", "", "hdf5"),
        pytest.param(" ".join(f"{n}/a/b/t.h5" for n in range(200)), "", "hdf5", id="wide"),
        ("nameless", "nameless", "hdf5"),
        ("a/metadata.yaml a/a_0.mcap", "", "mcap"),
        ("x.mcap", "x.mcap", "mcap"),
        (".zgroup data/.zgroup meta/.zgroup", "", "zarr"),
        ("replay_buffer.zarr/.zgroup videos/0/0.mp4", "", "zarr"),
        ("cup.zip", "cup.zip", "zarr"),
        ("notes.zip", "notes.zip", None),
        ("1.0.0/features.json 1.0.0/dataset_info.json", "", "rlds"),
        ("features.json", "", None),
        ("a/meta/info.json a/raw/episode_0.hdf5", "", None),
        ("._x.mcap", "", None),
    ],
)
def test_a_format_is_recognised_from_what_lies_at_the_path(tmp_path, stored, given, expected):
    assert layouts.recognise(Store(str(touch(tmp_path, stored) / given))) == expected


def test_a_folder_of_two_formats_or_of_datasets_is_explained(tmp_path):
    with pytest.raises(ingest.ConfigError, match="format: hdf5, or format: mcap"):
        ingest.describe(touch(tmp_path / "a", "x/x.h5 y/y.mcap"))
    with pytest.raises(ingest.ConfigError, match=r"holds mcap files, and .*c/r\. Give each"):
        ingest.describe(touch(tmp_path / "c", "y.mcap r/1.0.0/features.json"))
    with pytest.raises(ingest.DataError, match=r"further down. Set path to .*b/x.zarr\."):
        ingest.describe(touch(tmp_path / "b", "x.zarr/.zgroup x.zarr/data/.zgroup"))


def test_a_missing_extra_is_named_and_lerobot_data_is_not_searched(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("ingest.datasets.hdf5")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ingest.SetupError, match=r"pip install 'ingest\[hdf5\]'"):
        ingest.describe(touch(tmp_path, "x.hdf5") / "x.hdf5")
    monkeypatch.delattr(layouts, "recognise")
    assert ingest.describe(write_marked(tmp_path / "d", [2], cameras=()))["frames"] == 2


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("a/episode_0.hdf5 a/episode_1.hdf5 b/episode_0.hdf5", "a b"),
        ("a/0.hdf5 a/more/1.hdf5", "a"),
        ("lift/image.hdf5 can/image.hdf5", "can lift"),
        ("a/take1/trajectory.h5 a/take2/trajectory.h5", "a"),
        ("a/12_1530/data/trajectory.hdf5 a/12_1541/data/trajectory.hdf5", "a"),
        ("lift_20240105/demo.hdf5 can_20240106/demo.hdf5", "can_20240106 lift_20240105"),
        ("lift/ph/image.hdf5 can/ph/image.hdf5", "can/ph lift/ph"),
        ("task1/0/t.h5 task1/1/t.h5 task2/0/t.h5 task2/1/t.h5", "task1 task2"),
        (
            "won/2023-07-07/Fri_Jul__7_09:42:23_2023/t.h5 lost/2023-07-07/t.h5 "
            "won/2023-07-07/Sat_Jul__8_00:01:10_2023/t.h5 "
            "won/2023-08-01/Tue_Aug__1_11:05:00_2023/t.h5",
            "lost/2023-07-07 won",
        ),
        ("a/2024-01-05/x/x.mcap a/2024-01-05/y/y.mcap a/2024-01-06/z/z.mcap", "a"),
        ("a/x/metadata.yaml a/x/0.mcap a/x/1.mcap a/y/metadata.yaml a/y/0.mcap b/z/z.mcap", "a b"),
        ("a/x/metadata.yaml a/x/x_0.mcap a/died/died_0.mcap a/died/died_1.mcap", "a"),
        ("x.mcap y.hdf5 z.zarr.zip notes.zip", "x.mcap y.hdf5 z.zarr.zip"),
        ("x.mcap p/.zgroup p/data/.zgroup r/1.0.0/features.json l/meta/info.json", "x.mcap l p r"),
    ],
)
def test_recordings_below_a_folder_are_grouped_into_datasets(tmp_path, stored, expected):
    found = find_datasets(Store(str(touch(tmp_path, stored))), map, 0)
    assert [os.path.relpath(path, tmp_path) for path in found] == expected.split()


def test_a_seekable_file_reads_as_a_real_one(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "f").write_bytes(content := random.bytes(100_000))
    ours, real = seekable_file.SeekableFile(File(Store(str(tmp_path)), "f")), io.BytesIO(content)
    for _ in range(500):
        place = [(int(random.integers(101_000)), 0), (5, 1), (-20, 2)][random.integers(3)]
        size = int(random.choice([-1, 0, 1, 100, 8191, 8192, 30_000]))
        assert (ours.seek(*place), ours.read(size)) == (real.seek(*place), real.read(size))


def test_a_single_file_is_read_from_the_hub(tmp_path):
    write_robomimic(tmp_path / "repository/lift.hdf5", [3, 4])
    with Hub() as hub:
        hub.push(tmp_path / "repository")
        entry = {"path": f"hf://{REPOSITORY}/lift.hdf5", "storage_options": hub.options}
        assert_shows_its_row(
            in_order(config_for(entry, {"top": {"source": "obs/agentview_image"}})), "top"
        )
