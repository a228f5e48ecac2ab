"""The low-rank branch and its gradients. Each kernel reads its wide operands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.triton.dropout import is_kept
from lora_ops.kernels.triton.glu import glu_arguments, glu_forward, glu_tile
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
    all_ranks: int, tokens: int, inputs: int, rank: int, span: int,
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
    at, inside = tile(partial_sums + split * all_ranks, tl.num_programs(1) * all_ranks, rows, ranks, tokens, rank)
    tl.store(at, total, mask=inside)


@triton.jit(do_not_specialize=["tokens", "span", "splits", "adds"])
def _forward_b(
    b: tl.tensor, b_stride: int, u: tl.tensor, u_stride: int, y: tl.tensor, y_stride: int, partial_sums: tl.tensor,
    all_ranks: int, splits: int, tokens: int, outputs: int, rank: int, span: int, scale: float, adds: int,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    rows, ranks, split = block_range(tl.program_id(0), TOKENS), tl.arange(0, RANK), tl.program_id(1)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for part in range(splits):
        total += load_tile(partial_sums + part * all_ranks, splits * all_ranks, rows, ranks, tokens, rank)
    u_tile = total.to(u.dtype.element_ty)
    u_at, u_inside = tile(u, u_stride, rows, ranks, tokens, rank)
    tl.store(u_at, u_tile, mask=u_inside & (split == 0))

    for block in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(outputs, WIDTH))):
        columns = block_range(block, WIDTH)
        b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
        update = scale * tl.dot(u_tile, tl.trans(b_tile), input_precision="ieee")
        y_at, y_inside = tile(y, y_stride, rows, columns, tokens, outputs)
        tl.store(y_at, tl.load(y_at, mask=y_inside & (adds != 0), other=0.0) + update, mask=y_inside)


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


@triton.jit(do_not_specialize=[*_VARYING, "wants_dx", "adds"])
def _backward_a(
    du: tl.tensor, du_stride: int, x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int,
    da: tl.tensor, da_stride: int, dx: tl.tensor, dx_stride: int,
    tokens: int, inputs: int, rank: int, span: int, wants_dx: int, adds: int,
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
        tl.store(dx_at, tl.load(dx_at, mask=dx_inside & (adds != 0), other=0.0) + update, mask=dx_inside)
    da_at, da_inside = tile(da, da_stride, ranks, columns, rank, inputs)
    tl.atomic_add(da_at, da_tile, mask=da_inside, sem="relaxed")


@triton.jit(do_not_specialize=_VARYING)
def _glu_backward_a(
    du: tl.tensor, du_stride: int, gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int,
    a: tl.tensor, a_stride: int, da: tl.tensor, da_stride: int, dh: tl.tensor, dh_stride: int,
    dgate: tl.tensor, dup: tl.tensor, tokens: int, inputs: int, rank: int, span: int,
    seed: int, threshold: int, first_row: int, linear: float, cubic: float, limit: float, up_offset: float,
    DROPOUT: tl.constexpr, CLAMPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Neither h nor the whole of dh is ever written."""
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
    da_tile = tl.zeros((RANK, WIDTH), tl.float32)
    first = tl.program_id(0) * span
    for start in range(first, tl.minimum(first + span, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        du_tile = load_tile(du, du_stride, rows, ranks, tokens, rank).to(a_tile.dtype)
        g = load_tile(gate, gate_stride, rows, columns, tokens, inputs)
        u = load_tile(up, up_stride, rows, columns, tokens, inputs)
        h_tile, by_gate, by_up = glu_tile(g, u, linear, cubic, limit, up_offset, CLAMPS)
        dh_tile = tl.dot(du_tile, a_tile, input_precision="ieee")
        if DROPOUT:
            kept = is_kept(first_row + rows, columns, seed, threshold)
            h_tile = tl.where(kept, h_tile, 0.0)
            dh_tile = tl.where(kept, dh_tile, 0.0)
        da_tile = tl.dot(tl.trans(du_tile), h_tile.to(a_tile.dtype), da_tile, input_precision="ieee")
        dh_tile += load_tile(dh, dh_stride, rows, columns, tokens, inputs)
        dgate_at, inside = tile(dgate, inputs, rows, columns, tokens, inputs)
        dup_at, _ = tile(dup, inputs, rows, columns, tokens, inputs)
        tl.store(dgate_at, dh_tile * by_gate, mask=inside)
        tl.store(dup_at, dh_tile * by_up, mask=inside)
    da_at, da_inside = tile(da, da_stride, ranks, columns, rank, inputs)
    tl.atomic_add(da_at, da_tile, mask=da_inside, sem="relaxed")


def lora_forward(
    x: Tensor, a: Tensor, bs: Sequence[Tensor], scale: float, dropout: Dropout
) -> tuple[Tensor, list[Tensor]]:
    x, a = adjacent_columns(x), adjacent_columns(a)
    (tokens, inputs), all_ranks = x.shape, len(a)
    token_blocks, (splits, span) = triton.cdiv(tokens, TILE.tokens), _column_splits(inputs)
    u, partial_sums = x.new_empty(tokens, all_ranks), x.new_empty(tokens, splits, all_ranks, dtype=torch.float32)
    for ranks, rank, config in _rank_slices(all_ranks):
        _forward_a[token_blocks, splits](
            *strided(x, a[ranks]), partial_sums[..., ranks], all_ranks, tokens, inputs, rank, span,
            **_mask_arguments(dropout), **config,
        )  # fmt: skip

    def expand(b: Tensor, own: slice) -> Tensor:
        y, (out_splits, out_span) = x.new_empty(tokens, len(b)), _column_splits(len(b))
        for ranks, rank, config in _rank_slices(b.shape[1]):
            _forward_b[token_blocks, out_splits](
                *strided(b[:, ranks], u[:, own][:, ranks], y), partial_sums[..., own][..., ranks],
                all_ranks, splits, tokens, len(b), rank, out_span, scale, ranks.start, **config,
            )  # fmt: skip
        return y

    if not bs:  # u is summed by the second kernel, which then has no output to write
        expand(x.new_empty(0, all_ranks), slice(None))
    return u, [expand(adjacent_columns(b), own) for b, own in zip(bs, _own_ranks(bs), strict=True)]


def lora_backward_b(
    dys: Sequence[Tensor], u: Tensor, bs: Sequence[Tensor], scale: float, dbs: Sequence[Tensor]
) -> Tensor:
    u, du = adjacent_columns(u), torch.zeros(u.shape, dtype=torch.float32, device=u.device)
    for dy, b, db, own in zip(map(adjacent_columns, dys), map(adjacent_columns, bs), dbs, _own_ranks(bs), strict=True):
        grid, span = _backward_grid(dy, TILE.columns)
        for ranks, rank, config in _rank_slices(b.shape[1]):
            matrices = strided(dy, u[:, own][:, ranks], b[:, ranks], du[:, own][:, ranks], db[:, ranks])
            _backward_b[grid](*matrices, *dy.shape, rank, span, scale, **config)
    return du  # `_backward_a` rounds it as it reads it


def lora_backward_a(
    du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None, needs_dx: bool
) -> Tensor | None:
    du, x, a = map(adjacent_columns, (du, x, a))
    (grid, span), is_new = _backward_grid(x, TILE.columns), dx is None
    dx = x.new_empty(x.shape) if is_new and needs_dx else dx
    for ranks, rank, config in _rank_slices(len(a)):
        matrices = strided(du[:, ranks], x, a[ranks], da[ranks], x if dx is None else dx)
        adds = int(ranks.start > 0 or not is_new)
        _backward_a[grid](*matrices, *x.shape, rank, span, int(needs_dx), adds, **_mask_arguments(dropout), **config)
    return dx


def lora_glu_backward(
    du: Tensor, gate: Tensor, up: Tensor, activation: Activation, a: Tensor, dropout: Dropout, da: Tensor, dh: Tensor
) -> tuple[Tensor, Tensor]:
    du, gate, up, a = map(adjacent_columns, (du, gate, up, a))
    ranks, rank, config = _rank_slices(len(a))[-1]
    if first := ranks.start:  # only the last slice of a large rank finds dh complete
        lora_backward_a(du[:, :first], glu_forward(gate, up, activation), a[:first], dropout, da[:first], dh, True)
    if config["RANK"] == RANK_TILES[-1]:  # or its tiles would not fit in the registers
        config["WIDTH"] //= 2
    dgate, dup, (grid, span) = gate.new_empty(gate.shape), up.new_empty(up.shape), _backward_grid(gate, config["WIDTH"])
    _glu_backward_a[grid](
        *strided(du[:, ranks], gate, up, a[ranks], da[ranks], dh), dgate, dup, *gate.shape, rank, span,
        **_mask_arguments(dropout), **glu_arguments(activation), **config,
    )  # fmt: skip
    return dgate, dup


def _own_ranks(bs: Sequence[Tensor]) -> list[slice]:
    ends = list(accumulate(b.shape[1] for b in bs))
    return [slice(end - b.shape[1], end) for b, end in zip(bs, ends, strict=True)]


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


def _backward_grid(matrix: Tensor, tile_width: int) -> tuple[tuple[int, int], int]:
    """The grid, and the tokens for each program: as many as still leave the GPU enough programs."""
    tokens, column_tiles = len(matrix), triton.cdiv(matrix.shape[1], tile_width)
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
