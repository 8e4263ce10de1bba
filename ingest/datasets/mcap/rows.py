"""A bag's rows: each feature's latest message, and the rows at which that is too old."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.arrays import Ints
from ingest.datasets import sync
from ingest.datasets.mcap.bag import Bag, Series
from ingest.datasets.mcap.survey import Merged
from ingest.datasets.row_faults import RowFaults
from ingest.datasets.timestamps import passing_tolerance
from ingest.errors import abridged, counted

_JITTER = 1.25  # A limit below so many of a topic's usual intervals is not met by a sound sensor.
_SPORADIC_PAUSES = 3  # A topic that is mostly stale, in so many pauses, is sent when it changes.
_WIDENED = ("bool", "int64"), ("bool", "float64"), ("int64", "float64")  # No value changes.


@dataclass(frozen=True)
class BagRows:
    """The rows at `times`. Any method raises `DataError` if the bag cannot supply the feature."""

    bag: Bag
    times: Ints
    features: Mapping[str, Merged]  # The dataset's.
    max_ages: Mapping[str, float]

    @property
    def nbytes(self) -> int:
        return self.bag.nbytes + self.times.nbytes

    def values(self, key: str) -> NDArray[Any]:
        """Returns a feature's value in each row, with named dimensions in the dataset's order."""
        declared, series = self.features[key].declared, self._series(key)
        taken = [one.values[self._latest(key, one).message] for one in series]
        if "names" in declared:
            place = {name: at for at, name in enumerate(n for s in series for n in s.names or ())}
            taken = [np.hstack(taken)[:, [place[name] for name in declared["names"]]]]
        return taken[0].astype(bool) if declared["dtype"] == "bool" else taken[0]

    def instructions(self, key: str) -> tuple[list[str], Ints]:
        """Returns the rows' distinct texts, and each row's. Before the first there is none."""
        (series,) = self._series(key)
        latest = self._latest(key, series)
        texts = np.where(latest.age < 0, "", series.values[latest.message])
        distinct, which = np.unique(texts, return_inverse=True)
        return distinct.tolist(), which

    def faults(self, key: str) -> RowFaults | None:
        """Returns the rows at which a feature's message is too old, or has yet to come."""
        oldest, label, limit = self._oldest(key)[1], self.bag.label, self.max_ages.get(key)
        if not (count := int(oldest.is_stale.sum())):
            return None
        age, seconds = oldest.age / sync.SECOND, (self.times - self.times[0]) / sync.SECOND
        share = f"That is so in {count:,} of its {counted(len(age), 'row')}."
        skip = (
            "To leave out only the samples that see them, run `ingest check --write`, or set "
            "mixture.on_error: skip."
        )

        def explain(row: int) -> str:
            where = f"at row {row} ({seconds[row]:.2f} s) of {label},"
            if age[row] < 0:
                return f"{where} {key!r} has had no message that can be used. {share} {skip}"
            shown = -(-oldest.age[row] // 10**5) / 10**4  # Rounded up, so it exceeds the limit.
            return (
                f"{where} the latest message of {key!r} is {shown:g} s old, and max_age_s "
                f"allows {limit:g} s. {share} {skip} To accept such an age, raise max_age_s."
            )

        needed = self._needed_limit(key, oldest)
        settings = {"max_age_s": {self.features[key].topic: needed}} if needed else {}
        return RowFaults(oldest.is_stale, explain, settings)

    def timing(self, key: str) -> sync.Timing:
        (series, oldest), topic = self._oldest(key), self.features[key].topic
        slowest = min(series, key=lambda one: len(one.times))
        if topic not in self.bag.clocks.stamped:
            return sync.Timing("log time", np.unique(slowest.times), 0, None, oldest)
        log, stamp = self.bag.recorded(topic).stamped()
        late = int((stamp < np.maximum.accumulate(stamp)).sum())
        delay = None if self.bag.clocks.reference else int(np.median(log - stamp))
        return sync.Timing("stamp", np.unique(slowest.times), late, delay, oldest)

    def _needed_limit(self, key: str, oldest: sync.Latest) -> float | None:
        """Returns a higher limit if the topic cannot meet its own. An outage is no such reason."""
        merged, limit = self.features[key], self.max_ages.get(key)
        if limit is None or merged.interval_s is None:
            return None
        usual = sync.automatic_max_age_s(merged.interval_s)
        if limit < min(_JITTER * merged.interval_s, usual):
            return usual
        is_old = oldest.is_stale & (oldest.age > 0)
        pauses = np.diff(is_old.astype(int), prepend=0).clip(0).sum()
        is_sporadic = not merged.is_camera and is_old.mean() > 0.5 and pauses >= _SPORADIC_PAUSES
        return passing_tolerance(oldest.age.max() / sync.SECOND) if is_sporadic else None

    def _latest(self, key: str, series: Series) -> sync.Latest:
        return sync.latest_messages(series.times, self.times, self.max_ages.get(key))

    def _oldest(self, key: str) -> tuple[list[Series], sync.Latest]:
        """Returns a feature's series, and in each row the age of the oldest of them."""
        series = self._series(key)
        found = [self._latest(key, one) for one in series]
        ages, is_stale = np.stack([f.age for f in found]), np.any([f.is_stale for f in found], 0)
        age = np.where(ages.min(0) < 0, ages.min(0), ages.max(0))
        return series, sync.Latest(found[0].message, age, is_stale)

    def _series(self, key: str) -> list[Series]:
        """Returns the series that hold the dimensions which the dataset declares."""
        merged, series = self.features[key], self.bag.series(key)
        if merged.is_camera:
            return series
        usual_type, own_type = merged.declared["dtype"], self.bag.dtype(key)
        if own_type != usual_type and (own_type, usual_type) not in _WIDENED:
            raise self.bag.fault(key, f"is {own_type}, and {usual_type} in other bags")
        if "names" in merged.declared:
            names, wanted = {n for one in series for n in one.names or ()}, merged.declared["names"]
            if missing := [name for name in wanted if name not in names]:
                raise self.bag.fault(key, f"lacks {abridged(missing, 8)}, which other bags have")
            return [one for one in series if not set(wanted).isdisjoint(one.names or ())]
        (usual,), (found,) = merged.declared.get("shape", [1]), series[0].values.shape[1:] or (1,)
        if series[0].names:
            raise self.bag.fault(key, "names its values, which other bags do not")
        if found != usual:
            raise self.bag.fault(key, f"has {counted(found, 'value')}, and {usual} in other bags")
        return series
