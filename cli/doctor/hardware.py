"""Prints the findings on the device and the back end, as `train` would choose them."""

import json
import shutil

import torch

from lora_ops.backprop.budget import free_bytes
from lora_ops.kernels.selection import select_kernels
from lora_ops.loading.hardware import choose_hardware
from lora_ops.requests import HardwareOptions
from mlkit_core.units import format_bytes

from .operations import Finding


def findings() -> list[Finding]:
    hardware = choose_hardware(HardwareOptions())
    device, on_gpu = hardware.device, hardware.device.type == "cuda"
    kind = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        if on_gpu
        else f"{torch.get_num_threads()} threads"
    )
    detail = f"{device} ({kind}), {format_bytes(free_bytes(device))} free, computes in {hardware.dtype_name}"
    device_fix = None
    if not on_gpu and shutil.which("nvidia-smi"):
        detail += ". NVIDIA's tools are here, and PyTorch sees no GPU."
        device_fix = (
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES." if torch.version.cuda else "Install a CUDA build of PyTorch."
        )

    kernels, reason = select_kernels("auto", device, hardware.dtype)
    slow = on_gpu and kernels.name != "triton"
    backend_fix = (
        "Install the Triton that this PyTorch pairs with, and a C compiler. Training works meanwhile." if slow else None
    )
    return [
        Finding(name="device", status="warning" if device_fix else "ok", detail=detail, fix=device_fix),
        Finding(
            name="backend", status="warning" if slow else "ok", detail=f"{kernels.name} ({reason})", fix=backend_fix
        ),
    ]


if __name__ == "__main__":
    print(json.dumps([each.model_dump() for each in findings()]))  # noqa: T201
