"""Compares our batches and statistics with a stock loader's, dataset by dataset."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

import ingest
from ingest.trainers.batches import Batch, TrainerLoader, flatten, seed_generators
from ingest.trainers.settings import as_tree

_BOUND = 1e-4  # The default tolerance of a statistic.
_ROUNDING = 1e-5  # Relative to a statistic's magnitude, since trainers store them in float32.
_EXTENSIONS = ["hook", "transforms", "transform", "inverse_transform", "camera_lag", "prompts"]
_EXTENSIONS += ["poses", "delta", "delta_dims", "pictures"]


class SampleId(NamedTuple):
    """A delivered sample's frame, and its position in the order."""

    dataset_index: int
    episode_index: int
    frame_index: int
    position: int


# Intended differences, which are reported and do not fail. Each reason has a function that takes a
# key of a sample and that sample, and tells whether the reason applies.
Exemptions = dict[str, Callable[[str, SampleId], bool]]


@dataclass(frozen=True)
class SampleCheck:
    """Our batches, and the stock loader's samples of the same episodes and frames.

    The keys of a nested batch are its paths, joined by "/".
    """

    name: str
    ours: TrainerLoader
    stock_batch: Callable[[list[SampleId]], Batch]  # Collated by the stock code.
    left_out: Mapping[str, str] = field(default_factory=dict)  # Keys, each with the reason.
    exemptions: Exemptions = field(default_factory=dict)


@dataclass(frozen=True)
class StatisticsCheck:
    """Two sets of statistics, as {key: {statistic: values}}. All that `stock` has is compared."""

    name: str  # Says which data they describe, and where the stock ones come from.
    ours: Mapping[str, Mapping[str, Any]]
    stock: Mapping[str, Mapping[str, Any]]
    # Tolerances by statistic, as a fraction of the dimension's range, or else of its std.
    bounds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Skipped:
    """Something that cannot be compared, such as a dataset that the stock loader cannot read."""

    name: str
    reason: str


Check = SampleCheck | StatisticsCheck | Skipped


@dataclass(frozen=True)
class _Finding:
    size: float  # The largest difference beyond the bound. Infinite where it is no number.
    text: str


def draw_only_from(config: ingest.Config, index: int) -> ingest.Config:
    """Returns the same mixture, but with all its weight on one dataset."""
    return config.replace({"mixture.datasets.*.weight": 0, f"mixture.datasets.{index}.weight": 1})


def without_extensions(config: ingest.Config, *others: str) -> tuple[ingest.Config, list[str]]:
    """Removes the settings that no stock loader has, and `others`. Also returns those in use."""
    tree = as_tree(config)
    sections = [tree["sample"], *tree["sample"]["streams"].values(), *tree["mixture"]["datasets"]]
    used = [key for key in (*_EXTENSIONS, *others) for part in sections if part.pop(key, None)]
    return ingest.parse_config(tree), list(dict.fromkeys(used))


def seed_each(ids: Iterable[SampleId], seed: int) -> Iterator[SampleId]:
    """Yields each sample after seeding the global generators as our workers do for it."""
    for sample_id in ids:
        seed_generators(seed, sample_id.position)
        yield sample_id


def run_checks(checks: Iterable[Check], count: int, cameras: Collection[str] = ()) -> NoReturn:
    """Prints each key's largest difference, and exits: with 0 if there is none, else with 1.

    It also fails if no sample was compared, or if one of the cameras never was.

    Args:
        checks: What to compare. A generator can open one dataset at a time.
        count: How many batches to compare, of each `SampleCheck`.
        cameras: The keys that hold the policy's pixels.
    """
    torch.set_num_threads(1)  # Workers have one thread too, and rounding depends on the count.
    findings: list[_Finding] = []
    compared: set[str] = set()
    summary = []
    for check in checks:
        if isinstance(check, Skipped):
            summary.append(f"NOT compared: {check.name}. {check.reason}")
            continue
        if isinstance(check, SampleCheck):
            found, samples, notes, failures = _compare_samples(check, count)
            if failures:
                summary.append(
                    f"NOT compared: {len(failures)} of the batches of {check.name}. The stock "
                    f"loader failed with {failures[0]}"
                )
            compared |= found.keys()
            what = f"{samples:,} samples of {check.name}, in {len(found)} keys"
        else:
            found, notes = _compare_statistics(check), []
            what = f"{len(found)} statistics of {check.name}"
        width = max(map(len, found), default=0)
        print(f"\nLargest difference from the stock loader, over {what}")
        for key, finding in sorted(found.items(), key=lambda item: (-item[1].size, item[0])):
            print(f"  {key:<{width}}  {finding.text}")
        for note in notes:
            print(f"  {note}")
        findings += found.values()
        summary.append(f"Compared: {what}.")
    print("", *summary, sep="\n")
    if seen := [camera for camera in cameras if camera in compared]:
        print(f"Cameras compared: {', '.join(seen)}.")
    if mismatches := sum(finding.size > 0 for finding in findings):
        print(f"DIFFERENT in {mismatches} of {len(findings)} keys.")
    elif not compared:
        print("FAILED: no sample was compared.")
    elif unseen := [camera for camera in cameras if camera not in compared]:
        print(f"FAILED: the policy takes {', '.join(unseen)}, of which no pixel was compared.")
    else:
        print(f"Equal in all {len(findings)} keys. For samples the bound is 0, for pixels too.")
        raise SystemExit(0)
    raise SystemExit(1)


def format_error(error: Exception) -> str:
    """Returns an error's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _compare_samples(
    check: SampleCheck, count: int
) -> tuple[dict[str, _Finding], int, list[str], list[str]]:
    """Returns each key's worst finding, the number of samples, notes, and the stock errors."""
    worst: dict[str, _Finding] = {}
    exempt: dict[str, set[SampleId]] = {reason: set() for reason in check.exemptions}
    samples, failures = 0, []
    with check.ours.loader as loader:
        for batch in itertools.islice(loader, count):
            columns = (batch[name].tolist() for name in SampleId._fields)
            ids = [SampleId(*row) for row in zip(*columns, strict=True)]
            found = flatten_keys(check.ours.convert(batch))
            try:
                expected = flatten_keys(check.stock_batch(ids))
            except Exception as error:  # The stock loader may refuse frames that we read.
                failures.append(format_error(error))
                continue
            for key in (found | expected).keys() - check.left_out.keys():
                differences = _differences(found.get(key), expected.get(key), len(ids))
                finding = _Finding(0, f"0  ({_format_type(found.get(key))})")
                for i, (size, what) in differences.items():
                    if reasons := [why for why in exempt if check.exemptions[why](key, ids[i])]:
                        exempt[reasons[0]].add(ids[i])
                    elif size > finding.size:
                        where = "dataset {}, episode {}, frame {}".format(*ids[i])
                        finding = _Finding(size, f"{what}  ({where})")
                worst[key] = max(worst.get(key, finding), finding, key=lambda f: f.size)
            samples += len(ids)
    notes = [f"Known difference, in {len(s)} samples: {why}" for why, s in exempt.items()]
    for reason in dict.fromkeys(check.left_out.values()):
        keys = sorted(key for key, why in check.left_out.items() if why == reason)
        notes.append(f"Not compared, as {reason}: {', '.join(keys)}")
    return worst, samples, notes, failures


def _differences(found: Any, expected: Any, samples: int) -> dict[int, tuple[float, str]]:
    """Returns the size and a description of each difference, by the sample's row in the batch."""
    if found is None or expected is None:
        what = f"only {'the stock loader' if found is None else 'ingest'} has it"
        return dict.fromkeys(range(samples), (np.inf, what))
    if _format_type(found) != _format_type(expected):
        what = f"{_format_type(found)}, but the stock loader's is {_format_type(expected)}"
        return dict.fromkeys(range(samples), (np.inf, what))
    ours, stock = _as_array(found).ravel(), _as_array(expected).ravel()
    is_same = (ours == stock) | ((ours != ours) & (stock != stock))  # NaN equals NaN.
    differences = {}
    for i, part in enumerate(np.array_split(is_same, samples)):
        if not part.all():
            one, other = (np.array_split(side, samples)[i][~part] for side in (ours, stock))
            if _is_text(ours):
                differences[i] = np.inf, f"{one[0]!r}, not {other[0]!r}"
            else:
                size = _distance(one.astype(float), other.astype(float)).max()
                differences[i] = size, f"{size:g}"
    return differences


def _compare_statistics(check: StatisticsCheck) -> dict[str, _Finding]:
    """Returns a finding for each statistic of each key."""
    findings = {}
    for key, statistics in check.stock.items():
        stock = {name: _as_array(values).astype(float) for name, values in statistics.items()}
        scale = stock["max"] - stock["min"] if {"min", "max"} <= {*stock} else stock.get("std", 0)
        for name, expected in stock.items():
            given = check.ours.get(key, {}).get(name)
            if given is None or np.shape(given) != expected.shape:
                what = "missing" if given is None else f"of shape {list(np.shape(given))}"
                finding = _Finding(np.inf, f"ours is {what}, against {list(expected.shape)}")
            else:
                found = _as_array(given).astype(float)
                distance = _distance(found, expected)
                bound = 0 if name == "count" else check.bounds.get(name, _BOUND) * scale
                if name == "std":  # Summing squares in float32 errs with the size of the mean.
                    mean = stock.get("mean", 0)
                    bound = bound + np.sqrt(found**2 + _ROUNDING * mean**2) - found
                excess = distance - np.nan_to_num(bound + _ROUNDING * np.abs(expected))
                i = int(excess.argmax())
                text = f"{found.flat[i]:g}, not {expected.flat[i]:g}  (dimension {i})"
                is_over = excess.flat[i] > 0
                within = f"{distance.max():.2g}" + "  (within the bound)" * bool(distance.any())
                finding = _Finding(excess.flat[i], text) if is_over else _Finding(0, within)
            findings[f"{key} {name}"] = finding
    return findings


def _distance(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns the absolute differences. NaN equals NaN, and is infinitely far from any number."""
    distance = np.nan_to_num(np.abs(found - expected), nan=np.inf, posinf=np.inf)
    return np.where((found == expected) | (np.isnan(found) & np.isnan(expected)), 0, distance)


def flatten_keys(batch: Batch) -> dict[str, Any]:
    """Flattens a nested batch, and joins each path with "/"."""
    return {"/".join(path): value for path, value in flatten(batch).items()}


def _format_type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"text [{len(value)}]"
    if not hasattr(value, "dtype"):
        return type(value).__name__
    return f"{'text' if _is_text(value) else value.dtype} {list(value.shape)}"


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OU"


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
    return np.asarray(value, object) if isinstance(value, list | tuple) else np.asarray(value)
