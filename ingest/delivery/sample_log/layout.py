"""The files of a sample log, in format version 1.

    sample_log/sources/KEY.json                       A `Source`. Ranks with the same one share it.
    sample_log/rank-00003/000002-from-00000011.jsonl  The rank's second part, from step 11 on.

A *stretch* is the steps from one start or resume of a run to the next. A part holds up to
`PART_LINES` batches of one stretch, after a `Header`:

    {"version":1,"source":"5c0f3e1a9b27d844","first_step":11,"world_size":8}
    {"step":11,"loss":0.2348,"positions":[[2944,2976]],"checksum":"3fa91c07e2b8d615"}

A resume deletes nothing. A step is in the rank's newest part that does not begin after it, so a
step that was trained twice has its last version, and ranks need not agree on anything to write.
"""

import itertools
import json
import re
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from ingest.arrays import Ints
from ingest.delivery.receipts import Receipt
from ingest.errors import ConfigError, DataError
from ingest.samples.checksums import Checksum
from ingest.storage.files import Store

VERSION = 1
FOLDER = "sample_log"
PART_LINES = 4096  # Object storage cannot append, so it is sent the whole of the last part.
_PART_NAME = re.compile(r"(\d+)-from-(\d+)\.jsonl")
_to_json = json.JSONEncoder(separators=(",", ":")).encode
Model = TypeVar("Model", bound=BaseModel)


class Header(BaseModel):
    """The first line of a part, which describes its stretch."""

    version: int = VERSION
    source: str  # The key of its `Source`.
    first_step: int
    world_size: int


class Entry(BaseModel):
    """A line for one batch. A step has several under gradient accumulation."""

    step: int
    loss: float | None = None
    epoch: int = 0
    positions: list[tuple[int, int]] = []  # Ranges in the batch's order. Empty without a batch.
    indices: list[int] | None = None  # A sampler's, which take the place of the plan.
    checksum: str = ""  # Both parts of a `Checksum`, from before any `map_sample`.
    mapped: str | None = None  # `Checksum.values` after `map_sample`, if there is one.

    def position_array(self) -> Ints:
        return np.concatenate([np.arange(*pair) for pair in [(0, 0), *self.positions]])

    @property
    def expected(self) -> Checksum:
        return Checksum(self.checksum[:8], self.checksum[8:])


class Part(NamedTuple):
    number: int
    from_step: int
    name: str


def source_name(key: str) -> str:
    return f"{FOLDER}/sources/{key}.json"


def rank_folder(rank: int) -> str:
    return f"{FOLDER}/rank-{rank:05d}"


def part_name(rank: int, number: int, from_step: int) -> str:
    return f"{rank_folder(rank)}/{number:06d}-from-{from_step:08d}.jsonl"


def list_parts(run: Store, rank: int) -> list[Part]:
    """Returns a rank's parts, the newest first."""
    names = run.files_under(rank_folder(rank))
    found = ((_PART_NAME.fullmatch(name.rpartition("/")[2]), name) for name in names)
    return sorted((Part(int(m[1]), int(m[2]), name) for m, name in found if m), reverse=True)


def entry_line(step: int, loss: float | None, receipt: Receipt | None) -> bytes:
    """Returns an `Entry` as a line, without its defaults. It starts with the step and the loss."""
    entry: dict[str, Any] = {"step": step}
    if loss is not None:
        entry["loss"] = float(f"{loss:.6g}")
    if receipt:
        entry |= {"epoch": receipt.epoch} if receipt.epoch else {}
        entry["positions"] = _as_ranges(receipt.positions)
        entry |= {} if receipt.indices is None else {"indices": receipt.indices.tolist()}
        checksum = Checksum.of(receipt.checksums)
        if len(receipt.before_map):
            entry["mapped"], checksum = checksum.values, Checksum.of(receipt.before_map)
        entry["checksum"] = "".join(checksum)
    return _to_json(entry).encode() + b"\n"


def parse(model: type[Model], content: bytes, label: str) -> Model:
    """Reads a line or a file of the log. `label` names the file, for errors."""
    try:
        tree = json.loads(content)
        if (version := tree.get("version", VERSION)) == VERSION:
            return model.model_validate(tree)
    except (ValueError, AttributeError):
        raise damaged(label) from None
    raise ConfigError(
        f"{label} has format version {version}, and this release reads version {VERSION}. "
        "Upgrade ingest."
    )


def damaged(label: str) -> DataError:
    return DataError(f"{label} is damaged. Restore it from a copy of the run.")


def _as_ranges(positions: Ints) -> list[list[int]]:
    """Returns [start, stop) of each run of consecutive positions, in their order."""
    listed = positions.tolist()
    starts = [0, *((positions[1:] - positions[:-1] != 1).nonzero()[0] + 1).tolist(), len(listed)]
    return [[listed[first], listed[stop - 1] + 1] for first, stop in itertools.pairwise(starts)]
