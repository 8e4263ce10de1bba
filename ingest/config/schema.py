"""Every setting, with its type, range and default."""

import html
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from ingest.config import limits
from ingest.config.curation import DropIdle, Expression, Pose, Prompts, Rescale, SampleTransform
from ingest.config.fields import (
    Amount,
    Count,
    Fit,
    Index,
    Int,
    Location,
    Offset,
    Pixels,
    Positive,
    Section,
    Side,
    absolute,
)
from ingest.config.replace import with_setting
from ingest.config.secrets import split_secrets
from ingest.config.validation import validate
from ingest.config.yaml_text import to_yaml
from ingest.errors import nearest


def _as_sources(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    return [{"key": part} if isinstance(part, str) else part for part in parts]


class Source(Section):
    """A feature, or chosen entries of its last axis."""

    key: str
    indices: Annotated[tuple[Int, ...], Field(min_length=1)] | None = None


def _shortest(sources: tuple[Source, ...]) -> Any:
    parts = [s.key if s.indices is None else {"key": s.key, "indices": s.indices} for s in sources]
    return parts[0] if len(parts) == 1 else parts


Sources = Annotated[
    tuple[Source, ...],
    Field(min_length=1),
    BeforeValidator(_as_sources),
    PlainSerializer(_shortest),
]


class DatasetConfig(Section):
    """One dataset of a mixture."""

    path: Location
    name: Annotated[str, Field(min_length=1)] | None = None
    format: str | None = None
    format_args: dict[str, JsonValue] = Field(default={}, repr=False)
    weight: Amount | None = None
    episodes: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    exclude_episodes: tuple[Index, ...] = ()
    validation_episodes: tuple[Index, ...] | None = None
    grew_at: tuple[Index, ...] | None = None
    drop_first: Index = 0
    drop_last: Index = 0
    frame_ranges: dict[Index, tuple[tuple[Index, Index], ...]] = {}
    tables: dict[Annotated[str, Field(min_length=1)], Location] = {}
    where: Expression | None = None
    frame_weight: Expression | None = None
    drop_idle: DropIdle | None = None
    prompts: Prompts = {}
    annotations: Literal["numbers", "text"] = "text"
    tactile: bool = True
    rename: dict[str, str] = {}
    sources: dict[str, Sources] = {}
    delta_dims: dict[str, tuple[Index, ...]] = {}
    poses: dict[str, tuple[Pose, ...]] = {}
    transform: str | None = None
    inverse_transform: str | None = None
    rescale: dict[str, Rescale] = {}
    group: Annotated[str, Field(min_length=1)] | None = None
    norm_stats: Location | None = None
    tolerance_s: Amount | None = None
    skip_timestamp_check: bool | Literal["warn"] | None = None
    align: Literal["timestamp", "row"] = "timestamp"
    camera_lag: dict[str, Offset] = {}
    video_clock: Literal["file", "first_frame"] | None = None
    episodes_overlap: bool = False
    task_from: Literal["task_table", "episode_table"] | None = None
    pixels: dict[str, Pixels] = {}
    skip_unfinished_files: bool = False
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None
    storage_options: dict[str, Any] | None = Field(default=None, repr=False)

    @field_validator("grew_at")
    @classmethod
    def _none_if_empty(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return value or None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.commit and not self.path.startswith("hf://"):
            raise ValueError("has a commit, but its path is not on the Hub (hf://). Remove commit")
        if self.format_args and not self.format:
            raise ValueError("has format_args, but no format. Name the class that takes them")
        if self.inverse_transform and not self.transform:
            raise ValueError("has an inverse_transform, but no transform. Set both, or neither")
        return self

    @property
    def folder(self) -> str:
        return absolute(self.path).rstrip("/").rsplit("/", 1)[-1]


class MixtureConfig(Section):
    """The datasets, and the defaults that they inherit."""

    datasets: Annotated[tuple[DatasetConfig, ...], Field(min_length=1)]
    where: Expression | None = None
    frame_weight: Expression | None = None
    tolerance_s: Amount = 1e-4
    skip_timestamp_check: bool | Literal["warn"] = False
    on_error: Literal["fail", "skip"] = "fail"
    max_skipped_episodes: Index | None = None
    validation_fraction: Annotated[Amount, Field(lt=1)] = 0.0
    validation_seed: Index = 0
    storage_options: dict[str, Any] = Field(default={}, repr=False)

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        weights = [dataset.weight for dataset in self.datasets]
        if None in weights and any(weight is not None for weight in weights):
            raise ValueError(
                f"datasets.{weights.index(None)} has no weight, but others do. "
                "Give every dataset a weight, or none (to mix by frame count)"
            )
        if all(weight == 0 for weight in weights):
            raise ValueError("every weight is 0. Give at least one dataset a positive weight")
        for name, count in Counter(d.name for d in self.datasets if d.name).items():
            if count > 1:
                raise ValueError(f"{count} datasets are named {name!r}. Give each its own name")
        return self

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_fraction) or any(d.validation_episodes for d in self.datasets)

    def rules(self, dataset: DatasetConfig) -> dict[str, str]:
        """The settings that choose and weight a dataset's frames by their content, each as text."""
        idle = dataset.drop_idle
        rules = {
            "drop_idle": idle and idle.model_dump_json(),
            "where": dataset.where or self.where,
            "frame_weight": dataset.frame_weight or self.frame_weight,
        }
        return {name: rule for name, rule in rules.items() if rule}

    def names(self) -> list[str]:
        """Each dataset's `name`, or else its folder's; a repeated folder name gains -2, -3, …"""
        taken = {dataset.name for dataset in self.datasets}
        repeats: Counter[str] = Counter()
        names = []
        for dataset in self.datasets:
            name = dataset.name
            if name is None:
                name = folder = dataset.folder
                while name in taken:
                    repeats[folder] += 1
                    name = f"{folder}-{repeats[folder] + 1}"
                taken.add(name)
            names.append(name)
        return names


class StreamConfig(Section):
    """One named value of a sample."""

    source: Sources | None = None
    offsets: (
        Annotated[tuple[Offset, ...], Field(min_length=1, max_length=limits.WINDOW_STEPS)] | None
    ) = None
    horizon: Annotated[Count, Field(le=limits.WINDOW_STEPS)] | None = None
    size: tuple[Side, Side] | None = None
    fit: Fit = "pad_center"
    pad_to: Annotated[Count, Field(le=limits.VECTOR_WIDTH)] | None = None
    optional: bool = False
    delta: str | None = None
    delta_dims: tuple[Index, ...] | None = None
    poses: tuple[Pose, ...] = ()
    normalize: Literal["zscore", "quantile", "minmax"] | None = None
    float_dtype: Literal["float32", "float64"] | None = None
    allow_nonfinite: bool = False
    allow_delta_jumps: bool = False
    allow_name_mismatch: bool = False
    allow_unlike_units: bool = False

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.offsets is not None and self.horizon is not None:
            raise ValueError("has both offsets and horizon. Keep one: horizon N is offsets 0..N-1")
        if self.delta_dims is not None and self.delta is None:
            raise ValueError("has delta_dims but no delta. Set delta to the stream to subtract")
        if self.float_dtype == "float64" and (self.delta or self.poses or self.normalize):
            raise ValueError(
                "has float_dtype: float64, but delta, poses and normalize compute in float32. "
                "Remove those, or give the large values a stream of their own"
            )
        return self

    @property
    def window(self) -> tuple[int, ...] | None:
        """The steps of this stream's window, or None for a single step with no time axis."""
        return tuple(range(self.horizon)) if self.horizon else self.offsets


class SampleConfig(Section):
    """What a sample holds."""

    fps: Literal["native"] | float | None = None
    streams: dict[str, StreamConfig] | None = None
    norm_stats: Location | None = None
    hook: str | None = None
    transforms: tuple[SampleTransform, ...] = ()

    @field_validator("fps", mode="before")
    @classmethod
    def _check_fps(cls, value: Any) -> Any:
        if isinstance(value, str):  # In quotes, as any other number may be.
            with suppress(ValueError):
                value = float(value)
        is_rate = type(value) in (int, float) and 0 < value < float("inf")
        if not (is_rate or value in (None, "native")):
            raise ValueError("should be 'native' or a positive rate in Hz")
        return value

    @model_validator(mode="after")
    def _check_deltas(self) -> Self:
        streams = self.streams or {}
        for name, stream in streams.items():
            if stream.delta is None:
                continue
            if stream.delta not in streams:
                raise ValueError(
                    f"streams.{name}.delta names {stream.delta!r}, which is not a stream. "
                    + nearest(stream.delta, streams)
                )
            reference = streams[stream.delta]
            if reference.delta is not None or 0 not in (reference.window or (0,)):
                raise ValueError(
                    f"streams.{name}.delta subtracts the current value of {stream.delta!r}, so "
                    "that stream needs offset 0 in its window, and no delta of its own"
                )
        return self


class LoaderConfig(Section):
    """Order, batching and resources."""

    batch_size: Count = 32
    seed: Index = 0
    shuffle: bool = True
    passes: Count | None = None
    strict_batch_order: bool = False
    run_length: Annotated[Count, Field(le=1024)] | None = None
    block_size: Count | None = None
    decode_workers: Index | None = None
    decoder: Literal["auto", "torchcodec", "pyav"] = "auto"
    decode_device: Literal["cpu", "cuda"] = "cpu"
    decode_gpu_share: Annotated[Positive, Field(le=1)] = 0.25
    read_threads: Annotated[Count, Field(le=1024)] | None = None
    retry_s: Amount = 120.0
    stall_timeout_s: Positive = 900.0
    cache_mb: Count = 512
    cache_dir: Location | None = None
    cache_dir_gb: Positive = 32.0
    frame_cache_gb: Amount | None = None
    runtime_env: dict[str, Any] | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if self.decoder == "pyav" and self.decode_device == "cuda":
            raise ValueError("has decoder: pyav, which runs on the CPU. Remove decode_device")
        return self


class TrainConfig(Section):
    """Settings of `ingest train`."""

    steps: Count = 400
    workers: Count = 1
    run_dir: Location = "runs/example"
    model: str = "ingest.training.policy:ChunkPolicy"
    model_args: dict[str, Any] = Field(default={}, repr=False)
    learning_rate: Positive = 1e-3
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    cpus_per_worker: Annotated[Positive, Field(ge=0.01)] = 1.0
    use_gpu: bool | None = None
    accelerator_type: str | None = None
    wait_for_nodes_s: Amount = 0.0
    max_failures: Index = 3
    checkpoint_every: Count = 1000
    keep_checkpoints: Count = 3
    validate_every: Count = 1000
    validation_batches: Count = 16
    log_samples: bool = False


class Config(Section):
    """A whole run. Only `mixture.datasets` is required."""

    mixture: MixtureConfig
    sample: SampleConfig = SampleConfig()
    loader: LoaderConfig = LoaderConfig()
    train: TrainConfig = TrainConfig()

    def _repr_html_(self) -> str:
        """For Jupyter: the settings that were given, as they would be written."""
        settings = self.without_secrets().model_dump(mode="json", exclude_unset=True)
        return f"<pre>{html.escape(to_yaml(settings))}</pre>"

    def replace(self, changes: Mapping[Any, Any]) -> "Config":
        """Returns a validated copy with some settings changed.

        The other settings are kept as they are, with their secrets and Python objects. Those
        that were never given still count as not given.

        Example:
            config.replace({"loader.batch_size": 64, "mixture.datasets.0.weight": 2.0})

        Args:
            changes: The new values, by dotted path. They are applied in order, and validated
                together. A number in a path is a list index, and `*` stands for every entry of a
                list or mapping. A value replaces the old one whole, and may be a dict or a config
                object. To add a key that contains dots, give the path as a tuple:
                `("sample", "streams", "observation.state", "horizon")`.

        Returns:
            The new config.

        Raises:
            ConfigError: A path does not exist, or the result is not a valid config.
        """
        tree: Any = self
        for path, value in changes.items():
            tree = with_setting(tree, path, value)
        return validate(Config, tree)

    def without_secrets(self) -> "Config":
        """This config for sharing: less its keys, tokens and passwords, and those in URLs."""
        public, _ = split_secrets(self.model_dump(exclude_unset=True))
        return Config.model_validate(public)

    def secret_settings(self) -> list[str]:
        """The dotted paths of what `without_secrets` leaves out or shortens."""
        return list(split_secrets(self.model_dump(exclude_unset=True))[1])

    def with_absolute_paths(self) -> "Config":
        """This config for another process, whose working directory may differ."""

        def anchor(section: Any, *keys: str) -> Any:
            paths = {key: absolute(path) for key in keys if (path := getattr(section, key))}
            return section.model_copy(update=paths)

        def with_tables(dataset: DatasetConfig) -> DatasetConfig:
            """A table that is not in the working directory may be in the dataset's folder."""
            tables = {
                name: absolute(path) if os.path.exists(absolute(path)) else path
                for name, path in dataset.tables.items()
            }
            return dataset.model_copy(update={"tables": tables}) if tables else dataset

        datasets = tuple(
            with_tables(anchor(d, "path", "norm_stats")) for d in self.mixture.datasets
        )
        return Config(
            mixture=self.mixture.model_copy(update={"datasets": datasets}),
            sample=anchor(self.sample, "norm_stats"),
            loader=anchor(self.loader, "cache_dir"),
            train=anchor(self.train, "run_dir"),
        )
