"""GR00T's statistics: each dataset's own, merged by its rule. Nothing is written into a dataset."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import ingest
from ingest.trainers.batches import Batch
from ingest.trainers.groot.batches import Modalities
from ingest.trainers.settings import as_tree

# By modality ("state", "action", "relative_action"), then by key, then by statistic.
Statistics = dict[str, dict[str, dict[str, Any]]]
NAMES = "min", "max", "mean", "std", "q01", "q99"
_FRAMES_FOR_UNITS = 8192


def of_dataset(frames: ingest.Config, samples: ingest.Config, modalities: Modalities) -> Statistics:
    """Measures states and actions over all `frames`, and relative actions by step of `samples`."""
    measured = ingest.pooled_statistics(frames)
    found: Statistics = {
        modality: {
            key: {name: measured[f"{modality}.{key}"][name] for name in NAMES}
            for key in modalities[modality].modality_keys
        }
        for modality in ("state", "action")
    }
    if references := relative_keys(modalities):
        tree = as_tree(samples)
        step = {"call": f"{__name__}:Relative", "args": {"references": references}}
        tree["sample"]["transforms"] = [*tree["sample"].get("transforms", ()), step]
        measured = ingest.pooled_statistics(ingest.parse_config(tree))
        shape = len(modalities["action"].delta_indices), -1
        found["relative_action"] = {
            key: {n: np.reshape(measured[f"action.{key}"][n], shape).tolist() for n in NAMES}
            for key in references
        }
    return found


def check_units(config: ingest.Config, modalities: Modalities) -> None:
    """Refuses a mixture whose datasets have unlike units.

    The whole state and the whole action are judged. Alone, a joint that one dataset hardly moves
    would look like another unit.
    """
    joined = functools.partial(_joined, modalities)
    ingest.pooled_statistics(config, map_sample=joined, max_frames=_FRAMES_FOR_UNITS)


def _joined(modalities: Modalities, sample: Batch) -> Batch:
    return {
        name: np.hstack([sample[f"{name}.{key}"][-1] for key in modalities[name].modality_keys])
        for name in ("state", "action")
    }


def relative_keys(modalities: Modalities) -> dict[str, list[str]]:
    """For each relative action, the state that it refers to, and "joints" or its pose's format."""
    action = modalities["action"]
    return {
        key: [own.state_key or key, own.format.value if own.type.value == "eef" else "joints"]
        for key, own in zip(action.modality_keys, action.action_configs or (), strict=False)
        if own.rep.value == "relative"
    }


def merged(each: Sequence[Statistics], shares: Sequence[float]) -> Statistics:
    """Mean and std are those of the mixture. The others are the widest of any dataset."""

    def merge(own: list[dict[str, Any]]) -> dict[str, Any]:
        of = {name: np.array([numbers[name] for numbers in own]) for name in NAMES}
        mean = np.average(of["mean"], 0, shares)
        variance = np.average(of["std"] ** 2 + (of["mean"] - mean) ** 2, 0, shares)
        result = {"mean": mean, "std": np.sqrt(variance)}
        result |= {name: of[name].min(0) for name in ("min", "q01")}
        result |= {name: of[name].max(0) for name in ("max", "q99")}
        return {name: result[name].tolist() for name in NAMES}

    return {
        modality: {key: merge([own[modality][key] for own in each]) for key in keys}
        for modality, keys in each[0].items()
    }


@dataclass(frozen=True)
class Relative:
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
            moves = actions - reference if form == "joints" else _moves(actions, reference, form)
            batch[f"action.{key}"] = moves.reshape(len(moves), 1, -1).astype(np.float32)
        return batch

    for_validation = __call__


def _moves(poses: np.ndarray, reference: np.ndarray, form: str) -> np.ndarray:
    """Expresses poses in the frame of the reference."""
    if poses.shape[-1] != {"xyz+rot6d": 9, "xyz+rotvec": 6}.get(form):
        raise ingest.ConfigError(
            f"A relative end-effector action has the format {form!r} and {poses.shape[-1]} "
            "dimensions. Give it XYZ_ROT6D and 9, or XYZ_ROTVEC and 6."
        )
    inverse = _matrices(reference[..., 3:]).swapaxes(-1, -2)
    positions = (inverse @ (poses - reference)[..., :3, None])[..., 0]
    turns = (inverse @ _matrices(poses[..., 3:])).reshape(-1, 3, 3)
    rotations = turns[:, :2] if form == "xyz+rot6d" else Rotation.from_matrix(turns).as_rotvec()
    return np.concatenate([positions, rotations.reshape(*positions.shape[:2], -1)], -1)


def _matrices(rotations: np.ndarray) -> np.ndarray:
    """From rotation vectors, or from GR00T's 6D form: a matrix's first two rows."""
    if rotations.shape[-1] == 3:
        matrices = Rotation.from_rotvec(rotations.reshape(-1, 3)).as_matrix()
        return np.reshape(matrices, (*rotations.shape, 3))
    first = rotations[..., :3] / np.linalg.norm(rotations[..., :3], axis=-1, keepdims=True)
    second = rotations[..., 3:] - (first * rotations[..., 3:]).sum(-1, keepdims=True) * first
    second /= np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], -2)
