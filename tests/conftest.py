"""Fixtures that all tests share. CONTRIBUTING.md says how the tests are organised."""

import os
import shutil
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# These keep the tests on this machine, and are set before Ray loads. The rest is at its defaults.
os.environ |= {
    "RAY_ADDRESS": "local",  # A cluster that the developer has started is never joined.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it means loopback alone.
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",  # rclone takes no trailing checksums.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Commands and workers import tests.plugins.
    "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)])),
}


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Marks the tests that start Ray or an S3 server. One process runs all those with Ray."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Gives each test its own default cache folder, for what it runs in this process."""
    from ingest.storage.cache import paths

    folder, original = tmp_path_factory.mktemp("cache"), paths.cache_folder
    monkeypatch.setattr(paths, "cache_folder", lambda setting: original(setting or str(folder)))
    return folder


@pytest.fixture(autouse=True)
def default_sigint():
    """Makes Ctrl-C work here and in child processes, though a shell's background job ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(scope="session", autouse=True)
def temporary_home(tmp_path_factory):
    """Keeps all processes out of the real home folder, with its caches and credentials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
        patch.setenv("XDG_CACHE_HOME", str(home / ".cache"))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)  # A pod has no default cache.
        yield


@pytest.fixture(scope="session", autouse=True)
def no_keep_quiet():
    """Disables `keep_quiet`, whose effect would outlast the test that calls it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ingest.keep_quiet", lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_fsync():
    """Disables fsync. The tests write thousands of files, and none must survive a power cut."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real datasets."""
    folder = os.environ.get("INGEST_TEST_DATA")
    if not folder:
        pytest.skip("INGEST_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture
def copy_of(data, tmp_path):
    """Makes a writable copy of a real dataset."""

    def copy(name):
        root = shutil.copytree(data / name, tmp_path / name, copy_function=shutil.copyfile)
        for folder in [root, *root.rglob("*")]:
            folder.chmod(0o755)
        return root

    return copy


@pytest.fixture(scope="session")
def cluster(temporary_home):
    """Starts the private Ray that a user gets, with all of this machine's CPUs and a token.

    Returns:
        The environment variables with which another process joins it.
    """
    import ray

    import ingest

    ingest.connect()
    # ingest hands the token only to Ray's own processes.
    token = ray.get(ray.remote(lambda: os.environ["RAY_AUTH_TOKEN"]).remote())
    address = ray.get_runtime_context().gcs_address
    yield {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    ray.shutdown()


@pytest.fixture(autouse=True)
def commands_join_the_cluster(request, monkeypatch):
    """Makes the commands of a test that uses `cluster` join it. Others start a Ray of their own."""
    if "cluster" in request.fixturenames:
        for name, value in request.getfixturevalue("cluster").items():
            monkeypatch.setenv(name, value)


@pytest.fixture
def workers_only(monkeypatch):
    """Makes the graph's workers make every block, even the first."""
    from tests.support import leave_all_to_workers

    leave_all_to_workers(monkeypatch.setattr)


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """A v3.0 dataset of 300 marked frames. It is shared, so a test must not change it."""
    from tests.support import write_marked

    root = tmp_path_factory.mktemp("shared") / "marked"
    return write_marked(root, [41, 60, 1, 37, 52, 45, 64], episodes_per_video_file=3)


@pytest.fixture
def damaged(marked, tmp_path):
    """A copy of `marked` to damage."""
    return shutil.copytree(marked, tmp_path / "marked")


@pytest.fixture(params=["pyav", "torchcodec"])
def each_decoder(request, monkeypatch):
    """Runs a test with each decoding library, whatever its config says."""
    from ingest.video.decoder import library_for

    def chosen(loader):
        return library_for(loader.model_copy(update={"decoder": request.param}))

    monkeypatch.setattr("ingest.samples.cameras.decoding.library_for", chosen)
    return request.param


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.servers import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
