import json
import re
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
