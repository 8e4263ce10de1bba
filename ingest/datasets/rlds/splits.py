"""Parses dataset_info.json, and finds the shards that hold the chosen splits."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ingest.arrays import Ints
from ingest.config import limits
from ingest.datasets.rlds.specs import field_of
from ingest.datasets.templates import Template
from ingest.errors import ConfigError, DataError, did_you_mean

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_BOUND = r"\s*(-?\d{1,18}%?)?\s*"
_CHOICE = re.compile(rf"\s*([^\s\[\]]+)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")
_HELD_OUT = re.compile(r"val|test|dev|h[eo]ld", re.IGNORECASE)


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    count: int  # How many episodes dataset_info.json gives it.
    first: int  # The number of its first episode in the dataset.
    first_in_split: int


def parse_splits(info: Mapping[str, Any], folder: str) -> dict[str, list[Shard]]:
    """Returns each split's shards. Episodes count from 0 through `train`, and then the others.

    So an episode has one number, whichever splits are chosen. Call it within `parsing`.
    """
    stored = field_of(info, "fileFormat") or "tfrecord"
    if "tfrecord" not in (stored, *(field_of(info, "alternativeFileFormats") or ())):
        raise DataError(
            f"its shards are in the format {stored!r}, but only tfrecord is read. Convert them "
            "with `tfds convert_format --out_file_format=tfrecord`."
        )
    splits, first = dict[str, list[Shard]](), 0
    for split in sorted(info["splits"], key=lambda split: split["name"] != "train"):
        counts = [int(count) for count in field_of(split, "shardLengths") or ()]
        if min(counts, default=0) < 0 or first + sum(counts) > limits.FILE_FRAMES:
            raise ValueError(f"shardLengths must add up to 0 to {limits.FILE_FRAMES:,} episodes")
        names, start = _shard_names(info["name"], split, len(counts)), first
        shards = splits[split["name"]] = []
        for name, count in zip(names, counts, strict=True):
            path = posixpath.join(folder, name)
            shards.append(Shard(path, split["name"], count, first, first - start))
            first += count
    names = (shard.name for shards in splits.values() for shard in shards)
    if len({*names}) < sum(map(len, splits.values())):
        raise ValueError("its filepathTemplate gives several shards the same name")
    if not first:
        raise ValueError("its splits have no shardLengths, so it lists no episodes")
    return splits


def choose(splits: Mapping[str, list[Shard]], choice: object) -> list[tuple[Shard, Ints]]:
    """Returns the shards that `format_args.split` needs, each with the places of its episodes.

    The choice is in TensorFlow Datasets' notation, such as "train[:10%]+val" or "all", or a list.
    """
    choice = _default(splits) if choice is None else choice
    parts = choice.split("+") if isinstance(choice, str) else choice
    if not (isinstance(parts, list) and parts):
        parts = [choice]
    chosen: dict[str, Ints] = {}
    for part in parts:
        if not (match := isinstance(part, str) and _CHOICE.fullmatch(part)):
            raise ConfigError(
                f"format_args.split has {part!r}. Give a split's name, a slice such as "
                "train[:100] or train[:10%], a list of those, or all."
            )
        name, *bounds = match.groups()
        if name not in splits and part.strip() != "all":
            raise ConfigError(f"It has no split {name!r}. {did_you_mean(name, splits)}")
        for split in [name] if name in splits else splits:
            count = sum(shard.count for shard in splits[split])
            start, stop, _ = slice(*(_bound(text, count) for text in bounds)).indices(count)
            chosen[split] = np.union1d(chosen.get(split, np.arange(0)), np.arange(start, stop))
    found = []
    for split, shards in splits.items():
        for shard in shards if split in chosen else ():
            first, numbers = shard.first_in_split, chosen[split]
            start, stop = numbers.searchsorted([first, first + shard.count])
            if stop > start:
                found.append((shard, numbers[start:stop] - first))
    if not found:
        raise ConfigError(f"format_args.split is {choice!r}, which has no episodes. Widen it.")
    return found


def _default(splits: Mapping[str, list[Shard]]) -> str:
    """Returns the split to train on, which is never one that is meant to be held out."""
    if "train" in splits:
        return "train"
    if len(splits) == 1 and not _HELD_OUT.search(only := next(iter(splits))):
        return only
    raise ConfigError(
        f"It has no split named train, but {', '.join(splits)}. Say which to read on this "
        f"dataset, as in format_args: {{split: {next(iter(splits))}}}."
    )


def _bound(text: str | None, count: int) -> int | None:
    if text is None:
        return None
    return round(int(text[:-1]) * count / 100) if text.endswith("%") else int(text)


def _shard_names(dataset: str, split: Mapping[str, Any], count: int) -> Iterator[str]:
    text, digits = field_of(split, "filepathTemplate") or _TEMPLATE, max(5, len(str(count)))
    for number in range(count):
        index, total = f"{number:0{digits}}", f"{count:0{digits}}"
        values: dict[str, Any] = {
            "DATASET": dataset,
            "SPLIT": split["name"],
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": total,
            "SHARD_X_OF_Y": f"{index}-of-{total}",
        }
        if not number and {"{", "}"} & {*re.sub(rf"\{{({'|'.join(values)})\}}", "", text)}:
            raise ValueError(f"{text!r} has other placeholders than {', '.join(values)}")
        yield Template(text, ()).fill("", values)
