"""What `check` returns."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.config.yaml_text import to_yaml
from ingest.jobs.check.verdict import Verdict

if TYPE_CHECKING:
    from ingest.jobs.check.sync import SyncResult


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
        """YAML to merge into the config: the entries that need a change, and the valid streams."""
        entries = [
            {"path": given.path, "name": verdict.name, **verdict.fix, **verdict.sync_fix}
            for given, verdict in zip(self.config.mixture.datasets, self.datasets, strict=True)
            if verdict.fixable and (verdict.faults or verdict.fix or verdict.sync_fix)
        ]
        tree: dict[str, Any] = {"mixture": {"datasets": entries}} if entries else {}
        sample = dict(self.sample_fix)
        if dropped := {name for d in self.datasets if d.fixable for name in d.drop_streams}:
            given = self.config.model_dump(mode="json", exclude_unset=True).get("sample", {})
            streams = (given | sample).get("streams") or {
                n: {} for m in self.members.values() for n in m.bindings
            }
            sample["streams"] = {k: v for k, v in streams.items() if k not in dropped}
        tree |= {"sample": sample} if sample else {}
        return to_yaml(tree) if tree else ""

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
