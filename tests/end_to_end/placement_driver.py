"""A driver for the nodes "h100" and "small". Its arguments are a dataset and a folder."""

import gc
import os
import signal
import sys
from pathlib import Path

import numpy as np
import ray

import ingest
from ingest.graph import coordinator
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    joined,
    leave_all_to_workers,
)


class ImpatientCoordinator(coordinator.Coordinator):
    """Gives a lost worker up after 20 s, which shortens the test."""

    def __init__(self):
        super().__init__()
        import ingest.graph.tracker

        ingest.graph.tracker._WORKER_LOST_S = 20


def check_that_each_node_has_a_coordinator_and_the_ranks_share_one_pass(dataset):
    node_ids = {node["Labels"]["name"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    config = config_for(dataset, NUMBERS, passes=1, block_size=32)
    streams, places = {"train": ingest.stream(config)}, [node_ids["h100"], node_ids["small"]]
    shards = ingest.data_config(config).configure(streams, 2, None, places)
    ranks = [ingest.batches(shard["train"], config, format="numpy") for shard in shards]
    assert sorted(joined(batch for rank in ranks for batch in rank)["position"]) == list(range(300))
    actors = ray._private.state.actors(job_id=ray.get_runtime_context().job_id).values()
    name = ImpatientCoordinator.__name__
    coordinators = [a["Address"]["NodeID"] for a in actors if a["ActorClassName"] == name]
    assert len(coordinators) == 2 and node_ids["small"] in coordinators


def check_that_a_worker_gets_a_gpu_and_decodes_on_it(dataset):
    transform = "sample.transforms=[tests.end_to_end.fake_gpu:add_devices]"
    config = config_for(dataset, {TOP: {}}, transform, decode_device="cuda", decode_workers=1)
    with ingest.batches(ingest.stream(config), config, format="numpy") as batches:
        batch = next(batches)
    assert set(batch["devices"]) == {"cpu:0 cuda:0"}  # The CPU finds the pixel format first.
    assert_shows_its_row(batch)


def kill_the_worker_and_read_on(dataset, folder):
    """Creates a file named for the node of the restarted worker, and reads until an error.

    Ray warns that a restart fails if the actor's arguments have left the object store.
    """
    hook = "sample.hook=tests.end_to_end.plugins:add_worker"
    loader = {"strict_batch_order": True, "block_size": 64, "decode_workers": 1}
    config = config_for(dataset, NUMBERS, hook, **loader)
    assert ray.util.placement_group([{"CPU": 3}]).wait(60)  # It leaves no room on "h100".
    batches = ingest.batches(ingest.stream(config), config, format="numpy")
    first = int(next(batches)["pid"][0])
    gc.collect()
    filler = [ray.put(np.zeros(100 << 20, "uint8")) for _ in range(6)]  # More than the store holds.
    del filler
    os.kill(first, signal.SIGKILL)
    for batch in batches:
        if batch["pid"][0] != first:
            Path(folder, batch["node"][0]).touch()


if __name__ == "__main__":
    coordinator.Coordinator = ImpatientCoordinator
    leave_all_to_workers()
    ingest.connect()
    check_that_each_node_has_a_coordinator_and_the_ranks_share_one_pass(sys.argv[1])
    check_that_a_worker_gets_a_gpu_and_decodes_on_it(sys.argv[1])
    kill_the_worker_and_read_on(*sys.argv[1:])
