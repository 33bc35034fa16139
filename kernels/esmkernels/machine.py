"""The cores and the memory that this process may use, under any container or batch job."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in some files of each control group that this process is in, or below. Version 1 and 2 both count."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # There is no such file, or it says `max`.
                    texts = [(CONTROL_GROUPS / controllers / folder / name).read_text() for name in names]
                    yield [int(word) for text in texts for word in text.split()]


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def memory() -> tuple[int, str]:
    """The bytes, and what sets that limit."""
    limits = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine")]
    groups = [*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    limits += [(limit, "this container or job") for (limit,) in groups]
    limits.append((resource.getrlimit(resource.RLIMIT_AS)[0], "this process (ulimit -v)"))
    per_core = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    limits.append(((int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_core) << 20, "this Slurm job"))
    return min(limit for limit in limits if limit[0] > 0)
