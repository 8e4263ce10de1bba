"""Makes a loader that reads the rows and frames that OpenTau's samples need."""

import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import ingest
from ingest.trainers import settings
from ingest.trainers.batches import SampleMapper, TrainerLoader, unpack
from ingest.trainers.distributed import equal_shard
from ingest.trainers.opentau.internals import Member, Offsets, WorkerMember, make_sample, members_of
from ingest.trainers.opentau.mixture import reopen

# OpenTau casts to float32 itself, and features that share a stream need not mean the same.
_STREAM = {"optional": True, "float_dtype": "float32", "allow_name_mismatch": True}


def make_loader(
    config: ingest.Config,
    members: list[Member],
    *,
    is_validation: bool = False,
    caches_subgoals: bool = True,
    **arguments: Any,
) -> TrainerLoader:
    """Makes a loader like OpenTau's DataLoader: endless, or for validation with each frame once.

    `arguments` are for `ingest.loader`, and include the rank and the world size.
    """
    windowed, streams = _with_streams(config, members, [member.offsets() for member in members])
    if is_validation:
        windowed = settings.edit_datasets(windowed, prompts={}, weight=None)
        frames = range(ingest.describe(windowed)["frames"])
        shard = equal_shard(frames, arguments["rank"], arguments["world_size"])
        arguments |= {"split": "all", "sampler": shard}
    else:
        windowed = windowed.replace({"sample.transforms": config.sample.transforms})
    mapper = _make_mapper(config, members, windowed, streams, caches_subgoals)
    return TrainerLoader(ingest.loader(windowed, map_sample=mapper, **arguments), unpack)


def replay_of(cfg: Any) -> dict[str, Any]:
    """Returns the `replay` of a sample log, once `cfg` has the datasets that are trained on."""
    import draccus

    return {"call": f"{__name__}:{replay.__name__}", "args": {"tree": draccus.encode(cfg)}}


def replay(config: ingest.Config, tree: dict[str, Any]) -> SampleMapper:
    """Makes a run's `map_sample` again. Sample logs store this import path and these arguments."""
    members = [replace(m, index=i) for i, m in enumerate(members_of(reopen(tree, config)))]
    _, streams = _with_streams(config, members, [member.offsets() for member in members])
    return _make_mapper(config, members, config, streams, caches_subgoals=False)


def _make_mapper(
    config: ingest.Config,
    members: list[Member],
    windowed: ingest.Config,
    streams: list[dict[str, str]],
    caches_subgoals: bool,
) -> SampleMapper:
    """Returns the `map_sample` that makes OpenTau's samples from those of `windowed`."""
    offsets = [member.offsets() for member in members]
    # A subgoal is a frame up to a whole segment later, so it is fetched by index when it is drawn.
    cameras: list[Offsets] = [
        {key: (0,) for key in windows if key in member.dataset.meta.camera_keys}
        for member, windows in zip(members, offsets, strict=True)
    ]
    subgoals, subgoal_streams = _with_streams(config, members, cameras)
    subgoals = settings.edit_datasets(settings.without_rules(subgoals), **settings.WHOLE_EPISODES)
    subgoals = subgoals.replace({} if caches_subgoals else {"loader.frame_cache_gb": 0})
    for_workers, start = [], 0
    for i, member in enumerate(members):
        reads = offsets[i], streams[i], subgoal_streams[i], start, windowed.mixture.datasets[i]
        for_workers.append(WorkerMember(member.worker_copy(), member.tags, *reads))
        start += len(member.dataset)
    transform = functools.partial(make_sample, for_workers, ingest.dataset(subgoals, split="all"))
    return SampleMapper(transform, windowed.loader.seed)


def _with_streams(
    config: ingest.Config, members: list[Member], offsets: list[Offsets]
) -> tuple[ingest.Config, list[dict[str, str]]]:
    """Returns the config of the members' split, and for each member its features' streams.

    A stream has one shape, but OpenTau pads and resizes only afterwards. So features share a stream
    if their type, shape and window are equal, and a dataset leaves the other streams blank.
    """
    entries, streams, names = [], {}, []
    for member, windows in zip(members, offsets, strict=True):
        seen: Counter[str] = Counter()
        names.append(dict[str, str]())
        for key, window in windows.items():
            feature = member.dataset.features[key]
            kind = f"{feature['dtype']} {list(feature['shape'])} at {hash(window):x}"
            seen[kind] += 1
            name = names[-1][key] = f"{kind} #{seen[kind]}"
            streams[name] = {"offsets": list(window), **_STREAM}
        given = config.mixture.datasets[member.index]
        entry = given.model_dump(mode="json", exclude_unset=True)
        entry["sources"] = {name: key for key, name in names[-1].items()}
        entry["weight"] = member.weight if given.weight is None else given.weight
        if member.rows is not None:
            entry["frame_ranges"] = member.frame_ranges(given.frame_ranges)
        entries.append(entry)
    sample = {"streams": streams, "fps": "native", "whole_windows": config.sample.whole_windows}
    return config.replace({"mixture.datasets": entries, "sample": sample}), names
