"""How far a run has come: the data state that is saved with a checkpoint.

A *phase* is a stretch of the run with one mix. Within it, progress is the set of positions that
were delivered. When the mix changes, those become each dataset's spent draws, and a new phase
begins.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from ingest.plan.mixer import Mixer, MixSpec
from ingest.plan.order import Runs
from ingest.plan.ranges import Pairs, Ranges, as_pairs

Digests = dict[str, dict[str, str]]  # By dataset and stream.


class DatasetState(BaseModel):
    model_config = ConfigDict(frozen=True)
    fingerprint: str  # Of the selected episodes and their lengths.
    runs: Runs
    spent: Pairs = []  # Draws delivered before this phase.
    rules: dict[str, str] = {}  # As text, only to name the one that has changed.
    phase: int = 0  # How far into its GOP the picture of row 0 is.
    frames: int | None = None  # Once it is in no mix, which would say.


class HubCommit(BaseModel):
    model_config = ConfigDict(frozen=True)
    path: str
    commit: str


class DataState(BaseModel):
    model_config = ConfigDict(frozen=True)
    version: Literal[1] = 1
    datasets: dict[str, DatasetState]  # Also those that have left the mixture.
    names: list[str]  # This phase's datasets, in the order of `mix`.
    mix: MixSpec
    first_position: int = 0  # Within a phase, positions count from this one.
    done: Pairs = []  # Positions delivered in this phase.
    commits: dict[str, HubCommit] = {}  # Of the hf:// datasets, by name.
    epoch: int = 0  # Of a loader with `passes`. Each has a seed of its own.
    statistics: Digests = {}  # Of what each stream is normalised with.
    # Of the datasets that keep the split of release 0.1: where each round of collection ends.
    grew_at: dict[str, list[int]] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, saved: Any) -> Any:
        """Reads a state of release 0.1, which has no `epoch` of its own."""
        if not isinstance(saved, Mapping) or "epoch" in saved:
            return saved
        one_round = {name: [0] for name in saved.get("datasets", ())}
        return {
            **saved,
            "epoch": (saved.get("loader") or {}).get("epoch", 0),
            "grew_at": one_round | saved.get("grew_at", {}),
        }

    @property
    def is_finished(self) -> bool:
        """Whether the plan is finite, and all of it has been delivered."""
        return self.mixer().total == len(Ranges(self.done))

    def frames_of(self, name: str) -> int | None:
        if name in self.names:
            return self.mix.frames[self.names.index(name)]
        return self.datasets[name].frames

    def mixer(self) -> Mixer:
        saved = enumerate(self.datasets[name].spent for name in self.names)
        return Mixer(self.mix, {number: Ranges(spent) for number, spent in saved if spent})

    def with_done(self, positions: Ranges) -> "DataState":
        return self.model_copy(update={"done": as_pairs(Ranges(self.done) | positions)})

    def folded(self) -> dict[str, DatasetState]:
        """Each dataset's state, with this phase's progress counted as spent."""
        datasets = {
            name: state.model_copy(update={"frames": self.frames_of(name)})
            for name, state in self.datasets.items()
        }
        for number, spent in self.mixer().spent_after(Ranges(self.done)).items():
            name = self.names[number]
            datasets[name] = datasets[name].model_copy(update={"spent": as_pairs(spent)})
        return datasets

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


# One saved data state, or each rank's.
SavedState = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class LoaderState:
    epoch: int = 0
    ended: bool = False  # The epoch has given its last batch, so the next iteration starts another.
    world_size: int = 0
    ranks: tuple[int, ...] = ()  # Those whose progress the state has.
    block_size: int | None = None
    even_tail: bool = True

    @classmethod
    def read(cls, state: SavedState) -> "LoaderState":
        """Of one saved state, or of several ranks'. A state of `Batches` has the default layout."""
        parts = [s.get("loader") for s in ([state] if isinstance(state, Mapping) else state)]
        if not parts[0]:
            return cls()
        return cls(
            epoch=parts[0]["epoch"],
            ended=all(part and part["ended"] for part in parts),
            world_size=parts[0]["world_size"],
            ranks=tuple(sorted({rank for part in parts if part for rank in part["ranks"]})),
            block_size=parts[0]["block_size"],
            even_tail=parts[0].get("even_tail", False),
        )

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) == self.world_size

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"ranks": list(self.ranks)}
