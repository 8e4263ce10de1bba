"""`ShowReport`, the result of `ingest.show`."""

import math
from dataclasses import dataclass
from typing import Any

from ingest.jobs.show.batches import ShownBatch, ShownSample
from ingest.jobs.show.outliers import STANDS_OUT

_MAX_OUTLIERS = 5


@dataclass(frozen=True)
class ShowReport:
    """The samples of a step, or of a fresh batch. Jupyter shows it as a page.

    Attributes:
        source: The run's folder, or the config's datasets.
        step: The step, or None for a fresh batch.
        reason: Why this step is shown, if it was not asked for.
        batches: By rank, and then in the order of delivery. Each has `rank`, `loss`, and in
            `columns` the arrays that the step got.
        notes: What the page does not show.
    """

    source: str
    step: int | None
    reason: str | None
    batches: list[ShownBatch]
    notes: list[str]
    # By dataset, its number and its `exclude_episodes` in the config that the run has by now.
    _excluded: dict[str, tuple[int, list[int]]]
    _single: set[str]  # The datasets that train on one episode.

    @property
    def samples(self) -> list[dict[str, Any]]:
        """Each sample's `rank`, `dataset`, `episode_index` and `frame_index`."""
        return [sample.identity() for batch in self.batches for sample in batch.samples]

    @property
    def loss(self) -> float | None:
        """The mean of the batches' losses, or None if the run recorded none."""
        losses = [batch.loss for batch in self.batches if batch.loss is not None]
        return sum(losses) / len(losses) if losses else None

    @property
    def outliers(self) -> list[ShownSample]:
        """Up to five samples whose numbers stand out from the others', the furthest first."""
        found = (s for batch in self.batches for s in batch.samples if s.score >= STANDS_OUT)
        return sorted(found, key=lambda sample: -sample.score)[:_MAX_OUTLIERS]

    def exclusion(self, sample: ShownSample) -> str | None:
        """Spells the override that leaves a sample's episode out, beside those that are already.

        Args:
            sample: One of `outliers`, or of a batch's `samples`.

        Returns:
            The override, or None if the run no longer has the episode, or if it is the only one
            that its dataset trains on.
        """
        number, episodes = self._excluded.get(sample.dataset, (None, []))
        if number is None or sample.episode_index in episodes or self._is_only_episode(sample):
            return None
        episodes = sorted([*episodes, sample.episode_index])
        return f"mixture.datasets.{number}.exclude_episodes={episodes}"

    def _is_only_episode(self, sample: ShownSample) -> bool:
        name = sample.dataset
        return name in self._single and sample.episode_index not in self._excluded[name][1]

    def to_dict(self) -> dict[str, Any]:
        """Converts the report to plain data.

        Returns:
            What `ingest show --json` prints. A loss that is not finite is None.
        """
        loss = self.loss
        return {
            "step": self.step,
            "reason": self.reason,
            "loss": loss if loss is not None and math.isfinite(loss) else None,
            "samples": self.samples,
            "outliers": [
                sample.identity() | {"why": str(sample.outlier), "exclude": self.exclusion(sample)}
                for sample in self.outliers
            ],
            "notes": self.notes,
        }

    def to_html(self) -> str:
        """Renders the report.

        Returns:
            A self-contained HTML page.
        """
        return self._render(fragment=False)

    def _repr_html_(self) -> str:
        return self._render(fragment=True)

    def _render(self, fragment: bool) -> str:
        from ingest.jobs.show.page import render  # Pillow and Jinja are not needed for JSON.

        return render(self, self.batches, fragment)

    def __repr__(self) -> str:
        what = "a fresh batch" if self.step is None else f"step {self.step}"
        return f"<ShowReport: {len(self.samples):,} samples of {what}>"
