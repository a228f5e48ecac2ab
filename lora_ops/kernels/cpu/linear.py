"""Calls `linear.c`, which multiplies a training batch by a weight. Where that is not faster, the BLAS does it."""

import struct
from functools import cache

import torch
from torch import Tensor

from lora_ops.kernels import matmul
from lora_ops.kernels.cpu.library import BFLOAT16_PAIRS, WEIGHT_TYPES, library, runnable_builds
from lora_ops.kernels.processor import HAS_FAST_BFLOAT16_DOT, IS_AMD

_ARGUMENTS = struct.Struct("3P 5q 7i f")
"""This lays out the `Linear` struct of `linear.c`. A layer makes many calls, and ctypes' own structs are slower."""


def add_linear(total: Tensor | None, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """Add scale·x·weightᵀ to `total` (rows, out) in place and return it, or without `total` return the product."""
    weight_type = _native_weight_types().get((x.dtype, weight.dtype))
    rows, inputs = x.shape
    outputs = weight.shape[0]
    weight_strides = weight.stride()
    can_read = weight_type is not None and 1 in weight_strides and 0 not in (rows, inputs, outputs)
    # The BLAS also reports shapes that do not match.
    if not (can_read and weight.shape[1] == inputs and _can_add_to(total, (rows, outputs))):
        return matmul.add_linear(total, x, weight, scale)
    if x.stride(1) != 1:
        x = x.contiguous()
    y = x.new_empty(rows, outputs) if total is None else total
    arguments = _ARGUMENTS.pack(
        x.data_ptr(), weight.data_ptr(), y.data_ptr(), x.stride(0), *weight_strides, *y.stride(),
        rows, outputs, inputs, weight_type, y.dtype == torch.bfloat16, total is not None,
        torch.get_num_threads(), scale,
    )  # fmt: skip
    library().linear(arguments)
    return y


def reads_in_place(x_dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
    """Return whether `add_linear` multiplies these dtypes without making a converted copy of the weight."""
    return (x_dtype, weight_dtype) in _native_weight_types()


def _can_add_to(total: Tensor | None, shape: tuple[int, int]) -> bool:
    if total is None:
        return True
    if total.shape != shape:
        return False
    return total.dtype == torch.float32 or (total.dtype == torch.bfloat16 and total.stride(1) == 1)


@cache
def _native_weight_types() -> dict[tuple[torch.dtype, torch.dtype], int]:
    """Return the kernel's type of weight for each pair of dtypes, x's and the weight's, in which it beats the BLAS.

    This is a rule and not a timed trial, so that every run on one machine sums in the same order.
    """
    if runnable_builds()[0] == "portable":
        return {}
    # The BLAS would first need a widened copy of such a weight.
    types = {(torch.float32, stored): WEIGHT_TYPES[stored] for stored in (torch.bfloat16, torch.float16)}
    if IS_AMD:  # MKL is tuned for Intel's processors, on which the kernel has not been measured.
        types[torch.float32, torch.float32] = WEIGHT_TYPES[torch.float32]
    if HAS_FAST_BFLOAT16_DOT:
        types[torch.bfloat16, torch.bfloat16] = BFLOAT16_PAIRS
    return types
