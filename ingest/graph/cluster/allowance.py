"""How much of its machine a rank may use, under a container's, SLURM's or a launcher's limits."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

_WORKER_BYTES = 3 << 29  # A worker with torch loaded, its caches and two blocks.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch and interactive steps from here.


@dataclass(frozen=True)
class Machine:
    own_cores: int  # That this process may run on.
    launchers_cores: int  # That its parent may run on. They include those of the other ranks.
    container_cpus: float
    container_bytes: float
    variables: Mapping[str, str]


def ranks_on_node(variables: Mapping[str, str], world_size: int) -> int:
    """How many ranks share this machine. If no launcher says, they are all taken to."""
    names = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    for name in (
        *names,
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_NTASKS_PER_NODE",
        "SLURM_TASKS_PER_NODE",
    ):
        # SLURM writes 8(x2),4 for two nodes of eight tasks and one of four. The first is the most.
        if count := re.match(r"\d+", variables.get(name, "")):
            return max(1, min(int(count[0]), world_size))
    return world_size


def slurm_bytes(variables: Mapping[str, str]) -> int | None:
    """The job's memory on this node. Ray sees a container's limit, but not SLURM's."""
    per_node, per_cpu, cpus = (
        int(text) if (text := variables.get(name, "")).isdigit() else 0
        for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    )
    return (per_node or per_cpu * cpus) << 20 or None


def slurm_cpus(variables: Mapping[str, str]) -> int | None:
    """Returns the CPUs of this process's SLURM task, or else those of its job on this node."""
    name = "SLURM_CPUS_PER_TASK" if _is_slurm_task(variables) else "SLURM_CPUS_ON_NODE"
    return int(text) if (text := variables.get(name, "")).isdigit() else None


def _is_slurm_task(variables: Mapping[str, str]) -> bool:
    """A batch script and salloc's shell see SLURM_CPUS_PER_TASK too, but have all tasks' CPUs."""
    step = variables.get("SLURM_STEP_ID", "0" if "SLURM_STEP_TASKS_PER_NODE" in variables else "")
    is_by_srun = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    return is_by_srun and variables.get("SLURM_CPUS_PER_TASK", "").isdigit()


def workers_for_rank(machine: Machine, world_size: int) -> int:
    """How many workers one rank may run on its own machine.

    Limits of the whole machine are divided among its ranks. A rank's own cores, where a launcher
    has bound it to some, are already its share, and are not divided again.
    """
    variables = machine.variables
    ranks = ranks_on_node(variables, world_size)
    cores = min(machine.own_cores, min(machine.launchers_cores, machine.container_cpus) // ranks)
    if (granted := slurm_cpus(variables)) is not None:
        has_own_task = _is_slurm_task(variables) and "LOCAL_WORLD_SIZE" not in variables
        cores = min(cores, granted // (1 if has_own_task else ranks))
    memory = min(machine.container_bytes, slurm_bytes(variables) or machine.container_bytes)
    beside_trainer = cores - 1 if cores > 2 else cores
    return max(1, int(min(beside_trainer, memory / ranks / _WORKER_BYTES)))


def this_machine(container_cpus: float, container_bytes: float) -> Machine:
    own = cores_of(psutil.Process())
    launchers = cores_of(psutil.Process().parent())
    return Machine(len(own), len({*own, *launchers}), container_cpus, container_bytes, os.environ)


def cores_of(process: psutil.Process | None) -> list[int]:
    """The cores that a process may run on, or all of them where that cannot be known."""
    with suppress(AttributeError, psutil.Error):  # macOS binds no process to cores.
        if process is not None:
            return list(process.cpu_affinity())
    return list(range(os.cpu_count() or 1))


def move_to_cores(cores: list[int]) -> None:
    """Lets every thread of this process run on these cores, as far as its container allows."""
    for thread in psutil.Process().threads():
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(thread.id, cores)
