"""The `mixture` section: the datasets, and which of their frames are used."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, model_validator
from typing_extensions import Self

from ingest.config.curation import DropIdle, Expression, Pose, Prompts, Rescale
from ingest.config.fields import (
    Amount,
    Index,
    Location,
    Offset,
    Pixels,
    Positive,
    Section,
    absolute,
)
from ingest.config.pictures import PictureConfig
from ingest.config.sample import Sources
from ingest.config.tables import Table


class DatasetConfig(Section):
    """One dataset of a mixture."""

    path: Location
    """A folder, a file, or a URL: `s3://…`, `gs://…` or `hf://owner/name[@revision]`."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """Identifies the dataset in errors, statistics and saved progress. Null uses the folder's
    name."""
    format: str | None = None
    """`lerobot`, `hdf5`, `zarr`, `rlds`, `mcap`, or the `package.module:Class` of an
    `EpisodeSource`. Null recognises the format from what lies at `path`."""
    format_args: dict[str, JsonValue] = Field(default={}, repr=False)
    """The format's own options, such as the `split` of RLDS. A class gets them as keyword
    arguments."""
    fps: Annotated[Positive, Field(le=100_000)] | None = None
    """The frame rate of HDF5, Zarr or RLDS data. For MCAP, the rate of the rows. Null uses the one
    that the files state."""
    task: Annotated[str, Field(min_length=1)] | None = None
    """The instruction of the episodes whose files have none."""
    max_age_s: Positive | dict[str, Positive] | None = None
    """For MCAP, how many seconds old a topic's latest message may be at a row: one number, or
    `{topic: seconds}`. Null allows each topic 2.5 of its usual intervals, from 0.1 s to 2.5 s.
    For any format, it also limits the messages of a served policy's `synchronizer`."""
    pictures: dict[str, PictureConfig] = {}
    """Corrects cameras, as `{stored key: {channels, rotate, flip}}`."""
    weight: Amount | None = None
    """The dataset's share of the samples, relative to the others' weights. Give every dataset a
    weight, or give none to mix by frame count."""
    episodes: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    """The episode numbers to use. Null uses all."""
    exclude_episodes: tuple[Index, ...] = ()
    """The episode numbers to leave out."""
    validation_episodes: tuple[Index, ...] | None = None
    """The episode numbers to hold out for validation. Null chooses them by
    `mixture.validation_fraction`."""
    grew_at: Annotated[tuple[Index, ...] | None, AfterValidator(lambda given: given or None)] = None
    """Only for a run that began with release 0.1, whose validation split it keeps. Lists the
    episode numbers at which each round of collection starts."""
    drop_first: Index = 0
    """How many frames at the start of each episode are not sampled. Windows still reach them."""
    drop_last: Index = 0
    """How many frames at the end of each episode are not sampled. Windows still reach them."""
    frame_ranges: dict[Index, tuple[tuple[Index, Index], ...]] = {}
    """The frames to keep, as `{episode: [[start, stop], …]}`. Other episodes are kept whole."""
    tables: dict[Annotated[str, Field(min_length=1)], Table] = {}
    """Side tables, as `{name: parquet or CSV file}` or `{name: {path, encoding, …}}`. Each is
    joined on `episode_index`, and on `frame_index` if it has that column."""
    where: Expression | None = None
    """A SQL condition: only the frames for which it is true are sampled. Null uses
    `mixture.where`."""
    frame_weight: Expression | None = None
    """A SQL expression for how often each frame is sampled. Null uses `mixture.frame_weight`."""
    drop_idle: DropIdle | None = None
    """Leaves out the frames in which the robot stands still. Null keeps them."""
    prompts: Prompts = {}
    """Paraphrases, as `{task: [texts]}`. A training sample gets one of them as its task."""
    annotations: Literal["numbers", "text"] = "text"
    """Whether a stream gets a GR00T annotation as its text, or as its stored number."""
    tactile: bool = True
    """False switches off every camera that has "tactile" in its key."""
    rename: dict[str, str] = {}
    """Renames features, as `{stored key: the key that streams use}`."""
    sources: dict[str, Sources] = {}
    """Overrides a stream's `source` for this dataset, as `{stream: source}`."""
    delta_dims: dict[str, tuple[Index, ...]] = {}
    """Overrides a stream's `delta_dims` for this dataset, as `{stream: [dimensions]}`."""
    poses: dict[str, tuple[Pose, ...]] = {}
    """Overrides a stream's `poses` for this dataset, as `{stream: [poses]}`."""
    transform: str | None = None
    """A `package.module:function` that is applied to batches of this dataset's numbers, before
    `rescale`, deltas and normalisation."""
    inverse_transform: str | None = None
    """A `package.module:function` that undoes `transform` when actions are served."""
    rescale: dict[str, Rescale] = {}
    """Converts a stream's units, as `{stream: {scale, offset}}`. Serving undoes it."""
    group: Annotated[str, Field(min_length=1)] | None = None
    """Datasets with the same group share their normalisation statistics. Null gives the dataset
    separate statistics."""
    norm_stats: Location | None = None
    """A norm_stats.json, or its folder, to use for this dataset in place of `sample.norm_stats`."""
    tolerance_s: Amount | None = None
    """Overrides `mixture.tolerance_s` for this dataset."""
    skip_timestamp_check: bool | Literal["warn"] | None = None
    """Overrides `mixture.skip_timestamp_check` for this dataset."""
    align: Literal["timestamp", "row"] = "timestamp"
    """How a row is paired with a video frame: by `timestamp`, or by `row`, where row n gets frame
    n."""
    camera_lag: dict[str, Offset] = {}
    """Corrects late cameras, as `{camera's key: n}`. Row r then gets that camera's frame r + n."""
    video_clock: Literal["file", "first_frame"] | None = None
    """If a video's clock does not start at 0, whether timestamps count on the `file`'s clock or
    from its `first_frame`. Null uses the one that fits, and raises if both do."""
    episodes_overlap: bool = False
    """True allows episodes to share frames of a video file, which is otherwise a fault."""
    task_from: Literal["task_table", "episode_table"] | None = None
    """Where a sample's task comes from, if the task table and the episode table disagree."""
    pixels: dict[str, Pixels] = {}
    """Overrides the declared pixel format, as `{stored key: one_channel or rgb8}`."""
    skip_unfinished_files: bool = False
    """True leaves out the files that a recorder had not closed when it died, and reads the rest."""
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None
    """The commit at which to read an `hf://` dataset. Null uses the saved data state's, or else the
    one that the revision points to."""
    storage_options: dict[str, Any] | None = Field(default=None, repr=False)
    """Filesystem options for this dataset, merged over `mixture.storage_options`."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.commit and not self.path.startswith("hf://"):
            raise ValueError("has a commit, but its path is not on the Hub (hf://). Remove commit")
        if self.inverse_transform and not self.transform:
            raise ValueError("has an inverse_transform, but no transform. Set both, or neither")
        return self

    @property
    def folder(self) -> str:
        """The last component of `path`."""
        return absolute(self.path).rstrip("/").rsplit("/", 1)[-1]


class MixtureConfig(Section):
    """The datasets, and the defaults that they inherit."""

    datasets: Annotated[tuple[DatasetConfig, ...], Field(min_length=1)]
    """The datasets. A sample's `dataset_index` is an index into this list."""
    where: Expression | None = None
    """A SQL condition: only the frames for which it is true are sampled."""
    frame_weight: Expression | None = None
    """A SQL expression for how often each frame is sampled, within its dataset's share."""
    tolerance_s: Amount = 1e-4
    """The largest error in seconds that the timestamp check allows, and the furthest that a video
    frame may be from its row."""
    skip_timestamp_check: bool | Literal["warn"] = False
    """True skips the timestamp check, and `warn` makes its faults warnings. Each row must still
    find its video frame."""
    on_error: Literal["fail", "skip"] = "fail"
    """Whether a faulty episode stops the run (`fail`), or is logged, counted and left out
    (`skip`)."""
    max_skipped_episodes: Index | None = None
    """How many episodes `on_error: skip` may leave out before the run stops. Null allows 10 or 1%,
    whichever is more, but at most half."""
    validation_fraction: Annotated[Amount, Field(lt=1)] = 0.0
    """The fraction of each dataset's episodes to hold out for validation."""
    validation_seed: Index = 0
    """The seed that chooses the held-out episodes. `loader.seed` does not affect them."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Options, such as credentials, for pyarrow's S3 or GCS filesystem or for the Hub."""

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
        """Whether any episodes are to be held out."""
        return bool(self.validation_fraction) or any(d.validation_episodes for d in self.datasets)

    def rules(self, dataset: DatasetConfig) -> dict[str, str]:
        """Lists the settings that choose and weight a dataset's frames by their content.

        Args:
            dataset: An entry of `datasets`.

        Returns:
            The text of each of `drop_idle`, `where` and `frame_weight` that is set or inherited.
        """
        idle = dataset.drop_idle
        rules = {
            "drop_idle": idle and idle.model_dump_json(),
            "where": dataset.where or self.where,
            "frame_weight": dataset.frame_weight or self.frame_weight,
        }
        return {name: rule for name, rule in rules.items() if rule}

    def names(self) -> list[str]:
        """Lists the datasets' names, which are unique.

        Returns:
            Each dataset's `name`, or else its folder's. A repeated folder name gains -2, -3 and so
                on.
        """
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
