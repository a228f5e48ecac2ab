"""What a run records about its machine and its working folder, and the machine's load while it trains."""

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from typing import Any

import psutil

from mlkit_core.home import home_folder

GIB = 2**30
_GPU_FIGURES = {
    "utilization.gpu": "utilization",
    "memory.used": "mem_used_gb",
    "memory.free": "mem_free_gb",
    "temperature.gpu": "temperature",
}


def gather_facts() -> dict[str, Any]:
    """Under the names that ClearML's SDK gives them. No address of a repository, which may hold a password."""
    commit, gpus = _output("git", "rev-parse", "HEAD"), _ask_gpus("name")
    facts = {
        "hostname": platform.node(),
        "OS": platform.platform(),
        "python_version": platform.python_version(),
        "cpu_cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / GIB, 1),
        "gpu_count": len(gpus),
        "gpu_type": ", ".join(name for (name,) in gpus) or None,
    }
    if commit:
        changes = _output("git", "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        facts |= {
            "commit": commit,
            "branch": _output("git", "branch", "--show-current"),
            "uncommitted_changes": bool(changes),
        }
    return facts


def machine_load() -> dict[tuple[str, str], float]:
    memory, disk = psutil.virtual_memory(), shutil.disk_usage(home_folder())
    machine = {
        "cpu_usage": psutil.cpu_percent(),
        "memory_used_gb": memory.used / GIB,
        "memory_free_gb": memory.available / GIB,
        "disk_free_percent": 100 * disk.free / disk.total,
    }
    load = {(":monitor:machine", name): value for name, value in machine.items()}
    for index, values in enumerate(_ask_gpus(*_GPU_FIGURES)):
        for name, value in zip(_GPU_FIGURES.values(), values, strict=False):
            with suppress(ValueError):  # [N/A]
                load[":monitor:gpu", f"gpu_{index}_{name}"] = float(value) / (1024 if name.endswith("_gb") else 1)
    return load


def _ask_gpus(*fields: str) -> list[list[str]]:
    lines = _output("nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").splitlines()
    return [line.split(", ", len(fields) - 1) for line in lines]


def _output(*command: str) -> str:
    """Empty if the program is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        if shutil.which(command[0]):
            return subprocess.check_output(
                command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=10
            ).strip()
    return ""
