"""How far a run has come: the data state that is saved with a checkpoint.

A *phase* is a stretch of the run with one mix. Within it, progress is the set of positions that
were delivered. When the mix changes, those become each dataset's spent draws, and a new phase
begins.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ingest.errors import ConfigError
from ingest.plan.loader_state import LoaderState, SavedState
from ingest.plan.mixer import Mixer, MixSpec
from ingest.plan.order import Runs
from ingest.plan.ranges import Ranges

Pairs = list[tuple[int, int]]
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


def as_pairs(ranges: Ranges) -> Pairs:
    return [(start, stop) for start, stop in ranges.pairs.tolist()]


def read_state(saved: SavedState) -> DataState:
    try:
        given = [saved] if isinstance(saved, Mapping) else saved
        first, *others = (DataState.model_validate(state) for state in given)
    except (ValidationError, AttributeError, TypeError, ValueError) as error:
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if version not in (None, 1):
            raise ConfigError(
                f"The data state has format version {version}, and this release reads version 1. "
                "Upgrade ingest."
            ) from None
        raise ConfigError(
            f"This is not a saved data state. Pass what state_dict() returned. ({error})"
        ) from None
    phase = first.model_copy(update={"done": []})
    if any(other.model_copy(update={"done": []}) != phase for other in others):
        raise ConfigError("These data states are of different runs. Pass one checkpoint's states.")
    return first.with_done(Ranges.union(Ranges(other.done) for other in others))


def merge_states(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins the ranks' data states.

    Args:
        states: Each rank's `state_dict()` of one checkpoint.

    Returns:
        One small state, which resumes with any number of ranks.

    Raises:
        ConfigError: They are not data states, or are of different runs.
    """
    merged, layout = read_state(states).to_dict(), LoaderState.read(states)
    return merged | {"loader": layout.to_dict()} if layout.world_size else merged
