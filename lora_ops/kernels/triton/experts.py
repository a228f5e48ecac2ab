"""Computes a MoE's grouped matmuls, each in one launch. `reference/experts.py` gives the formulas and the shapes.

The host does not know how many rows each expert has. So it launches as many programs as the worst case needs, and each
program finds its own expert in the offsets. NF4 weights are dequantized a tile at a time, as they are loaded.

No sum is atomic, so a recomputed pass gives the same bits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.triton.nf4 import BLOCK_VALUES, load_nf4_tile, nf4_arguments
from lora_ops.kernels.triton.tiles import block_range, load_tile, tile_pointers, with_row_strides, with_unit_stride
from lora_ops.memory.tiling import ceil_div


class Tile(NamedTuple):
    """Holds the sizes of a matmul's tiles, and how its programs are launched."""

    rows: int
    outputs: int
    input_bytes: int
    """A step of the loop takes at most this many bytes of each row of x, and of each row of the weight."""
    warps: int


LARGE_TILE = Tile(rows=128, outputs=128, input_bytes=128, warps=8)
"""This is for training, where the matmuls are bound by arithmetic."""
FLOAT32_TILE = Tile(rows=64, outputs=64, input_bytes=64, warps=8)
"""This is for training in float32, which has no tensor cores and so needs more registers."""
SHORT_TILE = Tile(rows=16, outputs=64, input_bytes=128, warps=4)
"""This is for decoding, where an expert has few rows and the time goes to reading its weights."""
NARROW_TILE = Tile(rows=64, outputs=32, input_bytes=128, warps=4)
"""This is for the product with an adapter's matrix, whose outputs are only its ranks."""
RANK_STEP = 16
WIDE_COLUMNS = 128


@triton.jit
def _find_rows(
    offsets: tl.tensor, experts: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert of the row tile of this number, the tile's first row, and the end of that expert's rows.

    The tiles are numbered through one expert after another. For a number past the last tile, both rows are zero.
    """
    candidates = tl.arange(0, EXPERTS)
    starts = tl.load(offsets + candidates, mask=candidates < experts, other=0)
    ends = tl.load(offsets + candidates + 1, mask=candidates < experts, other=0)
    tile_counts = (ends - starts + ROWS - 1) // ROWS
    first_tiles = tl.cumsum(tile_counts, 0) - tile_counts
    is_owner = (first_tiles <= tile) & (tile < first_tiles + tile_counts)
    expert = tl.sum(tl.where(is_owner, candidates, 0), 0)
    first_row = tl.sum(tl.where(is_owner, starts + (tile - first_tiles) * ROWS, 0), 0)
    end_row = tl.sum(tl.where(is_owner, ends, 0), 0)
    return expert.to(tl.int64), first_row, end_row


@triton.jit(do_not_specialize=["experts", "has_bias"])
def _linear(
    x: tl.tensor, x_stride: int, y: tl.tensor, y_stride: int, offsets: tl.tensor, experts: int,
    weights: tl.tensor, expert_stride: int, weights_stride: int, outputs: int, inputs: int, scale: float,
    u: tl.tensor, u_stride: int, b: tl.tensor, b_expert_stride: int, b_output_stride: int, b_rank_stride: int,
    rank: int, bias: tl.tensor, has_bias: int, value_table: tl.tensor,
    scale_codes: tl.tensor, scale_table: tl.tensor, factors: tl.tensor, scale_offsets: tl.tensor,
    NF4_DTYPE: tl.constexpr, NF4_RUN: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RANKS: tl.constexpr, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one (ROWS, OUTPUTS) tile of y = scale·x·Wᵀ + u·Bᵀ + bias. Without a low-rank term, `rank` is zero."""
    expert, first_row, end_row = _find_rows(offsets, experts, tl.program_id(1), ROWS, EXPERTS)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, ROWS)
    first_output = tl.program_id(0) * OUTPUTS
    columns = first_output + tl.arange(0, OUTPUTS)
    matrix = weights + expert * expert_stride

    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first_input in range(0, inputs, INPUTS):
        features = first_input + tl.arange(0, INPUTS)
        x_tile = load_tile(x, x_stride, rows, features, end_row, inputs)
        if NF4_DTYPE is None and TRANSPOSED:
            w_tile = load_tile(matrix, weights_stride, features, columns, inputs, outputs)
        elif NF4_DTYPE is None:
            w_tile = tl.trans(load_tile(matrix, weights_stride, columns, features, outputs, inputs))
        elif TRANSPOSED:
            w_tile = load_nf4_tile(
                matrix, value_table, scale_codes, scale_table, factors, scale_offsets, expert,
                features, first_output, inputs, outputs, OUTPUTS, NF4_RUN, NF4_DTYPE,
            )  # fmt: skip
        else:
            stored_tile = load_nf4_tile(
                matrix, value_table, scale_codes, scale_table, factors, scale_offsets, expert,
                columns, first_input, outputs, inputs, INPUTS, NF4_RUN, NF4_DTYPE,
            )  # fmt: skip
            w_tile = tl.trans(stored_tile)
        total = tl.dot(x_tile, w_tile.to(x_tile.dtype), total, input_precision="ieee")
    total *= scale

    for first_rank in tl.range(0, rank, RANKS, num_stages=1):
        ranks = first_rank + tl.arange(0, RANKS)
        u_tile = load_tile(u, u_stride, rows, ranks, end_row, rank)
        b_pointers = b + expert * b_expert_stride + ranks[:, None] * b_rank_stride + columns[None, :] * b_output_stride
        b_tile = tl.load(b_pointers, mask=(ranks < rank)[:, None] & (columns < outputs)[None, :], other=0.0)
        total = tl.dot(u_tile, b_tile, total, input_precision="ieee")

    # Without a bias, the width is zero, so this loads zeros.
    total += tl.load(bias + expert * outputs + columns, mask=columns < outputs * has_bias, other=0.0).to(tl.float32)
    y_pointers, y_mask = tile_pointers(y, y_stride, rows, columns, end_row, outputs)
    tl.store(y_pointers, total, mask=y_mask)


@triton.jit
def _outer(
    wide: tl.tensor, wide_stride: int, narrow: tl.tensor, narrow_stride: int, offsets: tl.tensor,
    total: tl.tensor, expert_stride: int, column_stride: int, rank_stride: int, width: int, rank: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """Add wideᵀ·narrow over all of one expert's rows to one (COLUMNS, RANKS) tile of its total."""
    columns = block_range(tl.program_id(0), COLUMNS)
    ranks = block_range(tl.program_id(1), RANKS)
    expert = tl.program_id(2).to(tl.int64)
    start_row = tl.load(offsets + expert)
    end_row = tl.load(offsets + expert + 1)
    if start_row >= end_row:
        return
    sums = tl.zeros((COLUMNS, RANKS), tl.float32)
    for first_row in range(start_row, end_row, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        wide_tile = load_tile(wide, wide_stride, rows, columns, end_row, width)
        narrow_tile = load_tile(narrow, narrow_stride, rows, ranks, end_row, rank)
        sums = tl.dot(tl.trans(wide_tile), narrow_tile, sums, input_precision="ieee")
    pointers = total + expert * expert_stride + columns[:, None] * column_stride + ranks[None, :] * rank_stride
    mask = (columns < width)[:, None] & (ranks < rank)[None, :]
    tl.store(pointers, tl.load(pointers, mask=mask) + sums, mask=mask)


@triton.jit(do_not_specialize=["first_row", "row_count", "top_k"])
def _add_by_token(
    rows: tl.tensor, rows_stride: int, total: tl.tensor, total_stride: int, rows_by_token: tl.tensor,
    first_row: int, row_count: int, top_k: int, width: int, CHOICES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Add those of one token's rows that lie in this section to COLUMNS columns of its total."""
    token = tl.program_id(0).to(tl.int64)
    columns = block_range(tl.program_id(1), COLUMNS)
    choices = tl.arange(0, CHOICES)
    own_rows = tl.load(rows_by_token + token * top_k + choices, mask=choices < top_k, other=-1) - first_row
    own_rows = tl.where(own_rows < 0, row_count, own_rows)  # A row past the end is loaded as zeros.
    if tl.min(own_rows, 0) >= row_count:
        return
    sums = tl.sum(load_tile(rows, rows_stride, own_rows, columns, row_count, width).to(tl.float32), 0)
    pointers = total + token * total_stride + columns
    tl.store(pointers, tl.load(pointers, mask=columns < width) + sums, mask=columns < width)


def grouped_linear(
    x: Tensor, weights: ExpertMatrices, section: Section, scale: float, bias: Tensor | None, low_rank: LowRank | None
) -> Tensor:
    """Return scale·x·Wᵀ + u·Bᵀ + bias, (rows, out), where each row of x takes its own expert's matrices."""
    x = with_unit_stride(x)
    weights = _readable(weights)
    stored = weights.stored
    rows, inputs = x.shape
    experts = stored.shape[0]
    outputs = weights.outputs
    y = x.new_empty(rows, outputs)

    # The kernel needs valid pointers even where there is no such operand. It then reads nothing through them.
    u, b = low_rank or (x, x[None])
    rank = u.shape[1] if low_rank else 0
    bias_or_placeholder = x if bias is None else bias.contiguous()

    tile = _tile_for(x, experts, outputs)
    input_tile = tile.input_bytes // max(x.element_size(), stored.element_size())
    stored_tile_width = tile.outputs if weights.is_transposed else input_tile
    # Each expert that has rows may end in a tile that is only partly filled.
    row_tiles = rows // tile.rows + min(rows, experts)
    _linear[ceil_div(outputs, tile.outputs), row_tiles](
        *with_row_strides(x, y), section.offsets, experts,
        stored, stored.stride(0), stored.stride(1), outputs, inputs, scale,
        *with_row_strides(with_unit_stride(u)), b, *b.stride(), rank, bias_or_placeholder, int(bias is not None),
        **nf4_arguments(weights.scales, placeholder=x),
        NF4_RUN=math.gcd(weights.stored_shape[1], stored_tile_width, BLOCK_VALUES.value) if weights.scales else 0,
        TRANSPOSED=weights.is_transposed, ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=input_tile, RANKS=RANK_STEP,
        EXPERTS=1 << (experts - 1).bit_length(), num_warps=tile.warps, num_stages=_pipeline_stages(),
    )  # fmt: skip
    return y


def grouped_outer(wide: Tensor, narrow: Tensor, section: Section, total: Tensor) -> None:
    """Add wideᵀ·narrow over each expert's rows to that expert's part of `total`, (experts, width, rank)."""
    experts, width, rank = total.shape
    _outer[ceil_div(width, WIDE_COLUMNS), ceil_div(rank, NARROW_TILE.outputs), experts](
        *with_row_strides(with_unit_stride(wide), with_unit_stride(narrow)), section.offsets,
        total, *total.stride(), width, rank,
        ROWS=32, COLUMNS=WIDE_COLUMNS, RANKS=NARROW_TILE.outputs, num_warps=4, num_stages=1,
    )  # fmt: skip


def add_by_token(rows: Tensor, section: Section, total: Tensor) -> None:
    """Add each of the rows, (rows, hidden), to its token in `total`, (tokens, hidden)."""
    tokens, top_k = section.rows_by_token.shape
    row_count, width = rows.shape
    columns = 512
    _add_by_token[tokens, ceil_div(width, columns)](
        *with_row_strides(with_unit_stride(rows), total), section.rows_by_token,
        section.span.start, row_count, top_k, width, CHOICES=1 << (top_k - 1).bit_length(), COLUMNS=columns,
    )  # fmt: skip


def _readable(weights: ExpertMatrices) -> ExpertMatrices:
    """Return the matrices in a form that the kernel can read. NF4 matrices of an odd width are dequantized."""
    if weights.scales is None:
        return weights._replace(stored=with_unit_stride(weights.stored))
    rows_begin_on_a_byte = weights.stored_shape[1] % 2 == 0
    if rows_begin_on_a_byte:
        return weights._replace(stored=weights.stored.view(torch.uint8))
    return ExpertMatrices(torch.stack([weights.dense(expert) for expert in range(len(weights.stored))]))


def _tile_for(x: Tensor, experts: int, outputs: int) -> Tile:
    if outputs <= 2 * NARROW_TILE.outputs:
        return NARROW_TILE
    if len(x) <= 2 * SHORT_TILE.rows * experts:
        return SHORT_TILE
    return FLOAT32_TILE if x.dtype == torch.float32 else LARGE_TILE


def _pipeline_stages() -> int:
    """Return how many tiles of each operand are in shared memory at once. AMD's GPUs have room for only two."""
    return 2 if torch.version.hip else 3
