"""The cores and the memory that this process may use, which a container or a scheduler may limit.

joblib can count the cores, but takes longer to import than many fits take, and does not know the memory.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Count the cores that the CPU affinity and the CPU quota allow. The affinity may change between calls."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def memory() -> int:
    """Return the bytes of physical memory, or a container's limit if that is lower."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**36
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([physical, *(limit for (limit,) in limits)])


@functools.cache
def _quotas() -> list[int]:
    limits = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return [math.ceil(quota / period) for quota, period in limits]


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group that sets them. An absent limit reads "max" or -1."""
    for group in _groups(controller):
        with contextlib.suppress(OSError):
            words = [word for name in files for word in (group / name).read_text().split()]
            if all(word.isdigit() for word in words):
                yield list(map(int, words))


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and its ancestors, whose limits also bind. Version 2's controller is ""."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                yield from (CGROUPS / controller / group for group in (own, *own.parents))
