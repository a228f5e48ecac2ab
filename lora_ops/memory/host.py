"""The memory that this machine can still give."""

from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, the statistics and the name of the reclaimable part, for cgroups v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def available_host_bytes() -> int:
    """Available memory, within a container's limit, which psutil does not see."""
    available = int(psutil.virtual_memory().available)
    for limit, usage, statistics, reclaimable in _CGROUP_FILES:
        try:
            counts = dict(line.split() for line in (CGROUP / statistics).read_text().splitlines())
            used = int((CGROUP / usage).read_text()) - int(counts[reclaimable])
            available = min(available, int((CGROUP / limit).read_text()) - used)
        except (OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            continue
    return available
