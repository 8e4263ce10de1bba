"""Processes that share a cache, and are killed while they write, keep it right and bounded."""

import json
import shutil
import subprocess
import sys
from functools import partial

import ingest
from ingest.storage.cache import node_cache
from ingest.storage.cache.paths import frames_limit
from ingest.storage.cache.slots import SlotFile
from tests.support import ROOT, TOP, command_here, config_for, saved

LIMIT = 3 << 20
WRITER = f"""
import random, sys
from pathlib import Path
from ingest.storage.cache import node_cache
from ingest.storage.cache.slots import SlotFile

node_cache._BACKOFF_S = 0
namespace = node_cache.CacheNamespace.of("a dataset", sys.argv[2])
shared = node_cache.NodeCache(Path(sys.argv[1]), lambda capacity: {LIMIT}, [namespace])
found = 0
while True:
    number, slot, version = random.randrange(8), random.randrange(4), random.randrange(2)
    file = SlotFile(shared.path(namespace, number), str(version), 4, 70_000)
    right, read = bytes([number, slot, version, int(sys.argv[2])]) * 17_500, bytearray(70_000)
    if file.read_into([(slot, read)]):
        assert read == right
        if (found := found + 1) == 200:
            print("ready", flush=True)
    elif shared.admit(file):
        file.write([(slot, right)])
"""


def test_writers_that_race_and_are_killed(tmp_path):
    for datasets in ("1", "1", "1"), ("2", "2", "1"), ("3", "3"):
        lines = [[sys.executable, "-c", WRITER, tmp_path / "area", name] for name in datasets]
        writers = [subprocess.Popen(line, stdout=subprocess.PIPE, cwd=ROOT) for line in lines]
        try:
            assert all(writer.stdout.readline() for writer in writers)
            assert all(writer.poll() is None for writer in writers)
        finally:
            for writer in writers:
                writer.kill()
                writer.communicate()
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert LIMIT / 2 < sum(path.stat().st_size for path in files) <= LIMIT


def test_the_command_shows_and_clears_only_what_is_ours(marked, tmp_path):
    folder = tmp_path / "a disk"
    (foreign := folder / "frames/mine.png").parent.mkdir(parents=True)
    foreign.touch()
    config = config_for(marked, {TOP: {}}, cache_dir=str(folder), frame_cache_gb=1)
    samples = ingest.dataset(config)
    before = samples[0]

    def run(*arguments):
        return command_here("cache", *arguments).stdout

    shown = run(path := saved(config, tmp_path))
    assert "of 1.00 GB" in shown and f"{marked}, {TOP} at 32×96" in shown
    held = json.loads(run(f"loader.cache_dir={folder}", "--json"))["frames"]["bytes"]
    assert 41 * 32 * 96 * 3 < held < 42 * 32 * 96 * 3
    cleared = json.loads(run(path, "--clear", "--json"))
    assert (cleared["freed_bytes"], cleared["frames"]["bytes"]) == (held, 0) and foreign.exists()
    assert (samples[0][TOP] == before[TOP]).all()
    assert "Frames: 0.00 GB" in run()


def test_room_that_is_only_reserved_does_not_raise_the_default_limit(tmp_path, monkeypatch):
    disk = shutil.disk_usage(tmp_path)._replace(total=500 << 20, free=400 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(node_cache, "_RECOUNT_S", 0)
    namespace = node_cache.CacheNamespace.of("a dataset")
    frames = node_cache.NodeCache(
        tmp_path / "a", partial(frames_limit, ingest.LoaderConfig()), [namespace]
    )
    files = (SlotFile(frames.path(namespace, number), "", 1, 9 << 20) for number in range(20))
    assert sum(map(frames.admit, files)) == 100 // 9
