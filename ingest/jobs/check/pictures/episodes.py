"""One task of the picture checks: decodes episodes at a small size, and analyses each camera."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ingest.arrays import Floats
from ingest.catalog import Catalog, DatasetEntry, open_dataset
from ingest.catalog.build import join_datasets
from ingest.config import Config, DatasetConfig
from ingest.errors import DataError
from ingest.jobs.check.pictures.lag import (
    MIN_MATCHED_ROWS,
    Lag,
    estimate_drift,
    estimate_lag,
    match,
)
from ingest.jobs.check.pictures.motion import SIZE, Pictures, joint_motion, picture_motion
from ingest.jobs.check.pictures.outages import Outage, find_outages
from ingest.jobs.check.pictures.swaps import Signature, camera_signature
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.numbers.build import build_transforms
from ingest.samples.report import Report

_STATE = "state of the robot"
# Without `deep`, a dataset's sample costs about so many 640×480 frames, within the other limits.
_BUDGET_FRAMES, _MIN_EPISODES, _MAX_EPISODES, _MAX_ROWS = 8000, 6, 64, 1500
_CHUNK_ROWS, _MIN_ROWS, _PLOTTED_ROWS = 512, 10, 600
_UNCHECKED = {"allow_nonfinite": True, "float_dtype": "float32"}
_UNSET = (
    *("sources", "delta_dims", "poses", "transform", "rescale"),
    *("prompts", "rename", "camera_lag"),
)


@dataclass(frozen=True)
class CameraAnalysis:
    """What the picture checks keep of one camera in one episode, in place of its frames."""

    lag: Lag
    scores: Floats | None  # [PARTS, LAGS], or None if there was no motion to match.
    drift: tuple[int, int] | None  # The lag at the start and at the end, if it changes.
    outages: list[Outage]
    signature: Signature
    speeds: Floats  # [rows, 2]: the picture's speed and the joints', for a plot.

    @classmethod
    def of(cls, pictures: Pictures, colour: Floats, joints: Floats, fps: float) -> "CameraAnalysis":
        """Analyses grey `pictures`, given their mean `colour` and the `joints`' velocities."""
        motion, scores, drift = picture_motion(pictures), None, None
        if len(pictures) < MIN_MATCHED_ROWS:
            lag = Lag(None, reason=f"it takes episodes of {MIN_MATCHED_ROWS} or more frames")
        elif not joints.any():
            lag = Lag(None, reason="the robot does not move")
        else:
            scores, local_scores = match(motion, joints)
            lag, drift = estimate_lag(scores), estimate_drift(local_scores)
        outages = find_outages(pictures, joints, fps, lag.frames or 0)
        if drift:
            lag = Lag(None, min(lag.confidence, 0.4), "the lag is not steady")
        speeds = np.column_stack([np.linalg.norm(side, axis=1) for side in (motion, joints)])
        signature = camera_signature(colour, pictures, motion, joints)
        return cls(lag, scores, drift, outages, signature, speeds[:_PLOTTED_ROWS])


@dataclass(frozen=True)
class EpisodeAnalysis:
    """The analysis of each camera over the `rows` of one episode."""

    index: int  # The episode's `episode_index`.
    rows: range
    cameras: dict[str, CameraAnalysis] = field(default_factory=dict)  # By stored key.
    joint_ranges: Floats | None = None
    problem: str | None = None  # Why it could not be analysed.


def camera_keys(dataset: DatasetEntry) -> list[str]:
    """Returns the cameras to check. A tactile sensor's picture does not follow the joints."""
    keys = [key for key, feature in dataset.features.items() if feature.is_camera]
    return [key for key in keys if "tactile" not in key.lower()]


def state_keys(dataset: DatasetEntry) -> list[str]:
    """Returns the stored features that hold the robot's state. Actions run ahead of it."""
    rename = dataset.config.rename
    names = {
        key: rename.get(key, key).lower()
        for key, feature in dataset.info.features.items()
        if feature.kind == "number" and feature.dtype != "bool" and len(feature.shape) <= 1
    }
    streams = [b for name, b in dataset.bindings.items() if name in ("state", "observation.state")]
    words = "state", "joint", "qpos", "proprio"
    choices = [
        [key for key, name in names.items() if name == "observation.state"],
        [p.feature.key for binding in streams for p in binding.parts if p.feature.key in names],
        [k for k, name in names.items() if "action" not in name and any(w in name for w in words)],
    ]
    return list(dict.fromkeys(next(filter(None, choices), [])))


def analysis_catalog(config: Config, dataset: DatasetEntry) -> Catalog:
    """Opens the dataset with its state and small cameras as streams, and no lag corrected."""
    streams = {key: {"size": SIZE, "fit": "stretch", **_UNCHECKED} for key in camera_keys(dataset)}
    streams[_STATE] = {"source": state_keys(dataset), **_UNCHECKED}
    defaults = DatasetConfig(path=dataset.config.path).model_dump(include=set(_UNSET))
    changes = {f"mixture.datasets.{dataset.number}.{key}": value for key, value in defaults.items()}
    changes |= {"sample": {"streams": streams}, "mixture.on_error": "fail"}
    config = config.replace(changes | {"loader.batch_size": 1, "loader.decode_device": "cpu"})
    opened = open_dataset(config, dataset.number, dataset.name, "all", applies_rules=False)
    return join_datasets(config, [replace(opened, selection=dataset.selection)])


def choose_rows(dataset: DatasetEntry, deep: bool) -> dict[int, range]:
    """Returns the rows to analyse, by episode slot.

    Without `deep`, it takes evenly spaced episodes, and only the middle of long ones.
    """
    slots = dataset.selection.episode_slots
    slots = slots[dataset.episodes.length[slots] >= _MIN_ROWS]
    lengths = dataset.episodes.length[slots]
    counts = lengths if deep else np.minimum(lengths, _MAX_ROWS)
    chosen = np.arange(len(slots))
    if len(slots) and not deep:
        pixels = [math.prod(dataset.features[key].shape[-2:]) for key in camera_keys(dataset)]
        cost = counts.mean() * sum(max(count / (640 * 480), 0.25) for count in pixels)
        limit = int(np.clip(_BUDGET_FRAMES / cost, _MIN_EPISODES, _MAX_EPISODES))
        chosen = np.unique(np.linspace(0, len(slots) - 1, limit).round().astype(int))
    starts = (lengths - counts) // 2
    return {int(slots[at]): range(starts[at], starts[at] + counts[at]) for at in chosen}


def analyse_episodes(catalog: Catalog, episodes: dict[int, range]) -> list[EpisodeAnalysis]:
    """Analyses the rows of `choose_rows`, in an `analysis_catalog`."""
    maker, found = BlockMaker(catalog, build_transforms(catalog)), []
    (dataset,) = catalog.datasets
    for slot, rows in episodes.items():
        index = int(dataset.episodes.index[slot])
        try:
            found.append(EpisodeAnalysis(index, rows, *_analyse(maker, dataset, slot, rows)))
        except DataError as error:
            found.append(EpisodeAnalysis(index, rows, problem=str(error)))
    return found


def _analyse(
    maker: BlockMaker, dataset: DatasetEntry, slot: int, rows: range
) -> tuple[dict[str, CameraAnalysis], Floats]:
    """Returns the analysis of each camera in one episode, and the range of each joint."""
    keys, states = camera_keys(dataset), []
    greys: dict[str, list[np.ndarray]] = {key: [] for key in keys}
    colours = dict.fromkeys(keys, np.zeros(SIZE))
    for start in rows[::_CHUNK_ROWS]:
        chunk = np.arange(start, min(start + _CHUNK_ROWS, rows.stop))
        block = maker.make(Samples.of_episode(dataset.number, slot, chunk), Report())
        states.append(block[_STATE])
        for key in keys:
            greys[key].append(block[key].mean(axis=1, dtype=np.float32).astype(np.float16))
            colours[key] = colours[key] + block[key].sum(axis=0, dtype=np.float64) / len(rows)
    state = np.concatenate(states).reshape(len(rows), -1)
    joints, cameras = joint_motion(state), {}
    for key in keys:
        pictures, colour = np.nan_to_num(np.concatenate(greys.pop(key))), colours[key]
        if len(colour) == 1:  # Depth, which is scaled to grey levels.
            scale = 255 / max(float(np.quantile(pictures[::16].astype(np.float32), 0.98)), 1e-3)
            pictures, colour = np.clip(pictures * np.float32(scale), 0, 255), colour * scale
        grey = np.rint(pictures).astype(np.uint8)
        cameras[key] = CameraAnalysis.of(grey, colour, joints, dataset.info.fps)
    return cameras, np.ptp(state, axis=0)
