"""Helpers shared by the Triton kernels. Matrices have adjacent columns and any row stride."""

import triton
import triton.language as tl
from torch import Tensor


def adjacent_columns(matrix: Tensor) -> Tensor:
    """`matrix`, copied only if it is transposed or expanded along its last dimension."""
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def strided(*matrices: Tensor) -> list[Tensor | int]:
    """Each matrix followed by its row stride, as the kernels take them."""
    return [argument for matrix in matrices for argument in (matrix, matrix.stride(0))]


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a tile, and which of them lie inside the matrix. Offsets are 64-bit."""
    addresses = base + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return addresses, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    addresses, inside = tile(base, stride, rows, columns, height, width)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """In a form that every GPU and the interpreter have."""
    return 2 * tl.sigmoid(2 * x) - 1
