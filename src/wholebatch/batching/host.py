"""How much of the host's memory is free for this process, within the limits of its container or cluster job."""

import math
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from wholebatch.batching import heap

# By the type of file system: where it usually is, its limits, and the statistics of what it cannot drop at a limit.
_USUAL_MOUNTS = {"cgroup2": "sys/fs/cgroup", "cgroup": "sys/fs/cgroup/memory"}
_LIMITS = {"cgroup2": ["memory.max", "memory.high"], "cgroup": ["memory.limit_in_bytes"]}
_HELD = {"cgroup2": ["anon", "shmem"], "cgroup": ["total_rss", "total_shmem"]}
_UNLIMITED = 1 << 62  # Version 1 writes a number near the largest.


def available() -> float:
    """The free bytes, divided among the job's processes on this machine."""
    return free() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def free(root: Path = Path("/")) -> float:
    """The least of what the machine has free, and what each cgroup around this process has left."""
    machine: float = heap.field(root / "proc/meminfo", "MemAvailable:") * 1024
    if not machine:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if hasattr(os, "sysconf") else 4 << 30
    cgroups = _cgroups(root, heap.read(root / "proc/self/cgroup"))
    return min([machine, *(_left(kind, folder, outermost) for kind, folder, outermost in cgroups)])


def _left(kind: str, folder: Path, outermost: bool) -> float:
    texts, statistics = (heap.read(folder / name).strip() for name in _LIMITS[kind]), folder / "memory.stat"
    limit = min((int(text) for text in texts if text.isdigit()), default=_UNLIMITED)
    if outermost and kind == "cgroup":  # The limit of the ancestors that a container does not show.
        limit = min(limit, heap.field(statistics, "hierarchical_memory_limit") or _UNLIMITED)
    if limit >= _UNLIMITED:
        return math.inf
    return max(0, limit - sum(heap.field(statistics, key) for key in _HELD[kind]))


@lru_cache(1)
def _cgroups(root: Path, memberships: str) -> set[tuple[str, Path, bool]]:
    """The folders of this process's memory cgroups and of their ancestors, and whether each is the top of its mount."""
    own = dict.fromkeys(_USUAL_MOUNTS, PurePosixPath("/"))
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", memberships, re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    found = set()
    for kind, mount, top in _mounts(root):
        inside = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
        found |= {(kind, mount / level, not level.parts) for level in (inside, *inside.parents)}
    return {item for item in found if (item[1] / _LIMITS[item[0]][0]).exists()}


def _mounts(root: Path) -> Iterator[tuple[str, Path, str]]:
    """Each mount's type, its folder, and the cgroup that this folder is."""
    yield from ((kind, root / folder, "/") for kind, folder in _USUAL_MOUNTS.items())
    table = heap.read(root / "proc/self/mountinfo")
    for top, folder, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)", table, re.M):
        if kind == "cgroup2" or "memory" in options.split(","):
            yield kind, root / folder, top
