"""The report that `check` returns."""

import re
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.config.yaml_text import to_yaml
from ingest.jobs.check.dataset_report import DatasetReport, with_fixes

if TYPE_CHECKING:
    from ingest.jobs.check.pictures.run import PictureResult


_MAX_ILLUSTRATED = 24  # So many datasets get figures, the faulty ones first. All are listed.
_ENTRY_INDENT = " " * 6
_LAG_LINES = re.compile(rf"^{_ENTRY_INDENT}camera_lag:.*\n(?:{_ENTRY_INDENT} .*\n)*", re.MULTILINE)


def _comment_out(lag: re.Match[str]) -> str:
    """Comments out `camera_lag`, since correcting a lag that the robot has too harms a policy."""
    lines = ["Only if the robot will not have the same lag when it runs the policy:"]
    lines += [line.removeprefix(_ENTRY_INDENT) for line in lag[0].splitlines()]
    return "".join(f"{_ENTRY_INDENT}# {line}\n" for line in lines)


@dataclass(repr=False)
class CheckReport:
    """The faults of a mixture, and the settings that fix them. A notebook shows it as a page.

    Attributes:
        config: The config that was checked.
        datasets: Each dataset's faults, warnings and fixes, in the config's order.
        mixture_faults: The ways in which the datasets do not fit together.
        entries: The datasets that could be opened, by name.
        sample_fix: The suggested values of keys of `sample`.
        needs_statistics: Whether `ingest stats` has to be run, or run again.
        pictures: The results of the picture checks, by dataset name.
    """

    config: Config
    datasets: list[DatasetReport]
    mixture_faults: list[str]
    entries: dict[str, DatasetEntry]
    sample_fix: dict[str, Any]
    needs_statistics: bool = False
    pictures: "dict[str, PictureResult]" = field(default_factory=dict)

    @property
    def usable(self) -> bool:
        """Whether the config works as it is. Warnings do not count."""
        return not self.mixture_faults and not any(dataset.faults for dataset in self.datasets)

    def fixed_config(self) -> Config:
        """Applies the suggested settings.

        Returns:
            The checked config, with the fixes of all datasets that can be fixed.
        """
        fixable = {number: d for number, d in enumerate(self.datasets) if d.fixable}
        return with_fixes(self.config, self.sample_fix, fixable)

    def suggestion(self) -> str:
        """Formats the suggested settings.

        Returns:
            YAML to merge into the config, with the datasets and streams that need a change. It is
                empty if none does.
        """
        entries = [
            {"path": given.path, "name": dataset.name, **dataset.fix, **dataset.sync_fix}
            for given, dataset in zip(self.config.mixture.datasets, self.datasets, strict=True)
            if dataset.fixable and (dataset.faults or dataset.fix or dataset.sync_fix)
        ]
        tree: dict[str, Any] = {"mixture": {"datasets": entries}} if entries else {}
        tree |= {"sample": self.sample_fix} if self.sample_fix else {}
        return _LAG_LINES.sub(_comment_out, to_yaml(tree)) if tree else ""

    def to_dict(self) -> dict[str, Any]:
        """Converts the report to plain data.

        Returns:
            What `ingest check --json` prints, without the next command.
        """
        return {
            "usable": self.usable,
            "datasets": [asdict(dataset) for dataset in self.datasets],
            "mixture_faults": self.mixture_faults,
            "suggestion": self.suggestion(),
            "needs_statistics": self.needs_statistics,
        }

    def to_html(self) -> str:
        """Renders the report.

        Returns:
            A self-contained HTML page, with plots and sample frames.
        """
        return self._render(fragment=False)

    def _repr_html_(self) -> str:
        return self._render(fragment=True)

    def _render(self, fragment: bool) -> str:
        from ingest.jobs.check.page import illustrate, render  # Matplotlib is slow to import.

        datasets = sorted(self.datasets, key=lambda d: (not d.faults, not d.warnings))
        figures = {
            d.name: illustrate(
                self.config, self.entries[d.name], d.faults, self.pictures.get(d.name)
            )
            for d in [d for d in datasets if d.name in self.entries][:_MAX_ILLUSTRATED]
        }
        return render(report=self, datasets=datasets, figures=figures, fragment=fragment)

    def __repr__(self) -> str:
        faults = len(self.mixture_faults) + sum(len(dataset.faults) for dataset in self.datasets)
        return f"<CheckReport: {len(self.datasets)} datasets, {faults} faults>"
