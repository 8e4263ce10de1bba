"""All that serving needs to know about one dataset's robot. A run stores it, as JSON.

It makes a policy independent of the datasets and of the files of statistics.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from ingest.catalog import Catalog, DatasetEntry
from ingest.catalog.bindings import Binding, Part
from ingest.catalog.parallel import for_each_dataset
from ingest.catalog.stream_layout import Layouts, read_layouts
from ingest.config import Source
from ingest.datasets.features import Feature, Kind
from ingest.datasets.file_cache import FileCache
from ingest.datasets.sync import SyncedSource
from ingest.errors import ConfigError, DataError
from ingest.statistics.norm_stats import StatsFiles
from ingest.statistics.normalise import Normaliser, load_normalisers
from ingest.statistics.provenance import transformed_examples

_TRIED_EPISODES = 8


class StoredFeature(BaseModel):
    """A key of the robot's observations or commands."""

    kind: Kind
    shape: tuple[int, ...]  # () for a scalar, and (channels, height, width) for a camera.
    dtype: str


class BoundStream(BaseModel):
    """Where a stream's values come from."""

    parts: tuple[Source, ...]  # By stored key, so after renames and aliases are resolved.
    offsets: tuple[int, ...] | None  # The window, in the dataset's rows.
    names: tuple[str | None, ...] = ()  # Of the dimensions, as stored.


class Scaling(BaseModel):
    """A stream's normalisation, (x - centre) / scale."""

    centre: list[float]
    scale: list[float]
    widths: list[int]


class Robot(BaseModel):
    """One dataset as training read it."""

    version: Literal[1] = 1
    fps: float
    features: dict[str, StoredFeature]  # Those that the streams read, by stored key.
    other_keys: list[str]  # Stored, but not read.
    streams: dict[str, BoundStream]  # An optional stream that the dataset lacks has no entry.
    layouts: Layouts
    scalings: dict[str, Scaling]
    camera_lag: dict[str, int] = {}
    transformed: dict[str, list[list[float]]] = {}  # From `transformed_examples`, unless random.
    # For those of `features` that have them: how old a message could be, and the dimensions' names.
    max_age_s: dict[str, float] = {}
    names: dict[str, tuple[str, ...]] = {}

    @classmethod
    def parse(cls, content: Any, name: str) -> "Robot":
        """Validates an entry of `describe_robots`."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "its top"
            raise ConfigError(
                f"The description of the robot {name!r} is damaged at {where}, or of a later "
                "release. Restore it, or upgrade ingest."
            ) from None

    def binding(self, stream: str) -> Binding:
        """Rebuilds a stream's binding, so that serving gathers values with training's code."""
        parts = tuple(
            Part(Feature(part.key, declared={}, **dict(self.features[part.key])), part.indices)
            for part in self.streams[stream].parts
        )
        layout = self.layouts[stream]
        return Binding(parts, layout.shape, str(layout.stored_dtype), None)

    def normalisers(self) -> dict[str, Normaliser]:
        return {
            name: Normaliser(
                f"The run's statistics of {name!r}",
                np.array(scaling.centre, np.float32),
                np.array(scaling.scale, np.float32),
                frozenset(scaling.widths),
            )
            for name, scaling in self.scalings.items()
        }


def describe_robots(catalog: Catalog) -> dict[str, Any]:
    """Returns each dataset's `Robot` as JSON data, by name."""
    config = catalog.config
    files, statistics = FileCache(config.loader), StatsFiles(config)
    # A layout depends on the first dataset with each type, so the others need not be searched.
    first: dict[tuple[str, str], DatasetEntry] = {}
    for dataset in catalog.datasets:
        for name, binding in dataset.bindings.items():
            first.setdefault((name, binding.dtype), dataset)
    few = replace(catalog, datasets=tuple(sorted(first.values(), key=lambda d: d.number)))

    def describe(number: int) -> dict[str, Any]:
        dataset = catalog.datasets[number]
        layouts = _layouts(few, dataset, files)
        made, again = (transformed_examples(config, dataset.config, layouts) for _ in range(2))
        present = list(dataset.bindings)
        normalisers = load_normalisers(config, dataset.number, dataset.name, present, statistics)
        ages = dataset.source.max_ages if isinstance(dataset.source, SyncedSource) else {}
        robot = Robot(
            fps=dataset.info.fps,
            features={
                key: StoredFeature(kind=feature.kind, shape=feature.shape, dtype=feature.dtype)
                for key, feature in dataset.features.items()
            },
            other_keys=[key for key in dataset.info.features if key not in dataset.features],
            streams={name: _bound_stream(binding) for name, binding in dataset.bindings.items()},
            layouts=layouts,
            scalings={
                name: Scaling(
                    centre=n.centre.tolist(), scale=n.scale.tolist(), widths=sorted(n.widths)
                )
                for name, n in normalisers.items()
            },
            camera_lag=dataset.camera_lag,
            max_age_s={key: ages[key] for key in dataset.features if key in ages},
            names={k: names for k, f in dataset.features.items() if (names := _distinct_names(f))},
            transformed={k: v for k, v in (made or {}).items() if (again or {}).get(k) == v},
        )
        return robot.model_dump(mode="json")

    return dict(zip(catalog.names, for_each_dataset(config, describe), strict=True))


def _distinct_names(feature: Feature) -> tuple[str, ...]:
    """Returns the names of a vector's dimensions, if each has its own."""
    names = feature.declared.get("names")
    if feature.kind != "number" or len(feature.shape) > 1 or not isinstance(names, list):
        return ()
    distinct = tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
    return distinct if len(distinct) == len(names) == (feature.shape or (1,))[0] else ()


def _bound_stream(binding: Binding) -> BoundStream:
    return BoundStream(
        parts=tuple(Source(key=part.feature.key, indices=part.indices) for part in binding.parts),
        offsets=None if binding.offsets is None else tuple(binding.offsets.tolist()),
        names=tuple(name.text if name else None for name in binding.names),
    )


def _layouts(catalog: Catalog, dataset: DatasetEntry, files: FileCache) -> Layouts:
    """Reads the layouts. A faulty episode only gives no example rows, since a run may skip it."""
    with suppress(DataError):
        return read_layouts(catalog, dataset, files)
    selection = dataset.selection
    for slot in selection.episode_slots[:_TRIED_EPISODES]:
        with suppress(DataError):
            one = selection.subset(selection.episode_slot == slot)
            return read_layouts(catalog, replace(dataset, selection=one), files)
    settings = dataset.config.model_copy(update={"transform": None})
    return read_layouts(catalog, replace(dataset, config=settings), files)
