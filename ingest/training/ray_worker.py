"""What runs in Ray Train's workers: the set-up of their process group, and then the loop."""

import os
import socket
from typing import Any

import ray.train
import ray.util
from ray.train.torch import TorchConfig, get_device, prepare_model

import ingest
from ingest.training.loop import Trainer, bind_gloo_to, train_loop
from ingest.training.run_dir import CONFIG, RunDir


class AcrossNodes(TorchConfig):
    """Ray's set-up of the process group, with Gloo on the interface that Ray itself uses."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(lambda: bind_gloo_to(ray.util.get_node_ip_address()))
        super().on_start(worker_group, backend_config)


def run_worker(arguments: dict[str, Any]) -> bool:
    """Runs the loop, and returns whether a stop request ended it."""
    config: ingest.Config = arguments["config"]
    if ray.train.get_context().get_local_rank() == 0:
        require_on_this_node(config, arguments["local_datasets"])
    shard, device = ray.train.get_dataset_shard("train"), get_device()
    trainer = Trainer(
        device=device,
        cpus=ray.cluster_resources().get("CPU", 0),
        saved=arguments["saved"],
        start_training=lambda: ingest.batches(shard, config, device=device),
        start_validation=lambda: ingest.batches(
            ray.train.get_dataset_shard("validation"), arguments["validation"], device=device
        ),
        distribute=lambda model: prepare_model(model, move_to_device=False),
        micro_batches=arguments["micro_batches"],
    )
    return train_loop(config, arguments["description"], trainer)


def require_on_this_node(config: ingest.Config, local_datasets: list[str]) -> None:
    """Raises a `SetupError` if this node lacks the run's folder, or a dataset that the driver has.

    Reading on would take each file for a damaged one, and `mixture.on_error` might skip them.
    """
    advice = "on a disk that all nodes share, or on object storage."
    if not RunDir(config).exists(CONFIG):
        raise ingest.SetupError(
            f"A trainer's node cannot see {config.train.run_dir}. Put train.run_dir {advice}"
        )
    if path := next((path for path in local_datasets if not os.path.exists(path)), None):
        raise ingest.SetupError(
            f"The node {socket.gethostname()} cannot see the dataset {path}. Copy it there, or put "
            f"it {advice}"
        )
