"""How far a run has come: the data state that is saved with a checkpoint.

A *phase* is a stretch of the run with one mix. Within it, progress is the set of positions that
were delivered. When the mix changes, those become each dataset's spent draws, and a new phase
begins.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ingest.errors import ConfigError
from ingest.plan.mixer import Mixer, MixSpec
from ingest.plan.order import Runs
from ingest.plan.ranges import Ranges

Pairs = list[tuple[int, int]]
# One saved state, or each rank's.
Saved = Mapping[str, Any] | Sequence[Mapping[str, Any]]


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
    # Of the datasets that validation_fraction splits: where each round of collection ends.
    grew_at: dict[str, list[int]] = {}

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
        """Has the keys that came after the first release only where they say something."""
        saved = self.model_dump(mode="json")
        for part in (saved, *saved["datasets"].values()):
            for key in ("commits", "grew_at", "rules", "phase", "frames"):
                if key in part and not part[key]:
                    del part[key]
        return saved


def as_pairs(ranges: Ranges) -> Pairs:
    return [(start, stop) for start, stop in ranges.pairs.tolist()]


def read_state(saved: Saved) -> DataState:
    try:
        given = [saved] if isinstance(saved, Mapping) else saved
        first, *others = (DataState.model_validate(state) for state in given)
    except (ValidationError, TypeError, ValueError) as error:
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
    return read_state(states).to_dict()
