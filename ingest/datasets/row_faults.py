"""Single rows at which a feature has no valid value, in an episode that is otherwise sound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ingest.arrays import Flags
from ingest.errors import DataError


class RowError(DataError):
    """Some samples see a faulty row. The episode's other samples are valid."""


@dataclass(frozen=True)
class RowFaults:
    """The faulty rows of one feature in one episode.

    They keep their place, so windows keep their spacing. They hold a stand-in, such as the last
    valid value, which no sample may show.
    """

    is_faulty: Flags  # By row.
    explain: Callable[[int], str]  # Takes a faulty row. The text names the file and the remedy.
    settings: Mapping[str, object] = field(default_factory=dict)  # For `ingest check` to try.
