"""Adds to a checkpoint's processors what the loader did to each robot's frames and numbers.

Training runs without these steps, since its batches have been through them. So they are written
only into the saved files, where they name their classes: overrides, which LeRobot's tools give by
registry name, then pass them by.
"""

import importlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers import settings
from ingest.trainers.lerobot import policies as lerobot_policies
from ingest.trainers.lerobot import statistics as lerobot_statistics
from ingest.trainers.lerobot.robots import Stream, as_stored, streams_of
from ingest.trainers.options import Options
from ingest.trainers.serving import NO_SERVING, centre, centre_crops, refuse_unservable

logger = logging.getLogger("ingest")
Step = dict[str, Any]  # As in a processor's JSON file.
_TRAINING = "{}_training.json"
_NAME_ONE = " To serve only one dataset's robot by default, add --ingest.serve=DATASET."
_RENAME = "lerobot.processor.rename_processor.RenameObservationsProcessorStep"
_RESIZE = "lerobot.processor.hil_processor.ImageCropResizeProcessorStep"
_RESIZE_SOME = "lerobot.policies.lawam.processor_lawam.LaWAMResizeImagesProcessorStep"  # Since 0.7.
_AFFINE = "lerobot.processor.normalize_processor.UnnormalizerProcessorStep"
_SELECT = "lerobot.processor.joint_reorder_processor.JointReorderProcessorStep"  # Since 0.7.1.
_PAD = "lerobot.policies.evo1.processor_evo1.Evo1PadStateProcessorStep"  # Since 0.6.
_UNPAD = "lerobot.policies.evo1.processor_evo1.Evo1ActionProcessorStep"
_OUR_INPUTS = "ingest.trainers.lerobot_steps.RobotInputs"
_OUR_ACTIONS = "ingest.trainers.lerobot_steps.RobotActions"


@dataclass(frozen=True)
class Robot:
    """One dataset, with its keys as they are after `--rename_map`."""

    inputs: dict[str, Stream]
    action: Stream | None
    features: list[str]
    has_declared_sizes: bool


@dataclass(frozen=True)
class Steps:
    """One processor's added steps: in its default file, and in each robot's own."""

    default: list[Step]
    by_robot: dict[str, list[Step]]

    def add_to(self, file: Path, *, first: bool) -> None:
        """Adds them at the start, after any renaming, or else at the end. Keeps the plain file."""
        if not any(self.by_robot.values()):
            return
        saved = json.loads(file.read_bytes())
        own = saved["steps"]
        renames = bool(own) and own[0].get("registry_name") == "rename_observations_processor"
        at = int(renames) if first else len(own)
        files = {f"{file.stem}.{name}.json": steps for name, steps in self.by_robot.items()}
        files |= {_TRAINING.format(file.stem): [], file.name: self.default}
        for name, steps in files.items():
            content = saved | {"steps": [*own[:at], *steps, *own[at:]]}
            file.with_name(name).write_text(json.dumps(content, indent=2))


def training_files(pretrained: Any, revision: str | None) -> dict[str, str]:
    """Arguments with which `make_pre_post_processors` loads a checkpoint without our steps."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    found = {}
    for kind in ("preprocessor", "postprocessor"):
        name = _TRAINING.format(f"policy_{kind}")
        try:
            if Path(pretrained).exists():
                Path(pretrained, name).stat()
            else:
                hf_hub_download(str(pretrained), name, revision=revision)
        except (FileNotFoundError, EntryNotFoundError):
            continue
        found[f"{kind}_config_filename"] = name
    return found


def steps_for(cfg: Any, config: ingest.Config, options: Options) -> tuple[Steps, ...]:
    """The steps of the preprocessor and of the postprocessor, unless the user is to do them.

    Raises:
        ConfigError: No step can redo one of the settings.
    """
    names = config.mixture.names()
    if options.serve not in (None, NO_SERVING, *names):
        raise ingest.ConfigError(
            f"--ingest.serve is {options.serve!r}. Give {NO_SERVING}, or one of {names}."
        )
    if options.serve == NO_SERVING:
        return ()
    crops = centre_crops(config)
    robots = _robots(cfg, config, options, crops or {}) if crops or _changes_streams(config) else {}
    partial = [name for name, r in robots.items() if r.action and r.action.order() is None]
    others = {
        "sample.transforms that are not random": crops is None,
        f"an action that is joined from several keys, or is part of one ({partial})": partial,
    }
    if not refuse_unservable(config, options, others) or not robots:
        return ()
    files = _file_names(names)
    robots = {files[name]: robot for name, robot in robots.items()}
    pre = {name: _input_steps({name: robot}) for name, robot in robots.items()}
    post = {name: _action_steps(name, robot.action) for name, robot in robots.items()}
    if options.serve:
        defaults = pre[files[options.serve]], post[files[options.serve]]
    else:
        defaults = _input_steps(robots), _shared_action_steps(robots)
    if any(step["class"] in (_OUR_INPUTS, _OUR_ACTIONS) for own in defaults for step in own):
        logger.warning(
            "Warning: No steps of LeRobot's own serve %s, so loading these checkpoints will need "
            "ingest and, from LeRobot 0.7, trust_remote_code.%s",
            options.serve or " and ".join(names[:5]),
            "" if options.serve or len(names) == 1 else _NAME_ONE,
        )
    return Steps(defaults[0], pre), Steps(defaults[1], post)


def _changes_streams(config: ingest.Config) -> bool:
    streams, datasets = (config.sample.streams or {}).values(), config.mixture.datasets
    by_stream = any(own.source or own.size or own.pad_to for own in streams)
    return by_stream or any(own.rename or own.sources or own.rescale for own in datasets)


def _robots(
    cfg: Any, config: ingest.Config, options: Options, crops: Mapping[str, list[int]]
) -> dict[str, Robot]:
    def renamed(key: str) -> str:
        return str(cfg.rename_map.get(key, key))

    about = ingest.describe(ingest.parse_config(config, ["sample.transforms=[]"]))
    cameras = [key for key, kind in about["streams"].items() if kind in ("rgb", "depth")]
    read = about["streams"].keys() - lerobot_policies.unread(cfg, about["streams"]) | {*cameras}
    # Without a config, any other size only corrects the one that info.json declares.
    resized = cameras if options.config else settings.overridden_streams(options, cameras)
    statistics = (options.statistics or {}) if options.config else {}
    padding = {key: lerobot_statistics.padding(key, own) for key, own in statistics.items()}
    robots = {}
    for number, dataset in enumerate(about["datasets"]):
        keys = [key for key in about["streams"] if key in read and key not in dataset["absent"]]
        streams = {
            renamed(key): replace(
                stream,
                sources=[[renamed(source), indices] for source, indices in stream.sources],
                size=stream.size if key in resized else None,
                crop=crops.get(key),
            )
            for key, stream in streams_of(config, number, keys, padding).items()
        }
        fitted = [key for key in keys if streams[renamed(key)].size]
        robots[dataset["name"]] = Robot(
            {key: stream for key, stream in streams.items() if key.startswith("observation.")},
            streams.get("action"),
            [*map(renamed, dataset["features"])],
            not fitted or _is_readable(as_stored(config, number, fitted)),
        )
    return robots


def _is_readable(config: ingest.Config) -> bool:
    """Frames that are not resized must have the size that the dataset declares."""
    try:
        ingest.dataset(config, split="all")[0]
    except (ingest.DataError, IndexError):
        return False
    return True


def _file_names(names: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, name in enumerate(names):
        plain = re.sub(r"[^\w.-]", "_", name)[:50]
        found[name] = f"{plain}-{number}" if plain in found.values() else plain
    return found


def _input_steps(robots: Mapping[str, Robot]) -> list[Step]:
    """Steps that are right for all these robots: LeRobot's if there are such, or else ours."""
    renames = {name: _renames(robot) for name, robot in robots.items()}
    union = {key: new for own in renames.values() for key, new in own.items()}
    first, *others = map(_lerobot_steps, robots.values())
    agree = all(union.get(k) == renames[n].get(k) for n, r in robots.items() for k in r.features)
    if first is not None and agree and all(own == first for own in others):
        return [*_renaming(union), *first]
    return [_ours(_OUR_INPUTS, {name: robot.inputs for name, robot in robots.items()})]


def _renames(robot: Robot) -> dict[str, str]:
    """Gives each source its stream's name, and moves aside any feature that has that name."""
    new = {stream.sources[0][0]: key for key, stream in robot.inputs.items()}
    aside = [key for key in robot.inputs if key in robot.features and key not in new]
    return {k: v for k, v in new.items() if k != v} | {k: f"unused.{k}" for k in aside}


def _lerobot_steps(robot: Robot) -> list[Step] | None:
    """What follows the renaming, or None if LeRobot lacks a step for some of it."""
    inputs, steps, affine = robot.inputs, [], {}
    sources = [source for stream in inputs.values() for source, _ in stream.sources]
    if not len(inputs) == len(sources) == len(set(sources)):
        return None
    if chosen := {key: own.sources[0][1] for key, own in inputs.items() if own.sources[0][1]}:
        if not _exists(_SELECT):
            return None
        steps.append(_step(_SELECT, observation_indices=chosen))
    for key, stream in inputs.items():
        rest = stream.padding[stream.width :]
        if stream.padding and key == "observation.state" and stream.shapes[0] and _exists(_PAD):
            steps.append(_step(_PAD, max_state_dim=len(stream.padding)))
        elif rest:
            return None
        if stream.scale or any(rest):
            scale, offset = stream.scale or [1] * stream.width, stream.offset or [0] * stream.width
            affine[key] = scale + [1] * len(rest), offset + rest
    # `lerobot-train` may fine-tune with these steps. It must learn what the postprocessor undoes.
    if (action := robot.action) and action.sources[0][1] and _exists(_SELECT):
        steps.append(_step(_SELECT, action_indices=action.sources[0][1]))
    if action and action.scale:
        steps += _affine({"action": (action.scale, action.offset)}, "ACTION")
    pixels = _pixel_steps(robot)
    return None if pixels is None else [*steps, *_affine(affine, "STATE"), *pixels]


def _pixel_steps(robot: Robot) -> list[Step] | None:
    """A resize, and then a crop, which pads with black where it reaches beyond the frame."""
    scaled: dict[tuple[int, ...], list[str]] = {}
    boxes = {}
    for key, stream in robot.inputs.items():
        if not (stream.size or stream.crop):
            continue
        (channels, *stored), corner = stream.shapes[0], np.zeros(2, int)
        if channels != 3 or "image" not in key or not robot.has_declared_sizes:
            return None  # LeRobot's step takes keys with that word, and clamps depth to 1.
        size = inner = stream.size or stored
        if stream.size:
            inner, corner = _geometry(stored, size, stream.fit)
            scaled.setdefault(tuple(inner), []).append(key)
        if stream.crop:
            corner, size = corner + [own.start for own in centre(size, stream.crop)], stream.crop
        if corner.any() or inner != size:
            boxes[key] = [*corner.tolist(), *size]
    cameras = [key for key in robot.inputs if "image" in key]
    if _exists(_RESIZE_SOME):
        steps = [_step(_RESIZE_SOME, image_features=k, image_hw=[*hw]) for hw, k in scaled.items()]
    elif all(keys == cameras for keys in scaled.values()):
        steps = [_step(_RESIZE, resize_size=[*hw]) for hw in scaled]
    else:
        return None
    return [*steps, _step(_RESIZE, crop_params_dict=boxes)] if boxes else steps


def _geometry(stored: list[int], size: list[int], fit: Any) -> tuple[list[int], np.ndarray]:
    """The size that a frame is scaled to, and the result's top left corner in that frame."""
    if fit == "crop":
        ratio = min(stored[0] / size[0], stored[1] / size[1])
        inner = [max(wanted, round(own / ratio)) for own, wanted in zip(stored, size, strict=True)]
        return inner, np.subtract(inner, size) // 2
    covered = np.argwhere(ingest.resize(np.full((3, *stored), 255, np.uint8), size, fit)[0])
    return (np.ptp(covered, axis=0) + 1).tolist(), -covered.min(axis=0)


def _action_steps(name: str, action: Stream | None) -> list[Step]:
    if action is None:
        return []
    order = action.order() or []
    steps, is_in_order = [], order == sorted(order)
    if not is_in_order or action.width < len(action.padding):
        if _exists(_SELECT):
            steps.append(_step(_SELECT, action_indices=order))
        elif is_in_order and _exists(_UNPAD):
            steps.append(_step(_UNPAD, action_dim=action.width))
        else:
            return [_ours(_OUR_ACTIONS, {name: {"action": action}})]
    if action.scale:
        scale, offset = np.array(action.scale)[order], np.array(action.offset)[order]
        steps += _affine({"action": ((1 / scale).tolist(), (-offset / scale).tolist())}, "ACTION")
    return steps


def _shared_action_steps(robots: Mapping[str, Robot]) -> list[Step]:
    """Robots that differ only in width get the widest one's, of which each takes the first."""
    actions = {name: robot.action for name, robot in robots.items() if robot.action}
    if not actions:
        return []
    widest = max(actions, key=lambda name: actions[name].width)
    if all(not own.scale and own.order() == [*range(own.width)] for own in actions.values()):
        return _action_steps(widest, actions[widest])
    own_steps = [_action_steps("", action) for action in actions.values()]
    if all(steps == own_steps[0] for steps in own_steps):
        return _action_steps(widest, actions[widest])
    return [_ours(_OUR_ACTIONS, {name: {"action": action} for name, action in actions.items()})]


def _affine(factors: Mapping[str, tuple[list[float], list[float]]], kind: str) -> list[Step]:
    """Unnormalising is value * std + mean."""
    features = {key: {"type": kind, "shape": [len(scale)]} for key, (scale, _) in factors.items()}
    stats = {key: {"std": scale, "mean": offset} for key, (scale, offset) in factors.items()}
    step = _step(_AFFINE, features=features, norm_map={kind: "MEAN_STD"}, stats=stats)
    return [step] if factors else []


def _renaming(names: dict[str, str]) -> list[Step]:
    return [_step(_RENAME, rename_map=names)] if names else []


def _ours(path: str, robots: Mapping[str, Mapping[str, Stream]]) -> Step:
    return _step(path, robots={n: {k: asdict(s) for k, s in r.items()} for n, r in robots.items()})


def _step(path: str, **config: Any) -> Step:
    return {"class": path, "config": config}


def _exists(path: str) -> bool:
    module, _, name = path.rpartition(".")
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False
