"""Finds out from a run's metrics why it waited for data, and what to change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ingest

DATA_BOUND = 0.05  # A run that waits for data for more of its time is limited by the loader.
_CACHED = 0.9  # Above this share of cached frames, the video files hardly matter.
_MIN_STEPS = 10  # Fewer may all have been prefetched while the model was built.


@dataclass(frozen=True)
class Setup:
    """What the advice needs to know about the config and the hardware."""

    frames: int  # In one pass over the data.
    spare_cpus: float  # Those that the trainers' own threads leave.
    decode_workers: int | None = None
    is_remote: bool = False  # Whether any dataset is read from a URL.
    has_user_code: bool = False
    caches_frames: bool = True

    @classmethod
    def of(cls, config: "ingest.Config", description: dict[str, Any], spare_cpus: float) -> "Setup":
        """Returns the set-up of a run. `description` is that of its training split."""
        sample, paths = config.sample, [dataset["path"] for dataset in description["datasets"]]
        transforms = [dataset.transform for dataset in config.mixture.datasets]
        return cls(
            frames=description["frames"],
            spare_cpus=spare_cpus,
            decode_workers=config.loader.decode_workers,
            is_remote=any("://" in path and not path.startswith("file:") for path in paths),
            has_user_code=bool(sample.hook or sample.transforms or any(transforms)),
            caches_frames=config.loader.frame_cache_gb != 0,
        )


@dataclass(frozen=True)
class Period:
    """The metrics of a stretch of a run."""

    waiting: float  # The share of its time that the worst rank waited for data.
    samples: int
    stage_s: Mapping[str, float]
    cached: float | None  # The share of camera frames that came from the cache, if there are any.
    workers: int  # All ranks' decode workers at its end.
    max_workers: int  # How many the cores and the memory budget allow.


def diagnose(setup: Setup, whole: Period, late: Period, steps: int) -> tuple[str, str]:
    """Returns the name of what limited a run, and the advice. `late` is the run's second half."""
    if whole.waiting <= DATA_BOUND and steps < _MIN_STEPS:
        return "short", "The run was too short to tell whether the loader keeps up."
    if whole.waiting <= DATA_BOUND:
        return (
            "model",
            "The loader keeps up. For more speed, raise train.workers or loader.batch_size.",
        )
    is_cached = (late.cached or 0) >= _CACHED
    if late.waiting <= DATA_BOUND:
        if is_cached and (whole.cached or 0) < (late.cached or 0):
            return "first_pass", "The waits ended once the first pass had filled the cache."
        return "start", "The waits ended once the loader had started. A longer run waits less."
    stage = max(("decode", "read", "values", "cache"), key=lambda name: late.stage_s.get(name, 0))
    is_first_pass = whole.samples - late.samples < setup.frames  # When `late` began.
    if stage == "read" and setup.is_remote and not is_cached:
        remedy = "train nearer to the storage" if is_first_pass else "raise loader.cache_dir_gb"
        return "remote_reads", f"Remote reads are slow. Raise loader.read_threads, or {remedy}."
    if setup.spare_cpus < 1:
        return "cores", (
            "The trainers' own threads leave no core for loading. Lower train.cpus_per_worker or "
            "train.workers, or add CPUs."
        )
    if not late.workers and setup.decode_workers != 0:
        return (
            "start",
            "The run ended before its decode workers had started. A longer one waits less.",
        )
    pool = _pool_advice(setup, late)
    if stage == "decode" and not is_cached:
        if setup.caches_frames and is_first_pass:
            return "first_pass", (
                "The first pass decodes the video, and later ones read the cache. If the frames do "
                f"not fit in it, run `ingest prepare` once. {pool}"
            )
        return "decoding", (
            "Decoding is the slowest stage. Give loader.frame_cache_gb room for all frames, or run "
            f"`ingest prepare` once. {pool}"
        )
    if stage == "values" and setup.has_user_code:
        return "user_code", f"Your hook or transforms take the most time. Speed them up. {pool}"
    if stage == "read" and is_cached:
        return "cache", (
            f"The frames are cached, but the model takes them faster than they are copied. {pool} "
            "A cache that is larger than the memory also needs a fast disk."
        )
    if stage == "cache":
        return "cache", "Writing the frame cache is slow. Put loader.cache_dir on a fast disk."
    if stage == "read":
        return "local_reads", (
            "Reading the files takes the most time. Raise loader.cache_mb, and on a network disk "
            f"loader.read_threads. {pool}"
        )
    return "workers", f"Samples are made too slowly. {pool}"


def _pool_advice(setup: Setup, late: Period) -> str:
    """Says how to get more decode workers."""
    if setup.decode_workers is not None:
        return (
            f"loader.decode_workers is {setup.decode_workers}. Unset it, and the pool grows while "
            "the trainer waits."
        )
    if late.workers < late.max_workers:
        return "The pool of workers was still growing, so a longer run will wait less."
    remedy = (
        "Add CPUs" if late.workers >= setup.spare_cpus else "Raise loader.memory_gb, or free CPUs"
    )
    return f"The pool is at its limit of {late.workers}. {remedy}."
