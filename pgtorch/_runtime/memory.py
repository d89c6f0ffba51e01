"""How much memory this process may use."""

import functools
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

#: Linux's list of this process's control groups, and where their limits are.
GROUPS, LIMITS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def memory_limit() -> int:
    """The machine's bytes, or fewer in a container or a cluster's job, where using more gets a process killed."""
    limits = [int(psutil.virtual_memory().total)]
    for line in GROUPS.read_text().splitlines() if GROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):  # version 2, or version 1
            group = PurePosixPath(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit is "max"
                    limits.append(int((LIMITS / controller / folder / file).read_text()))
    return min(limits)
