import json
import os
import re
import subprocess
import sys
from importlib import resources

import jsonschema
import kubernetes_validate
import pytest
from kubernetes_validate.utils import latest_version
from ruamel.yaml import YAML

import ingest
from tests.support import ROOT, samples

FOLDER, CONFIGS = ROOT / "cluster", ROOT / "train/configs"


def read(name):
    *_, last = YAML(typ="safe", pure=True).load_all(FOLDER / name)
    return last


def gib(text):
    return int(re.search(r"(\d+)[gG]", text)[1]) << 30


def test_the_launcher_file_meets_rays_schema():
    launcher = read("ray-cluster.yaml")
    schema = resources.files("ray.autoscaler").joinpath("ray-schema.json").read_text()
    jsonschema.validate(launcher, json.loads(schema))
    types, docker = launcher["available_node_types"], launcher["docker"]
    assert (types["head"]["resources"]["CPU"], types["h100"]["resources"]["GPU"]) == (0, 8)
    assert types["decode"]["min_workers"] < types["decode"]["max_workers"]
    shared = {"head": docker["head_run_options"], "decode": docker["worker_run_options"]}
    shared["h100"] = types["h100"]["docker"]["worker_run_options"]
    assert "--gpus=all" in shared["h100"]
    cards = types["h100"]["node_config"]["NetworkInterfaces"]
    assert [c["NetworkCardIndex"] for c in cards if "efa" in c["InterfaceType"]] == list(range(32))
    assert all(card["SubnetId"] and card["Groups"] for card in cards)  # Ray requires both.
    for name, (size, *_) in shared.items():
        assert gib(size) > types[name]["resources"]["object_store_memory"]


def test_kuberays_pods_meet_kubernetes_schema():
    cluster, job = read("kuberay-cluster.yaml"), read("kuberay-job.yaml")["spec"]
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    for template in [*(group["template"] for group in groups), job["submitterPodTemplate"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template}
        kubernetes_validate.validate(pod, latest_version(), strict=True)
    account, _ = YAML(typ="safe", pure=True).load_all(FOLDER / "kuberay-cluster.yaml")
    kubernetes_validate.validate(account, latest_version(), strict=True)
    for group in groups:
        assert group["template"]["spec"]["serviceAccountName"] == account["metadata"]["name"]
        shared = gib(group["template"]["spec"]["volumes"][0]["emptyDir"]["sizeLimit"])
        assert shared > int(group["rayStartParams"]["object-store-memory"])
    assert groups[0]["rayStartParams"]["num-cpus"] == "0"
    assert f"=={cluster['spec']['rayVersion']}" in (FOLDER / "Dockerfile").read_text()
    assert job["clusterSelector"] == {"ray.io/cluster": cluster["metadata"]["name"]}
    assert (ROOT / job["entrypoint"].split("/opt/ingest/")[1]).exists()


def test_each_worker_has_a_disk_of_its_node_for_the_default_cache():
    folder, launcher = "/root/.cache/ingest", read("ray-cluster.yaml")
    assert "USER" not in (FOLDER / "Dockerfile").read_text()
    for docker in (launcher["docker"], launcher["available_node_types"]["h100"]["docker"]):
        assert any(option.endswith(f":{folder}") for option in docker["worker_run_options"])
    for group in read("kuberay-cluster.yaml")["spec"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        mounts = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
        assert mounts[folder] in [v["name"] for v in pod["volumes"] if "hostPath" in v]
        assert pod["nodeSelector"]  # Any other node may lack that path.
    drives = launcher["docker"]["worker_run_options"][-1].split("=")[1].split("/ingest")[0]
    for name in ("h100", "decode"):
        commands = launcher["available_node_types"][name]["initialization_commands"]
        assert commands == [f"mountpoint {drives}"]


def test_nccl_cannot_fall_back_from_efa():
    image = (FOLDER / "Dockerfile.efa").read_text()
    variables = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall(r"^ENV .*", image, re.M))))
    assert (variables["NCCL_NET"], variables["FI_PROVIDER"]) == ("Libfabric", "efa")
    assert re.search(r"(\S+)/libcudart.so$", image, re.M)[1] in variables["LD_LIBRARY_PATH"].split(
        ":"
    )


# Stand-ins for SLURM's commands on one node, and for the programs that the scripts start. A trainer
# sends the batch script a signal if $SIGNAL is set, and otherwise exits with $STATUS.
TRAINER = """trap 'echo saved >> "$LOG"; exit 143' TERM
echo "cache $XDG_CACHE_HOME, hub $HF_HOME, last argument ${*: -1}" >> "$LOG"
[[ $SIGNAL ]] || exit "$STATUS"
sleep 0.1; kill -TERM "$BATCH"; for _ in {1..200}; do sleep 0.05; done"""
COMMANDS = {
    "srun": 'while [[ $1 == -* ]]; do shift; done; exec "$@"',
    "scontrol": "[[ $1 == show ]] && echo node || true",
    "squeue": 'echo "$SIGNAL"',
    "python": f'[[ $1 == - ]] || exec {sys.executable} "$@"',
    "ray": 'echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN" > "$LOG.token"',
    "ingest": f"until [[ -s $LOG.token ]]; do sleep 0.02; done; {TRAINER}",
    "torchrun": TRAINER,
}


@pytest.mark.parametrize("script", ["slurm-ray-train.sh", "slurm-torchrun.sh"])
@pytest.mark.parametrize(
    ("state_at_signal", "status"), [("RUNNING", 143), ("COMPLETING", 143), ("", 0), ("", 3)]
)
def test_a_slurm_job_is_requeued_only_before_its_time_limit(
    script, state_at_signal, status, tmp_path
):
    log = tmp_path / "log"
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f'#!/bin/bash\necho "{name} $*" >> "$LOG"\n{text}\n')
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NUM_NODES": 1, "NODEID": 0, "JOB_NODELIST": "node"}
    job |= {"CPUS_PER_TASK": 3, "CPUS_ON_NODE": 3, "MEM_PER_CPU": 100}
    variables = {f"SLURM_{name}": str(value) for name, value in job.items()}
    variables |= dict.fromkeys(("LOCAL_DISK", "RAY_TMPDIR"), str(tmp_path))
    variables |= {"SLURMD_NODENAME": "node", "HOME": "/home/me", "LOG": str(log)}
    variables |= {"SIGNAL": state_at_signal, "STATUS": str(status)}
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    line = ["bash", "-c", 'BATCH=$$ exec "$@"', "sbatch", FOLDER / script, "run.yaml", "a b;$c"]
    result = subprocess.run(line, env=variables, capture_output=True, text=True, timeout=60)
    calls = log.read_text()
    assert result.returncode == status, result.stderr
    cache = f"cache {tmp_path}/cache-{os.getuid()}, hub /home/me/.cache/huggingface"
    assert f"{cache}, last argument a b;$c\n" in calls
    assert ("saved" in calls) == bool(state_at_signal)
    assert ("scontrol requeue 7" in calls.partition("saved")[2]) == (state_at_signal == "RUNNING")
    if "ray" in script:
        mode, token = (tmp_path / "log.token").read_text().split()
        assert (mode, len(token)) == ("token", 64)
        assert token not in calls + result.stdout + result.stderr
        store, rest = map(int, re.search(r"store-memory=(\d+) --memory=(\d+)", calls).groups())
        assert "--num-cpus=3" in calls and store + rest == 300 << 20


def test_the_image_has_the_compiler_that_triton_needs():
    (line,) = re.findall(r"apt-get install (.*)", (FOLDER / "Dockerfile").read_text())
    assert {"gcc", "libc6-dev"} <= set(line.split())


@pytest.mark.parametrize("name", ["one-node", "multi-node"])
def test_the_examples_fit_the_clusters_h100_nodes(name):
    train = ingest.load_config(CONFIGS / f"{name}.yaml").train
    node = read("ray-cluster.yaml")["available_node_types"]["h100"]
    assert train.accelerator_type == node["labels"]["ray.io/accelerator-type"]
    assert train.workers <= node["max_workers"] * node["resources"]["GPU"]
    assert train.cpus_per_worker * node["resources"]["GPU"] < node["resources"]["CPU"]


@pytest.mark.parametrize("tactile", [True, False])
def test_the_bimanual_example_reads_a_tactile_dataset(data, tactile):
    overrides = [
        f"mixture.datasets.0.path={data / 'tactile'}",
        f"mixture.datasets.0.tactile={tactile}",
    ]
    found = samples(ingest.load_config(CONFIGS / "bimanual-tactile.yaml", overrides), 4)
    assert found["right_touch_1"].any() == found["right_touch_1_mask"].all() == tactile
