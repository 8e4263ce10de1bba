"""Several Ray nodes on this machine: a head without CPUs, a node marked H100, and CPU nodes."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from ray.cluster_utils import Cluster

import ingest
from tests.servers import free_port, wait_for_port
from tests.support import NUMBERS, command, config_for, metrics, saved, wait_until

STORE = {"object_store_memory": 512 << 20, "dashboard_agent_listen_port": 0}
H100 = {"num_cpus": 3, "labels": {"ray.io/accelerator-type": "H100"}}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WITNESS", str(folder := tmp_path_factory.mktemp("witness")))
        patch.setenv("RAY_enable_output_error_log_if_still_retry", "0")
        patch.setenv("RAY_health_check_period_ms", "500")  # So a lost node is soon known as lost.
        patch.setenv("RAY_health_check_initial_delay_ms", "2000")
        cluster, port = Cluster(enable_token_auth=False), free_port()
        dashboard = {
            "include_dashboard": True,
            "dashboard_host": "127.0.0.1",
            "dashboard_port": port,
        }
        try:
            cluster.add_node(
                num_cpus=0, **STORE | dashboard | {"dashboard_agent_listen_port": free_port()}
            )
            cluster.h100 = cluster.add_node(**H100 | STORE)
            cluster.port, cluster.witness = port, folder
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def seen(nodes):
    """The live processes of a role that have said where they run, as {pid: node}."""
    for path in nodes.witness.iterdir():
        path.unlink()

    def look(role):
        found = (path.name.split("-")[1:] for path in nodes.witness.glob(f"{role}-*"))
        return {
            int(pid): node for node, pid in found if role == "worker" or psutil.pid_exists(int(pid))
        }

    return look


def witnessed(marked, run_dir, *overrides, **loader):
    settings = [
        "sample.hook=tests.plugins:witness_worker",
        "train.model=tests.plugins:witness_model",
    ]
    settings += ["train.accelerator_type=H100", "train.use_gpu=false", f"train.run_dir={run_dir}"]
    return config_for(marked, NUMBERS, *settings, *overrides, **loader)


def test_a_submitted_job(nodes, seen, marked, tmp_path):
    """With no CPU node, decoding runs beside the trainers."""
    (folder := tmp_path / "job").mkdir()
    saved(witnessed(marked, tmp_path / "run", "train.steps=20"), folder)
    wait_for_port(nodes.port)

    def submit(*overrides):
        where = ["--address", f"http://127.0.0.1:{nodes.port}", "--working-dir", folder]
        entry = [sys.executable, "-m", "train", "config.yaml", *overrides]
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        return command(
            "ray.scripts.scripts", "job", "submit", *where, "--", *entry, env=environment
        )

    result = submit()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Trained to step 20" in result.stdout
    assert (
        json.loads((tmp_path / "run/checkpoints/step-00000020/state.json").read_text())["step"]
        == 20
    )
    assert set(seen("worker").values()) == {nodes.h100.node_id}

    result = submit("loader.batchsize=3")
    assert result.returncode != 0 and "Traceback" not in result.stdout
    assert result.stdout.strip().endswith("unknown key. Did you mean 'batch_size' or 'block_size'?")


@pytest.mark.timeout(900)
def test_a_run_survives_every_fault_with_each_sample_once(nodes, seen, marked, tmp_path):
    first = nodes.add_node(num_cpus=1, **STORE)
    settings = [
        "train.workers=2",
        "train.steps=100000",
        "train.checkpoint_every=7",
        "train.log_samples=true",
    ]
    config = witnessed(marked, tmp_path, *settings, passes=60, block_size=64)
    line = [sys.executable, "-m", "train", saved(config, tmp_path)]
    environment = os.environ | {"RAY_ADDRESS": nodes.address}
    (nodes.witness / "slow").touch()

    def carries_on():
        steps = len(metrics(tmp_path))
        wait_until(lambda: len(metrics(tmp_path)) > steps + 30 or driver.poll() is not None)
        assert driver.poll() is None

    driver = subprocess.Popen(line, env=environment)
    try:
        carries_on()
        assert list(seen("trainer").values()) == [nodes.h100.node_id] * 2
        # The small CPU node is used, and does not keep the pool off the H100 node's free CPU.
        assert set(seen("worker").values()) == {first.node_id, nodes.h100.node_id}

        os.kill(next(iter(seen("worker"))), signal.SIGKILL)
        wait_until(lambda: len(seen("worker")) > 2)
        second = nodes.add_node(num_cpus=1, **STORE)
        wait_until(lambda: second.node_id in seen("worker").values())
        nodes.remove_node(first, allow_graceful=False)
        carries_on()

        nodes.remove_node(nodes.h100, allow_graceful=False)
        nodes.h100 = nodes.add_node(**H100 | STORE)
        wait_until(lambda: list(seen("trainer").values()) == [nodes.h100.node_id] * 2)
        carries_on()

        (nodes.witness / "stall").touch()
        wait_until((nodes.witness / "stalled").exists)
    finally:
        driver.kill()
        driver.wait()
    wait_until(lambda: not seen("trainer"))
    (nodes.witness / "slow").unlink()
    assert list(tmp_path.glob("checkpoints/*/weights.pt.partial"))

    changed = ["train.workers=1", "loader.batch_size=64", "train.checkpoint_every=500"]
    result = command(*line[2:], *changed, "--json", env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["resumed_from"] > 0
    assert sorted(p for x in metrics(tmp_path) for p in x["positions"]) == list(range(18_000))


def test_a_worker_restarts_while_it_can_and_is_then_an_error_not_a_hang(nodes, marked, tmp_path):
    """Ray warns that a restart fails if the actor's arguments have left the object store."""
    for node in nodes.worker_nodes - {nodes.h100}:  # An earlier test may have left one.
        nodes.remove_node(node)
    doomed = nodes.add_node(num_cpus=1, **STORE)
    script = """
import gc, os, signal, sys, numpy, ray, ingest
from ingest.graph import gate

class ImpatientGate(gate.Gate):
    def __init__(self):
        super().__init__()
        import ingest.graph.ledger
        ingest.graph.ledger._LOST_S = 20

gate.Gate = ImpatientGate
config = ingest.load_config(sys.argv[1])
ingest.connect()
ray.util.placement_group([{"CPU": 3}]).wait(60)  # The H100 node has no room.
batches = ingest.batches(ingest.stream(config), config)
first = int(next(batches)["pid"][0])
gc.collect()
crowd = [ray.put(numpy.zeros(100 << 20, "uint8")) for _ in range(6)]  # More than the store holds.
del crowd
os.kill(first, signal.SIGKILL)
for batch in batches:
    if batch["pid"][0] != first:
        open(sys.argv[2] + "/" + batch["node"][0], "w").close()
"""
    hook = "sample.hook=tests.plugins:note_worker"
    loader = {"strict_batch_order": True, "block_size": 64, "decode_workers": 1}
    config = config_for(marked, NUMBERS, hook, **loader)
    line = [sys.executable, "-c", script, saved(config, tmp_path), tmp_path]
    environment = os.environ | {"RAY_ADDRESS": nodes.address}
    with subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until((tmp_path / doomed.node_id).exists)
            nodes.remove_node(doomed, allow_graceful=False)
            printed = driver.communicate(timeout=120)[1]
            assert "ingest.errors.LostWorkerError: Decode workers were lost" in printed
            assert driver.returncode == 1
        finally:
            driver.kill()


def test_ranks_on_two_nodes_have_a_gate_each_and_share_one_pass(nodes, marked, tmp_path):
    node = nodes.add_node(num_cpus=1, **STORE)
    script = """
import json, sys, ray, ingest
config = ingest.load_config(sys.argv[1])
streams = {"train": ingest.stream(config)}
shards = ingest.data_config(config).configure(streams, 2, None, sys.argv[2:])
ranks = [ingest.batches(shard["train"], config, format="numpy") for shard in shards]
positions = [int(p) for rank in ranks for batch in rank for p in batch["position"]]
actors = ray._private.state.actors(job_id=ray.get_runtime_context().job_id).values()
gates = [actor["Address"]["NodeID"] for actor in actors if actor["ActorClassName"] == "Gate"]
print("RESULT", json.dumps([sorted(positions), gates]))
"""
    config = config_for(marked, NUMBERS, passes=1, block_size=32)
    line = [sys.executable, "-c", script, saved(config, tmp_path), nodes.h100.node_id, node.node_id]
    environment = os.environ | {"RAY_ADDRESS": nodes.address}
    try:
        printed = subprocess.check_output(line, env=environment, text=True, timeout=240)
    finally:
        nodes.remove_node(node)
    positions, gates = json.loads(re.search("RESULT (.*)", printed)[1])
    assert positions == list(range(300))
    assert len(gates) == 2 and node.node_id in gates


def test_the_graph_starts_with_decoding_on_a_gpu(nodes, marked, tmp_path):
    """The GPU is only a number that Ray counts, so the stream has no camera."""
    node = nodes.add_node(num_cpus=1, num_gpus=1, **STORE)
    hook = "sample.hook=tests.plugins:note_gpus"
    config = config_for(marked, NUMBERS, hook, decode_device="cuda", decode_workers=1, passes=1)
    script = """
import sys, ingest
config = ingest.load_config(sys.argv[1])
for batch in ingest.batches(ingest.stream(config), config, format="numpy"):
    for gpus in batch["gpus"]:
        print("GPU", gpus)
"""
    line = [sys.executable, "-c", script, saved(config, tmp_path)]
    environment = os.environ | {"RAY_ADDRESS": nodes.address}
    try:
        printed = subprocess.check_output(line, env=environment, text=True, timeout=240)
    finally:
        nodes.remove_node(node)
    assert printed.splitlines().count("GPU 0") == 300


@pytest.mark.ray
def test_ctrl_c_leaves_no_process_behind(marked, tmp_path):
    config = ingest.parse_config(
        config_for(marked), ["train.steps=100000", f"train.run_dir={tmp_path}"]
    )
    line = [sys.executable, "-m", "train", saved(config, tmp_path)]
    driver = psutil.Popen(line, start_new_session=True)
    family = []
    try:
        wait_until(lambda: metrics(tmp_path))
        family = driver.children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(90) == 130

        def alive(process):
            with suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        assert len(family) > 5
        wait_until(lambda: not any(map(alive, family)), 30)
    finally:
        for process in [driver, *family]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
