"""Adds steps to a checkpoint's processors that repeat what the loader did to each robot's data.

Training runs without these steps, since its batches have already been through them. So they are
written only into the saved files. They are named by class, not by registry name, so that the
overrides of LeRobot's tools do not reach them.
"""

import importlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ingest
from ingest.trainers.lerobot.robots import Robot, Stream, describe_robots
from ingest.trainers.options import NO_SERVING, Options
from ingest.trainers.serving import centre_crops, centre_slices, refuse_unservable, turns_pictures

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
class AddedSteps:
    """The steps to add to one processor: in its default file, and in each robot's file."""

    default: list[Step]
    by_robot: dict[str, list[Step]]

    def add_to(self, file: Path, *, first: bool) -> None:
        """Rewrites a saved processor, and keeps a copy without our steps for training.

        With `first` the steps go at the start, after any renaming. Otherwise they go at the end.
        """
        if not any(self.by_robot.values()):
            return
        saved = json.loads(file.read_bytes())
        stock = saved["steps"]
        renames = bool(stock) and stock[0].get("registry_name") == "rename_observations_processor"
        start = int(renames) if first else len(stock)
        files = {f"{file.stem}.{name}.json": steps for name, steps in self.by_robot.items()}
        files |= {_TRAINING.format(file.stem): [], file.name: self.default}
        for name, steps in files.items():
            content = saved | {"steps": [*stock[:start], *steps, *stock[start:]]}
            file.with_name(name).write_text(json.dumps(content, indent=2))


def training_files(pretrained: Any, revision: str | None) -> dict[str, str]:
    """Returns arguments that make `make_pre_post_processors` load the files without our steps."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    arguments = {}
    for kind in ("preprocessor", "postprocessor"):
        name = _TRAINING.format(f"policy_{kind}")
        try:
            if Path(pretrained).exists():
                Path(pretrained, name).stat()
            else:
                hf_hub_download(str(pretrained), name, revision=revision)
        except (FileNotFoundError, EntryNotFoundError):
            continue
        arguments[f"{kind}_config_filename"] = name
    return arguments


def make_steps(cfg: Any, config: ingest.Config, options: Options) -> tuple[AddedSteps, ...]:
    """Returns the steps for the preprocessor and the postprocessor, or () if none are to be added.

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
    needs_steps = crops or _changes_streams(config) or turns_pictures(config)
    robots = describe_robots(cfg, config, options, crops or {}) if needs_steps else {}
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
    if any(step["class"] in (_OUR_INPUTS, _OUR_ACTIONS) for steps in defaults for step in steps):
        logger.warning(
            "Warning: No steps of LeRobot's own serve %s, so loading these checkpoints will need "
            "ingest and, from LeRobot 0.7, trust_remote_code.%s",
            options.serve or " and ".join(names[:5]),
            "" if options.serve or len(names) == 1 else _NAME_ONE,
        )
    return AddedSteps(defaults[0], pre), AddedSteps(defaults[1], post)


def _changes_streams(config: ingest.Config) -> bool:
    """Tells whether any stream differs from the stored feature of its name."""
    streams, datasets = (config.sample.streams or {}).values(), config.mixture.datasets
    by_stream = any(s.source or s.size or s.pad_to for s in streams)
    return by_stream or any(d.rename or d.sources or d.rescale for d in datasets)


def _file_names(names: list[str]) -> dict[str, str]:
    """Maps each dataset's name to a unique one that is safe in a file name."""
    stems: dict[str, str] = {}
    for number, name in enumerate(names):
        stem = re.sub(r"[^\w.-]", "_", name)[:50]
        stems[name] = f"{stem}-{number}" if stem in stems.values() else stem
    return stems


def _input_steps(robots: Mapping[str, Robot]) -> list[Step]:
    """Returns steps that are right for all these robots: LeRobot's if possible, or else ours."""
    renames = {name: _renames(robot) for name, robot in robots.items()}
    union = {key: new for mapping in renames.values() for key, new in mapping.items()}
    first, *others = map(_lerobot_steps, robots.values())
    agree = all(union.get(k) == renames[n].get(k) for n, r in robots.items() for k in r.features)
    if first is not None and agree and all(steps == first for steps in others):
        return [_step(_RENAME, rename_map=union), *first] if union else first
    return [_our_step(_OUR_INPUTS, {name: robot.inputs for name, robot in robots.items()})]


def _renames(robot: Robot) -> dict[str, str]:
    """Gives each source its stream's name, and moves aside any feature that has that name."""
    new = {stream.sources[0][0]: key for key, stream in robot.inputs.items()}
    aside = [key for key in robot.inputs if key in robot.features and key not in new]
    return {k: v for k, v in new.items() if k != v} | {k: f"unused.{k}" for k in aside}


def _lerobot_steps(robot: Robot) -> list[Step] | None:
    """Returns LeRobot's steps for what follows the renaming, or None if it lacks one."""
    inputs, steps, affine = robot.inputs, [], {}
    sources = [source for stream in inputs.values() for source, _ in stream.sources]
    turns = any(stream.rotate or stream.flip for stream in inputs.values())
    if turns or not len(inputs) == len(sources) == len(set(sources)):
        return None
    if chosen := {key: s.sources[0][1] for key, s in inputs.items() if s.sources[0][1]}:
        if not _is_installed(_SELECT):
            return None
        steps.append(_step(_SELECT, observation_indices=chosen))
    for key, stream in inputs.items():
        rest = stream.padding[stream.width :]
        is_state_vector = key == "observation.state" and stream.shapes[0]
        if stream.padding and is_state_vector and _is_installed(_PAD):
            steps.append(_step(_PAD, max_state_dim=len(stream.padding)))
        elif rest:
            return None
        if stream.scale or any(rest):
            scale, offset = stream.scale or [1] * stream.width, stream.offset or [0] * stream.width
            affine[key] = scale + [1] * len(rest), offset + rest
    # `lerobot-train` may fine-tune with these steps, so they must also convert the target actions.
    if (action := robot.action) and action.sources[0][1] and _is_installed(_SELECT):
        steps.append(_step(_SELECT, action_indices=action.sources[0][1]))
    if action and action.scale:
        steps += _affine_steps({"action": (action.scale, action.offset)}, "ACTION")
    pixels = _pixel_steps(robot)
    return None if pixels is None else [*steps, *_affine_steps(affine, "STATE"), *pixels]


def _pixel_steps(robot: Robot) -> list[Step] | None:
    """Returns a resize and then a crop, which pads with black where it exceeds the frame."""
    scaled: dict[tuple[int, ...], list[str]] = {}
    boxes = {}
    for key, stream in robot.inputs.items():
        if not (stream.size or stream.crop):
            continue
        (channels, *stored), corner = stream.shapes[0], np.zeros(2, int)
        if channels != 3 or "image" not in key or not robot.has_declared_sizes:
            return None  # LeRobot's step needs "image" in the key, and clamps depth to 1.
        size = inner = stream.size or stored
        if stream.size:
            inner, corner = _resize_geometry(stored, size, stream.fit)
            scaled.setdefault(tuple(inner), []).append(key)
        if stream.crop:
            corner = corner + [axis.start for axis in centre_slices(size, stream.crop)]
            size = stream.crop
        if corner.any() or inner != size:
            boxes[key] = [*corner.tolist(), *size]
    cameras = [key for key in robot.inputs if "image" in key]
    if _is_installed(_RESIZE_SOME):
        steps = [_step(_RESIZE_SOME, image_features=k, image_hw=[*hw]) for hw, k in scaled.items()]
    elif all(keys == cameras for keys in scaled.values()):
        steps = [_step(_RESIZE, resize_size=[*hw]) for hw in scaled]
    else:
        return None
    return [*steps, _step(_RESIZE, crop_params_dict=boxes)] if boxes else steps


def _resize_geometry(stored: list[int], size: list[int], fit: Any) -> tuple[list[int], np.ndarray]:
    """Returns the size that a frame is scaled to, and the output's top left corner within that."""
    if fit == "crop":
        ratio = min(stored[0] / size[0], stored[1] / size[1])
        inner = [max(size[axis], round(stored[axis] / ratio)) for axis in (0, 1)]
        return inner, np.subtract(inner, size) // 2
    covered = np.argwhere(ingest.resize(np.full((3, *stored), 255, np.uint8), size, fit)[0])
    return (np.ptp(covered, axis=0) + 1).tolist(), -covered.min(axis=0)


def _action_steps(name: str, action: Stream | None) -> list[Step]:
    """Returns the steps that convert the policy's actions to one robot's."""
    if action is None:
        return []
    order = action.order() or []
    steps, is_in_order = [], order == sorted(order)
    if not is_in_order or action.width < len(action.padding):
        if _is_installed(_SELECT):
            steps.append(_step(_SELECT, action_indices=order))
        elif is_in_order and _is_installed(_UNPAD):
            steps.append(_step(_UNPAD, action_dim=action.width))
        else:
            return [_our_step(_OUR_ACTIONS, {name: {"action": action}})]
    if action.scale:
        scale, offset = np.array(action.scale)[order], np.array(action.offset)[order]
        inverse = (1 / scale).tolist(), (-offset / scale).tolist()
        steps += _affine_steps({"action": inverse}, "ACTION")
    return steps


def _shared_action_steps(robots: Mapping[str, Robot]) -> list[Step]:
    """Returns steps for all robots. If they differ only in width, these are the widest one's."""
    actions = {name: robot.action for name, robot in robots.items() if robot.action}
    if not actions:
        return []
    widest = max(actions, key=lambda name: actions[name].width)
    only_pads = all(not a.scale and a.order() == [*range(a.width)] for a in actions.values())
    first, *others = (_action_steps("", action) for action in actions.values())
    if only_pads or all(steps == first for steps in others):
        return _action_steps(widest, actions[widest])
    return [_our_step(_OUR_ACTIONS, {name: {"action": action} for name, action in actions.items()})]


def _affine_steps(factors: Mapping[str, tuple[list[float], list[float]]], kind: str) -> list[Step]:
    """Applies each key's (scale, offset) by unnormalising, which is value * std + mean."""
    features = {key: {"type": kind, "shape": [len(scale)]} for key, (scale, _) in factors.items()}
    stats = {key: {"std": scale, "mean": offset} for key, (scale, offset) in factors.items()}
    step = _step(_AFFINE, features=features, norm_map={kind: "MEAN_STD"}, stats=stats)
    return [step] if factors else []


def _our_step(path: str, robots: Mapping[str, Mapping[str, Stream]]) -> Step:
    return _step(path, robots={n: {k: asdict(s) for k, s in r.items()} for n, r in robots.items()})


def _step(path: str, **config: Any) -> Step:
    return {"class": path, "config": config}


def _is_installed(path: str) -> bool:
    module, _, name = path.rpartition(".")
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False
