"""Computes the gated activation h = act(gate)·up, and its gradients.

SiLU and the tanh form of GELU are both x·sigmoid(linear·x + cubic·x³), so one kernel serves both.
"""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.triton.tiles import (
    block_range,
    load_tile,
    tile_pointers,
    with_row_strides,
    with_unit_stride,
)
from lora_ops.memory.tiling import ceil_div

ROW_TILE = 4
COLUMN_TILE = 256


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, limit: float, CLAMPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if CLAMPS:  # tl.minimum would turn a NaN into the limit, and so hide an overflow.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate, up


@triton.jit
def glu_tile(
    gate: tl.tensor, up: tl.tensor, linear: float, cubic: float, limit: float, up_offset: float, CLAMPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile of h in float32, with ∂h/∂gate and ∂h/∂up. The compiler drops whichever the caller does not use."""
    raw_gate = gate.to(tl.float32)
    raw_up = up.to(tl.float32)
    gate, up = _clamp(raw_gate, raw_up, limit, CLAMPS)
    sigmoid = tl.sigmoid(gate * (linear + cubic * gate * gate))
    activated = gate * sigmoid
    gate_slope = sigmoid * (up + up_offset) * (1 + gate * (1 - sigmoid) * (linear + 3 * cubic * gate * gate))
    up_slope = activated
    if CLAMPS:
        gate_slope = tl.where(raw_gate > limit, 0.0, gate_slope)
        up_slope = tl.where(tl.abs(raw_up) > limit, 0.0, up_slope)
    return activated * (up + up_offset), gate_slope, up_slope


@triton.jit(do_not_specialize=["height"])
def _forward(
    gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int, h: tl.tensor, height: int, width: int,
    linear: float, cubic: float, limit: float, up_offset: float,
    CLAMPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one (ROWS, COLUMNS) tile of h."""
    rows = block_range(tl.program_id(0), ROWS)
    columns = block_range(tl.program_id(1), COLUMNS)
    gate_tile = load_tile(gate, gate_stride, rows, columns, height, width)
    up_tile = load_tile(up, up_stride, rows, columns, height, width)
    h_tile, _, _ = glu_tile(gate_tile, up_tile, linear, cubic, limit, up_offset, CLAMPS)
    h_pointers, mask = tile_pointers(h, width, rows, columns, height, width)
    tl.store(h_pointers, h_tile, mask=mask)


@triton.jit(do_not_specialize=["height"])
def _backward(
    dh: tl.tensor, dh_stride: int, gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int,
    dgate: tl.tensor, dup: tl.tensor, height: int, width: int,
    linear: float, cubic: float, limit: float, up_offset: float,
    CLAMPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one (ROWS, COLUMNS) tile of dgate and of dup."""
    rows = block_range(tl.program_id(0), ROWS)
    columns = block_range(tl.program_id(1), COLUMNS)
    gate_tile = load_tile(gate, gate_stride, rows, columns, height, width)
    up_tile = load_tile(up, up_stride, rows, columns, height, width)
    _, gate_slope, up_slope = glu_tile(gate_tile, up_tile, linear, cubic, limit, up_offset, CLAMPS)
    dh_tile = load_tile(dh, dh_stride, rows, columns, height, width)
    dgate_pointers, mask = tile_pointers(dgate, width, rows, columns, height, width)
    dup_pointers, _ = tile_pointers(dup, width, rows, columns, height, width)
    tl.store(dgate_pointers, dh_tile * gate_slope, mask=mask)
    tl.store(dup_pointers, dh_tile * up_slope, mask=mask)


def glu_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return h = act(gate)·up (tokens, width)."""
    h = new_like(gate)
    inputs = with_row_strides(with_unit_stride(gate), with_unit_stride(up))
    _forward[_grid(h)](*inputs, h, *h.shape, **glu_arguments(activation), ROWS=ROW_TILE, COLUMNS=COLUMN_TILE)
    return h


def glu_backward(dh: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Return the gradients of gate and up (tokens, width)."""
    dgate = new_like(gate)
    dup = new_like(up)
    inputs = with_row_strides(with_unit_stride(dh), with_unit_stride(gate), with_unit_stride(up))
    _backward[_grid(dh)](
        *inputs, dgate, dup, *dh.shape, **glu_arguments(activation), ROWS=ROW_TILE, COLUMNS=COLUMN_TILE
    )
    return dgate, dup


def glu_arguments(activation: Activation) -> dict[str, float]:
    """Return the keyword arguments that describe an activation to any kernel that calls `glu_tile`."""
    linear, cubic = activation.polynomial
    return {
        "linear": linear,
        "cubic": cubic,
        "limit": float(activation.limit or 0),
        "up_offset": float(activation.up_offset),
        "CLAMPS": activation.limit is not None,
    }


def _grid(matrix: Tensor) -> tuple[int, int]:
    return ceil_div(matrix.shape[0], ROW_TILE), ceil_div(matrix.shape[1], COLUMN_TILE)
