"""How much of the host's memory is free for this process."""

import os
from contextlib import suppress
from pathlib import Path

from wholebatch.batching import heap

_CGROUPS = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
]


def share() -> float:
    """This process's part of the free bytes, which it shares with the job's other processes on this machine."""
    return free() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def free() -> float:
    free: float = heap.field("/proc/meminfo", "MemAvailable:") * 1024
    if not free:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if hasattr(os, "sysconf") else 4 << 30
    for limit, stat, key in _CGROUPS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - heap.field(stat, key))
    return free
