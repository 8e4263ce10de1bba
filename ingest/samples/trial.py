"""Tries the user's code on one sample in this process, so that its error needs no worker.

The trial runs a private copy of the code, with random generators of its own. It raises only for
code that fails in every episode that it is tried on. Anything else, such as a faulty episode or a
file that only the workers can read, is left for the run to report or skip.
"""

import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace

import numpy as np

from ingest.catalog import Catalog, DatasetEntry
from ingest.errors import DataError, LostWorkerError, SetupError, StorageError
from ingest.plan.plan import Samples
from ingest.samples.maker import BlockMaker
from ingest.samples.mapping import MapSample
from ingest.samples.numbers.transforms import Values, ValueTransforms
from ingest.samples.read.episode import selected_rows
from ingest.samples.report import Report
from ingest.samples.user_code import is_user_code, private_copy, separate_generators

_EPISODES, _FAILURES = 8, 3  # A trial ends after so many episodes, or so many errors of the code.
_TRANSFORMS_S = 3.0  # After this long, no further dataset's `transform` is tried.


def try_user_code(
    catalog: Catalog,
    transforms: Mapping[int, ValueTransforms],
    map_sample: MapSample | None = None,
    *,
    only_transforms: bool = False,
    workers_may_differ: bool = False,
) -> None:
    """Raises the error of the user's code, if it cannot make a sample.

    No other thread may draw from the global random generators meanwhile.

    Args:
        only_transforms: Tries only the datasets' `transform`s, which takes no video.
        workers_may_differ: Whether the workers may have packages that this process lacks.
    """
    config = catalog.config
    if config.loader.runtime_env:
        return
    datasets = [dataset for dataset in catalog.datasets if dataset.selection.frames]
    by_transform = {d.config.transform: d for d in reversed(datasets) if d.config.transform}
    try:
        deadline = time.monotonic() + _TRANSFORMS_S
        for path, dataset in reversed(by_transform.items()):
            if is_user_code(path) and time.monotonic() < deadline:
                _first_sample(_without_cameras(catalog, dataset), transforms, None)
        last_steps = config.sample.hook, map_sample, *config.sample.transforms
        is_wanted = is_user_code(*last_steps) and not only_transforms
        if is_wanted and (copied := _with_copied_code(catalog, map_sample)):
            _first_sample(copied[0], transforms, copied[1])
    except LostWorkerError:
        raise
    except (StorageError, SetupError):
        pass
    except ImportError:
        if not workers_may_differ:
            raise


def example_sample(catalog: Catalog, transforms: Mapping[int, ValueTransforms]) -> Values | None:
    """Returns a batch of one sample, or None if the episodes that were tried are all faulty."""
    copied = _with_copied_code(catalog, None)
    return _first_sample(copied[0] if copied else catalog, transforms, None)


def _with_copied_code(
    catalog: Catalog, map_sample: MapSample | None
) -> tuple[Catalog, MapSample | None] | None:
    """Returns both with copies of the user's objects, or None if those cannot be pickled."""
    try:
        steps, map_sample = private_copy((catalog.config.sample.transforms, map_sample))
    except Exception:  # Ray may have a serializer for it, and otherwise explains what is wrong.
        return None
    return replace(catalog, config=catalog.config.replace({"sample.transforms": steps})), map_sample


def _without_cameras(catalog: Catalog, dataset: DatasetEntry) -> Catalog:
    """Returns a catalog of one dataset's numbers and text, with no code but its `transform`."""
    streams = {name: stream for name, stream in catalog.streams.items() if not stream.is_camera}
    sample = catalog.config.sample.model_copy(update={"hook": None, "transforms": ()})
    config = catalog.config.model_copy(update={"sample": sample})
    return Catalog(config, (dataset.with_streams(streams),), streams, catalog.split)


def _first_sample(
    catalog: Catalog, transforms: Mapping[int, ValueTransforms], map_sample: MapSample | None
) -> Values | None:
    """Runs `_try_episodes` in a thread, as a worker would, and gives up if the code hangs."""
    outcome: Future[Values | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(_try_episodes(catalog, transforms, map_sample))
        except BaseException as error:
            outcome.set_exception(error)

    timeout_s = catalog.config.loader.stall_timeout_s
    with separate_generators():
        threading.Thread(target=run, name="ingest-trial", daemon=True).start()
        if not wait([outcome], timeout_s).done:
            raise LostWorkerError.for_hung_block(timeout_s)
    return outcome.result()


def _try_episodes(
    catalog: Catalog, transforms: Mapping[int, ValueTransforms], map_sample: MapSample | None
) -> Values | None:
    """Returns the first sample that can be made. Failing that, raises the code's first error."""
    config, errors = catalog.config, list[Exception]()
    loader = config.loader.model_copy(update={"decode_device": "cpu"})
    mixture = config.mixture.model_copy(update={"on_error": "fail"})
    config = config.model_copy(update={"loader": loader, "mixture": mixture})
    with closing(BlockMaker(replace(catalog, config=config), transforms, map_sample)) as maker:
        for sample in _candidates(catalog):
            try:
                return maker.make(sample, Report())
            except DataError:
                continue
            except (StorageError, SetupError):
                raise
            except Exception as error:
                (read,) = maker.reader.read(sample)
                floats = [array for array in read.values.values() if array.dtype.kind == "f"]
                if not all(np.isfinite(array).all() for array in floats):
                    continue  # A dataset's `transform` gets the numbers before they are checked.
                if sys.version_info >= (3, 11):
                    error.add_note(f"{read.label}: this was raised for row {sample.frame[0]}.")
                errors.append(error)
            if len(errors) == _FAILURES:
                break
    if errors:
        raise errors[0]
    return None


def _candidates(catalog: Catalog) -> Iterator[Samples]:
    """Yields one sample each of a few episodes, spread over the datasets and within them."""
    datasets = [dataset for dataset in catalog.datasets if dataset.selection.frames][:_EPISODES]
    for dataset in datasets:
        slots = dataset.selection.episode_slots
        chosen = np.linspace(0, len(slots) - 1, _EPISODES // len(datasets)).astype(int)
        for slot in slots[np.unique(chosen)].tolist():
            rows = selected_rows(dataset, slot)[0]
            yield Samples.of_episode(dataset.number, slot, np.array([rows[len(rows) // 2]]))
