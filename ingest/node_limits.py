"""Finds how much of its machine a rank may use, given container, SLURM and launcher limits."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch and interactive steps from here.


@dataclass(frozen=True)
class Machine:
    """The limits that apply to this process."""

    process_cores: int  # The number of cores that this process may run on.
    launcher_cores: int  # The same for its parent, whose cores include the other ranks'.
    container_cpus: float
    variables: Mapping[str, str]  # The environment.


def ranks_on_node(variables: Mapping[str, str], world_size: int) -> int:
    """Returns how many ranks share this machine: `world_size`, unless a launcher says fewer."""
    return min(stated_ranks_on_node(variables) or world_size, world_size)


def stated_ranks_on_node(variables: Mapping[str, str]) -> int | None:
    """Returns how many ranks the launcher has started on this machine, or None if it is unknown."""
    names = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    for name in (
        *names,
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_NTASKS_PER_NODE",
        "SLURM_TASKS_PER_NODE",
    ):
        # SLURM writes 8(x2),4 for two nodes of eight tasks and one of four. The first is largest.
        if count := re.match(r"\d+", variables.get(name, "")):
            return max(1, int(count[0]))
    return None


def memory_limit() -> int:
    """Returns the bytes that this job may use here: by SLURM, its container or the machine."""
    limits = psutil.virtual_memory().total, slurm_bytes(os.environ), *cgroup_limits(Path("/"))
    return min(filter(None, limits))


def cgroup_limits(root: Path) -> list[int]:
    """Returns the memory limits of this process's cgroups and their ancestors, v1 or v2.

    A container sees its own cgroup at the top of the tree, whatever path the kernel names.
    """
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            tree = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (leaf := Path(path.lstrip("/")), *leaf.parents):
                with suppress(OSError, ValueError):  # No limit is written as "max".
                    limits.append(int((tree / group / name).read_text()))
    return limits


def slurm_bytes(variables: Mapping[str, str]) -> int | None:
    """Returns the SLURM job's memory on this node, if any. Ray sees only a container's limit."""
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
    """Returns whether srun started this process as a task with a set number of CPUs.

    A batch script and salloc's shell see SLURM_CPUS_PER_TASK too, but have all the tasks' CPUs.
    """
    step = variables.get("SLURM_STEP_ID", "0" if "SLURM_STEP_TASKS_PER_NODE" in variables else "")
    is_by_srun = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    return is_by_srun and variables.get("SLURM_CPUS_PER_TASK", "").isdigit()


def workers_for_rank(machine: Machine, world_size: int) -> int:
    """Returns how many workers the cores of one rank allow on its machine."""
    cores = _cores_on(machine, world_size)
    return cores - 1 if cores > 2 else cores  # One core is left for the trainer.


def cores_for_rank(world_size: int) -> int:
    """Returns how many cores this rank may run on. It knows nothing of a container's CPU quota."""
    return _cores_on(this_machine(os.cpu_count() or 1), world_size)


def _cores_on(machine: Machine, world_size: int) -> int:
    """Returns one rank's cores, and at least 1.

    Limits of the whole machine are divided among its ranks. Cores that a launcher has bound to this
    rank alone are not divided again.
    """
    variables = machine.variables
    ranks = ranks_on_node(variables, world_size)
    cores = min(machine.process_cores, min(machine.launcher_cores, machine.container_cpus) // ranks)
    if (granted := slurm_cpus(variables)) is not None:
        is_one_task_per_rank = _is_slurm_task(variables) and "LOCAL_WORLD_SIZE" not in variables
        cores = min(cores, granted // (1 if is_one_task_per_rank else ranks))
    return max(1, int(cores))


def this_machine(container_cpus: float) -> Machine:
    """Returns this process's limits, given the CPUs that its container may use."""
    cores = cpu_affinity(psutil.Process())
    with_parent = {*cores, *cpu_affinity(psutil.Process().parent())}
    return Machine(len(cores), len(with_parent), container_cpus, os.environ)


def cpu_affinity(process: psutil.Process | None) -> list[int]:
    """Returns the cores that a process may run on, or all cores if that cannot be known."""
    with suppress(AttributeError, psutil.Error):  # macOS binds no process to cores.
        if process is not None:
            return list(process.cpu_affinity())
    return list(range(os.cpu_count() or 1))


def set_cpu_affinity(cores: list[int]) -> None:
    """Binds every thread of this process to these cores, as far as its container allows."""
    for thread in psutil.Process().threads():
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(thread.id, cores)
