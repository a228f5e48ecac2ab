"""Dequantizes a tile of an expert's NF4 matrix inside a kernel. `kernels/nf4.py` describes the format."""

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.triton.tiles import load_tile

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

BLOCK_VALUES = tl.constexpr(64)
BLOCKS_PER_FACTOR = tl.constexpr(256)
_TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def load_nf4_tile(
    packed: tl.tensor, value_table: tl.tensor,
    scale_codes: tl.tensor, scale_table: tl.tensor, factors: tl.tensor, scale_offsets: tl.tensor, expert: tl.tensor,
    rows: tl.tensor, first_column: tl.tensor, height: tl.tensor, width: tl.tensor,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a (rows, COLUMNS) tile of an expert's (height, width) matrix, with zeros wherever it lies outside.

    `packed` points to that expert's bytes. Each RUN neighbouring columns must lie in one block, and so share a scale.
    The values are rounded to DTYPE, as bitsandbytes rounds them.
    """
    pairs = load_tile(packed, width // 2, rows, first_column // 2 + tl.arange(0, COLUMNS // 2), height, width // 2)
    values = tl.load(value_table + tl.interleave(pairs >> 4, pairs & 15).to(tl.int32))

    block_count = tl.cdiv(height * width, BLOCK_VALUES)
    run_starts = first_column + RUN * tl.arange(0, COLUMNS // RUN)
    blocks = (rows[:, None] * width + run_starts[None, :]) // BLOCK_VALUES
    is_inside = (rows < height)[:, None] & (run_starts < width)[None, :]
    codes = tl.load(scale_codes + expert * block_count + blocks, mask=is_inside, other=0)
    expert_factors = factors + expert * tl.cdiv(block_count, BLOCKS_PER_FACTOR)
    factor = tl.load(expert_factors + blocks // BLOCKS_PER_FACTOR, mask=is_inside, other=0.0)
    scales = tl.load(scale_table + codes.to(tl.int32)) * factor + tl.load(scale_offsets + expert)
    scales = tl.where(is_inside, scales, 0.0)

    by_run = tl.reshape(values, (rows.shape[0], COLUMNS // RUN, RUN)) * scales[:, :, None]
    return tl.reshape(by_run, (rows.shape[0], COLUMNS)).to(DTYPE)


def nf4_arguments(scales: "QuantState | None", placeholder: Tensor) -> dict[str, Any]:
    """Return the keyword arguments that give the experts' stacked scales to a kernel that calls `load_nf4_tile`.

    For dense weights, NF4_DTYPE is None, and every pointer is the placeholder.
    """
    names = ("value_table", "scale_codes", "scale_table", "factors", "scale_offsets")
    if scales is None:
        return dict.fromkeys(names, placeholder) | {"NF4_DTYPE": None}
    tensors = (scales.code, scales.absmax, scales.state2.code, scales.state2.absmax, scales.offset)
    return dict(zip(names, tensors, strict=True)) | {"NF4_DTYPE": _TRITON_DTYPES[scales.dtype]}
