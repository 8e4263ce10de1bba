"""What `--ingest.verify` compares for OpenTau."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import TrainerLoader, seed_generators
from ingest.trainers.opentau.internals import Member, loader_for, members_of
from ingest.trainers.verify import Check, Known, Place, Samples, Skipped, Statistics, alone, verify

_STATISTICS = "mean", "std", "min", "max"
_BOUND = 1e-3  # Of a dimension's range. The stored ones were often summed in float32.


def verify_mixture(mixture: Any, config: ingest.Config, count: int) -> NoReturn:
    """Compares `count` batches of each dataset, and its statistics."""
    if config.sample.transforms:
        print("sample.transforms are off for this comparison.")
        config = ingest.parse_config(config, ["sample.transforms=[]"])
    members = members_of(mixture)
    whole = loader_for(config, members, rank=0, world_size=1)

    def checks() -> Iterator[Check]:
        for number, member in enumerate(members):
            dataset = config.mixture.datasets[member.number]
            if "://" in dataset.path:
                yield Skipped(f"the samples of {member.name}", "OpenTau reads no video at a URL.")
            else:
                loader = whole.loader.replace(alone(whole.loader.config, number))
                yield _samples(member, dataset, TrainerLoader(loader, whole.convert))
            yield from _statistics(member, mixture.meta.per_dataset_stats[member.number], config)

    cameras = sorted({role for member in members for role, key in member.cameras().items() if key})
    verify(checks(), count, cameras)


def _samples(member: Member, dataset: ingest.DatasetConfig, ours: TrainerLoader) -> Samples:
    cameras, known = member.cameras(), []
    if dataset.prompts:
        known.append(Known("`prompts` rewords the tasks.", lambda key, _: key == "prompt"))
    if late := [role[6:] for role, key in cameras.items() if dataset.camera_lag.get(key or "")]:
        keys = {f"{kind}{number}" for kind in ("camera", "subgoal") for number in late}
        known.append(Known("`camera_lag` takes other frames.", lambda key, _: key in keys))
    blank = {role: "the dataset has no such camera" for role, key in cameras.items() if not key}
    stock_batch = functools.partial(_stock_batch, member, ours.loader.config.loader.seed)
    return Samples(member.name, ours, stock_batch, blank, known)


def _stock_batch(member: Member, seed: int, places: list[Place]) -> Any:
    samples = []
    for place in places:
        seed_generators(seed, place.position)
        samples.append(member.stock_sample(place.episode_index, place.frame_index))
    return torch.utils.data.default_collate(samples)


def _statistics(member: Member, stored: dict[str, Any], config: ingest.Config) -> Iterator[Check]:
    """The policy gets OpenTau's own statistics, so this asks whether they fit what we read."""
    dataset, sources = member.dataset, member.numbers()
    name = f"the statistics of {member.name}"
    if dataset.delta_action_state_map:
        yield Skipped(name, "OpenTau computes those of delta actions itself.")
    elif dataset.meta.info["codebase_version"] == "v2.0" and (
        len(dataset.episodes) < dataset.meta.total_episodes
    ):
        yield Skipped(name, "In v2.0 they also cover the episodes that are left out.")
    else:
        mixture = settings.without_rules(settings.as_tree(config)["mixture"])
        whole: dict[str, Any] = {"weight": None, "frame_ranges": {}, "camera_lag": {}}
        whole |= {"drop_first": 0, "drop_last": 0, "sources": sources}
        mixture["datasets"] = [mixture["datasets"][member.number] | whole]
        tree = settings.as_tree(config) | {"mixture": mixture}
        tree["sample"] = {"streams": {role: {"float_dtype": "float32"} for role in sources}}
        ours = ingest.pooled_statistics(ingest.parse_config(tree), {})
        stock = {
            role: {key: stored[role][key][: len(own["mean"])] for key in _STATISTICS}
            for role, own in ours.items()
        }
        what = f"{member.name}: of its rows, against the stored ones that OpenTau normalises with"
        yield Statistics(what, ours, stock, bound=_BOUND)
