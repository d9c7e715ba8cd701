"""How much of this machine the process may use: its affinity mask and its control group's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [int(quota) / int(period) for quota, period in _limits("cpu.max")]
    # Rounded down: spinning workers would use up a quota that is not a whole core each.
    return max(1, math.floor(min([cores, *quotas])))


def free_memory() -> int:
    used = psutil.Process().memory_info().rss
    return min(
        [psutil.virtual_memory().available, *(int(limit) - used for (limit,) in _limits("memory.max"))]
    )


def _limits(name: str) -> Iterator[list[str]]:
    """The fields of each limit of this name on the process's control group (version 2) or those above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for group in (Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")):
        for path in (_CGROUPS / folder / name for folder in (group, *group.parents)):
            if path.exists() and (fields := path.read_text().split())[0] != "max":
                yield fields
