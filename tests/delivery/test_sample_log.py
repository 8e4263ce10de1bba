"""Writing the sample log. tests/jobs/show rebuilds steps from it."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import ingest
from ingest.delivery.sample_log.reader import LogReader
from ingest.delivery.sample_log.writer import Writer
from ingest.graph.tables import to_block, to_table
from ingest.samples.checksums import Checksum, sample_checksums
from ingest.storage.files import Store
from tests.support import NUMBERS, config_for, local_batches, local_loader, wait_until


def steps_in(run):
    return LogReader(Store(str(run))).losses().to_dict()


def test_a_checksum_is_fixed_and_depends_on_its_sample_alone():
    pixels = (np.arange(3 * 2 * 3 * 40 * 50) % 251).astype(np.uint8).reshape(3, 2, 3, 40, 50)
    columns = {
        "top": pixels,
        "actions": np.float32(np.arange(3 * 200 * 44).reshape(3, 200, 44)),
        "top_is_pad": np.eye(3, 2, dtype=bool),
        "words": np.array([["a", "é"], ["c", ""], ["e", "f"]], object),
        "frame_index": np.arange(3),
    }
    found = sample_checksums(columns)
    assert Checksum.of(found) == ("4b2a7c0a", "42ad747c")  # Logs store these.
    channels_last = np.moveaxis(np.ascontiguousarray(np.moveaxis(pixels, 2, 4)), 4, 2)
    others = {
        name: column[1:] for name, column in reversed((columns | {"top": channels_last}).items())
    }
    assert sample_checksums(others).tolist() == found[1:].tolist()
    assert sample_checksums(to_block(to_table(columns)).columns).tolist() == found.tolist()
    flipped = columns["actions"].copy()
    flipped[0, 101:103, 7] *= -1
    for change in {"actions": flipped}, {"top": pixels[:, ::-1]}, {"words": columns["words"][::-1]}:
        changed = Checksum.of(sample_checksums(columns | change))
        assert changed.frames == Checksum.of(found).frames and changed != Checksum.of(found)


def test_a_step_takes_under_100_bytes_and_is_written_unasked(marked, tmp_path):
    loader = local_loader(config_for(marked, NUMBERS, block_size=64))
    log = loader.log_samples(tmp_path)
    for step, _ in zip(range(100_000, 100_050), loader, strict=False):
        log.record(np.int64(step), torch.rand(1, requires_grad=True))
    wait_until(lambda: len(steps_in(tmp_path)) == 50, 30)
    (part,) = tmp_path.glob("sample_log/rank-00000/*")
    assert part.stat().st_size < 50 * 100
    loader.close()


def test_a_stalled_or_failing_disk_stops_no_step_and_loses_none(
    marked, tmp_path, monkeypatch, caplog
):
    (run := tmp_path / "run").write_text("in the way")
    with local_loader(config_for(marked, NUMBERS)) as loader:
        log, batches = loader.log_samples(run), iter(loader)
        for step in (1, 2):
            next(batches)
            log.record(step, step)
            log.flush()
        assert caplog.text.count("Cannot write the sample log") == 1
        run.unlink()
        store, gate, stalled = Writer._store, threading.Event(), threading.Event()
        monkeypatch.setattr(Writer, "_store", lambda *a: (stalled.set(), gate.wait(60), store(*a)))
        for step in (3, 4):
            next(batches)
            log.record(step, step)
            loader.state_dict()
            assert stalled.wait(30) and not run.exists()
        gate.set()
    assert steps_in(run) == {1: 1, 2: 2, 3: 3, 4: 4}


def test_a_torn_line_is_ignored_and_damage_or_a_later_version_is_named(marked, tmp_path):
    with local_loader(config_for(marked, NUMBERS)) as loader:
        log = loader.log_samples(tmp_path)
        for step, _ in zip((1, 2), loader, strict=False):
            log.record(step, 0.5)
    (part,) = tmp_path.glob("sample_log/rank-00000/*")
    whole = part.read_bytes()
    part.write_bytes(whole[:-9])
    assert steps_in(tmp_path) == {1: 0.5}
    for old, new, message in [
        (b'"version":1', b'"version":2', "format version 2.* Upgrade"),
        (b'"positions":', b'"positions"', "jsonl is damaged"),
        (b"0.5", b"0.x", "jsonl is damaged"),
    ]:
        part.write_bytes(whole.replace(old, new))
        with pytest.raises(ingest.IngestError, match=message):
            ingest.show(tmp_path)


def test_the_last_steps_reach_object_storage_at_exit(marked, s3):
    (s3.root / "exit").mkdir()
    tree = {"mixture": {"datasets": [{"path": str(marked)}], "storage_options": s3.options()}}
    tree |= {"sample": {"streams": NUMBERS}, "loader": {"decode_workers": 0, "block_size": 32}}
    code = f"""import ingest
log = (loader := ingest.loader({tree}, format="numpy")).log_samples("s3://exit/run")
for step, _ in zip(range(3), loader):
    log.record(step, 1.0)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(steps_in(s3.root / "exit/run")) == [0, 1, 2]


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


def test_what_cannot_be_logged_is_refused_at_once(marked, tmp_path):
    config = config_for(marked, NUMBERS)
    with local_loader(config) as loader, local_batches(config) as batches:
        for late in loader, batches:
            assert len(list(itertools.islice(late, 12))) == 12
            with pytest.raises(ingest.ConfigError, match="before the training loop"):
                late.log_samples(tmp_path)
    loader.log_samples(tmp_path)
    with pytest.raises(ingest.ConfigError, match="No batch has been taken"):
        local_loader(config).log_samples(tmp_path).record(1)
    with pytest.raises(ingest.ConfigError, match="without a length"):
        local_loader(config, sampler=Endless()).log_samples(tmp_path)
    with (
        local_batches(config, edit=dict) as edited,
        pytest.raises(ingest.ConfigError, match="no sampler, operator"),
    ):
        edited.log_samples(tmp_path)
