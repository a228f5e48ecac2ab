"""The device that a plan is for: a GPU by name, or this machine, found without torch."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from lora_ops.memory.gpus import GPUS
from lora_ops.memory.host import available_host_bytes
from mlkit_core.errors import BadInput

MIB = 2**20
RUNTIME_BYTES = {"cpu": 512 * MIB, "cuda": 1024 * MIB}
"""An allowance for Python and its libraries, or for the CUDA context and its kernels."""


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    memory: int
    native_dtype: str
    threads: int = 1
    host_memory: int | None = None
    """What a GPU's host has free, if the GPU is this machine's."""


def find_target(gpu: str | None, device: str, nproc: int, memory_limit: int | None) -> Target:
    if gpu:
        target = named_gpu(gpu)
    elif device != "cpu" and (own := _own_gpu(device)):
        target = replace(own, host_memory=available_host_bytes() // nproc)
    elif not device.startswith("cuda"):
        target = _own_cpu(nproc)
    elif memory_limit:
        target = Target("a GPU", "cuda", 0, "bfloat16")
    else:
        raise BadInput(
            "device_unavailable", "This machine has no NVIDIA GPU to plan for.", "Add --gpu or --memory-limit."
        )
    return replace(target, memory=memory_limit or target.memory)


def named_gpu(name: str) -> Target:
    return Target(name, "cuda", GPUS[name].mebibytes * MIB, "bfloat16" if GPUS[name].has_bfloat16 else "float16")


def _own_gpu(device: str) -> Target | None:
    index, visible = int(device.partition(":")[2] or 0), os.environ.get("CUDA_VISIBLE_DEVICES")
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        gpu = str(index) if visible is None else visible.split(",")[index]
        query = [
            "nvidia-smi",
            f"--id={gpu}",
            "--query-gpu=name,memory.free,compute_cap",
            "--format=csv,noheader,nounits",
        ]
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout
        name, free, capability = answer.strip().split(", ")
        return Target(
            f"this machine's {name}", "cuda", int(free) * MIB, "bfloat16" if float(capability) >= 8 else "float16"
        )
    return None


def _own_cpu(processes: int) -> Target:
    features: set[str] = set()
    with suppress(OSError):
        features = set(Path("/proc/cpuinfo").read_text().split())
    native = "bfloat16" if features & {"avx512_bf16", "amx_bf16"} else "float32"
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // processes)
    return Target("this machine's CPU", "cpu", available_host_bytes() // processes, native, threads)
