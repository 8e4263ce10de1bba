"""Mistakes about where a command runs."""

import pytest

import ingest
from ingest.graph.cluster import start
from tests.servers import free_port
from tests.support import config_for


@pytest.mark.parametrize(
    ("address", "words"),
    [("127.0.0.1:{}", "nothing answered"), ("http://127.0.0.1:{}", "a dashboard's URL")],
)
def test_a_cluster_that_is_not_there_is_a_plain_error(address, words, monkeypatch):
    monkeypatch.setattr(start.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(start, "_HEAD_TIMEOUT_S", 0.1)
    monkeypatch.setenv("RAY_ADDRESS", address.format(free_port()))
    with pytest.raises(ingest.SetupError, match=f"Cannot join .*{words}.*RAY_ADDRESS=local"):
        ingest.connect()


def test_relative_paths_in_a_job_are_explained(marked, tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(ingest.DataError, match="copy of its --working-dir"):
        ingest.describe(config_for("my-dataset"))
    ingest.stats(config_for(marked), tmp_path / "kept")
    assert not caplog.text
    ingest.stats(config_for(marked), "stats")
    ingest.filesystem("run", for_results=True)
    assert caplog.text.count("which Ray may delete") == 2


def test_a_machine_that_cannot_hold_ray_is_a_plain_error(monkeypatch):
    def refuse(**_):
        raise OSError("AF_UNIX path length cannot exceed 107 bytes")

    monkeypatch.setattr(start.ray, "init", refuse)
    with pytest.raises(ingest.SetupError, match=r"107 bytes.*RAY_TMPDIR"):
        start.start_local()
