"""The gated activations. SiLU and tanh-GELU are both x·sigmoid(t(x)), and differ only in the polynomial t."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.triton.tiles import adjacent_columns, block_range, load_tile, strided, tile

ROW_TILE = 4
COLUMN_TILE = 256


@triton.jit
def _clamped(g: tl.tensor, u: tl.tensor, limit: float, CLAMPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if CLAMPS:  # tl.minimum would turn a NaN into the limit, and so hide an overflow
        g = tl.where(g > limit, limit, g)
        u = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u))
    return g, u


@triton.jit
def glu_tile(
    g: tl.tensor, u: tl.tensor, linear: float, cubic: float, limit: float, up_offset: float, CLAMPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """h in float32, and its derivatives by gate and by up. The compiler drops what the caller does not use."""
    raw_g, raw_u = g.to(tl.float32), u.to(tl.float32)
    g, u = _clamped(raw_g, raw_u, limit, CLAMPS)
    sigmoid = tl.sigmoid(g * (linear + cubic * g * g))
    activated = g * sigmoid
    by_gate = sigmoid * (u + up_offset) * (1 + g * (1 - sigmoid) * (linear + 3 * cubic * g * g))
    by_up = activated
    if CLAMPS:
        by_gate, by_up = tl.where(raw_g > limit, 0.0, by_gate), tl.where(tl.abs(raw_u) > limit, 0.0, by_up)
    return activated * (u + up_offset), by_gate, by_up


@triton.jit(do_not_specialize=["height"])
def _forward(
    gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int, h: tl.tensor, height: int, width: int,
    linear: float, cubic: float, limit: float, up_offset: float,
    CLAMPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = block_range(tl.program_id(0), ROWS), block_range(tl.program_id(1), COLUMNS)
    g = load_tile(gate, gate_stride, rows, columns, height, width)
    u = load_tile(up, up_stride, rows, columns, height, width)
    h_tile, _, _ = glu_tile(g, u, linear, cubic, limit, up_offset, CLAMPS)
    h_at, inside = tile(h, width, rows, columns, height, width)
    tl.store(h_at, h_tile, mask=inside)


@triton.jit(do_not_specialize=["height"])
def _backward(
    dh: tl.tensor, dh_stride: int, gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int,
    dgate: tl.tensor, dup: tl.tensor, height: int, width: int,
    linear: float, cubic: float, limit: float, up_offset: float,
    CLAMPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = block_range(tl.program_id(0), ROWS), block_range(tl.program_id(1), COLUMNS)
    g = load_tile(gate, gate_stride, rows, columns, height, width)
    u = load_tile(up, up_stride, rows, columns, height, width)
    _, by_gate, by_up = glu_tile(g, u, linear, cubic, limit, up_offset, CLAMPS)
    dh_tile = load_tile(dh, dh_stride, rows, columns, height, width)
    dgate_at, inside = tile(dgate, width, rows, columns, height, width)
    dup_at, _ = tile(dup, width, rows, columns, height, width)
    tl.store(dgate_at, dh_tile * by_gate, mask=inside)
    tl.store(dup_at, dh_tile * by_up, mask=inside)


def glu_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    h = gate.new_empty(gate.shape)
    _forward[_grid(h)](
        *strided(*map(adjacent_columns, (gate, up))),
        h,
        *h.shape,
        **glu_arguments(activation),
        ROWS=ROW_TILE,
        COLUMNS=COLUMN_TILE,
    )
    return h


def glu_backward(dh: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
    inputs = strided(*map(adjacent_columns, (dh, gate, up)))
    _backward[_grid(dh)](
        *inputs, dgate, dup, *dh.shape, **glu_arguments(activation), ROWS=ROW_TILE, COLUMNS=COLUMN_TILE
    )
    return dgate, dup


def glu_arguments(activation: Activation) -> dict[str, float]:
    linear, cubic = activation.polynomial
    return {
        "linear": linear,
        "cubic": cubic,
        "limit": float(activation.limit or 0),
        "up_offset": float(activation.up_offset),
        "CLAMPS": activation.limit is not None,
    }


def _grid(matrix: Tensor) -> tuple[int, int]:
    return triton.cdiv(matrix.shape[0], ROW_TILE), triton.cdiv(matrix.shape[1], COLUMN_TILE)
