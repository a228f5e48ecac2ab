"""The memory that this machine can still give."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for cgroups v2 and v1: the files of the limits and of the usage, and the name of the reclaimable part.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


def available_host_bytes() -> int:
    """Available memory, within the limits of a container, a SLURM job or a systemd unit, which psutil does not see."""
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    for controller, (limits, usage, reclaimable) in _CGROUP_FILES.items():
        own = _own_group(controller)
        for folder in (CGROUP / controller / group for group in (own, *own.parents)):
            for limit in limits:
                with suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
                    most = int((folder / limit).read_text())
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield most - int((folder / usage).read_text()) + int(counts[reclaimable])


def _own_group(controller: str) -> PurePosixPath:
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return PurePosixPath(path.lstrip("/"))
    return PurePosixPath()
