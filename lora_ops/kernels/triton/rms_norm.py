"""Computes RMSNorm and its gradient. A row may have any width: it is read twice, and the second read hits the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.triton.tiles import (
    block_range,
    load_tile,
    tile_pointers,
    with_row_strides,
    with_unit_stride,
)
from lora_ops.memory.tiling import ceil_div


@triton.jit(do_not_specialize=["height"])
def _forward(
    x: tl.tensor, x_stride: int, y: tl.tensor, y_stride: int, weight: tl.tensor,
    height: int, width: int, offset: float, eps: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write ROWS rows of y = w·x·r, where w = offset + weight and r = 1/√(mean(x²) + eps)."""
    rows = block_range(tl.program_id(0), ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        x_tile = load_tile(x, x_stride, rows, block_range(block, COLUMNS), height, width).to(tl.float32)
        squares += x_tile * x_tile
    r = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width).to(tl.float32)[None, :]
        y_pointers, mask = tile_pointers(y, y_stride, rows, columns, height, width)
        tl.store(y_pointers, load_tile(x, x_stride, rows, columns, height, width) * r * w, mask=mask)


@triton.jit(do_not_specialize=["height", "has_dresidual"])
def _backward(
    dy: tl.tensor, dy_stride: int, x: tl.tensor, x_stride: int, dresidual: tl.tensor, dresidual_stride: int,
    dx: tl.tensor, dx_stride: int, weight: tl.tensor,
    height: int, width: int, offset: float, eps: float, has_dresidual: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write ROWS rows of dx = r·(g - x·r²·mean(g·x)) + dresidual, where g = w·dy."""
    rows = block_range(tl.program_id(0), ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    x_times_g = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
        x_tile = load_tile(x, x_stride, rows, columns, height, width).to(tl.float32)
        squares += x_tile * x_tile
        x_times_g += x_tile * w * load_tile(dy, dy_stride, rows, columns, height, width)
    r = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    along_x = tl.sum(x_times_g, 1)[:, None] * r * r / width
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
        g = w * load_tile(dy, dy_stride, rows, columns, height, width)
        dx_tile = r * (g - along_x * load_tile(x, x_stride, rows, columns, height, width))
        # Without a residual's gradient, the height is zero, so this loads zeros.
        dx_tile += load_tile(dresidual, dresidual_stride, rows, columns, height * has_dresidual, width)
        dx_pointers, mask = tile_pointers(dx, dx_stride, rows, columns, height, width)
        tl.store(dx_pointers, dx_tile, mask=mask)


def rms_norm_forward(x: Tensor, weight: Tensor, offset: float, eps: float, dtype: torch.dtype) -> Tensor:
    """Return RMSNorm of each row of x (tokens, width), in `dtype`."""
    x = with_unit_stride(x)
    y = new_like(x, dtype)
    grid, config = _grid_and_config(x)
    _forward[grid](*with_row_strides(x, y), weight.contiguous(), *x.shape, float(offset), eps, **config)
    return y


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float, dresidual: Tensor | None
) -> Tensor:
    """Return the gradient of RMSNorm's input (tokens, width), plus `dresidual`."""
    dy = with_unit_stride(dy)
    x = with_unit_stride(x)
    dx = new_like(x)
    has_dresidual = int(dresidual is not None)
    # The kernel needs a valid pointer even where there is no residual. It then reads nothing through it.
    dresidual = x if dresidual is None else with_unit_stride(dresidual)
    matrices = with_row_strides(dy, x, dresidual, dx)
    grid, config = _grid_and_config(x)
    _backward[grid](*matrices, weight.contiguous(), *x.shape, float(offset), eps, has_dresidual, **config)
    return dx


def _grid_and_config(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """Give each wide row a program of its own. Narrow rows, such as attention heads, go 16 to a program."""
    rows, columns = (16, 128) if x.shape[1] <= 512 else (1, 2048)
    return (ceil_div(x.shape[0], rows),), {"ROWS": rows, "COLUMNS": columns, "num_warps": 8}
