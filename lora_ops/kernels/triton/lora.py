"""The low-rank branch and its gradients. Each kernel reads its wide operands once."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.triton.dropout import is_kept
from lora_ops.kernels.triton.tiles import adjacent_columns, block_range, load_tile, strided, tile

RANK_TILES = (16, 32, 64)
"""A rank is padded to one of these. A larger one is worked through in slices."""
COLUMN_SPLITS = 8
"""A forward kernel splits the columns over this many programs, so that a short batch still fills the GPU."""
MAX_TOKENS_PER_PROGRAM = 256
"""How many tokens a backward program sums in registers before it adds to dA or dB."""
MIN_PROGRAMS = 256


@dataclass(frozen=True)
class Tile:
    tokens: int = 32
    columns: int = 64


TILE = Tile()
_VARYING = ["tokens", "span", "seed", "threshold", "first_row"]


@triton.jit(do_not_specialize=_VARYING)
def _forward_a(
    x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int, partial_sums: tl.tensor,
    tokens: int, inputs: int, rank: int, span: int,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    rows, ranks, split = block_range(tl.program_id(0), TOKENS), tl.arange(0, RANK), tl.program_id(1)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for block in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(inputs, WIDTH))):
        columns = block_range(block, WIDTH)
        x_tile = load_tile(x, x_stride, rows, columns, tokens, inputs)
        if DROPOUT:
            x_tile = tl.where(is_kept(first_row + rows, columns, seed, threshold), x_tile, 0.0)
        a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
        total = tl.dot(x_tile, tl.trans(a_tile), total, input_precision="ieee")
    # Stored apart, not added atomically, so that a recomputed forward pass gives the same bits.
    at, inside = tile(partial_sums + split * RANK, tl.num_programs(1) * RANK, rows, ranks, tokens, RANK)
    tl.store(at, total, mask=inside)


@triton.jit(do_not_specialize=["tokens", "span", "splits"])
def _forward_b(
    b: tl.tensor, b_stride: int, u: tl.tensor, u_stride: int, y: tl.tensor, y_stride: int, partial_sums: tl.tensor,
    splits: int, tokens: int, outputs: int, rank: int, span: int, scale: float,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    rows, ranks, split = block_range(tl.program_id(0), TOKENS), tl.arange(0, RANK), tl.program_id(1)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for part in range(splits):
        total += load_tile(partial_sums + part * RANK, splits * RANK, rows, ranks, tokens, RANK)
    u_tile = total.to(u.dtype.element_ty)
    u_at, u_inside = tile(u, u_stride, rows, ranks, tokens, rank)
    tl.store(u_at, u_tile, mask=u_inside & (split == 0))

    for block in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(outputs, WIDTH))):
        columns = block_range(block, WIDTH)
        b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
        update = scale * tl.dot(u_tile, tl.trans(b_tile), input_precision="ieee")
        y_at, y_inside = tile(y, y_stride, rows, columns, tokens, outputs)
        tl.store(y_at, tl.load(y_at, mask=y_inside) + update, mask=y_inside)


@triton.jit(do_not_specialize=["tokens", "span"])
def _backward_b(
    dy: tl.tensor, dy_stride: int, u: tl.tensor, u_stride: int, b: tl.tensor, b_stride: int,
    du: tl.tensor, du_stride: int, db: tl.tensor, db_stride: int,
    tokens: int, outputs: int, rank: int, span: int, scale: float,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
    db_tile = tl.zeros((WIDTH, RANK), tl.float32)
    first = tl.program_id(0) * span
    for start in range(first, tl.minimum(first + span, tokens), TOKENS):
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
    tokens: int, inputs: int, rank: int, span: int, wants_dx: int,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
    da_tile = tl.zeros((RANK, WIDTH), tl.float32)
    first = tl.program_id(0) * span
    for start in range(first, tl.minimum(first + span, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        du_tile = load_tile(du, du_stride, rows, ranks, tokens, rank).to(a_tile.dtype)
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
    outputs, token_blocks = 0 if y is None else len(b), triton.cdiv(tokens, TILE.tokens)
    (in_splits, in_span), (out_splits, out_span) = _column_splits(inputs), _column_splits(outputs)
    for ranks, rank, config in _rank_slices(len(a)):
        partial_sums = x.new_empty(tokens, in_splits * config["RANK"], dtype=torch.float32)
        _forward_a[token_blocks, in_splits](
            *strided(x, a[ranks]), partial_sums, tokens, inputs, rank, in_span, **_mask_arguments(dropout), **config
        )
        _forward_b[token_blocks, out_splits](
            *strided(b[:, ranks], u[:, ranks], x if y is None else y),
            partial_sums, in_splits, tokens, outputs, rank, out_span, scale, **config,
        )  # fmt: skip
    return u


def lora_backward_b(dy: Tensor, u: Tensor, b: Tensor, scale: float, db: Tensor) -> Tensor:
    dy, u, b = map(adjacent_columns, (dy, u, b))
    du, (grid, span) = torch.zeros(u.shape, dtype=torch.float32, device=u.device), _backward_grid(dy)
    for ranks, rank, config in _rank_slices(u.shape[1]):
        matrices = strided(dy, u[:, ranks], b[:, ranks], du[:, ranks], db[:, ranks])
        _backward_b[grid](*matrices, *dy.shape, rank, span, scale, **config)
    return du  # `_backward_a` rounds it as it reads it


def lora_backward_a(du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None) -> None:
    du, x, a = map(adjacent_columns, (du, x, a))
    grid, span = _backward_grid(x)
    for ranks, rank, config in _rank_slices(len(a)):
        matrices = strided(du[:, ranks], x, a[ranks], da[ranks], x if dx is None else dx)
        _backward_a[grid](*matrices, *x.shape, rank, span, int(dx is not None), **_mask_arguments(dropout), **config)


def _rank_slices(rank: int) -> list[tuple[slice, int, dict[str, int]]]:
    """Each slice of the rank, its length, and its launch configuration."""
    slices = []
    for start in range(0, rank, RANK_TILES[-1]):
        length = min(rank - start, RANK_TILES[-1])
        padded = next(size for size in RANK_TILES if size >= length)
        # With more stages, Triton refills a buffer that an asynchronous wgmma may still be reading (its issue 6691).
        config = {"TOKENS": TILE.tokens, "WIDTH": TILE.columns, "RANK": padded, "num_warps": 4, "num_stages": 1}
        slices.append((slice(start, start + length), length, config))
    return slices


def _column_splits(width: int) -> tuple[int, int]:
    """The number of programs across the columns, and the tiles that each takes."""
    tiles = max(1, triton.cdiv(width, TILE.columns))
    span = triton.cdiv(tiles, COLUMN_SPLITS)
    return triton.cdiv(tiles, span), span


def _backward_grid(matrix: Tensor) -> tuple[tuple[int, int], int]:
    """The grid, and the tokens for each program: as many as still leave the GPU enough programs."""
    tokens, column_tiles = len(matrix), triton.cdiv(matrix.shape[1], TILE.columns)
    span = min(MAX_TOKENS_PER_PROGRAM, tokens * column_tiles // MIN_PROGRAMS)
    span = max(1, span // TILE.tokens) * TILE.tokens
    return (triton.cdiv(tokens, span), column_tiles), span


def _mask_arguments(dropout: Dropout) -> dict[str, int]:
    return {
        "DROPOUT": bool(dropout),
        "seed": dropout.seed,
        "threshold": dropout.threshold,
        "first_row": dropout.first_row,
    }
