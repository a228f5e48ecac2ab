"""Calls `projection.c`, which multiplies a few rows by frozen weights and their adapters."""

import ctypes
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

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


class _Span(ctypes.Structure):
    """Mirrors the `Span` struct of `projection.c`."""

    _fields_ = (
        ("row", ctypes.c_int),
        ("end", ctypes.c_int),
        ("a", ctypes.c_void_p),
        ("projections", ctypes.POINTER(_Projection)),
    )


class AdaptedRows(NamedTuple):
    """Holds the adapter of some consecutive rows. Its matrices are contiguous float32, with ranks a multiple of 16."""

    rows: slice
    a: Tensor | None = None
    """This has the projections' As, one below the other, with shape (sum of the ranks, inputs)."""
    bs: Sequence[Tensor | None] = ()
    """This has each projection's B, (outputs, rank), or None for one without an adapter. It is empty if all are."""


def can_read(weight: Tensor) -> bool:
    """Return whether the kernel can read this weight, (outputs, inputs), in place."""
    is_readable_dtype = weight.dtype in DTYPES or (weight.dtype == torch.float16 and library().reads_float16())
    return bool(is_readable_dtype) and weight.stride(1) == 1


def readable(weight: Tensor) -> Tensor:
    """Return the weight itself if the kernel can read it, and otherwise a copy that it can."""
    return weight if can_read(weight) else weight.float().contiguous()


def project(x: Tensor, weights: Sequence[Tensor], adapters: Sequence[AdaptedRows] = ()) -> Tensor:
    """Return x·Wᵀ + (x·Aᵀ)·Bᵀ for each weight, side by side, with shape (rows, sum of the outputs).

    If there are any `adapters`, they cover all the rows in order.
    """
    rows, inputs = x.shape
    in_pairs = _multiplies_pairs(x, weights)
    spans = (_Span * max(1, len(adapters)))()
    for span, adapter in zip(spans, adapters or [AdaptedRows(slice(None))], strict=True):
        projections = (_Projection * len(weights))()
        for index, (weight, b) in enumerate(zip_longest(weights, adapter.bs)):
            rank = 0 if b is None else b.shape[1]
            weight_type = BFLOAT16_PAIRS if in_pairs else WEIGHT_TYPES[weight.dtype]
            projections[index] = _Projection(
                weight.data_ptr(), weight.stride(0), pointer(b), weight.shape[0], rank, weight_type
            )
        span.row, span.end, _ = adapter.rows.indices(rows)
        span.a = pointer(adapter.a)
        span.projections = projections
    widest_u = max((len(adapter.a) for adapter in adapters if adapter.a is not None), default=0)
    y = x.new_empty(rows, sum(weight.shape[0] for weight in weights))
    # One more vector keeps a width that is a power of two from mapping all the rows to the same cache lines.
    padded_inputs = (inputs // _WIDEST_VECTOR + 1) * _WIDEST_VECTOR
    workspace_width = padded_inputs + widest_u + (inputs // 2 if in_pairs else 0)
    workspace = x.new_empty(rows, workspace_width, dtype=torch.float32)
    library().project(
        torch.get_num_threads(), rows, inputs, matrix(x), len(spans), spans, len(weights),
        matrix(y), pointer(workspace), ctypes.c_int64(workspace_width),
    )  # fmt: skip
    return y


def _multiplies_pairs(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Return whether the kernel can use the processor's bfloat16 dot product, which takes 32 columns at a time."""
    if not HAS_FAST_BFLOAT16_DOT or x.dtype != torch.bfloat16 or x.shape[1] % (2 * _WIDEST_VECTOR):
        return False
    return all(weight.dtype == torch.bfloat16 for weight in weights)
