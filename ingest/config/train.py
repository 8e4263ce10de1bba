"""The `train` section: the settings of the built-in trainer."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator
from typing_extensions import Self

from ingest.config.fields import Amount, Count, Index, Location, Positive, Section
from ingest.config.migration import current_model_path


class TrainConfig(Section):
    """The settings of `ingest train`."""

    steps: Count = 400
    """The total number of training steps, including those before a resume."""
    workers: Count = 1
    """The number of training processes, one per GPU."""
    min_workers: Count | None = None
    """The fewest training processes that the run goes on with while nodes are missing. They share
    the same global batch, and more are added as nodes join. Null needs all of `workers`."""
    run_dir: Location = "runs/example"
    """Where checkpoints and metrics go: a folder that all nodes see, or a URL. Starting again with
    the same one resumes the run."""
    model: Annotated[str, AfterValidator(current_model_path)] = "ingest.training.policy:ChunkPolicy"
    """The `package.module:Name` of the torch module to train. It is called with the result of
    `ingest.describe`, and `model_args`."""
    model_args: dict[str, Any] = Field(default={}, repr=False)
    """Keyword arguments for the model."""
    learning_rate: Positive = 1e-3
    """AdamW's learning rate."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The precision of the forward pass. `auto` uses bf16 on a GPU, and otherwise fp32."""
    cpus_per_worker: Annotated[Positive, Field(ge=0.01)] = 1.0
    """The CPUs that each training process reserves, and so the number of torch's threads. The
    loader uses the rest."""
    use_gpu: bool | None = None
    """Whether to train on GPUs. Null does so if the cluster has any, or `accelerator_type` is
    set."""
    accelerator_type: str | None = None
    """Trains only on nodes that Ray labels with this accelerator, such as `H100`."""
    wait_for_nodes_s: Amount = 0.0
    """How many seconds to wait for an autoscaler to add the nodes that training needs."""
    max_failures: Index = 3
    """How many times the run restarts from its last checkpoint after a training process fails."""
    checkpoint_every: Count = 1000
    """The number of steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    validate_every: Count = 1000
    """The number of steps between validations, if episodes are held out. The last step is always
    validated."""
    validation_batches: Count = 16
    """The number of validation batches per training process. They are read once, and kept on its
    device."""
    log_samples: bool = False
    """True adds the positions of each step's samples to metrics.jsonl. `ingest show` does not need
    this: every run has a sample log."""

    @model_validator(mode="after")
    def _check_min_workers(self) -> Self:
        if self.min_workers and self.min_workers > self.workers:
            raise ValueError(
                f"has min_workers: {self.min_workers}, but only {self.workers} workers. Lower "
                "min_workers, or set it to null"
            )
        return self
