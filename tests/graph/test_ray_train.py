"""A user's own TorchTrainer, on a real Ray."""

import json
import time

import numpy as np
import pytest
import ray.train
from ray.train.torch import TorchTrainer
from torch.utils.data import DistributedSampler

import ingest
from tests.support import (
    NUMBERS,
    TOP,
    assert_shows_its_row,
    config_for,
    leave_all_to_workers,
    samples,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


def fit(config, datasets, folder):
    """By dataset and rank, each batch's stored indices."""
    names = list(datasets)

    def loop():
        found = {}
        for name in names:
            found[name] = []
            if name == "train" and ray.train.get_context().get_world_rank() == 1:
                wait_until((folder / "ahead").exists)  # Rank 0 runs far ahead, and never stalls.
            if name == "given":  # The trainers would make so few samples themselves.
                leave_all_to_workers()
            for batch in ingest.batches(ray.train.get_dataset_shard(name), config):
                if TOP in batch:
                    assert_shows_its_row(batch)
                found[name].append(batch["index"].tolist())
            (folder / "ahead").touch()
        (folder / f"{ray.train.get_context().get_world_rank()}.json").write_text(json.dumps(found))

    TorchTrainer(
        loop,
        datasets=datasets,
        dataset_config=ingest.data_config(config),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(folder / "ray")),
    ).fit()
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in names}


GIVEN = [7 * number % 300 for number in range(200)]


@pytest.fixture(scope="module")
def found(marked, tmp_path_factory, cluster):
    """One run reads all three streams, since starting trainers is slow."""
    config = config_for({"path": marked, "drop_last": 1}, {TOP: {}}, passes=1, batch_size=16)
    loader = {"passes": 3, "strict_batch_order": True, "block_size": 48, "batch_size": 16}
    strict = config_for(marked, NUMBERS, "sample.hook=tests.plugins:dawdle", **loader)
    datasets = {
        "train": ingest.stream(config),
        "given": ingest.stream(config_for(marked, NUMBERS, batch_size=16), sampler=GIVEN),
        "strict": ingest.stream(strict),
    }
    return fit(config, datasets, tmp_path_factory.mktemp("ranks"))


def test_one_pass_gives_each_frame_once_across_ranks_in_full_batches(found):
    indices = [index for rank in found["train"] for batch in rank for index in batch]
    assert len(indices) == len(set(indices)) == 293
    assert all(rank and {len(batch) for batch in rank[:-1]} == {16} for rank in found["train"])
    assert list(map(len, found["train"])) == [10, 10]


def test_ranks_divide_a_samplers_batches(found):
    assert sorted(map(len, found["given"])) == [7, 7]
    assert sorted(i for rank in found["given"] for batch in rank for i in batch) == sorted(GIVEN)
    for rank in found["given"]:
        delivered = [index for batch in rank for index in batch]
        assert delivered == [index for index in GIVEN if index in delivered]


def test_a_sampler_for_one_rank_is_refused(marked):
    config = config_for(marked, NUMBERS)
    stream = ingest.stream(config, sampler=DistributedSampler(range(300), num_replicas=2, rank=0))
    with pytest.raises(ingest.ConfigError, match="is for one of 2 ranks"):
        ingest.data_config(config).configure({"train": stream}, 2, None, None)


def test_strict_order_gives_each_rank_its_half_of_every_global_batch(found, marked):
    order = samples(config_for(marked, NUMBERS, passes=3))["index"].tolist()
    steps = [np.concatenate(step).tolist() for step in zip(*found["strict"], strict=True)]
    assert steps == [order[start : start + 32] for start in range(0, 900, 32)]


class PartlyDefault(ray.train.DataConfig):
    """Shards the dataset "default" as Ray Train does by itself, and the rest with `data_config`."""

    def __init__(self, config):
        super().__init__()
        self._ours = ingest.data_config(config)

    def configure(self, datasets, *arguments, **options):
        chosen = super() if "default" in datasets else self._ours  # Ray passes one at a time.
        return chosen.configure(datasets, *arguments, **options)


@pytest.fixture(scope="module")
def single_trainer(marked, tmp_path_factory, cluster):
    """The folder with the results of one run on one trainer, which leaves CPUs free."""
    config, folder = config_for(marked, NUMBERS), tmp_path_factory.mktemp("single")

    def loop():
        train, other, default = map(ray.train.get_dataset_shard, ("train", "other", "default"))
        with ingest.batches(train, config) as batches:
            while not batches.stats.workers:
                next(batches)
                time.sleep(0.01)
            (folder / "count").write_text(str(len(list(ingest.batches(other, config)))))
        try:
            ingest.batches(default, config)
        except ingest.ConfigError as error:
            (folder / "message").write_text(str(error))

    finite = config_for(marked, NUMBERS, passes=1, decode_workers=1)
    TorchTrainer(
        loop,
        datasets={
            "train": ingest.stream(config),
            "other": ingest.stream(finite).limit(300),
            "default": ingest.stream(finite),
        },
        dataset_config=PartlyDefault(config),
        run_config=ray.train.RunConfig(storage_path=str(folder / "ray")),
    ).fit()
    return folder


def test_a_dataset_with_an_operator_runs_while_the_first_holds_the_free_cpus(single_trainer):
    assert (single_trainer / "count").read_text() == "10"


def test_a_shard_that_was_made_without_data_config_is_refused(single_trainer):
    assert "dataset_config=ingest.data_config(config)" in (single_trainer / "message").read_text()
