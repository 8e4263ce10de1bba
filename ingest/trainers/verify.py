"""Compares our batches and statistics with a stock loader's, dataset by dataset."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

import ingest
from ingest.trainers.batches import Batch, TrainerLoader, flatten
from ingest.trainers.settings import as_tree

_ROUNDING = 1e-5  # Of a statistic's own size, as trainers keep them in float32.


class Place(NamedTuple):
    dataset_index: int
    episode_index: int
    frame_index: int
    position: int


@dataclass(frozen=True)
class Known:
    """A difference that is intended. It is reported with its reason, and does not fail."""

    reason: str
    applies: Callable[[str, Place], bool]  # To this key of this sample.


@dataclass(frozen=True)
class Samples:
    """Our batches, and the stock loader's samples of the same episodes and frames.

    The keys of a nested batch are its paths, joined by "/".
    """

    name: str
    ours: TrainerLoader
    stock_batch: Callable[[list[Place]], Batch]  # Collated by the stock code.
    left_out: Mapping[str, str] = field(default_factory=dict)  # Keys, each with the reason.
    known: Sequence[Known] = ()


@dataclass(frozen=True)
class Statistics:
    """Two sets of statistics, as {key: {statistic: values}}. All that `stock` has is compared."""

    name: str  # Says what they are of, and where the stock ones are from.
    ours: Mapping[str, Mapping[str, Any]]
    stock: Mapping[str, Mapping[str, Any]]
    # By statistic, in units of the dimension's range, or without min and max of its std.
    bounds: Mapping[str, float] = field(default_factory=dict)
    bound: float = 1e-4  # For the others.


@dataclass(frozen=True)
class Skipped:
    """Something that cannot be compared, such as a dataset that the stock loader cannot read."""

    name: str
    reason: str


Check = Samples | Statistics | Skipped


@dataclass(frozen=True)
class _Finding:
    size: float  # The largest difference beyond the bound. Infinite where it is no number.
    text: str


def alone(config: ingest.Config, number: int) -> ingest.Config:
    """The same mixture, but with all samples drawn from one of its datasets."""
    tree = as_tree(config)
    for at, dataset in enumerate(tree["mixture"]["datasets"]):
        dataset["weight"] = int(at == number)
    return ingest.parse_config(tree)


def verify(checks: Iterable[Check], count: int, cameras: Collection[str] = ()) -> NoReturn:
    """Prints each key's largest difference, and exits: with 0 if there is none, else with 1.

    It also fails if no sample was compared, or if one of the cameras never was.

    Args:
        checks: What to compare. A generator can open one dataset at a time.
        count: How many batches to compare, of each `Samples`.
        cameras: The keys that hold the policy's pixels.
    """
    torch.set_num_threads(1)  # As in any loader's workers. Sums round by the number of threads.
    findings: list[_Finding] = []
    compared: set[str] = set()
    summary = []
    for check in checks:
        if isinstance(check, Skipped):
            summary.append(f"NOT compared: {check.name}. {check.reason}")
            continue
        if isinstance(check, Samples):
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
    if unlike := sum(finding.size > 0 for finding in findings):
        print(f"DIFFERENT in {unlike} of {len(findings)} keys.")
    elif not compared:
        print("FAILED: no sample was compared.")
    elif unseen := [camera for camera in cameras if camera not in compared]:
        print(f"FAILED: the policy takes {', '.join(unseen)}, of which no pixel was compared.")
    else:
        print(f"Equal in all {len(findings)} keys. For samples the bound is 0, for pixels too.")
        raise SystemExit(0)
    raise SystemExit(1)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _compare_samples(
    check: Samples, count: int
) -> tuple[dict[str, _Finding], int, list[str], list[str]]:
    """Returns each key's worst finding, the number of samples, notes, and the stock errors."""
    worst: dict[str, _Finding] = {}
    excused: dict[str, set[Place]] = {known.reason: set() for known in check.known}
    samples, failures = 0, []
    with check.ours.loader as loader:
        for batch in itertools.islice(loader, count):
            columns = (batch[name].tolist() for name in Place._fields)
            places = [Place(*row) for row in zip(*columns, strict=True)]
            found = _by_key(check.ours.convert(batch))
            try:
                expected = _by_key(check.stock_batch(places))
            except Exception as error:  # It may refuse frames that we read.
                failures.append(first_line(error))
                continue
            for key in (found | expected).keys() - check.left_out.keys():
                differences = _differences(found.get(key), expected.get(key), len(places))
                finding = _Finding(0, f"0  ({_form(found.get(key))})")
                for at, (size, what) in differences.items():
                    place = places[at]
                    if known := next((k for k in check.known if k.applies(key, place)), None):
                        excused[known.reason].add(place)
                    elif size > finding.size:
                        where = "dataset {}, episode {}, frame {}".format(*place)
                        finding = _Finding(size, f"{what}  ({where})")
                worst[key] = max(worst.get(key, finding), finding, key=lambda f: f.size)
            samples += len(places)
    notes = [f"Known difference, in {len(own)} samples: {why}" for why, own in excused.items()]
    for reason in dict.fromkeys(check.left_out.values()):
        keys = sorted(key for key, own in check.left_out.items() if own == reason)
        notes.append(f"Not compared, as {reason}: {', '.join(keys)}")
    return worst, samples, notes, failures


def _differences(found: Any, expected: Any, samples: int) -> dict[int, tuple[float, str]]:
    """For each sample that differs, by how much and in what."""
    if found is None or expected is None:
        what = f"only {'the stock loader' if found is None else 'ingest'} has it"
        return dict.fromkeys(range(samples), (np.inf, what))
    if _form(found) != _form(expected):
        what = f"{_form(found)}, but the stock loader's is {_form(expected)}"
        return dict.fromkeys(range(samples), (np.inf, what))
    ours, theirs = _as_array(found).ravel(), _as_array(expected).ravel()
    is_same = (ours == theirs) | ((ours != ours) & (theirs != theirs))  # Or both are NaN.
    differences = {}
    for at, part in enumerate(np.array_split(is_same, samples)):
        if not part.all():
            one, other = (np.array_split(side, samples)[at][~part] for side in (ours, theirs))
            if _is_text(ours):
                differences[at] = np.inf, f"{one[0]!r}, not {other[0]!r}"
            else:
                size = _or_infinite(np.abs(one.astype(float) - other.astype(float))).max()
                differences[at] = size, f"{size:g}"
    return differences


def _compare_statistics(check: Statistics) -> dict[str, _Finding]:
    findings = {}
    for key, own in check.stock.items():
        stock = {name: _as_array(values).astype(float) for name, values in own.items()}
        scale = stock["max"] - stock["min"] if {"min", "max"} <= own.keys() else stock.get("std", 0)
        for name, expected in stock.items():
            given = check.ours.get(key, {}).get(name)
            if given is None or np.shape(given) != expected.shape:
                what = "missing" if given is None else f"of shape {list(np.shape(given))}"
                finding = _Finding(np.inf, f"ours is {what}, against {list(expected.shape)}")
            else:
                found = _as_array(given).astype(float)
                is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
                distance = np.where(is_same, 0, _or_infinite(np.abs(found - expected)))
                bound = 0 if name == "count" else check.bounds.get(name, check.bound) * scale
                if name == "std":  # From sums of squares in float32, it rounds by the mean's size.
                    mean = stock.get("mean", 0)
                    bound = bound + np.sqrt(found**2 + _ROUNDING * mean**2) - found
                excess = distance - np.nan_to_num(bound + _ROUNDING * np.abs(expected))
                at = int(excess.argmax())
                text = f"{found.flat[at]:g}, not {expected.flat[at]:g}  (dimension {at})"
                is_over = excess.flat[at] > 0
                within = f"{distance.max():.2g}" + "  (within the bound)" * bool(distance.any())
                finding = _Finding(excess.flat[at], text) if is_over else _Finding(0, within)
            findings[f"{key} {name}"] = finding
    return findings


def _or_infinite(distance: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(distance), np.inf, distance)


def _by_key(batch: Batch) -> dict[str, Any]:
    return {"/".join(path): value for path, value in flatten(batch).items()}


def _form(value: Any) -> str:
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
