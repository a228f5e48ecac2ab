"""Choosing a back end, and saying why."""

import importlib.util
import os
import sys
import warnings
from typing import NamedTuple

import torch

from lora_ops.choices import Backend
from lora_ops.kernels.interface import TWINS, Kernels, triton_kernels
from lora_ops.kernels.self_check import TOLERANCE, gpu_mismatch
from mlkit_core.errors import BadInput, Misconfigured


class Selection(NamedTuple):
    kernels: Kernels
    reason: str


def select_kernels(backend: Backend, device: torch.device, dtype: torch.dtype) -> Selection:
    if backend == "torch":
        return Selection(TWINS, "as requested")
    if backend == "auto" and device.type != "cuda":
        return Selection(TWINS, "Triton needs a GPU")
    if obstacle := _obstacle(dtype):
        if backend == "triton":
            raise BadInput("backend_unavailable", f"Cannot use the Triton kernels: {obstacle}.", "Use --backend torch.")
        return Selection(TWINS, obstacle)
    if device.type != "cuda":
        _require_interpreter(dtype)
        return Selection(triton_kernels(), "as requested, in Triton's interpreter, which is slow")
    if mismatch := gpu_mismatch(device, dtype):
        warnings.warn(f"mlkit is using its PyTorch kernels, because on this GPU {mismatch}.", stacklevel=2)
        return Selection(TWINS, mismatch)
    return Selection(triton_kernels(), "the kernels match their twins on this GPU")


def _obstacle(dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None if dtype in TOLERANCE else f"the kernels do not take {dtype}"


def _require_interpreter(dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16:
        raise BadInput(
            "backend_unavailable",
            "Triton's interpreter, which runs the kernels on a CPU, gets bfloat16 products wrong.",
            "Use --dtype float32 or --backend torch.",
        )
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    import triton

    if isinstance(triton.language.sum, triton.JITFunction):
        raise Misconfigured(
            "interpreter_off",
            "On a CPU the Triton kernels need Triton's interpreter, and Triton was already imported without it.",
            "Set TRITON_INTERPRET=1 before starting Python.",
        )
