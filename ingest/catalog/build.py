"""Opens a mixture's metadata, and refuses what cannot work before any worker starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ingest.catalog.bindings import Binding
from ingest.catalog.catalog import Catalog, DatasetEntry
from ingest.catalog.curation.rules import Scan
from ingest.catalog.dimension_order import BoundDataset, first_conflict
from ingest.catalog.margins import lag_margins, window_margins
from ingest.catalog.parallel import for_each_dataset_once, naming_dataset
from ingest.catalog.resolver import FeatureResolver, MissingSourceError
from ingest.catalog.selection import Split, episodes_to_use, require_frames, select, without_damaged
from ingest.catalog.split import held_out
from ingest.catalog.streams import STANDARD_COLUMNS, unify_stream
from ingest.config import Config, DatasetConfig, SampleConfig, StreamConfig, limits
from ingest.datasets.choose import open_extras, open_source
from ingest.datasets.file_cache import FileCache
from ingest.datasets.recordings.source import RecordingSource
from ingest.errors import ConfigError, did_you_mean

T = TypeVar("T")


def open_catalog(config: Config, split: Split = "train") -> Catalog:
    """Opens all datasets. It reads metadata, side tables and rules' columns, but no video."""
    if split not in ("train", "validation", "all"):
        raise ConfigError(f"split is {split!r}. Use 'train', 'validation' or 'all'.")
    names = config.mixture.names()
    datasets = for_each_dataset_once(
        config, lambda n: open_dataset(config, n, names[n], split), split
    )
    return join_split(config, datasets, split)


def join_split(config: Config, datasets: Sequence[DatasetEntry], split: Split) -> Catalog:
    """Builds the catalog of one split, from datasets with that split's frames selected."""
    if not any(dataset.selection.frames for dataset in datasets):
        if any(dataset.selection.last_rule == "whole_windows" for dataset in datasets):
            raise ConfigError(
                "The validation split is empty, since its episodes are too short for "
                "whole_windows. List longer ones in validation_episodes, or shorten the windows."
            )
        raise ConfigError(
            "The validation split is empty. Set mixture.validation_fraction and use datasets of "
            "two or more episodes, or list some that are in use in validation_episodes."
        )
    return replace(join_datasets(config, datasets), split=split)


def join_datasets(
    config: Config, datasets: Sequence[DatasetEntry], *, partial: bool = False
) -> Catalog:
    """Builds a catalog of opened datasets, and raises if their streams do not fit together.

    `partial` says that these are only some of the mixture's, so all may lack an optional stream.
    """
    configs = stream_configs(config) or _default_streams(datasets)
    if partial:
        configs = {k: c for k, c in configs.items() if any(k in d.bindings for d in datasets)}
    _require_one_rate(config, datasets, configs)
    transformed = {dataset.name for dataset in datasets if dataset.config.transform}
    streams = {
        name: unify_stream(
            name,
            stream,
            {d.name: d.bindings[name] for d in datasets if name in d.bindings},
            transformed,
        )
        for name, stream in configs.items()
    }
    bound = [BoundDataset(d.name, d.config, d.bindings) for d in datasets]
    if conflict := first_conflict(configs, bound):
        raise ConfigError(str(conflict))
    taken = set(STANDARD_COLUMNS)
    for name, stream in streams.items():
        if clash := taken & set(stream.columns()):
            raise ConfigError(
                f"A sample would have {clash.pop()!r} twice. Give the stream {name!r} another name."
            )
        taken |= set(stream.columns())
    catalog = Catalog(config, tuple(datasets), streams)
    for what, size, limit in (
        ("sample", catalog.sample_bytes, limits.SAMPLE_BYTES),
        ("batch", catalog.sample_bytes * config.loader.batch_size, limits.BATCH_BYTES),
    ):
        if size > limit:
            raise ConfigError(
                f"One {what} would take {size / 2**30:,.1f} GiB, over the limit of {limit >> 30} "
                "GiB. Lower the cameras' size, the windows or loader.batch_size."
            )
    return catalog


def unprocessed_catalog(catalog: Catalog, dataset: DatasetEntry) -> Catalog:
    """Returns a catalog of one dataset, with no windows, lag, padding, transforms or hook.

    It is for jobs that go through episodes rather than samples. Cameras keep their size. Numbers
    are not checked, since such a job also reads rows that no sample includes.
    """
    config = catalog.config
    streams = {
        name: StreamConfig(
            size=stream.config.size,
            fit=stream.config.fit,
            float_dtype=stream.config.float_dtype or "float32",
            allow_nonfinite=True,
        )
        for name, stream in catalog.streams.items()
        if name in dataset.bindings
    }
    settings = dataset.config.model_copy(
        update={"transform": None, "rescale": {}, "weight": None, "prompts": {}}
    )
    bindings = {k: replace(b, offsets=None, poses=()) for k, b in dataset.bindings.items()}
    unprocessed = Config(
        mixture=config.mixture.model_copy(update={"on_error": "fail", "datasets": (settings,)}),
        sample=SampleConfig(streams=streams),
        loader=config.loader.model_copy(update={"batch_size": 1, "decode_device": "cpu"}),
    )
    entry = replace(dataset, config=settings, bindings=bindings, camera_lag={})
    return join_datasets(unprocessed, [entry])


def stream_configs(config: Config) -> dict[str, StreamConfig] | None:
    """Returns the configured streams, less those that only repeat a standard column.

    Returns None if the config lists no streams, which means every feature.
    """
    streams = config.sample.streams
    if not streams:
        return None
    # These have no effect on a standard column, which has no floats, named dimensions or window.
    checks = {"float_dtype", "allow_nonfinite", "allow_name_mismatch", "allow_unlike_units"}
    checks |= {"whole_windows"}
    kept = {
        name: stream
        for name, stream in streams.items()
        if name not in STANDARD_COLUMNS or stream.model_dump(exclude_defaults=True, exclude=checks)
    }
    return kept or {"timestamp": StreamConfig(float_dtype="float32")}


def open_dataset(
    config: Config,
    number: int,
    name: str,
    split: Split,
    *,
    applies_rules: bool = True,
    as_float32: bool = False,
    holds_out: bool = False,
) -> DatasetEntry:
    """Opens dataset `number` of the mixture, binds its streams and selects its frames.

    Without `applies_rules`, no data file is read, and no frame is left out for its content. With
    `as_float32`, the rules see float64 columns rounded to float32. With `holds_out`, it also
    selects the validation split, as the entry's `held_out`.
    """
    mixture, dataset = config.mixture, config.mixture.datasets[number]
    with naming_dataset(name):
        source = open_source(config, number)
        extras = open_extras(source, FileCache(config.loader))
        for table in dataset.tables:
            extras.table(table)
        resolver = FeatureResolver(source.info, dataset, extras)
        bindings, left_out = _bind_streams(config, dataset, resolver)
        used = {binding.feature.key: binding.feature for binding in bindings.values()}
        lags = {key: lag for key, lag in resolver.camera_lag().items() if key in used}
        source.read_metadata([used[key] for key in sorted(used) if used[key].is_camera])
        if dataset.task:
            source.task_table = source.task_table.with_default(dataset.task)
        if mixture.on_error == "skip" and isinstance(source, RecordingSource):
            cap = mixture.max_skipped_episodes
            source.episodes = without_damaged(source.episodes, dataset, cap)
        episodes = source.episodes
        slots = episodes_to_use(episodes, dataset)
        has_rules = applies_rules and mixture.rules(dataset) and len(slots)
        results = Scan(config, source, resolver, slots, as_float32).results() if has_rules else {}
        whole = [bindings[key] for key in config.sample.whole_streams() if key in bindings]
        windows = window_margins(whole, lags)
        margins = lag_margins(lags.values()), windows
        is_held = held_out(episodes, dataset, mixture)
        selection = training = select(episodes, dataset, is_held, split, *margins, results)
        if split != "train":
            training = select(episodes, dataset, is_held, "train", *margins, results)
        if split != "validation":
            require_frames(selection, episodes, windows)
        entry = DatasetEntry(
            number=number,
            name=name,
            config=dataset,
            source=source,
            episodes=episodes,
            is_held_out=is_held,
            selection=selection,
            training_frames=training.frames,
            bindings=bindings,
            left_out=left_out,
            camera_lag=lags,
            window_margins=windows,
            table_digests={name: table.digest for name, table in extras.opened.items()},
            table_warnings=extras.warnings(slots),
            tolerance_s=_inherit(dataset.tolerance_s, mixture.tolerance_s),
            skip_timestamp_check=_inherit(
                dataset.skip_timestamp_check, mixture.skip_timestamp_check
            ),
        )
        if holds_out:
            validation = select(episodes, dataset, is_held, "validation", *margins, results)
            entry = replace(entry, held_out=validation)
        for task in dataset.prompts:
            if task not in entry.tasks:
                raise ConfigError(
                    f"prompts lists {task!r}, which is not one of its tasks. "
                    + did_you_mean(task, entry.tasks)
                )
        return entry


def _inherit(value: T | None, default: T) -> T:
    return default if value is None else value


def _bind_streams(
    config: Config, dataset: DatasetConfig, resolver: FeatureResolver
) -> tuple[dict[str, Binding], dict[str, str]]:
    """Returns each stream's binding, and the features that the default streams cannot include."""
    streams = stream_configs(config)
    left_out = {} if streams else resolver.left_out()
    streams = streams or dict.fromkeys(resolver.default_streams(), StreamConfig())
    for setting in ("sources", "delta_dims", "poses", "rescale"):
        for name in getattr(dataset, setting):
            if name not in streams:
                hint = did_you_mean(name, streams)
                raise ConfigError(f"{setting} lists {name!r}, which is not a stream. {hint}")
    rate = None if isinstance(config.sample.fps, str) else config.sample.fps
    bindings = {}
    for name, stream in streams.items():
        try:
            bindings[name] = resolver.bind(name, stream, rate)
        except MissingSourceError:
            # A source that the dataset's `sources` names has to exist, even if optional.
            if not stream.optional or name in dataset.sources:
                raise
    return bindings, left_out


def _default_streams(datasets: Sequence[DatasetEntry]) -> dict[str, StreamConfig]:
    """Returns a stream for every feature, and raises unless all datasets have the same ones."""
    found_in = {name: dataset.name for dataset in datasets for name in dataset.bindings}
    for dataset in datasets:
        for name, other in found_in.items():
            if name not in dataset.bindings:
                raise ConfigError(
                    f"Dataset {dataset.name!r} lacks {name!r} or switches it off, but {other!r} "
                    "has it, and no sample.streams means every stream. List the streams you "
                    "need in sample.streams, or rename them to match."
                )
    return dict.fromkeys(found_in, StreamConfig())


def _require_one_rate(
    config: Config, datasets: Sequence[DatasetEntry], streams: dict[str, StreamConfig]
) -> None:
    """Raises if a window would count frames of different rates, and `sample.fps` is unset."""
    if config.sample.fps is not None:
        return
    for name, stream in streams.items():
        rates = {d.info.fps: d.name for d in datasets if name in d.bindings}
        if any(stream.window or ()) and len(rates) > 1:
            listed = " and ".join(f"{d!r} at {fps:g} fps" for fps, d in list(rates.items())[:4])
            raise ConfigError(
                f"The window of {name!r} would span unlike times in {listed}. Set sample.fps: "
                "native to count each dataset's own frames, or a rate in Hz to resample."
            )
