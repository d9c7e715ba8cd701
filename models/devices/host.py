"""How much of this machine the process may use: its affinity mask and its control group's limits."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = chain(_limits("", "cpu.max"), _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    # Quotas are rounded down: spinning workers would use up a quota that is not a whole core each.
    return max(1, min([cores, *(quota // period for quota, period in limits)]))


def free_memory() -> int:
    used = psutil.Process().memory_info().rss
    limits = chain(_limits("", "memory.max"), _limits("memory", "memory.limit_in_bytes"))
    return max(0, min([psutil.virtual_memory().available, *(limit - used for (limit,) in limits)]))


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for the process's control group and each above it with a limit.

    Version 1 has a hierarchy for each controller. Version 2 has a single one, named by the empty string.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (group, *group.parents)):
            if (folder / names[0]).exists():
                fields = [field for name in names for field in (folder / name).read_text().split()]
                if fields[0] not in ("max", "-1"):
                    yield [int(field) for field in fields]
