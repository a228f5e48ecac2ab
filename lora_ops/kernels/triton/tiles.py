"""Holds the helpers that the Triton kernels share. A matrix has a column stride of 1, and any row stride."""

import triton
import triton.language as tl
from torch import Tensor


def with_unit_stride(matrix: Tensor) -> Tensor:
    """Return `matrix` with a last stride of 1. Only a transposed, stepped or expanded matrix is copied."""
    return matrix if matrix.is_contiguous() or matrix.stride(-1) == 1 else matrix.contiguous()


def with_row_strides(*matrices: Tensor) -> list[Tensor | int]:
    """Return each matrix followed by its row stride, which is how the kernels take matrices."""
    arguments: list[Tensor | int] = []
    for matrix in matrices:
        arguments += matrix, matrix.stride()[0]
    return arguments


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the SIZE consecutive indices that make up the block of this number."""
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile_pointers(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to a tile of a (height, width) matrix, and the mask of those that lie inside it.

    The offsets are 64-bit, so a matrix may have more than 2³¹ elements.
    """
    pointers = base + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return pointers, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Load a tile of a (height, width) matrix, with zeros wherever the tile lies outside it."""
    pointers, mask = tile_pointers(base, stride, rows, columns, height, width)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh from the sigmoid, which every GPU and the interpreter have."""
    return 2 * tl.sigmoid(2 * x) - 1
