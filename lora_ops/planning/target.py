"""The device that a plan is for: a card by name, or this machine, found without torch."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from lora_ops.cards import CARDS
from lora_ops.memory.host import available_host_bytes
from lora_ops.requests import PlanRequest
from mlkit_core.errors import BadInput

MIB = 2**20
RUNTIME_BYTES = {"cpu": 512 * MIB, "cuda": 1024 * MIB}
"""An allowance for Python and its libraries, or for the CUDA context and its kernels."""


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    memory: int
    native_type: str
    threads: int = 1


def find_target(request: PlanRequest) -> Target:
    if request.gpu:
        card = CARDS[request.gpu]
        target = Target(request.gpu, "cuda", card.mebibytes * MIB, "bfloat16" if card.has_bfloat16 else "float16")
    elif request.device != "cpu" and (own := _own_gpu(request.device)):
        target = own
    elif not request.device.startswith("cuda"):
        target = _own_cpu(request.nproc)
    elif request.memory_limit:
        target = Target("a GPU", "cuda", 0, "bfloat16")
    else:
        raise BadInput(
            "device_unavailable", "This machine has no NVIDIA GPU to plan for.", "Add --gpu or --memory-limit."
        )
    return replace(target, memory=request.memory_limit or target.memory)


def _own_gpu(device: str) -> Target | None:
    index, visible = int(device.partition(":")[2] or 0), os.environ.get("CUDA_VISIBLE_DEVICES")
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        card = str(index) if visible is None else visible.split(",")[index]
        query = [
            "nvidia-smi",
            f"--id={card}",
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
