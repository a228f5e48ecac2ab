"""The functions of `swiglu.py` as Triton kernels."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.tiles_triton import adjacent_columns, block_range, load_tile, strided, tile

ROW_TILE = 4
COLUMN_TILE = 256


@triton.jit(do_not_specialize=["height"])
def _forward(
    gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int, h: tl.tensor, height: int, width: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = block_range(tl.program_id(0), ROWS), block_range(tl.program_id(1), COLUMNS)
    g = load_tile(gate, gate_stride, rows, columns, height, width).to(tl.float32)
    h_at, inside = tile(h, width, rows, columns, height, width)
    tl.store(h_at, g * tl.sigmoid(g) * load_tile(up, up_stride, rows, columns, height, width), mask=inside)


@triton.jit(do_not_specialize=["height"])
def _backward(
    dh: tl.tensor, dh_stride: int, gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int,
    dgate: tl.tensor, dup: tl.tensor, height: int, width: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = block_range(tl.program_id(0), ROWS), block_range(tl.program_id(1), COLUMNS)
    g = load_tile(gate, gate_stride, rows, columns, height, width).to(tl.float32)
    up_tile = load_tile(up, up_stride, rows, columns, height, width)
    sigmoid = tl.sigmoid(g)
    shared = sigmoid * load_tile(dh, dh_stride, rows, columns, height, width)
    dgate_at, inside = tile(dgate, width, rows, columns, height, width)
    dup_at, _ = tile(dup, width, rows, columns, height, width)
    tl.store(dgate_at, shared * up_tile * (1 + g * (1 - sigmoid)), mask=inside)
    tl.store(dup_at, shared * g, mask=inside)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    h = gate.new_empty(gate.shape)
    _forward[_grid(h)](*strided(*map(adjacent_columns, (gate, up))), h, *h.shape, ROW_TILE, COLUMN_TILE)
    return h


def swiglu_backward(dh: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
    inputs = strided(*map(adjacent_columns, (dh, gate, up)))
    _backward[_grid(dh)](*inputs, dgate, dup, *dh.shape, ROW_TILE, COLUMN_TILE)
    return dgate, dup


def _grid(matrix: Tensor) -> tuple[int, int]:
    return triton.cdiv(matrix.shape[0], ROW_TILE), triton.cdiv(matrix.shape[1], COLUMN_TILE)
