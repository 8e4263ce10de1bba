"""The `loader` section: order, batching and resources."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from ingest.config import limits
from ingest.config.fields import Amount, Count, Index, Location, Positive, Section


class LoaderConfig(Section):
    """Order, batching and resources."""

    batch_size: Count = 32
    """The number of samples in each rank's batch."""
    seed: Index = 0
    """The seed of the shuffle, and of the built-in trainer's model."""
    shuffle: bool = True
    """False delivers each dataset's frames in stored order."""
    passes: Count | None = None
    """How many times each frame is delivered in an epoch, unless its weight is 0. Null makes the
    stream endless."""
    strict_batch_order: bool = False
    """True gives the same batches on every run, and with one `shards` the same global batches on
    any number of ranks. A slow block then holds up those behind it."""
    shards: Annotated[Count, Field(le=limits.SHARDS)] | None = None
    """Into how many fixed parts the frames are divided, so that each node reads and caches only its
    own. Null uses one for each node at the run's first start. A resumed run keeps its number."""
    run_length: Annotated[Count, Field(le=1024)] | None = None
    """How many frames are drawn from one GOP at a time, so that they share its decoding. 1 is an
    exactly uniform shuffle. Null chooses by the GOP's length."""
    block_size: Count | None = None
    """The number of a rank's consecutive samples that a worker makes in one task, if memory allows.
    Null chooses by the size of a sample and the number of trainers."""
    decode_workers: Index | None = None
    """The number of Ray workers. 0 works in the calling process, without Ray. Null starts two,
    and adds more while the trainer waits, up to one per free CPU."""
    memory_gb: Positive | None = None
    """The memory in GB that each rank's loader may use: for its batches, its workers and their
    blocks. Null uses 75% of what the job, the container or the machine allows, divided among the
    node's ranks."""
    decoder: Literal["auto", "torchcodec", "pyav"] = "auto"
    """The video decoding library. `auto` uses PyAV, or torchcodec with `decode_device: cuda`."""
    decode_device: Literal["cpu", "cuda"] = "cpu"
    """Where video is decoded. `cuda` uses NVDEC, through torchcodec."""
    decode_gpu_share: Annotated[Positive, Field(le=1)] = 0.25
    """The fraction of a GPU that each worker reserves, with `decode_device: cuda`."""
    read_threads: Annotated[Count, Field(le=1024)] | None = None
    """The number of threads with which each worker reads. Null uses 32 for URLs, and 1 for
    folders."""
    retry_s: Amount = 120.0
    """For how many seconds a failing read is retried."""
    stall_timeout_s: Positive = 900.0
    """How many seconds one block may take before the run stops with an error."""
    cache_mb: Count = 512
    """The size in MB of each worker's in-memory cache of rows and video indexes."""
    cache_dir: Location | None = None
    """The folder of each node's disk cache. Null uses ~/.cache/ingest, if that is on a local
    disk."""
    cache_dir_gb: Positive = 32.0
    """The disk cache's limit in GB for remote files, and for the tables of large files."""
    frame_cache_gb: Amount | None = None
    """The disk cache's limit in GB for resized frames. 0 caches none. Null uses a quarter of the
    free disk space."""
    runtime_env: dict[str, Any] | None = Field(default=None, repr=False)
    """A Ray `runtime_env` that applies only to the loader's workers."""

    @model_validator(mode="after")
    def _check_decoder(self) -> Self:
        if self.decoder == "pyav" and self.decode_device == "cuda":
            raise ValueError("has decoder: pyav, which runs on the CPU. Remove decode_device")
        return self
