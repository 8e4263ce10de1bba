"""Transforms the numbers of a block's episode slices, and gives each faulty slice its error."""

from collections.abc import Mapping, Sequence

import numpy as np

from ingest.catalog import Catalog, StreamSpec
from ingest.errors import DataError
from ingest.samples.columns import by_dataset, concatenated
from ingest.samples.numbers.checks import NumberChecks
from ingest.samples.numbers.transforms import Values, ValueTransforms
from ingest.samples.read.reader import EpisodeSlice


def require_finite_pixels(
    streams: Mapping[str, StreamSpec], episode_slice: EpisodeSlice, cameras: Values
) -> None:
    """Refuses NaNs and infinities in a slice's decoded images. No video can store them."""
    for name, binding in episode_slice.dataset.bindings.items():
        if binding.feature.kind == "depth_image" and not streams[name].config.allow_nonfinite:
            for at, block_row in enumerate(episode_slice.block_rows.tolist()):
                if not np.isfinite(cameras[name][block_row]).all():
                    raise DataError(
                        f"{name!r} has pixels that are NaN or infinite in the sample of row "
                        f"{episode_slice.ids['frame_index'][at]}. If they mark missing depth, set "
                        f"sample.streams.{name}.allow_nonfinite: true, and replace them in "
                        "sample.transforms."
                    )


class NumberSteps:
    """Transforms and validates the numbers of each block.

    A block's samples only show that an episode may be faulty. The whole episode is then checked,
    once, so that the error and what is skipped do not depend on how blocks are cut.
    """

    def __init__(self, catalog: Catalog, transforms: Mapping[int, ValueTransforms]) -> None:
        self._skips = catalog.config.mixture.on_error == "skip"
        self._checks = {
            dataset.number: NumberChecks(catalog.streams, dataset, transforms[dataset.number])
            for dataset in catalog.datasets
        }
        self._is_checked = {
            d.number: np.zeros(len(d.episodes.index), bool) for d in catalog.datasets
        }
        self._lacks_drift = {number: slots.copy() for number, slots in self._is_checked.items()}
        self._faults: dict[tuple[int, int], str] = {}  # By dataset number and episode slot.

    def apply(self, episode_slices: Sequence[EpisodeSlice]) -> None:
        """Replaces the `values` of each slice by the transformed ones, or sets its `error`."""
        for episode_slice in episode_slices:
            # When skipping, a faulty episode's valid samples are skipped too.
            if self._skips or self._has_drift(episode_slice):
                self._check_episode(episode_slice)
        valid = [episode_slice for episode_slice in episode_slices if not episode_slice.error]
        for slices in by_dataset(valid):
            try:
                self._transform(slices)
            except DataError:
                for episode_slice in slices:
                    self._transform_alone(episode_slice)

    def _has_drift(self, episode_slice: EpisodeSlice) -> bool:
        """Returns whether float32 flattens the slice's episode. A sound one is scanned once."""
        number, slot = episode_slice.dataset.number, episode_slice.episode_slot
        if episode_slice.rows is None or self._lacks_drift[number][slot]:
            return False
        has_drift = self._checks[number].has_drift(episode_slice.rows)
        self._lacks_drift[number][slot] = not has_drift
        return has_drift

    def _transform(self, slices: list[EpisodeSlice]) -> None:
        """Transforms slices of one dataset in one call."""
        values = concatenated([episode_slice.values for episode_slice in slices])
        values, suspects = self._checks[slices[0].dataset.number].apply(values)
        stops = np.cumsum([len(item.block_rows) for item in slices]).tolist()
        for episode_slice, start, stop in zip(slices, [0, *stops], stops, strict=False):
            episode_slice.values = {key: array[start:stop] for key, array in values.items()}
        for at in set(np.searchsorted(stops, suspects, "right").tolist()):
            self._check_episode(slices[at])

    def _transform_alone(self, episode_slice: EpisodeSlice) -> None:
        """Transforms one slice, and sets its `error` if that fails."""
        try:
            self._transform([episode_slice])
        except DataError as error:
            self._check_episode(episode_slice)
            if not episode_slice.error:  # A random transform need not fail twice.
                rows = episode_slice.ids["frame_index"].tolist()
                episode_slice.error = error.with_context(f"in the samples of rows {rows[:16]}, ")

    def _check_episode(self, episode_slice: EpisodeSlice) -> None:
        """Sets the slice's `error` if its episode has a fault. The result is cached."""
        number, slot = episode_slice.dataset.number, episode_slice.episode_slot
        if episode_slice.error or episode_slice.rows is None:
            return
        if not self._is_checked[number][slot]:
            if fault := next(self._checks[number].faults(episode_slice.rows, slot), None):
                self._faults[number, slot] = fault.message
            self._is_checked[number][slot] = True
        if message := self._faults.get((number, slot)):
            episode_slice.error = DataError(message)
