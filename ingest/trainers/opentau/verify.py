"""Compares each dataset's samples and statistics with OpenTau's, for `--ingest.verify`."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

import ingest
from ingest.trainers import settings, verify
from ingest.trainers.batches import TrainerLoader
from ingest.trainers.opentau.internals import Member, members_of
from ingest.trainers.opentau.loaders import make_loader
from ingest.trainers.verify import Check, SampleCheck, SampleId, Skipped, StatisticsCheck

# As fractions of a dimension's range. The stored statistics were often summed in float32.
_BOUNDS = dict.fromkeys(("mean", "std", "min", "max"), 1e-3)


def verify_mixture(mixture: Any, config: ingest.Config, count: int) -> NoReturn:
    """Compares `count` batches of each dataset, and its statistics."""
    if config.sample.transforms:
        print("sample.transforms are off for this comparison.")
        config = config.replace({"sample.transforms": []})
    members = members_of(mixture)
    whole = make_loader(config, members, rank=0, world_size=1)

    def checks() -> Iterator[Check]:
        for number, member in enumerate(members):
            dataset = config.mixture.datasets[member.index]
            if "://" in dataset.path:
                yield Skipped(f"the samples of {member.name}", "OpenTau reads no video at a URL.")
            else:
                loader = whole.loader.replace(verify.draw_only_from(whole.loader.config, number))
                yield _sample_check(member, dataset, TrainerLoader(loader, whole.convert))
            yield _statistics_check(member, mixture.meta.per_dataset_stats[member.index], config)

    cameras = sorted({role for member in members for role, key in member.cameras().items() if key})
    verify.run_checks(checks(), count, cameras)


def _sample_check(
    member: Member, dataset: ingest.DatasetConfig, ours: TrainerLoader
) -> SampleCheck:
    cameras = member.cameras()
    exemptions: verify.Exemptions = {}
    if dataset.prompts:
        exemptions["`prompts` rewords the tasks."] = lambda key, _: key == "prompt"
    if lagged := [role for role, key in cameras.items() if key and dataset.camera_lag.get(key)]:
        keys = {*lagged, *(role.replace("camera", "subgoal") for role in lagged)}
        exemptions["`camera_lag` takes other frames."] = lambda key, _: key in keys
    corrected = {k for k, p in dataset.pictures.items() if not p.applied or p.channels == "bgr"}
    if changed := [role for role, key in cameras.items() if key in corrected]:
        shown = {*changed, *(role.replace("camera", "subgoal") for role in changed)}
        exemptions["`pictures` corrects the frames."] = lambda key, _: key in shown
    blank = {role: "the dataset has no such camera" for role, key in cameras.items() if not key}

    def stock_batch(ids: list[SampleId]) -> Any:
        seeded = verify.seed_each(ids, ours.loader.config.loader.seed)
        samples = [member.stock_sample(s.episode_index, s.frame_index) for s in seeded]
        return torch.utils.data.default_collate(samples)

    return SampleCheck(member.name, ours, stock_batch, blank, exemptions)


def _statistics_check(member: Member, stored: dict[str, Any], config: ingest.Config) -> Check:
    """Checks the stored statistics, which the policy normalises with, against the rows we read."""
    dataset, sources = member.dataset, member.numeric_sources()
    name = f"the statistics of {member.name}"
    if dataset.delta_action_state_map:
        return Skipped(name, "OpenTau computes those of delta actions itself.")
    if dataset.meta.info["codebase_version"] == "v2.0" and (
        len(dataset.episodes) < dataset.meta.total_episodes
    ):
        return Skipped(name, "In v2.0 they also cover the episodes that are left out.")
    single = settings.single_dataset(
        settings.without_rules(config), member.index, **settings.WHOLE_EPISODES, sources=sources
    )
    sample = {"streams": {role: {"float_dtype": "float32"} for role in sources}}
    ours = ingest.pooled_statistics(single.replace({"sample": sample}), {})
    stock = {
        role: {key: stored[role][key][: len(stats["mean"])] for key in _BOUNDS}
        for role, stats in ours.items()
    }
    what = f"{member.name}: of its rows, against the stored ones that OpenTau normalises with"
    return StatisticsCheck(what, ours, stock, _BOUNDS)
