"""Which rank a loader is for. That may become known only after the loader was made."""

from ingest.delivery.rank import ALONE, Rank, find_rank
from ingest.errors import ConfigError


class RankIdentity:
    def __init__(self, rank: int | None, world_size: int | None) -> None:
        """What is given as None is taken from the launcher."""
        self._given = rank, world_size
        self._current = self._find()

    @property
    def rank(self) -> int:
        if self._current.number is None:
            raise ConfigError(
                f"WORLD_SIZE is {self.world_size}, but nothing says which rank this process is, "
                "so all would get the same samples. Use the loader only once torch.distributed is "
                "initialised, or set RANK, or pass rank= and world_size=."
            )
        return self._current.number

    @property
    def world_size(self) -> int:
        return self._current.world_size

    def refresh(self) -> bool:
        """Asks the launcher again, and tells whether the answer has changed."""
        if find_rank() == ALONE:  # The process group may be gone, and the run is still the same.
            return False
        found = self._find()
        if found == self._current or found.number is None:
            return False
        self._current = found
        return True

    def _find(self) -> Rank:
        number, size = self._given
        if number is None or size is None:
            found = find_rank()
            size = found.world_size if size is None else size
            if number is None:
                number = 0 if size == 1 else found.number
        if not 0 <= (number or 0) < size:
            raise ConfigError(f"rank is {number}, but world_size is {size}. Count ranks from 0.")
        return Rank(number, size)
