"""The functions of `lora.py` as Triton kernels. Each reads its wide operands once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.dropout_triton import is_kept
from lora_ops.kernels.tiles_triton import adjacent_columns, block_range, load_tile, strided, tile

RANK_TILES = (16, 32, 64)
"""A rank is padded to one of these. A larger one is worked through in slices."""
TOKEN_TILE = 32
WIDTH_TILE = 64
TOKENS_PER_PROGRAM = 256
"""How many tokens a backward program sums in registers before it adds to dA or dB."""

_VARYING = ["tokens", "seed", "threshold", "first_row"]


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int, b: tl.tensor, b_stride: int,
    u: tl.tensor, u_stride: int, y: tl.tensor, y_stride: int,
    tokens: int, inputs: int, outputs: int, rank: int, scale: float,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_range(tl.program_id(0), TOKENS)
    ranks = tl.arange(0, RANK)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for block in range(tl.cdiv(inputs, WIDTH)):
        columns = block_range(block, WIDTH)
        x_tile = load_tile(x, x_stride, rows, columns, tokens, inputs)
        if DROPOUT:
            x_tile = tl.where(is_kept(first_row + rows, columns, seed, threshold), x_tile, 0.0)
        a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
        total = tl.dot(x_tile, tl.trans(a_tile), total, input_precision="ieee")
    u_tile = total.to(u.dtype.element_ty)
    u_at, u_inside = tile(u, u_stride, rows, ranks, tokens, rank)
    tl.store(u_at, u_tile, mask=u_inside)

    for block in range(tl.cdiv(outputs, WIDTH)):
        columns = block_range(block, WIDTH)
        b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
        update = scale * tl.dot(u_tile, tl.trans(b_tile), input_precision="ieee")
        y_at, y_inside = tile(y, y_stride, rows, columns, tokens, outputs)
        tl.store(y_at, tl.load(y_at, mask=y_inside) + update, mask=y_inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward_b(
    dy: tl.tensor, dy_stride: int, u: tl.tensor, u_stride: int, b: tl.tensor, b_stride: int,
    du: tl.tensor, du_stride: int, db: tl.tensor, db_stride: int,
    tokens: int, outputs: int, rank: int, scale: float,
    SPAN: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
    db_tile = tl.zeros((WIDTH, RANK), tl.float32)
    first = tl.program_id(0) * SPAN
    for start in range(first, tl.minimum(first + SPAN, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        dy_tile = load_tile(dy, dy_stride, rows, columns, tokens, outputs)
        u_tile = load_tile(u, u_stride, rows, ranks, tokens, rank)
        db_tile = tl.dot(tl.trans(dy_tile), u_tile, db_tile, input_precision="ieee")
        du_at, du_inside = tile(du, du_stride, rows, ranks, tokens, rank)
        tl.atomic_add(du_at, scale * tl.dot(dy_tile, b_tile, input_precision="ieee"), mask=du_inside, sem="relaxed")
    db_at, db_inside = tile(db, db_stride, columns, ranks, outputs, rank)
    tl.atomic_add(db_at, scale * db_tile, mask=db_inside, sem="relaxed")


@triton.jit(do_not_specialize=[*_VARYING, "wants_dx"])
def _backward_a(
    du: tl.tensor, du_stride: int, x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int,
    da: tl.tensor, da_stride: int, dx: tl.tensor, dx_stride: int,
    tokens: int, inputs: int, rank: int, wants_dx: int,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, SPAN: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
    da_tile = tl.zeros((RANK, WIDTH), tl.float32)
    first = tl.program_id(0) * SPAN
    for start in range(first, tl.minimum(first + SPAN, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        du_tile = load_tile(du, du_stride, rows, ranks, tokens, rank)
        x_tile = load_tile(x, x_stride, rows, columns, tokens, inputs)
        update = tl.dot(du_tile, a_tile, input_precision="ieee")
        if DROPOUT:
            kept = is_kept(first_row + rows, columns, seed, threshold)
            x_tile = tl.where(kept, x_tile, 0.0)
            update = tl.where(kept, update, 0.0)
        da_tile = tl.dot(tl.trans(du_tile), x_tile, da_tile, input_precision="ieee")
        dx_at, dx_inside = tile(dx, dx_stride, rows, columns, tokens * wants_dx, inputs)
        tl.store(dx_at, tl.load(dx_at, mask=dx_inside) + update, mask=dx_inside)
    da_at, da_inside = tile(da, da_stride, ranks, columns, rank, inputs)
    tl.atomic_add(da_at, da_tile, mask=da_inside, sem="relaxed")


def lora_forward(x: Tensor, a: Tensor, b: Tensor, scale: float, dropout: Dropout, y: Tensor | None) -> Tensor:
    x, a, b = map(adjacent_columns, (x, a, b))
    tokens, inputs = x.shape
    u = x.new_empty(tokens, len(a))
    outputs = 0 if y is None else len(b)
    for ranks, rank, config in _rank_slices(len(a)):
        _forward[(triton.cdiv(tokens, TOKEN_TILE),)](
            *strided(x, a[ranks], b[:, ranks], u[:, ranks], x if y is None else y),
            tokens, inputs, outputs, rank, scale, **_mask_arguments(dropout), **config,
        )  # fmt: skip
    return u


def lora_backward_b(dy: Tensor, u: Tensor, b: Tensor, scale: float, db: Tensor) -> Tensor:
    dy, u, b = map(adjacent_columns, (dy, u, b))
    du = torch.zeros(u.shape, dtype=torch.float32, device=u.device)
    for ranks, rank, config in _rank_slices(u.shape[1]):
        _backward_b[_backward_grid(dy)](
            *strided(dy, u[:, ranks], b[:, ranks], du[:, ranks], db[:, ranks]),
            *dy.shape, rank, scale, SPAN=TOKENS_PER_PROGRAM, **config,
        )  # fmt: skip
    return du.to(u.dtype)


def lora_backward_a(du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None) -> None:
    du, x, a = map(adjacent_columns, (du, x, a))
    for ranks, rank, config in _rank_slices(len(a)):
        _backward_a[_backward_grid(x)](
            *strided(du[:, ranks], x, a[ranks], da[ranks], x if dx is None else dx),
            *x.shape, rank, int(dx is not None), SPAN=TOKENS_PER_PROGRAM, **_mask_arguments(dropout), **config,
        )  # fmt: skip


def _rank_slices(rank: int) -> list[tuple[slice, int, dict[str, int]]]:
    """Each slice of the rank, its length, and its launch configuration."""
    slices = []
    for start in range(0, rank, RANK_TILES[-1]):
        length = min(rank - start, RANK_TILES[-1])
        padded = next(size for size in RANK_TILES if size >= length)
        config = {"TOKENS": TOKEN_TILE, "WIDTH": WIDTH_TILE, "RANK": padded, "num_warps": 4, "num_stages": 2}
        slices.append((slice(start, start + length), length, config))
    return slices


def _backward_grid(wide: Tensor) -> tuple[int, int]:
    return triton.cdiv(wide.shape[0], TOKENS_PER_PROGRAM), triton.cdiv(wide.shape[1], WIDTH_TILE)


def _mask_arguments(dropout: Dropout) -> dict[str, int]:
    return {
        "DROPOUT": bool(dropout),
        "seed": dropout.seed,
        "threshold": dropout.threshold,
        "first_row": dropout.first_row,
    }
