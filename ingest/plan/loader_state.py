"""What a `Loader` adds to the data state: its epoch, and how the plan was dealt to its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
