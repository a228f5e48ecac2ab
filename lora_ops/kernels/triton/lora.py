"""Computes LoRA's low-rank branch and its gradients. `reference/lora.py` gives the formulas and the shapes.

The cost lies in the wide matrices (x, y and their gradients), so each kernel passes over those only once.

- The forward pass is two kernels. `_forward_a` splits the columns of x over several programs, and each writes a partial
  sum of u. `_forward_b` adds those up and multiplies by B.
- In the backward pass, a program takes one tile of columns and walks down a range of tokens. It sums its part of dA or
  dB in registers, and adds that to the whole atomically.

In every kernel, a tile has TOKENS rows and WIDTH columns, and the rank is padded to RANK.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.matmul import new_like
from lora_ops.kernels.reference.lora import split_by_adapter
from lora_ops.kernels.triton.dropout import is_kept
from lora_ops.kernels.triton.glu import glu_arguments, glu_forward, glu_tile
from lora_ops.kernels.triton.tiles import (
    block_range,
    load_tile,
    tile_pointers,
    with_row_strides,
    with_unit_stride,
)
from lora_ops.memory.tiling import ceil_div

RANK_TILES = (16, 32, 64)
"""A rank is padded to one of these sizes. A larger rank is taken in slices, with a launch for each."""
COLUMN_SPLITS = 8
"""A forward kernel splits the columns over this many programs, so that a short batch still fills the GPU."""
MAX_TOKENS_PER_PROGRAM = 256
"""A backward program sums at most this many tokens in registers before it adds to dA or dB."""
MIN_PROGRAMS = 256
"""A backward kernel gives each program fewer tokens if its grid would otherwise be smaller than this."""


class Tile(NamedTuple):
    """Holds the size of the tiles in which the kernels read a wide matrix."""

    tokens: int = 32
    columns: int = 64


TILE = Tile()
_DROPOUT_PARAMETERS = ["seed", "threshold", "first_row"]


@triton.jit(do_not_specialize=["tokens", "tiles_per_split", *_DROPOUT_PARAMETERS])
def _forward_a(
    x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int, partial_sums: tl.tensor,
    total_rank: int, tokens: int, inputs: int, rank: int, tiles_per_split: int,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Write drop(x)·Aᵀ, summed over one split of the columns, into `partial_sums` (tokens, splits, total_rank)."""
    rows = block_range(tl.program_id(0), TOKENS)
    ranks = tl.arange(0, RANK)
    split = tl.program_id(1)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for block in range(split * tiles_per_split, tl.minimum((split + 1) * tiles_per_split, tl.cdiv(inputs, WIDTH))):
        columns = block_range(block, WIDTH)
        x_tile = load_tile(x, x_stride, rows, columns, tokens, inputs)
        if DROPOUT:
            x_tile = tl.where(is_kept(first_row + rows, columns, seed, threshold), x_tile, 0.0)
        a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
        total = tl.dot(x_tile, tl.trans(a_tile), total, input_precision="ieee")

    # The splits are stored apart and not added atomically, so that a recomputed forward pass gives the same bits.
    split_sums = partial_sums + split * total_rank
    sums_stride = tl.num_programs(1) * total_rank
    pointers, mask = tile_pointers(split_sums, sums_stride, rows, ranks, tokens, rank)
    tl.store(pointers, total, mask=mask)


@triton.jit(do_not_specialize=["tokens", "tiles_per_split", "input_splits", "adds"])
def _forward_b(
    b: tl.tensor, b_stride: int, u: tl.tensor, u_stride: int, y: tl.tensor, y_stride: int, partial_sums: tl.tensor,
    total_rank: int, input_splits: int, tokens: int, outputs: int, rank: int, tiles_per_split: int,
    scale: float, adds: int,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum `partial_sums` into u, and write scale·u·Bᵀ to one split of y's columns. With `adds`, add it to y instead."""
    rows = block_range(tl.program_id(0), TOKENS)
    ranks = tl.arange(0, RANK)
    split = tl.program_id(1)
    total = tl.zeros((TOKENS, RANK), tl.float32)
    for part in range(input_splits):
        total += load_tile(partial_sums + part * total_rank, input_splits * total_rank, rows, ranks, tokens, rank)
    u_tile = total.to(u.dtype.element_ty)
    u_pointers, u_mask = tile_pointers(u, u_stride, rows, ranks, tokens, rank)
    tl.store(u_pointers, u_tile, mask=u_mask & (split == 0))  # Every split computes u, and the first one stores it.

    for block in range(split * tiles_per_split, tl.minimum((split + 1) * tiles_per_split, tl.cdiv(outputs, WIDTH))):
        columns = block_range(block, WIDTH)
        b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
        update = scale * tl.dot(u_tile, tl.trans(b_tile), input_precision="ieee")
        y_pointers, y_mask = tile_pointers(y, y_stride, rows, columns, tokens, outputs)
        earlier_y = tl.load(y_pointers, mask=y_mask & (adds != 0), other=0.0)
        tl.store(y_pointers, earlier_y + update, mask=y_mask)


@triton.jit(do_not_specialize=["tokens", "tokens_per_program"])
def _backward_b(
    dy: tl.tensor, dy_stride: int, u: tl.tensor, u_stride: int, b: tl.tensor, b_stride: int,
    du: tl.tensor, du_stride: int, db: tl.tensor, db_stride: int,
    tokens: int, outputs: int, rank: int, tokens_per_program: int, scale: float,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Add scale·dy·B to du and scale·dyᵀ·u to dB, in one pass over dy."""
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    b_tile = load_tile(b, b_stride, columns, ranks, outputs, rank)
    db_tile = tl.zeros((WIDTH, RANK), tl.float32)
    first_token = tl.program_id(0) * tokens_per_program
    for start in range(first_token, tl.minimum(first_token + tokens_per_program, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        dy_tile = load_tile(dy, dy_stride, rows, columns, tokens, outputs)
        u_tile = load_tile(u, u_stride, rows, ranks, tokens, rank)
        db_tile = tl.dot(tl.trans(dy_tile), u_tile, db_tile, input_precision="ieee")
        du_pointers, du_mask = tile_pointers(du, du_stride, rows, ranks, tokens, rank)
        du_tile = scale * tl.dot(dy_tile, b_tile, input_precision="ieee")
        tl.atomic_add(du_pointers, du_tile, mask=du_mask, sem="relaxed")
    db_pointers, db_mask = tile_pointers(db, db_stride, columns, ranks, outputs, rank)
    tl.atomic_add(db_pointers, scale * db_tile, mask=db_mask, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "tokens_per_program", "needs_dx", "adds", *_DROPOUT_PARAMETERS])
def _backward_a(
    du: tl.tensor, du_stride: int, x: tl.tensor, x_stride: int, a: tl.tensor, a_stride: int,
    da: tl.tensor, da_stride: int, dx: tl.tensor, dx_stride: int,
    tokens: int, inputs: int, rank: int, tokens_per_program: int, needs_dx: int, adds: int,
    seed: int, threshold: int, first_row: int,
    DROPOUT: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Add duᵀ·drop(x) to dA and write drop(du·A) to dx, in one pass over x. With `adds`, add it to dx instead."""
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
    da_tile = tl.zeros((RANK, WIDTH), tl.float32)
    first_token = tl.program_id(0) * tokens_per_program
    for start in range(first_token, tl.minimum(first_token + tokens_per_program, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        du_tile = load_tile(du, du_stride, rows, ranks, tokens, rank).to(a_tile.dtype)
        x_tile = load_tile(x, x_stride, rows, columns, tokens, inputs)
        update = tl.dot(du_tile, a_tile, input_precision="ieee")
        if DROPOUT:
            kept = is_kept(first_row + rows, columns, seed, threshold)
            x_tile = tl.where(kept, x_tile, 0.0)
            update = tl.where(kept, update, 0.0)
        da_tile = tl.dot(tl.trans(du_tile), x_tile, da_tile, input_precision="ieee")
        # If dx is not needed, its height is zero, so nothing is loaded or stored.
        dx_pointers, dx_mask = tile_pointers(dx, dx_stride, rows, columns, tokens * needs_dx, inputs)
        earlier_dx = tl.load(dx_pointers, mask=dx_mask & (adds != 0), other=0.0)
        tl.store(dx_pointers, earlier_dx + update, mask=dx_mask)
    da_pointers, da_mask = tile_pointers(da, da_stride, ranks, columns, rank, inputs)
    tl.atomic_add(da_pointers, da_tile, mask=da_mask, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "tokens_per_program", *_DROPOUT_PARAMETERS])
def _glu_backward_a(
    du: tl.tensor, du_stride: int, gate: tl.tensor, gate_stride: int, up: tl.tensor, up_stride: int,
    a: tl.tensor, a_stride: int, da: tl.tensor, da_stride: int, dh: tl.tensor, dh_stride: int,
    dgate: tl.tensor, dup: tl.tensor, tokens: int, inputs: int, rank: int, tokens_per_program: int,
    seed: int, threshold: int, first_row: int, linear: float, cubic: float, limit: float, up_offset: float,
    DROPOUT: tl.constexpr, CLAMPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Do the work of `_backward_a` for x = h = act(gate)·up, and go on to write dgate and dup.

    Both h and its complete gradient exist only in registers.
    """
    columns = block_range(tl.program_id(1), WIDTH)
    ranks = tl.arange(0, RANK)
    a_tile = load_tile(a, a_stride, ranks, columns, rank, inputs)
    da_tile = tl.zeros((RANK, WIDTH), tl.float32)
    first_token = tl.program_id(0) * tokens_per_program
    for start in range(first_token, tl.minimum(first_token + tokens_per_program, tokens), TOKENS):
        rows = start + tl.arange(0, TOKENS)
        du_tile = load_tile(du, du_stride, rows, ranks, tokens, rank).to(a_tile.dtype)
        gate_tile = load_tile(gate, gate_stride, rows, columns, tokens, inputs)
        up_tile = load_tile(up, up_stride, rows, columns, tokens, inputs)
        h_tile, gate_slope, up_slope = glu_tile(gate_tile, up_tile, linear, cubic, limit, up_offset, CLAMPS)
        dh_tile = tl.dot(du_tile, a_tile, input_precision="ieee")
        if DROPOUT:
            kept = is_kept(first_row + rows, columns, seed, threshold)
            h_tile = tl.where(kept, h_tile, 0.0)
            dh_tile = tl.where(kept, dh_tile, 0.0)
        da_tile = tl.dot(tl.trans(du_tile), h_tile.to(a_tile.dtype), da_tile, input_precision="ieee")
        dh_tile += load_tile(dh, dh_stride, rows, columns, tokens, inputs)
        dgate_pointers, mask = tile_pointers(dgate, inputs, rows, columns, tokens, inputs)
        dup_pointers, _ = tile_pointers(dup, inputs, rows, columns, tokens, inputs)
        tl.store(dgate_pointers, dh_tile * gate_slope, mask=mask)
        tl.store(dup_pointers, dh_tile * up_slope, mask=mask)
    da_pointers, da_mask = tile_pointers(da, da_stride, ranks, columns, rank, inputs)
    tl.atomic_add(da_pointers, da_tile, mask=da_mask, sem="relaxed")


def lora_forward(
    x: Tensor, a: Tensor, bs: Sequence[Tensor], scale: float, dropout: Dropout
) -> tuple[Tensor, list[Tensor]]:
    """Return u = drop(x)·Aᵀ, and the output y of each adapter. With an empty `bs`, only u is computed."""
    x = with_unit_stride(x)
    a = with_unit_stride(a)
    tokens, inputs = x.shape
    total_rank = a.shape[0]
    token_tiles = ceil_div(tokens, TILE.tokens)
    input_splits, input_tiles_per_split = _column_splits(inputs, TILE)
    u = x.new_empty(tokens, total_rank)
    partial_sums = x.new_empty(tokens, input_splits, total_rank, dtype=torch.float32)
    for ranks in _rank_slices(total_rank, TILE):
        _forward_a[token_tiles, input_splits](
            *with_row_strides(x, ranks.of_rows(a)), ranks.of_columns(partial_sums),
            total_rank, tokens, inputs, ranks.length, input_tiles_per_split,
            **_dropout_arguments(dropout), **ranks.config,
        )  # fmt: skip

    def multiply_by_b(b: Tensor, adapter_u: Tensor, adapter_sums: Tensor) -> Tensor:
        """Fill one adapter's columns of u, and return its y."""
        outputs, rank = b.shape
        y = x.new_empty(tokens, outputs)
        output_splits, output_tiles_per_split = _column_splits(outputs, TILE)
        for ranks in _rank_slices(rank, TILE):
            adds_to_y = int(ranks.start > 0)
            _forward_b[token_tiles, output_splits](
                *with_row_strides(ranks.of_columns(b), ranks.of_columns(adapter_u), y), ranks.of_columns(adapter_sums),
                total_rank, input_splits, tokens, outputs, ranks.length, output_tiles_per_split, scale, adds_to_y,
                **ranks.config,
            )  # fmt: skip
        return y

    if not bs:
        # It is the second kernel that sums u, so that kernel is run with a B that has no outputs.
        multiply_by_b(x.new_empty(0, total_rank), u, partial_sums)
        return u, []
    ys = map(multiply_by_b, map(with_unit_stride, bs), split_by_adapter(u, bs), split_by_adapter(partial_sums, bs))
    return u, list(ys)


def lora_backward_b(
    dys: Sequence[Tensor], u: Tensor, bs: Sequence[Tensor], scale: float, dbs: Sequence[Tensor]
) -> Tensor:
    """Add to each adapter's dB, and return du. It is in float32, and `_backward_a` rounds it as it reads it."""
    u = with_unit_stride(u)
    du = new_like(u, torch.float32).zero_()
    by_adapter = zip(dys, split_by_adapter(u, bs), bs, split_by_adapter(du, bs), dbs, strict=True)
    for dy, adapter_u, b, adapter_du, db in by_adapter:
        dy = with_unit_stride(dy)
        b = with_unit_stride(b)
        grid, tokens_per_program = _backward_grid(dy.shape, TILE)
        for ranks in _rank_slices(b.shape[1], TILE):
            matrices = with_row_strides(dy, *map(ranks.of_columns, (adapter_u, b, adapter_du, db)))
            _backward_b[grid](*matrices, *dy.shape, ranks.length, tokens_per_program, scale, **ranks.config)
    return du


def lora_backward_a(
    du: Tensor, x: Tensor, a: Tensor, dropout: Dropout, da: Tensor, dx: Tensor | None, needs_dx: bool
) -> Tensor | None:
    """Add to `da`, and return `dx`. With `needs_dx`, the branch's gradient of x is added to `dx`, or becomes it."""
    du = with_unit_stride(du)
    x = with_unit_stride(x)
    a = with_unit_stride(a)
    dx_was_given = dx is not None
    if needs_dx and not dx_was_given:
        dx = new_like(x)
    # The kernel needs a valid pointer even where there is no dx. It then writes nothing through it.
    dx_or_placeholder = x if dx is None else dx
    grid, tokens_per_program = _backward_grid(x.shape, TILE)
    for ranks in _rank_slices(a.shape[0], TILE):
        adds_to_dx = dx_was_given or ranks.start > 0
        _backward_a[grid](
            *with_row_strides(ranks.of_columns(du), x, ranks.of_rows(a), ranks.of_rows(da), dx_or_placeholder),
            *x.shape, ranks.length, tokens_per_program, int(needs_dx), int(adds_to_dx),
            **_dropout_arguments(dropout), **ranks.config,
        )  # fmt: skip
    return dx


def lora_glu_backward(
    du: Tensor, gate: Tensor, up: Tensor, activation: Activation, a: Tensor, dropout: Dropout, da: Tensor, dh: Tensor
) -> tuple[Tensor, Tensor]:
    """Add to `da` for an adapter whose input is h = act(gate)·up, and return the gradients of gate and up."""
    du = with_unit_stride(du)
    gate = with_unit_stride(gate)
    up = with_unit_stride(up)
    a = with_unit_stride(a)

    # The fused kernel needs the complete dh, so it can take only the last slice of a large rank. The earlier slices
    # add to dh first, in the unfused way.
    ranks = _rank_slices(a.shape[0], TILE)[-1]
    if ranks.start > 0:
        earlier = slice(ranks.start)
        lora_backward_a(
            du[:, earlier], glu_forward(gate, up, activation), a[earlier], dropout, da[earlier], dh, needs_dx=True
        )
    config = dict(ranks.config)
    if config["RANK"] == RANK_TILES[-1]:
        config["WIDTH"] //= 2  # At the full width, the tiles would not fit in the registers.

    dgate = new_like(gate)
    dup = new_like(up)
    grid, tokens_per_program = _backward_grid(gate.shape, Tile(TILE.tokens, config["WIDTH"]))
    _glu_backward_a[grid](
        *with_row_strides(ranks.of_columns(du), gate, up, ranks.of_rows(a), ranks.of_rows(da), dh), dgate, dup,
        *gate.shape, ranks.length, tokens_per_program,
        **_dropout_arguments(dropout), **glu_arguments(activation), **config,
    )  # fmt: skip
    return dgate, dup


class _RankSlice(NamedTuple):
    """Describes the part of a rank that one launch takes. It is usually the whole, and then no views are made."""

    start: int
    length: int
    is_whole: bool
    config: Mapping[str, int]
    """These are the compile-time arguments and the options of that launch."""

    def of_rows(self, matrix: Tensor) -> Tensor:
        """Return this part of a matrix whose first axis is the rank."""
        return matrix if self.is_whole else matrix.narrow(0, self.start, self.length)

    def of_columns(self, tensor: Tensor) -> Tensor:
        """Return this part of a tensor whose last axis is the rank."""
        return tensor if self.is_whole else tensor.narrow(-1, self.start, self.length)


@cache
def _rank_slices(rank: int, tile: Tile) -> Sequence[_RankSlice]:
    """Split a rank into slices that are no longer than the largest of `RANK_TILES`."""
    slices = []
    for start in range(0, rank, RANK_TILES[-1]):
        length = min(rank - start, RANK_TILES[-1])
        padded = next(size for size in RANK_TILES if size >= length)
        # With more stages, Triton refills a buffer that an asynchronous wgmma may still be reading (its issue 6691).
        config = {"TOKENS": tile.tokens, "WIDTH": tile.columns, "RANK": padded, "num_warps": 4, "num_stages": 1}
        slices.append(_RankSlice(start, length, length == rank, config))
    return slices


@cache
def _column_splits(width: int, tile: Tile) -> tuple[int, int]:
    """Return how many programs a forward kernel splits the columns over, and how many tiles each of them takes."""
    tiles = max(1, ceil_div(width, tile.columns))
    tiles_per_split = ceil_div(tiles, COLUMN_SPLITS)
    return ceil_div(tiles, tiles_per_split), tiles_per_split


@lru_cache(maxsize=64)
def _backward_grid(shape: torch.Size, tile: Tile) -> tuple[tuple[int, int], int]:
    """Return a backward kernel's grid, and the tokens for each program: as many as still leave enough programs."""
    tokens, width = shape
    column_tiles = ceil_div(width, tile.columns)
    max_tokens = min(MAX_TOKENS_PER_PROGRAM, tokens * column_tiles // MIN_PROGRAMS)
    tokens_per_program = max(1, max_tokens // tile.tokens) * tile.tokens
    grid = (ceil_div(tokens, tokens_per_program), column_tiles)
    return grid, tokens_per_program


@lru_cache(maxsize=1)
def _dropout_arguments(dropout: Dropout) -> Mapping[str, int]:
    return {
        "DROPOUT": bool(dropout),
        "seed": dropout.seed,
        "threshold": dropout.threshold,
        "first_row": dropout.first_row,
    }
