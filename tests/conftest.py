import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Set before Ray loads: everything stays on loopback, and no client looks for a metadata service.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",  # rclone takes no trailing checksums.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), str(ROOT), str(ROOT / "tests/startup")])
    ),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One process fewer for each start of training.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # Ray's own monitors would take a tenth of the tests' CPU time.
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # It looks for new logs twice a second.
    "RAY_worker_niceness": "0",  # By default Ray's workers give way to every other process.
    "RAY_ADDRESS": "local",
    "RAY_enable_output_error_log_if_still_retry": "0",  # As `ingest.connect` sets it.
    "RAY_DATA_METADATA_PREFETCH_ON_THREAD": "0",  # As `import ingest` sets it.
}


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Marks the tests that start Ray: `make quick` leaves them out, and one process runs them."""
    for item in items:
        if {"cluster", "nodes"} & set(item.fixturenames):
            item.add_marker(pytest.mark.ray)
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(autouse=True)
def giving_way_to_ray(request):
    """The tests with Ray are the longest queue, so the other processes lower their priority."""
    beside_ray = os.getenv("PYTEST_XDIST_WORKER") and not request.node.get_closest_marker("ray")
    if beside_ray and os.nice(0) == 0:
        os.nice(10)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test has a default cache folder of its own, for what it runs in this process."""
    from ingest.storage.cache import places

    folder, original = tmp_path_factory.mktemp("cache"), places.cache_folder
    monkeypatch.setattr(places, "cache_folder", lambda setting: original(setting or str(folder)))
    return folder


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Keeps the default cache of workers and commands out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)  # A pod has no default cache.
        yield


@pytest.fixture(scope="session", autouse=True)
def with_logs_kept():
    """In this process, `keep_quiet` would silence pytest's log handlers for good."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ingest.keep_quiet", lambda: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def without_waiting_for_the_disk():
    """The tests write thousands of small files, and none has to outlast a power cut."""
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
def fork_server():
    """Makes Ray's workers, and `python -m ingest` and `python -m train`, start sooner."""
    from tests.servers import forking

    with forking(sys.executable) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGEST_TEST_FORK_SERVER", address)
        yield


@pytest.fixture(scope="session")
def cluster(fork_server):
    """One Ray of two CPUs for all tests. Commands that the tests start join it."""
    import ray

    ray.init(
        num_cpus=2, object_store_memory=2 << 30, include_dashboard=False, logging_level="warning"
    )
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    yield
    os.environ["RAY_ADDRESS"] = "local"
    ray.shutdown()


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """A v3.0 dataset of 300 frames that say what they are. Shared, so never to be changed."""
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


@pytest.fixture
def in_process(monkeypatch):
    """Runs the jobs' tasks here, without Ray."""
    from tests.support import run_here

    for module in ("check.run", "check.sync", "stats.scan", "prepare.run"):
        monkeypatch.setattr(f"ingest.jobs.{module}.run_tasks", run_here)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.servers import S3Server

    if not shutil.which("rclone"):
        pytest.skip("rclone, which serves S3, is not installed")
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
