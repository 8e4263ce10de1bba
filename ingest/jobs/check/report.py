"""The report that `check` returns."""

import heapq
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ingest.catalog import DatasetEntry
from ingest.config import Config
from ingest.config.changes import Change, changes_between, settings_tree
from ingest.config.yaml_text import to_yaml
from ingest.errors import counted
from ingest.jobs.check import config_file
from ingest.jobs.check.dataset_report import DatasetReport, with_fixes
from ingest.jobs.check.findings import Finding, group_faults, notes
from ingest.jobs.check.numbers.ranking import table_files, to_csv
from ingest.jobs.check.numbers.run import LISTED_EPISODES

if TYPE_CHECKING:
    from ingest.jobs.check.pictures.run import PictureResult

_MAX_ILLUSTRATED = 24  # So many datasets get figures, the faulty ones first. All are listed.
_REPR_LINES = 12
_INDENT, _OFFER = " " * 6, "offered_camera_lag"
_OFFER_LINES = re.compile(rf"^{_INDENT}{_OFFER}:.*\n(?:{_INDENT} .*\n)*", re.MULTILINE)


@dataclass(repr=False)
class CheckReport:
    """The faults of a mixture, and the settings that fix them. A notebook shows it as a page.

    Attributes:
        config: The config that was checked.
        datasets: Each dataset's faults, warnings and fixes, in the config's order.
        mixture_faults: The ways in which the datasets do not fit together.
        entries: The datasets that could be opened, by name.
        sample_fix: The suggested values of keys of `sample`.
        needs_statistics: Whether statistics are absent or stale. `ingest train` computes absent
            ones, but a loader needs `ingest stats` first.
        pictures: The results of the picture checks, by dataset name.
        rankings: By dataset name, a table of all its episodes, with the most unusual first.
        mixture_warnings: Mismatches between the datasets that do not stop a run.
        unfixed: Those of `mixture_faults` that the suggested settings do not fix.
        saved: The config without the command line's overrides, if it had any.
    """

    config: Config
    datasets: list[DatasetReport]
    mixture_faults: list[str]
    entries: dict[str, DatasetEntry]
    sample_fix: dict[str, Any]
    needs_statistics: bool = False
    pictures: "dict[str, PictureResult]" = field(default_factory=dict)
    rankings: dict[str, pa.Table] = field(default_factory=dict)
    mixture_warnings: list[str] = field(default_factory=list)
    unfixed: list[str] = field(default_factory=list)
    saved: Config | None = None

    @property
    def usable(self) -> bool:
        """Whether the config works as it is. Warnings do not count."""
        return not self.mixture_faults and not any(dataset.faults for dataset in self.datasets)

    @property
    def fixable(self) -> bool:
        """Whether the config works with the suggested settings."""
        return not self.unfixed and all(dataset.fixable for dataset in self.datasets)

    def fixed_config(self, *, camera_lag: bool = False) -> Config:
        """Applies the suggested settings.

        Args:
            camera_lag: Whether to correct the measured lags too.

        Returns:
            The checked config, with the fixes of all datasets that can be fixed.
        """
        fixable = {number: d for number, d in enumerate(self.datasets) if d.fixable}
        optional = {
            f"mixture.datasets.{number}.{key}": value
            for number, dataset in fixable.items()
            for key, value in dataset.sync_fix.items()
            if camera_lag or key != "camera_lag"
        }
        return with_fixes(self.config, self.sample_fix, fixable).replace(optional)

    def changes(self, *, camera_lag: bool = False) -> list[Change]:
        """Lists the suggested settings.

        Args:
            camera_lag: Whether to include the measured lags.

        Returns:
            Each one's `path` and `value`, which is None if the setting is to be removed.
        """
        return changes_between(self.config, self.fixed_config(camera_lag=camera_lag))

    def suggestion(self) -> str:
        """Formats the config with the suggested settings.

        Returns:
            The whole config as YAML, without its secrets, and with any `camera_lag` in a comment.
                It is empty if there is nothing to change.
        """
        changes, lags = self.changes(), self._offered_lags()
        if not (changes or lags):
            return ""
        config = config_file.with_changes(self.saved or self.config, changes)
        tree = settings_tree(config.without_secrets())
        for number, lag in lags.items():
            tree["mixture"]["datasets"][number][_OFFER] = lag
        text = _OFFER_LINES.sub(_comment_out, to_yaml(tree))
        if secrets := config.secret_settings():
            text = f"# Secrets are not shown. Keep yours in {', '.join(secrets)}.\n{text}"
        return text

    def write(
        self,
        path: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        camera_lag: bool = False,
    ) -> list[Change]:
        """Applies the suggested settings to the config's file, and keeps its comments.

        Args:
            path: The YAML or JSON file that was checked. It is replaced atomically.
            overrides: Those that it was checked with. They are not written.
            camera_lag: Whether to correct the measured lags too.

        Returns:
            The changes. If there are none, the file is not touched.

        Raises:
            ConfigError: It is no config file, or not the checked one, or a fix is overridden.
            SetupError: The file cannot be written.
        """
        config_file.require_writable(path)
        if changes := self.changes(camera_lag=camera_lag):
            edited = config_file.with_changes(config_file.saved_config(path, self.config), changes)
            config_file.require_effective(
                edited, overrides, self.fixed_config(camera_lag=camera_lag)
            )
            config_file.rewrite(path, changes)
        return changes

    def write_rankings(self, folder: str | os.PathLike[str]) -> dict[str, str]:
        """Writes each dataset's ranking as a CSV file, which a config can use as a side table.

        Args:
            folder: A folder or URL, for the files <dataset>.csv.

        Returns:
            Each file's path, by dataset name.

        Raises:
            ConfigError: A file exists and is no ranking, or the checked config uses it.
        """
        store, files = table_files(self.config, folder)
        for name, table in self.rankings.items():
            store.write(files[name], to_csv(table))
        return {name: store.label(files[name]) for name in self.rankings}

    def findings(self, dataset: DatasetReport) -> list[Finding]:
        """Merges the faults, and the warnings, that have one cause.

        Args:
            dataset: One of `datasets`.

        Returns:
            The findings, each with its `episodes`, its `faults` and one `line` of text.
        """
        entry = self.entries.get(dataset.name)
        return group_faults(dataset, entry.info.fps if entry else None)

    def most_unusual(self) -> list[dict[str, Any]]:
        """Ranks the episodes of all datasets together.

        Returns:
            Up to ten rows of `rankings` with the highest scores, each with its `dataset`.
        """
        rows = (
            {"dataset": d.name} | row for d in self.datasets for row in d.ranking if row["score"]
        )
        return heapq.nlargest(LISTED_EPISODES, rows, key=lambda row: row["score"])

    def verdict(self) -> str:
        """Sums the report up.

        Returns:
            One sentence, with the numbers of findings.
        """
        levels = [finding.is_fault for d in self.datasets for finding in self.findings(d)]
        faults = sum(levels) + len(self.mixture_faults)
        warnings = levels.count(False) + len(self.mixture_warnings)
        counts = [counted(n, noun) for n, noun in ((faults, "fault"), (warnings, "warning")) if n]
        state = "Usable" if self.usable else "Not usable"
        return f"{state} as configured{': ' * bool(counts)}{' and '.join(counts)}."

    def to_dict(self) -> dict[str, Any]:
        """Converts the report to plain data.

        Returns:
            What `ingest check --json` prints, without the next command and the files it wrote.
        """
        return {
            "usable": self.usable,
            "fixable": self.fixable,
            "verdict": self.verdict(),
            "datasets": [
                asdict(d) | {"findings": [f.to_dict() for f in self.findings(d)], "notes": notes(d)}
                for d in self.datasets
            ],
            "mixture_faults": self.mixture_faults,
            "mixture_warnings": self.mixture_warnings,
            "ranking": self.most_unusual(),
            "changes": list(map(str, self.changes())),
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
        from ingest.jobs.check.figures import illustrate  # Matplotlib is slow to import.
        from ingest.jobs.check.page import render

        datasets = sorted(self.datasets, key=lambda d: (not d.faults, not d.warnings))
        findings, figures = {d.name: self.findings(d) for d in datasets}, {}
        for dataset in [d for d in datasets if d.name in self.entries][:_MAX_ILLUSTRATED]:
            name = dataset.name
            results = findings[name], self.rankings.get(name), self.pictures.get(name)
            figures[name] = illustrate(self.config, self.entries[name], dataset, *results)
        return render(
            report=self, datasets=datasets, findings=findings, figures=figures, fragment=fragment
        )

    def _offered_lags(self) -> dict[int, dict[str, int]]:
        return {
            number: dataset.sync_fix["camera_lag"]
            for number, dataset in enumerate(self.datasets)
            if dataset.fixable and "camera_lag" in dataset.sync_fix
        }

    def __repr__(self) -> str:
        episodes = sum(dataset.episodes for dataset in self.datasets)
        size = f"{counted(len(self.datasets), 'dataset')} and {counted(episodes, 'episode')}"
        lines = [f"{d.name}: {f.line}" for d in self.datasets for f in self.findings(d)]
        lines += [f"together: {text}" for text in (*self.mixture_faults, *self.mixture_warnings)]
        if len(lines) > _REPR_LINES:
            lines[_REPR_LINES:] = [f"and {len(lines) - _REPR_LINES:,} more, in .to_dict()"]
        if changes := self.changes():
            lines.append(f"{counted(len(changes), 'setting')} to change: see .suggestion()")
        return "\n  ".join([f"<CheckReport of {size}. {self.verdict()}", *lines]) + ">"


def _comment_out(offer: re.Match[str]) -> str:
    """Comments out `camera_lag`, since correcting a lag that the robot has too harms a policy."""
    lines = ["Only if the robot will not have the same lag when it runs the policy:"]
    lines += [line.removeprefix(_INDENT) for line in offer[0].splitlines()]
    return "".join(f"{_INDENT}# {line}\n" for line in lines).replace(_OFFER, "camera_lag", 1)
