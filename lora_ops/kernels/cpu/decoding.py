"""Calls `decoding.c`."""

import ctypes

import torch
from torch import Tensor

from lora_ops.kernels.cpu.library import library, pointer

MAX_ROWS = 6
"""With more rows, a BLAS matmul is faster."""


class _Projection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "a", "b")),
        *((name, ctypes.c_int) for name in ("inputs", "outputs", "rank", "is_bfloat16")),
        ("scale", ctypes.c_float),
    )


class FewRowsProjection:
    """x·Wᵀ + scale·(x·Aᵀ)·Bᵀ in float32. W may be stored in bfloat16."""

    def __init__(self, weight: Tensor, adapter: tuple[Tensor, Tensor, float] | None) -> None:
        a, b, scale = adapter or (weight.new_empty(0), weight.new_empty(0), 0.0)
        self._tensors = [each.contiguous() for each in (weight, a, b)]  # held, because C has only their addresses
        self._outputs, inputs = weight.shape
        sizes = inputs, self._outputs, len(a), weight.dtype == torch.bfloat16
        self._projection = ctypes.byref(_Projection(*(each.data_ptr() for each in self._tensors), *sizes, scale))

    def __call__(self, x: Tensor) -> Tensor:
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], self._outputs))
        library().project(torch.get_num_threads(), x.numel() // x.shape[-1], self._projection, pointer(x), pointer(y))
        return y
