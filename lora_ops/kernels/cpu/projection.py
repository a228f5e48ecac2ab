"""Calls `projection.c`, which multiplies a few rows by frozen weights and their adapters."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ops.kernels.cpu.library import BFLOAT16_PAIRS, DTYPES, WEIGHT_TYPES, library, matrix, pointer
from lora_ops.kernels.processor import HAS_FAST_BFLOAT16_DOT

MAX_ROWS = {torch.float32: 160, torch.bfloat16: 64}
"""With more rows than this, a BLAS matmul is faster. In float32 that must first widen the weight, so it gains later."""
_WIDEST_VECTOR = 16


class _Projection(ctypes.Structure):
    """Mirrors the `Projection` struct of `projection.c`."""

    _fields_ = (
        ("weight", ctypes.c_void_p),
        ("weight_stride", ctypes.c_int64),
        ("b", ctypes.c_void_p),
        ("outputs", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("type", ctypes.c_int),
    )


def can_read(weight: Tensor) -> bool:
    """Return whether the kernel can read this weight, (outputs, inputs), in place."""
    is_readable_dtype = weight.dtype in DTYPES or (weight.dtype == torch.float16 and library().reads_float16())
    return bool(is_readable_dtype) and weight.stride(1) == 1


def readable(weight: Tensor) -> Tensor:
    """Return the weight itself if the kernel can read it, and otherwise a copy that it can."""
    return weight if can_read(weight) else weight.float().contiguous()


def project(x: Tensor, weights: Sequence[Tensor], a: Tensor | None, bs: Sequence[Tensor | None]) -> Tensor:
    """Return x·Wᵀ + (x·Aᵀ)·Bᵀ for each weight, side by side, with shape (rows, sum of the outputs).

    `bs` has each weight's B, (outputs, rank), or None if it has no adapter. `a` has their As, one below the other, with
    shape (sum of the ranks, inputs). All of those are contiguous and float32, and each rank is a multiple of 16.
    """
    rows, inputs = x.shape
    in_pairs = _multiplies_pairs(x, weights)
    projections = (_Projection * len(weights))()
    for index, (weight, b) in enumerate(zip(weights, bs, strict=True)):
        rank = 0 if b is None else b.shape[1]
        weight_type = BFLOAT16_PAIRS if in_pairs else WEIGHT_TYPES[weight.dtype]
        projections[index] = _Projection(
            weight.data_ptr(), weight.stride(0), pointer(b), weight.shape[0], rank, weight_type
        )
    y = x.new_empty(rows, sum(weight.shape[0] for weight in weights))
    # One more vector keeps a width that is a power of two from mapping all the rows to the same cache lines.
    padded_inputs = (inputs // _WIDEST_VECTOR + 1) * _WIDEST_VECTOR
    workspace_width = padded_inputs + (0 if a is None else a.shape[0]) + (inputs // 2 if in_pairs else 0)
    workspace = x.new_empty(rows, workspace_width, dtype=torch.float32)
    library().project(
        torch.get_num_threads(), rows, inputs, matrix(x), pointer(a), len(weights), projections,
        matrix(y), pointer(workspace), ctypes.c_int64(workspace_width),
    )  # fmt: skip
    return y


def _multiplies_pairs(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Return whether the kernel can use the processor's bfloat16 dot product, which takes 32 columns at a time."""
    if not HAS_FAST_BFLOAT16_DOT or x.dtype != torch.bfloat16 or x.shape[1] % (2 * _WIDEST_VECTOR):
        return False
    return all(weight.dtype == torch.bfloat16 for weight in weights)
