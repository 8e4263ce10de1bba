"""Finds this process's rank and world size, whatever launched it."""

import itertools
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from ingest.errors import ConfigError

# The variables for a rank and for the number of ranks: torchrun's and accelerate's, then MPI's.
_TORCH = "RANK", "WORLD_SIZE"
_MPI = [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]


class Rank(NamedTuple):
    number: int | None  # None if the launcher gives the world size but not the rank.
    world_size: int


_SINGLE_PROCESS = Rank(0, 1)


class RankIdentity:
    """The rank and world size of a loader. They may become known only after it was made."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        """Takes the user's values. For one that is None, `find_rank` is asked."""
        self._given = rank, world_size
        self._current = self._resolve()

    @property
    def rank(self) -> int:
        """This process's rank. Reading it raises `ConfigError` if only the world size is known."""
        if self._current.number is None:
            raise ConfigError(
                f"WORLD_SIZE is {self.world_size}, but nothing says which rank this process is, "
                "so all would get the same samples. Use the loader only once torch.distributed is "
                "initialised, or set RANK, or pass rank= and world_size=."
            )
        return self._current.number

    @property
    def has_rank(self) -> bool:
        return self._current.number is not None

    @property
    def world_size(self) -> int:
        return self._current.world_size

    def refresh(self) -> bool:
        """Looks the rank up again, and returns whether it or the world size has changed."""
        # The process group may have been destroyed, and the loader then keeps its rank.
        if find_rank() == _SINGLE_PROCESS:
            return False
        found = self._resolve()
        if found == self._current or found.number is None:
            return False
        self._current = found
        return True

    def _resolve(self) -> Rank:
        """Returns the user's values, completed by `find_rank`. Raises if they are out of range."""
        number, size = self._given
        if number is None or size is None:
            found = find_rank()
            size = found.world_size if size is None else size
            if number is None:
                number = 0 if size == 1 else found.number
        if not 0 <= (number or 0) < size:
            raise ConfigError(f"rank is {number}, but world_size is {size}. Count ranks from 0.")
        return Rank(number, size)


def find_rank() -> Rank:
    """Returns the rank from torch.distributed, JAX or the environment. It imports no library.

    In the environment, torchrun's variables come first, then MPI's, and then SLURM's. The last two
    are ignored if they contradict WORLD_SIZE.
    """
    dist, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    # A thread that scales its first frame may be in the middle of importing torch.
    if dist and getattr(dist, "is_initialized", bool)():
        return Rank(dist.get_rank(), dist.get_world_size())
    # Calling `jax.process_index` too early would make `jax.distributed.initialize` fail.
    if jax and jax.distributed.is_initialized():
        return Rank(jax.process_index(), jax.process_count())
    if from_torch := _from_variables(*_TORCH):
        return from_torch
    others = [*(_from_variables(*names) for names in _MPI), _from_slurm()]
    found = next((rank for rank in others if rank and rank.world_size > 1), _SINGLE_PROCESS)
    declared_size = _int_variable("WORLD_SIZE")
    if declared_size is None or declared_size == found.world_size:
        return found
    return Rank(None, declared_size) if declared_size > 1 else _SINGLE_PROCESS


def launcher_nodes(variables: Mapping[str, str], world_size: int) -> list[tuple[int, ...]]:
    """Returns the ranks of each node as torchrun or srun most likely placed them, or [].

    It uses only variables that are the same on all ranks, which LOCAL_WORLD_SIZE need not be.
    """
    ranks = range(world_size)
    if "GROUP_WORLD_SIZE" in variables:
        size, count, is_cyclic = variables.get("WORLD_SIZE"), variables["GROUP_WORLD_SIZE"], False
    else:
        size, count = (variables.get(f"SLURM_STEP_NUM_{name}", "") for name in ("TASKS", "NODES"))
        is_cyclic = variables.get("SLURM_DISTRIBUTION", "").startswith("cyclic")
    nodes = int(count) if count.isdigit() and size == str(world_size) else 0
    if not 1 < nodes <= world_size:
        return []
    if is_cyclic:
        return [tuple(ranks[node::nodes]) for node in range(nodes)]
    each, spare = divmod(world_size, nodes)
    starts = [node * each + min(node, spare) for node in range(nodes + 1)]
    return [tuple(ranks[start:stop]) for start, stop in itertools.pairwise(starts)]


def _from_slurm() -> Rank | None:
    """Returns the rank if srun started this process as one of its tasks, and otherwise None.

    A batch script and an interactive shell see the job's task count too, but are one process.
    """
    if "SLURM_PTY_PORT" in os.environ:
        return None
    if in_step := _from_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        return in_step
    in_job = _from_variables("SLURM_PROCID", "SLURM_NTASKS")
    is_batch_script = in_job and in_job.number == 0 and "SLURM_JOB_ID" in os.environ
    return None if is_batch_script and "SLURM_STEP_ID" not in os.environ else in_job


def _from_variables(rank: str, world_size: str) -> Rank | None:
    """Returns the rank from the environment variables with these names, or None if one is unset."""
    number, size = _int_variable(rank), _int_variable(world_size)
    return None if number is None or size is None else Rank(number, size)


def _int_variable(variable: str) -> int | None:
    """Returns an environment variable as an integer, or None if it is unset or empty."""
    text = os.environ.get(variable, "").strip()
    if text and not text.lstrip("-").isdigit():
        raise ConfigError(f"The variable {variable} is {text!r}. Set it to a number, or unset it.")
    return int(text) if text else None
