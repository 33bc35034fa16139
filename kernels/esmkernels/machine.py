"""The cores and the memory that this process may use, under any container or batch job."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Returns the number of cores that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroup_settings("cpu", "cpu.max"), *_cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    limits = [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return min([allowed, *limits])


def memory() -> tuple[int, str]:
    """Returns the bytes of memory that this process may use, and what sets that limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    limits = [
        (physical, "this machine"),
        (address_space, "this process (ulimit -v)"),
        (_slurm_memory(), "this Slurm job"),
    ]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [(size, "this container or job") for (size,) in _cgroup_settings("memory", name)]
    return min((size, owner) for size, owner in limits if size > 0)


def _slurm_memory() -> int:
    """Returns the bytes that Slurm has granted on this node, or 0."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mebibytes = per_node or per_cpu * cpus
    return mebibytes << 20


def _cgroup_settings(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in some files, for each control group that limits this process and has them."""
    for folder in _cgroup_folders(controller):
        with suppress(OSError, ValueError):  # There is no such file, or it says `max`.
            texts = [(folder / name).read_text() for name in names]
            yield [int(word) for text in texts for word in text.split()]


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control groups and of their ancestors, in both versions of cgroups."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names no controllers.
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                yield CONTROL_GROUPS / controllers / folder
