"""Checks the device and the back end that `optimize train` would choose. This runs in a child process."""

from typing import Any

import torch

from lora_ops.engine.budget import free_bytes
from lora_ops.kernels.selection import ALL_NEEDS, select_kernels
from lora_ops.loading.hardware import choose_device, find_gpu_problem, native_dtype
from mlkit_core.process import Channel
from mlkit_core.units import format_bytes

from .operations import Finding


def findings() -> list[Finding]:
    """Return the findings on the device and on the back end."""
    device = choose_device("auto")
    dtype = native_dtype(device)
    return [_check_device(device, dtype), _check_backend(device, dtype)]


def _check_device(device: torch.device, dtype: str) -> Finding:
    """Describe the device, and warn of a GPU that is there but cannot be used."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    else:
        hardware = f"{torch.get_num_threads()} threads"
    detail = f"{device} ({hardware}), {format_bytes(free_bytes(device))} free, computes in {dtype}"
    if problem := find_gpu_problem():
        return Finding(name="device", status="warning", detail=f"{detail}. {problem.cause}", fix=problem.fix)
    return Finding(name="device", status="ok", detail=detail)


def _check_backend(device: torch.device, dtype: str) -> Finding:
    """Name the kernels that would be used, and warn if they are the slow ones in plain PyTorch."""
    kernels, reason = select_kernels("auto", device, getattr(torch, dtype), ALL_NEEDS)
    detail = f"{kernels.name} ({reason})"
    if kernels.name != "torch":
        return Finding(name="backend", status="ok", detail=detail)
    if device.type == "cuda":
        needed = "the Triton that this PyTorch pairs with, and a C compiler"
    else:
        needed = "GCC, then reinstall mlkit"
    fix = f"Install {needed}. Training works meanwhile, more slowly."
    return Finding(name="backend", status="warning", detail=detail, fix=fix)


def main(argument: None, channel: Channel) -> list[dict[str, Any]]:
    """Return the findings to the parent process."""
    return [each.model_dump() for each in findings()]
