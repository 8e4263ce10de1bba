"""The samples from which a mixture's statistics are computed, each dataset by its share.

They are read in the trainer's own process, without video. Every rank gets the same ones.
"""

import math
from collections.abc import Iterator

import numpy as np
from tqdm.auto import tqdm

import ingest
from ingest.trainers.batches import Sample

MOST_FRAMES = 1 << 18
_RUN = 16  # Neighbouring frames that are taken together, which bounds the episodes that are read.
_WEIGHTED_PASSES = 20  # So many, that it hardly matters which frames come once more than others.
_AT_ONCE = 2048


def weighed_samples(config: ingest.Config, most: int = MOST_FRAMES) -> Iterator[tuple[Sample, int]]:
    """Samples of a config that has no cameras, each with the number of times that it counts."""
    samples = ingest.dataset(config)
    indices, counts = np.unique(_indices(config, samples.frame_weights(), most), return_counts=True)
    with tqdm(total=len(indices), desc="Computing statistics", unit=" frames") as bar:
        for start in range(0, len(indices), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            found = _read(samples, indices[part].tolist(), config.mixture.on_error == "skip")
            yield from ((s, int(n)) for s, n in zip(found, counts[part], strict=True) if s)
            bar.update(len(found))


def require_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ingest.DataError(
            f"{name!r} is NaN or infinite in some frames, so it has no statistics. `ingest check` "
            "lists the episodes to exclude."
        )


def _indices(config: ingest.Config, weights: np.ndarray, most: int) -> np.ndarray:
    """Every frame once if that is possible, and otherwise evenly spaced runs of each dataset."""
    described = ingest.describe(config)
    frames, datasets = described["frames"], described["datasets"]
    goes_by_frames = all(math.isclose(d["share"], d["frames"] / frames) for d in datasets)
    if frames <= most and goes_by_frames and np.allclose(weights, 1):
        return np.arange(frames)
    total, first, found = min(most, _WEIGHTED_PASSES * frames), 0, []
    for dataset in datasets:
        count, own = math.ceil(dataset["share"] * total), dataset["frames"]
        own_weights = weights[first : first + own]
        if not np.allclose(own_weights, 1):  # Evenly spaced by weight.
            points = (np.arange(count) + 0.5) * own_weights.sum() / max(count, 1)
            found.append(first + np.searchsorted(np.cumsum(own_weights), points))
        elif count >= own:
            found.append(first + np.arange(count) * own // count)
        elif count:
            runs, number = math.ceil(count / _RUN), np.arange(count)
            found.append(first + (number // _RUN * own // runs + number % _RUN) % own)
        first += own
    return np.concatenate(found)


def _read(
    samples: ingest.IndexedDataset, indices: list[int], may_skip: bool
) -> list[Sample | None]:
    """None stands for a sample of a faulty episode, which training would skip too."""
    try:
        return list(samples.__getitems__(indices))
    except ingest.DataError:
        if not may_skip:
            raise
    if len(indices) == 1:
        return [None]
    half = len(indices) // 2
    return _read(samples, indices[:half], True) + _read(samples, indices[half:], True)
