"""Choosing a back end, and saying why."""

import importlib.util
import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from lora_ops.choices import Backend
from lora_ops.kernels.cpu.builds import NOT_BUILT
from lora_ops.kernels.cpu.library import DTYPES as NATIVE_DTYPES
from lora_ops.kernels.cpu.library import library, runnable_builds
from lora_ops.kernels.interface import GROUPS, REFERENCE, Kernels, native_kernels, triton_kernels
from lora_ops.kernels.self_check import TOLERANCE, gpu_mismatches
from mlkit_core.errors import BadInput


class Selection(NamedTuple):
    kernels: Kernels
    reason: str


def select_kernels(backend: Backend, device: torch.device, dtype: torch.dtype) -> Selection:
    if backend == "torch":
        return Selection(REFERENCE, "as requested")
    if backend == "native" or (backend == "auto" and device.type != "cuda"):
        if not (obstacle := _native_obstacle(device, dtype)):
            return Selection(native_kernels(), f"the {runnable_builds()[0]} build runs on this CPU")
        if backend == "native":
            raise BadInput("backend_unavailable", f"Cannot use the native kernels: {obstacle}.", "Use --backend torch.")
        return Selection(REFERENCE, obstacle)
    if obstacle := _triton_obstacle(dtype):
        if backend == "triton":
            raise BadInput("backend_unavailable", f"Cannot use the Triton kernels: {obstacle}.", "Use --backend torch.")
        return Selection(REFERENCE, obstacle)
    if device.type == "cuda":
        return _select_for_gpu(device, dtype)
    if dtype == torch.bfloat16:
        raise BadInput(
            "backend_unavailable",
            "Triton's interpreter, which runs the kernels on a CPU, gets bfloat16 matmuls wrong.",
            "Use --dtype float32 or --backend torch.",
        )
    from lora_ops.kernels.triton.interpreter import interpreted

    return Selection(triton_kernels().wrapped(interpreted), "as requested, in Triton's interpreter, which is slow")


def _native_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return "the native kernels need a CPU"
    if dtype not in NATIVE_DTYPES:
        return f"the native kernels do not take {dtype}"
    if not runnable_builds():
        return NOT_BUILT
    try:
        library()
    except OSError as error:
        return f"the native kernels cannot be loaded ({error})"
    return None


def _triton_obstacle(dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None if dtype in TOLERANCE else f"the kernels do not take {dtype}"


@cache
def _select_for_gpu(device: torch.device, dtype: torch.dtype) -> Selection:
    """A kernel that fails its check is replaced by the reference kernel. The others are still used."""
    slow = slow_in_triton(None if torch.version.hip else torch.cuda.get_device_capability(device))
    faulty = gpu_mismatches(device, dtype, [group for group in GROUPS if group not in slow])
    if faulty:
        replaced = "; ".join(faulty.values())
        warnings.warn(
            f"mlkit is using its PyTorch kernel for {', '.join(faulty)}: on this GPU {replaced}.", stacklevel=2
        )
    kernels = triton_kernels().with_reference(slow | faulty)
    if GROUPS.keys() - slow.keys() - faulty.keys() <= {"attention"}:  # which is FlashAttention, not Triton
        kernels = replace(kernels, name="torch")
    return Selection(kernels, "; ".join((faulty | slow).values()) or "the kernels match the reference on this GPU")


def slow_in_triton(capability: tuple[int, int] | None) -> dict[str, str]:
    """Before sm_80, Triton's matmuls get no tensor cores, and cuBLAS's do. An AMD GPU has no capability."""
    return {"lora": "LoRA uses cuBLAS on GPUs older than Ampere"} if capability and capability < (8, 0) else {}
