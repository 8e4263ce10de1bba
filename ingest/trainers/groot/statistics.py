"""Computes GR00T's statistics for each dataset, and merges them. It writes no file."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import ingest
from ingest.trainers.batches import Batch
from ingest.trainers.groot.batches import Modalities

# By modality ("state", "action", "relative_action"), then by key, then by statistic.
Statistics = dict[str, dict[str, dict[str, Any]]]
NAMES = "min", "max", "mean", "std", "q01", "q99"
_FRAMES_FOR_UNITS = 8192


def compute(frames: ingest.Config, samples: ingest.Config, modalities: Modalities) -> Statistics:
    """Measures states and actions over all `frames`, and relative actions by step of `samples`."""
    measured = ingest.pooled_statistics(frames)
    stats: Statistics = {
        modality: {
            key: {name: measured[f"{modality}.{key}"][name] for name in NAMES}
            for key in modalities[modality].modality_keys
        }
        for modality in ("state", "action")
    }
    if references := relative_keys(modalities):
        step = {"call": f"{__name__}:RelativeActions", "args": {"references": references}}
        relative = samples.replace({"sample.transforms": [*samples.sample.transforms, step]})
        measured = ingest.pooled_statistics(relative)
        shape = len(modalities["action"].delta_indices), -1
        stats["relative_action"] = {
            key: {n: np.reshape(measured[f"action.{key}"][n], shape).tolist() for n in NAMES}
            for key in references
        }
    return stats


def check_units(config: ingest.Config, modalities: Modalities) -> None:
    """Refuses a mixture whose datasets have unlike units.

    It compares the whole state and the whole action. Key by key, a joint that one dataset hardly
    moves would look like another unit.
    """
    joined = functools.partial(_join_keys, modalities)
    ingest.pooled_statistics(config, map_sample=joined, max_frames=_FRAMES_FOR_UNITS)


def _join_keys(modalities: Modalities, sample: Batch) -> Batch:
    return {
        name: np.hstack([sample[f"{name}.{key}"][-1] for key in modalities[name].modality_keys])
        for name in ("state", "action")
    }


def relative_keys(modalities: Modalities) -> dict[str, list[str]]:
    """Maps each relative action to its reference state, and "joints" or its pose's format."""
    action = modalities["action"]
    return {
        key: [cfg.state_key or key, cfg.format.value if cfg.type.value == "eef" else "joints"]
        for key, cfg in zip(action.modality_keys, action.action_configs or (), strict=False)
        if cfg.rep.value == "relative"
    }


def merge(by_dataset: Sequence[Statistics], shares: Sequence[float]) -> Statistics:
    """Merges by GR00T's rule: the mixture's mean and std, and the widest range of any dataset."""

    def merge_key(parts: list[dict[str, Any]]) -> dict[str, Any]:
        each = {name: np.array([part[name] for part in parts]) for name in NAMES}
        mean = np.average(each["mean"], 0, shares)
        variance = np.average(each["std"] ** 2 + (each["mean"] - mean) ** 2, 0, shares)
        result = {"mean": mean, "std": np.sqrt(variance)}
        result |= {name: each[name].min(0) for name in ("min", "q01")}
        result |= {name: each[name].max(0) for name in ("max", "q99")}
        return {name: result[name].tolist() for name in NAMES}

    return {
        modality: {key: merge_key([stats[modality][key] for stats in by_dataset]) for key in keys}
        for modality, keys in by_dataset[0].items()
    }


@dataclass(frozen=True)
class RelativeActions:
    """A transform that makes actions relative, as GR00T's processor does, but for whole batches.

    It lays a window's steps side by side, so that each gets statistics of its own.
    """

    references: Mapping[str, Sequence[str]]  # As `relative_keys` gives them.

    def __call__(self, batch: Batch, rng: object = None) -> Batch:
        for key, (state_key, form) in self.references.items():
            actions, states = (
                batch[name].reshape(*batch[name].shape[:2], -1).astype(np.float64)
                for name in (f"action.{key}", f"state.{state_key}")
            )
            if actions.shape[-1] != states.shape[-1]:
                raise ingest.ConfigError(
                    f"action.{key} is relative to state.{state_key}, but they are "
                    f"{actions.shape[-1]} and {states.shape[-1]} wide. Correct meta/modality.json, "
                    "or the action's state_key."
                )
            reference = states[:, -1:]
            is_pose = form != "joints"
            moves = _relative_poses(actions, reference, form) if is_pose else actions - reference
            batch[f"action.{key}"] = moves.reshape(len(moves), 1, -1).astype(np.float32)
        return batch

    for_validation = __call__


def _relative_poses(poses: np.ndarray, reference: np.ndarray, form: str) -> np.ndarray:
    """Expresses poses in the frame of the reference."""
    if poses.shape[-1] != {"xyz+rot6d": 9, "xyz+rotvec": 6}.get(form):
        raise ingest.ConfigError(
            f"A relative end-effector action has the format {form!r} and {poses.shape[-1]} "
            "dimensions. Give it XYZ_ROT6D and 9, or XYZ_ROTVEC and 6."
        )
    inverse = _matrices(reference[..., 3:]).swapaxes(-1, -2)
    positions = (inverse @ (poses - reference)[..., :3, None])[..., 0]
    matrices = (inverse @ _matrices(poses[..., 3:])).reshape(-1, 3, 3)
    rotations = (
        matrices[:, :2] if form == "xyz+rot6d" else Rotation.from_matrix(matrices).as_rotvec()
    )
    return np.concatenate([positions, rotations.reshape(*positions.shape[:2], -1)], -1)


def _matrices(rotations: np.ndarray) -> np.ndarray:
    """Converts rotation vectors, or GR00T's 6D form (a matrix's first two rows), to matrices."""
    if rotations.shape[-1] == 3:
        matrices = Rotation.from_rotvec(rotations.reshape(-1, 3)).as_matrix()
        return np.reshape(matrices, (*rotations.shape, 3))
    first = rotations[..., :3] / np.linalg.norm(rotations[..., :3], axis=-1, keepdims=True)
    second = rotations[..., 3:] - (first * rotations[..., 3:]).sum(-1, keepdims=True) * first
    second /= np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], -2)
