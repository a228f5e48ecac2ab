"""Loads the build that this processor can run, and passes tensors to it."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lora_ops.kernels.cpu.builds import INSTRUCTION_SETS, library_path

DTYPES = (torch.float32, torch.bfloat16)


class Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("is_bfloat16", ctypes.c_int64))


def runnable_builds() -> list[str]:
    """The fastest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    usable = INSTRUCTION_SETS[INSTRUCTION_SETS.index(best) :] if best in INSTRUCTION_SETS else ["portable"]
    return [name for name in usable if library_path(name)]


@cache
def library() -> ctypes.CDLL:
    """Loaded after torch, it finds PyTorch's OpenMP runtime already there, and so runs on the same threads."""
    return ctypes.CDLL(library_path(runnable_builds()[0]))


def matrix(tensor: Tensor | None) -> Matrix:
    """The tensor as (rows, all its other dimensions). It is copied only if C could not read it in place."""
    if tensor is None:
        return Matrix()
    if tensor.dtype not in DTYPES:
        tensor = tensor.float()
    if not tensor.is_contiguous() and not tensor[:1].is_contiguous():
        tensor = tensor.contiguous()
    view = Matrix(tensor.data_ptr(), tensor.stride(0), tensor.dtype == torch.bfloat16)
    view.tensor = tensor  # keeps a copy alive
    return view


def pointer(tensor: Tensor | None) -> Any:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def floats(*values: float) -> list[ctypes.c_float]:
    return [ctypes.c_float(value) for value in values]
