import os
from pathlib import Path

import pyarrow as pa

from ingest.storage.cache.tables import DiskCache

TABLE = pa.table({"x": range(1000)})


def test_a_worker_does_not_evict_a_file_that_another_is_writing(tmp_path, monkeypatch):
    one, other = (DiskCache(str(tmp_path), 2 * TABLE.nbytes) for _ in range(2))
    replace = Path.replace

    def after_another_worker(source, target):
        monkeypatch.setattr(Path, "replace", replace)
        assert other.put("other", TABLE) == TABLE
        replace(source, target)

    monkeypatch.setattr(Path, "replace", after_another_worker)
    assert one.put("one", TABLE) == TABLE and Path.replace is replace


def test_what_a_dead_worker_left_half_written_is_removed(tmp_path):
    (left := tmp_path / ".old.ingest.0123abcd.partial").write_text("half")
    os.utime(left, (0, 0))
    DiskCache(str(tmp_path), 1 << 20).put("key", TABLE)
    assert [path.suffix for path in tmp_path.iterdir()] == [".ingest"]
