"""What this process may use of the machine, or of its container."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
MEMINFO = Path("/proc/meminfo")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in versions 1 and 2: any may hold the limit."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def allowed_threads() -> int:
    """Physical cores in the affinity mask, less what a CPU quota would only throttle."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(siblings.format(cpu))) or cpu for cpu in cpus})
    threads = max(cores, min(len(cpus), 2))
    for group in _cgroups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            threads = min(threads, math.floor(int(quota) / int(period) + 0.5))
    return max(threads, 1)


def available_memory() -> int:
    """Bytes that can still be taken. File cache counts as free, since the system gives it up."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _counters(MEMINFO).get("MemAvailable", total // 2048) * 1024
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _counters(group / "memory.stat")
            names = ("anon", "shmem", "total_rss", "total_shmem")
            available = min(available, int(limit) - sum(used.get(name, 0) for name in names))
    return max(available, 0)
