"""What `check` returns."""

import re
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.config.yaml_text import to_yaml
from ingest.jobs.check.verdict import Verdict

if TYPE_CHECKING:
    from ingest.jobs.check.sync import SyncResult


_ENTRY_INDENT = " " * 6
_LAG_LINES = re.compile(rf"^{_ENTRY_INDENT}camera_lag:.*\n(?:{_ENTRY_INDENT} .*\n)*", re.MULTILINE)


def _commented_out(lag: re.Match[str]) -> str:
    """Correcting a lag that the robot also has makes a policy worse, so the user has to choose."""
    lines = ["Only if the robot will not have the same lag when it runs the policy:"]
    lines += [line.removeprefix(_ENTRY_INDENT) for line in lag[0].splitlines()]
    return "".join(f"{_ENTRY_INDENT}# {line}\n" for line in lines)


@dataclass(repr=False)
class CheckReport:
    config: Config
    datasets: list[Verdict]
    mixture_faults: list[str]  # Ways in which valid datasets do not fit together.
    members: dict[str, DatasetEntry]
    sample_fix: dict[str, Any] = field(default_factory=dict)  # Replaces these keys of `sample`.
    needs_statistics: bool = False  # `ingest stats` has yet to be run, or to be run again.
    sync: "dict[str, SyncResult]" = field(default_factory=dict)  # By dataset, for the page.

    @property
    def usable(self) -> bool:
        return not self.mixture_faults and not any(dataset.faults for dataset in self.datasets)

    def suggestion(self) -> str:
        """Returns YAML to merge into the config: the entries and streams that need a change."""
        entries = [
            {"path": given.path, "name": verdict.name, **verdict.fix, **verdict.sync_fix}
            for given, verdict in zip(self.config.mixture.datasets, self.datasets, strict=True)
            if verdict.fixable and (verdict.faults or verdict.fix or verdict.sync_fix)
        ]
        tree: dict[str, Any] = {"mixture": {"datasets": entries}} if entries else {}
        tree |= {"sample": self.sample_fix} if self.sample_fix else {}
        return _LAG_LINES.sub(_commented_out, to_yaml(tree)) if tree else ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "usable": self.usable,
            "datasets": [asdict(dataset) for dataset in self.datasets],
            "mixture_faults": self.mixture_faults,
            "suggestion": self.suggestion(),
            "needs_statistics": self.needs_statistics,
        }

    def to_html(self) -> str:
        """A whole page, with plots and sample frames inside it."""
        from ingest.jobs.check.page import render

        return render(self)

    def _repr_html_(self) -> str:
        from ingest.jobs.check.page import render

        return render(self, fragment=True)

    def __repr__(self) -> str:
        faults = len(self.mixture_faults) + sum(len(dataset.faults) for dataset in self.datasets)
        return f"<CheckReport: {len(self.datasets)} datasets, {faults} faults>"
