import pyarrow.fs as pafs
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ingest


def test_a_file_appears_whole_and_the_last_writer_wins(tmp_path):
    path = tmp_path / "new" / "state.json"
    with ingest.atomic_write(path) as first:
        first.write(b"first, and longer")
        with ingest.atomic_write(str(path), pafs.LocalFileSystem(), durable=False) as second:
            second.write(b"second")
            assert not path.exists()
        assert path.read_bytes() == b"second"
    assert path.read_bytes() == b"first, and longer"
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "state.json"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), ingest.atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_upload_leaves_no_object(tmp_path):
    remote = pafs.PyFileSystem(pafs.FSSpecHandler(MemoryFileSystem()))
    with ingest.atomic_write(f"{tmp_path}/whole.gz", remote) as file:
        file.write(b"whole")
    with (
        pytest.raises(KeyError),
        ingest.atomic_write(tmp_path / "x", remote) as file,
    ):
        file.write(b"half")
        raise KeyError
    assert MemoryFileSystem().cat(str(tmp_path), recursive=True, on_error="omit") == {
        f"{tmp_path}/whole.gz": b"whole"
    }
