"""Converts the `train` settings to Ray's `ScalingConfig`, and checks that the cluster fits it."""

import ray
from ray.train import ScalingConfig
from ray.util import placement_group, remove_placement_group

import ingest

_ACCELERATOR = "ray.io/accelerator-type"
_BUSY_S = 15  # How long to wait for resources that exist, but that other work still holds.


def scaling_config(settings: ingest.TrainConfig) -> ScalingConfig:
    """Returns the trainers' `ScalingConfig`, once the cluster has room for them.

    Raises a `SetupError` if it has none, since Ray Train would wait for ever.
    """
    workers, use_gpu = settings.workers, settings.use_gpu
    if use_gpu is None:
        use_gpu = bool(settings.accelerator_type or ray.cluster_resources().get("GPU"))
    needs = {"CPU": settings.cpus_per_worker} | ({"GPU": 1.0} if use_gpu else {})
    labels = {_ACCELERATOR: settings.accelerator_type} if settings.accelerator_type else {}
    scaling = ScalingConfig(
        num_workers=workers,
        use_gpu=use_gpu,
        resources_per_worker=needs,
        label_selector=labels or None,
    )
    nodes = [
        node["Resources"]
        for node in ray.nodes()
        if node["Alive"] and labels.items() <= node["Labels"].items()
    ]
    room = sum(min(int(node.get(k, 0) / n + 1e-9) for k, n in needs.items()) for node in nodes)
    if room >= workers or settings.wait_for_nodes_s:
        # Asking for the room also makes an autoscaler add it.
        selectors = [labels] * workers if labels else None
        group = placement_group([needs] * workers, bundle_label_selector=selectors)
        try:
            if group.wait(_BUSY_S + settings.wait_for_nodes_s):
                return scaling
        finally:
            remove_placement_group(group)
    each = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
    held = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in needs)
    where = f" on nodes marked {settings.accelerator_type}" if labels else ""
    busy = ", and other work holds some of that" if room >= workers else ""
    raise ingest.SetupError(
        f"train.workers is {workers} and each needs {each}, but the cluster has "
        f"{held}{where}{busy}. Lower train.workers or train.cpus_per_worker, or add nodes; for a "
        "cluster that adds them itself, set train.wait_for_nodes_s."
    )
