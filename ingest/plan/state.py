"""The data state: how far a run has come. It is saved with each checkpoint.

A *phase* is a stretch of the run with one mixture. Within it, progress is the set of positions that
were delivered. When the mixture changes, those positions are converted to each dataset's consumed
draws, and a new phase begins. That includes a change to the frames that a dataset selects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict

from ingest.plan.deal import Deal, Numbering
from ingest.plan.mixer import Mixer, MixSpec
from ingest.plan.ranges import Pairs, Ranges, as_pairs
from ingest.plan.sharded_mixer import ShardedMixer
from ingest.plan.state_packing import packed

# One saved data state, or a list with each rank's.
SavedState = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Digests = dict[str, dict[str, str]]  # By dataset name, then by stream.
VERSION: Final = 3
_JSON_KEYS = {"gop_runs": "runs", "consumed": "spent", "gop_offset": "phase"}


@dataclass(frozen=True)
class GopRuns:
    """How one dataset's frames are divided into GOP runs. See `order`."""

    gop: int  # The frames in a GOP.
    length: int  # The frames in a GOP run.


class SelectionRecord(BaseModel):
    """What it takes to select a dataset's frames again, after its settings have changed.

    `records` writes and reads it.
    """

    model_config = ConfigDict(frozen=True)
    end: int  # One more than the highest episode number.
    split: tuple[float, int] | None = None  # The validation fraction and seed.
    episodes: str = ""  # Those that are not in use, or not on the side that `split` says. Packed.
    margins: tuple[int, int] = (0, 0)  # The frames left out at each episode's start and end.
    rules: dict[str, str] = {}  # From `MixtureConfig.rules`.
    inputs: str = ""  # A digest of what is too large to keep: side tables and `frame_ranges`.
    frames: str | None = None  # The selected frames, packed, if they depend on files and are few.
    unweighted: str | None = None  # The fingerprint without the weights, if there are any.


class Change(BaseModel):
    """A cohort as it was before its frames changed, in the middle of some passes. See `changes`."""

    model_config = ConfigDict(frozen=True)
    # Either the frames that then left or joined, packed, or how to select the frames before that.
    before: str | SelectionRecord
    fingerprint: str  # Of the frames before, with their weights if those were followed.
    consumed: Pairs  # The draws that were delivered, in the order of the frames before.
    passes: list[int]  # Those that were under way.
    is_endless: bool  # Whether the stream was, afterwards.
    is_weighted: bool = False


class DatasetState(BaseModel):
    """The progress through one cohort of a dataset, and what determines its order."""

    model_config = ConfigDict(
        frozen=True, populate_by_name=True, alias_generator=lambda name: _JSON_KEYS.get(name, name)
    )
    fingerprint: str  # A digest of the selected frames and their weights.
    gop_runs: GopRuns
    consumed: Pairs = []  # The draws that were delivered in earlier phases.
    rules: dict[str, str] = {}  # Only in version 1, which has no `SelectionRecord`.
    gop_offset: int = 0  # How many frames into its GOP the picture of row 0 is.
    frames: int | None = None  # Kept after the dataset leaves the mixture. See `frames_of`.
    end: int | None = None  # Episodes from this number on belong to a later cohort.
    changes: list[Change] = []  # Oldest first. They are kept until their passes are over.
    stretch: int | None = None  # With shards, see `Division`. 0 if it is in all of them.


class HubCommit(BaseModel):
    """The commit at which an hf:// dataset is read."""

    model_config = ConfigDict(frozen=True)
    path: str
    commit: str


class DataState(BaseModel):
    """All that is needed to resume the stream exactly."""

    model_config = ConfigDict(frozen=True)
    version: Literal[3]
    datasets: dict[str, DatasetState]  # Includes those that have left the mixture.
    names: list[str]  # This phase's datasets, in the order of `mix`.
    mix: MixSpec
    first_position: int = 0  # The position in the whole run of this phase's position 0.
    done: Pairs = []  # The positions that were delivered in this phase, as `deal` numbers them.
    deal: Deal | None = None  # None if each rank's blocks are consecutive positions.
    commits: dict[str, HubCommit] = {}  # By dataset name.
    epoch: int = 0  # Counts up if `loader.passes` is set. Each epoch has a different seed.
    statistics: Digests = {}  # Of the statistics that each stream is normalised with.
    grew_at: dict[str, list[int]] = {}  # Only `migration` reads and computes this.
    selections: dict[str, SelectionRecord] = {}  # By dataset name.

    @property
    def is_finished(self) -> bool:
        """Whether the plan is finite, and all of it has been delivered."""
        return self.mixer().total == len(Ranges(self.done))

    @property
    def has_begun(self) -> bool:
        return bool(self.done or self.first_position or self.epoch)

    def numbering(self) -> Numbering:
        return Numbering(self.deal, self.mixer().total if self.deal and self.mix.passes else None)

    def done_positions(self) -> Ranges:
        """Returns the positions that were delivered in this phase, whoever had them."""
        return self.numbering().position_set(Ranges(self.done))

    def with_deal(self, deal: Deal | None) -> "DataState":
        """Returns the same progress, numbered for another deal."""
        if deal == self.deal:
            return self
        state = self.model_copy(update={"deal": deal})
        done = state.numbering().dealt_set(self.done_positions()) if self.done else Ranges()
        return state.model_copy(update={"done": as_pairs(done)})

    def frames_of(self, name: str) -> int | None:
        """Returns a dataset's number of selected frames, or None if the state lacks it."""
        if name in self.names:
            return self.mix.frames[self.names.index(name)]
        return self.datasets[name].frames

    def mixer(self) -> Mixer | ShardedMixer:
        """Builds this phase's mixer, which skips the draws of earlier phases."""
        listed = enumerate(self.datasets[name].consumed for name in self.names)
        consumed = {number: Ranges(draws) for number, draws in listed if draws}
        if self.mix.shards in (None, 1):
            return Mixer(self.mix, consumed)
        return ShardedMixer(self.mix, self.names, consumed)

    def with_done(self, positions: Ranges) -> "DataState":
        """Returns a copy in which these positions are also delivered."""
        return self.model_copy(update={"done": as_pairs(Ranges(self.done) | positions)})

    def end_phase(self) -> dict[str, DatasetState]:
        """Returns each dataset's state, with this phase's progress added to its consumed draws."""
        datasets = {
            name: state.model_copy(update={"frames": self.frames_of(name)})
            for name, state in self.datasets.items()
        }
        for number, draws in self.mixer().consumed_after(self.done_positions()).items():
            name = self.names[number]
            datasets[name] = datasets[name].model_copy(update={"consumed": as_pairs(draws)})
        return datasets

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON form. Each dataset's defaults are left out, to keep it small."""
        many = {"datasets", "selections"}
        whole = self.model_dump(mode="json", by_alias=True, exclude=many)
        draws: Any = {"__all__": {"consumed": True, "changes": {"__all__": {"consumed"}}}}
        whole |= self.model_dump(
            mode="json",
            by_alias=True,
            include=many,
            exclude={"datasets": draws},
            exclude_defaults=True,
        )
        consumed = [[d.consumed, *(c.consumed for c in d.changes)] for d in self.datasets.values()]
        return packed(whole, consumed)


@dataclass(frozen=True)
class LoaderState:
    """What a `Loader` adds to the data state: its epoch, and how the plan was dealt to ranks.

    `Batches` adds it too, if the state lacks some ranks.
    """

    epoch: int = 0
    ended: bool = False  # The epoch has given its last batch, so the next iteration starts another.
    world_size: int = 0
    ranks: tuple[int, ...] = ()  # The ranks whose progress the state holds.
    block_size: int | None = None
    last_round: tuple[int, ...] | None = None  # See `RankShard.last_round`.
    # If it lacks some ranks, their progress cannot tell how many batches the epoch has left.
    batches_left: int | None = None
    batch_size: int | None = None  # Of those batches.

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) == self.world_size

    def to_dict(self) -> dict[str, Any]:
        fields = vars(self) | {"ranks": list(self.ranks)}
        fields["even_tail"] = fields.pop("last_round") is None
        if self.batches_left is None:
            del fields["batches_left"], fields["batch_size"]
        return fields
