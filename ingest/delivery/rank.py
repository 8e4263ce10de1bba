"""Which rank this process is, according to whatever launched it."""

import os
import sys
from typing import NamedTuple

from ingest.errors import ConfigError

# The variables for a rank and for the number of ranks: torchrun's and accelerate's, then MPI's.
_TORCH = "RANK", "WORLD_SIZE"
_MPI = [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]


class Rank(NamedTuple):
    number: int | None  # None where a launcher gives the number of ranks and not which this is.
    world_size: int


ALONE = Rank(0, 1)


def find_rank() -> Rank:
    """Asks torch.distributed, then JAX, then the environment. It imports neither library."""
    dist, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if dist and dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    # Asking JAX for its processes before it has joined them would keep it from ever doing so.
    if jax and jax.distributed.is_initialized():
        return Rank(jax.process_index(), jax.process_count())
    if own := _from_variables(*_TORCH):
        return own
    others = [*(_from_variables(*names) for names in _MPI), _from_slurm()]
    found = next((rank for rank in others if rank and rank.world_size > 1), ALONE)
    stated = _number("WORLD_SIZE")
    if stated is None or stated == found.world_size:
        return found
    return Rank(None, stated) if stated > 1 else ALONE


def _from_slurm() -> Rank | None:
    """Only srun starts a process per task. A batch script or a shell sees the job's task count."""
    if "SLURM_PTY_PORT" in os.environ:
        return None
    if in_step := _from_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        return in_step
    in_job = _from_variables("SLURM_PROCID", "SLURM_NTASKS")
    is_batch_script = in_job and in_job.number == 0 and "SLURM_JOB_ID" in os.environ
    return None if is_batch_script and "SLURM_STEP_ID" not in os.environ else in_job


def _from_variables(rank: str, world_size: str) -> Rank | None:
    number, size = _number(rank), _number(world_size)
    return None if number is None or size is None else Rank(number, size)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.lstrip("-").isdigit():
        raise ConfigError(f"The variable {variable} is {text!r}. Set it to a number, or unset it.")
    return int(text) if text else None
