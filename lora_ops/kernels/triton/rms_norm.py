"""RMSNorm. A row of any width is read twice, and the second read hits the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.triton.tiles import adjacent_columns, block_range, load_tile, strided, tile


@triton.jit(do_not_specialize=["height"])
def _forward(
    x: tl.tensor, x_stride: int, y: tl.tensor, y_stride: int, weight: tl.tensor,
    height: int, width: int, offset: float, eps: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_range(tl.program_id(0), ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        x_tile = load_tile(x, x_stride, rows, block_range(block, COLUMNS), height, width).to(tl.float32)
        squares += x_tile * x_tile
    r = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width).to(tl.float32)[None, :]
        y_at, inside = tile(y, y_stride, rows, columns, height, width)
        tl.store(y_at, load_tile(x, x_stride, rows, columns, height, width) * r * w, mask=inside)


@triton.jit(do_not_specialize=["height", "has_skip"])
def _backward(
    dy: tl.tensor, dy_stride: int, x: tl.tensor, x_stride: int, skip: tl.tensor, skip_stride: int,
    dx: tl.tensor, dx_stride: int, weight: tl.tensor,
    height: int, width: int, offset: float, eps: float, has_skip: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_range(tl.program_id(0), ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    overlap = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
        x_tile = load_tile(x, x_stride, rows, columns, height, width).to(tl.float32)
        squares += x_tile * x_tile
        overlap += x_tile * w * load_tile(dy, dy_stride, rows, columns, height, width)
    r = tl.rsqrt(tl.sum(squares, 1) / width + eps)[:, None]
    along_x = tl.sum(overlap, 1)[:, None] * r * r / width
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        w = offset + tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)[None, :]
        g = w * load_tile(dy, dy_stride, rows, columns, height, width)
        dx_tile = r * (g - along_x * load_tile(x, x_stride, rows, columns, height, width))
        dx_tile += load_tile(skip, skip_stride, rows, columns, height * has_skip, width)
        dx_at, inside = tile(dx, dx_stride, rows, columns, height, width)
        tl.store(dx_at, dx_tile, mask=inside)


def rms_norm_forward(x: Tensor, weight: Tensor, offset: float, eps: float, dtype: torch.dtype) -> Tensor:
    x = adjacent_columns(x)
    y = x.new_empty(x.shape, dtype=dtype)
    grid, config = _launch(x)
    _forward[grid](*strided(x, y), weight.contiguous(), *x.shape, float(offset), eps, **config)
    return y


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float, skip: Tensor | None) -> Tensor:
    dy, x = adjacent_columns(dy), adjacent_columns(x)
    dx = x.new_empty(x.shape)
    matrices = strided(dy, x, x if skip is None else adjacent_columns(skip), dx)
    grid, config = _launch(x)
    _backward[grid](*matrices, weight.contiguous(), *x.shape, float(offset), eps, int(skip is not None), **config)
    return dx


def _launch(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """Narrow rows, such as attention heads, share a program."""
    rows, columns = (16, 128) if x.shape[1] <= 512 else (1, 2048)
    return (triton.cdiv(len(x), rows),), {"ROWS": rows, "COLUMNS": columns, "num_warps": 8}
