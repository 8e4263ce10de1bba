"""Three unlike robots, and random configs that mix them. A new setting is drawn here."""

import copy
import math
import os
import random

import numpy as np

import ingest
from tests.properties import reference_loader as reference
from tests.support import TOP, marked_frames

_TINT = np.uint8([1, 1, 2])  # Without it, swapping red and blue would change nothing.
SEED_COUNT = int(os.getenv("INGEST_TEST_SEEDS", "20"))  # Set it higher for a longer search.
LENGTHS = {
    "arm": [14, 9, 1, 12, 16, 7, 11, 13],
    "servo": [10, 15, 8, 12, 9, 6],
    "blind": [9, 17, 5, 8],
}
# Each expression with its twin in Python. Episode 3 has no score, and a clock needs float64.
WHERE = {
    "frame_index % 3 <> 1": lambda row: row["frame_index"] % 3 != 1,
    "score > -0.5": lambda row: row["score"] > -0.5,
    "task <> 'task 2' OR frame_index < 3": lambda row: (
        row["task"] != "task 2" or row["frame_index"] < 3
    ),
    "clock < 1763000000.21": lambda row: row["clock"] < 1763000000.21,
}
FRAME_WEIGHT = {
    "1 + 3 * frame_index / length": lambda row: 1 + 3 * row["frame_index"] / row["length"],
    "CASE WHEN frame_index % 2 = 0 THEN 3 ELSE 0 END": lambda row: 3 * (1 - row["frame_index"] % 2),
    "least(exp(coalesce(score, 0)), 2)": lambda row: min(math.exp(np.nan_to_num(row["score"])), 2),
}
TWINS = WHERE | FRAME_WEIGHT | {"labels.grade > 0": lambda row: row["grade"] > 0}
PROMPTS = {"task 0": ["task 0", "do the first task"]}
_CODE = "tests.properties.user_code"


def write_robots(folder, missing=0):
    """Writes each robot's dataset, less its last `missing` episodes."""
    for name, lengths in LENGTHS.items():
        episodes = [_episode(name, *each) for each in enumerate(lengths[: len(lengths) - missing])]
        if name == "servo":
            ingest.write_dataset(folder / name, episodes, 15, version="v2.1")
        else:
            ingest.write_dataset(folder / name, episodes, 30, episodes_per_video_file=3)
    return folder


def _episode(name, episode, length):
    rng = np.random.default_rng([len(name), ord(name[0]), episode])
    width, scale, offset = {"arm": (3, 0.3, 0), "servo": (4, 20, 40), "blind": (3, 0.1, -1)}[name]
    joints = rng.normal(offset, scale, (length, width))

    def poses():
        quaternions = rng.normal(size=(length, 4))
        quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
        return np.hstack([rng.normal(size=(length, 3)), quaternions])

    numbers = {
        "qpos" if name == "blind" else "observation.state": joints,
        "action": joints + rng.normal(0, scale / 2, joints.shape),
        "observation.eef": np.hstack([rng.normal(size=(length, 2)), poses()]),
        "target": np.hstack([poses(), rng.normal(size=(length, 1))]),
        "score": np.full(length, np.nan) if episode == 3 else rng.normal(size=length),
    }
    return {key: values.astype(np.float32) for key, values in numbers.items()} | {
        "clock": 1763000000 + np.arange(length) / 30,
        "task": [f"task {(episode + frame // 6) % 3}" for frame in range(length)],
        **({} if name == "blind" else {TOP: marked_frames(episode, length) // _TINT}),
    }


class Draw(random.Random):
    def maybe(self, chance, **settings):
        return settings if self.random() < chance else {}


def draw_config(seed, robots, scratch):
    """Returns a config as a plain dict. Its statistics, if it needs any, go into `scratch`."""
    draw = Draw(seed)
    names = draw.sample(sorted(LENGTHS), draw.choice([1, 2, 2, 3, 3]))
    datasets = [_dataset(draw, name, robots) for name in names]
    if draw.random() < 0.6:
        for entry, weight in zip(datasets, [2, *draw.choices([0, 0.5, 1, 5], k=2)], strict=False):
            entry["weight"] = weight
    mixture = {"datasets": datasets, "validation_seed": draw.randrange(9)}
    mixture |= draw.maybe(0.5, validation_fraction=draw.choice([0.1, 0.25, 0.4]))
    sample = {"streams": _streams(draw, names), "fps": draw.choice(["native", 10, 30])}
    sample["norm_stats"] = str(scratch / draw.choice(["stats", "stats", "pooled.json"]))
    sample |= draw.maybe(0.3, hook=f"{_CODE}:mirror_state")
    transforms = draw.sample(["reverse_state", "shake_state"], draw.choice([0, 0, 1, 2]))
    sample["transforms"] = [f"{_CODE}:{name}" for name in sorted(transforms)]
    loader = {
        "decode_workers": 0,
        "seed": draw.randrange(99),
        "batch_size": draw.choice([4, 7, 16]),
    }
    loader |= draw.maybe(0.5, passes=draw.choice([1, 1, 2])) | draw.maybe(0.15, shuffle=False)
    loader |= draw.maybe(0.4, block_size=draw.choice([12, 20, 64]))
    loader |= draw.maybe(0.3, run_length=draw.choice([1, 4])) | draw.maybe(0.3, frame_cache_gb=0)
    # These only switch off refusals, so on sound data they must change no sample.
    sample["streams"]["actions"] |= draw.maybe(0.3, allow_delta_jumps=True)
    sample["streams"]["state"] |= draw.maybe(0.3, allow_name_mismatch=True)
    mixture |= draw.maybe(0.3, skip_timestamp_check="warn")
    config = {"mixture": mixture, "sample": sample, "loader": loader}
    config = _with_clips(draw, config, is_whole=seed % 2 == 1)  # The other half tests the padding.
    config["loader"] |= draw.maybe(0.5, shards=draw.choice([2, 3, 8]))
    config["loader"] |= draw.maybe(0.3, strict_batch_order=True)
    for entry in (entry for entry in config["mixture"]["datasets"] if entry["name"] != "blind"):
        turn = {"rotate": draw.choice([0, 90, 180, 270])}
        turn |= draw.maybe(0.5, flip=draw.choice(["vertical", "horizontal"]))
        entry |= draw.maybe(0.4, pictures={TOP: turn})
    for entry in (entry for entry in config["mixture"]["datasets"] if "pictures" in entry):
        entry["pictures"][TOP] |= draw.maybe(0.5, channels="bgr")
    return config


def _with_clips(draw, config, is_whole):
    """Adds strides, histories, late cameras and whole windows that leave each dataset frames."""
    for _ in range(50):
        changed = copy.deepcopy(config)
        entries, streams = changed["mixture"]["datasets"], changed["sample"]["streams"]
        for name, stream in streams.items():
            if name in ("state", "top") and draw.random() < 0.5:
                stream.pop("offsets", None)
                stream[draw.choice(["history", "horizon"])] = draw.choice([1, 2, 3])
            if is_whole and stream.get("horizon", 0) > 2:  # At 10 Hz, few longer windows fit.
                stream |= draw.maybe(0.5, horizon=2)
            if stream.keys() & {"history", "horizon"}:
                stream |= draw.maybe(0.5, stride=draw.choice([1, 2, 2, 3]))
            stream |= draw.maybe(0.15, whole_windows=not is_whole)
        for entry in (entry for entry in entries if entry["name"] != "blind"):
            entry |= draw.maybe(0.4, camera_lag={TOP: draw.choice([-1, 1, 2])})
        if is_whole:
            changed["sample"]["whole_windows"] = True
        if _has_frames(changed):
            return changed
    return config


def with_other_frames(draw, config, scratch, missing=0):
    """Returns the config with other episodes, margins or rules. It may edit a table in `scratch`.

    It names none of the last `missing` episodes.
    """
    for _ in range(50):
        changed = copy.deepcopy(config)
        for entry in changed["mixture"]["datasets"]:
            later = range(1, len(LENGTHS[entry["name"]]) - missing)
            entry |= draw.maybe(0.5, exclude_episodes=draw.sample(later, draw.choice([0, 1, 2])))
            entry |= draw.maybe(0.1, episodes=[0, *draw.sample(later, 2)])
            entry |= draw.maybe(0.2, drop_last=draw.choice([0, 1, 3]))
            entry |= draw.maybe(0.15, where=draw.choice(sorted(WHERE)))
            entry |= draw.maybe(0.1, frame_weight=draw.choice(sorted(FRAME_WEIGHT)))
            if draw.random() < 0.3:
                table = _write_labels(draw, entry["name"], scratch)
                entry |= {"tables": {"labels": str(table)}, "where": "labels.grade > 0"}
        if _has_frames(changed):
            return changed
    return config


def _write_labels(draw, name, scratch):
    rows = [
        f"{episode},{frame},{draw.randrange(4)}\n"
        for episode, length in enumerate(LENGTHS[name])
        for frame in range(length)
    ]
    (path := scratch / f"{name}.csv").write_text(
        "episode_index,frame_index,grade\n" + "".join(rows)
    )
    return path


def _has_frames(config):
    """Episode 0 is never held out, and the young robots have it too."""
    numbers = range(len(config["mixture"]["datasets"]))
    kept = (reference.frame_weights(config, number, TWINS) for number in numbers)
    return all(sum(episode == 0 for episode, _ in frames) >= 2 for frames in kept)


def _dataset(draw, name, robots):
    entry = {"path": str(robots / name), "name": name}
    if name == "servo":
        entry |= draw.maybe(
            0.7, transform=f"{_CODE}:to_radians", inverse_transform=f"{_CODE}:to_degrees"
        )
    if name == "blind":
        entry["rename"] = {"qpos": "observation.state"}
    return (
        entry
        | draw.maybe(0.4, where=draw.choice(sorted(WHERE)))
        | draw.maybe(0.4, frame_weight=draw.choice(sorted(FRAME_WEIGHT)))
        | draw.maybe(0.2, drop_first=1)
        | draw.maybe(0.2, drop_last=2)
        | draw.maybe(0.2, exclude_episodes=[2])
        | draw.maybe(0.15, validation_episodes=[1])
        | draw.maybe(0.2, prompts=PROMPTS)
        | draw.maybe(0.5, group="shared")
        | draw.maybe(0.4, rescale=_rescale(draw, 4 if name == "servo" else 3))
    )


def _rescale(draw, width):
    each = {"scale": [0.5, -2, 3, 0.1][:width], "offset": [1, 0, -2, 0.5][:width]}
    streams = draw.sample(["state", "actions"], draw.choice([1, 2, 2]))
    return {name: draw.choice([{"scale": 0.25}, {"offset": -1}, each]) for name in streams}


def _streams(draw, names):
    def normalize():
        return draw.maybe(0.7, normalize=draw.choice(["zscore", "zscore", "minmax", "quantile"]))

    padding = draw.maybe(1 if "servo" in names and len(names) > 1 else 0.3, pad_to=6)
    state = {"source": "observation.state"} | draw.maybe(0.5, offsets=[-2, 0])
    actions = {"source": "action"} | draw.maybe(0.8, horizon=draw.choice([1, 3, 5]))
    actions |= draw.maybe(0.5, delta="state", **draw.maybe(0.5, delta_dims=[0, 2]))
    streams = {"state": state | padding | normalize(), "actions": actions | padding | normalize()}
    for stream in streams.values():
        stream["allow_unlike_units"] = True  # The servo's are, where it has no transform.
    if draw.random() < 0.4:
        pose = {"rotation": "quaternion_xyzw", "output": "rot6d_rows"}
        streams["eef"] = {"source": "observation.eef", "poses": [pose | {"start": 2}]}
        streams["target"] = {"source": "target", "horizon": 2, "poses": [pose | {"start": 0}]}
        streams["target"] |= draw.maybe(0.7, delta="eef") | draw.maybe(0.3, pad_to=12) | normalize()
    streams |= draw.maybe(0.3, clock={"source": "clock", "float_dtype": "float64"})
    streams |= draw.maybe(0.3, score={"source": "score", "horizon": 2, "allow_nonfinite": True})
    if draw.random() < 0.5:
        streams["top"] = {"source": TOP, "size": draw.choice([[32, 96], [16, 48], [24, 36]])}
        streams["top"] |= draw.maybe(0.4, offsets=[-3, 0])
        streams["top"] |= draw.maybe(1 if "blind" in names else 0.2, optional=True)
    return streams
