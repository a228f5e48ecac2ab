"""The tile step of `cross_entropy.py` as a Triton kernel: a program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.cross_entropy import SoftmaxState
from lora_ops.kernels.tiles_triton import block_range

COLUMN_TILE = 2048


@triton.jit
def _capped(logits: tl.tensor, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    z = logits.to(tl.float32)
    if CAPPED:
        z = cap * (2 * tl.sigmoid(2 * z / cap) - 1)  # tanh, in a form that every target has
    return z


@triton.jit(do_not_specialize=["wants_moment"])
def _absorb(
    logits: tl.tensor, stride: int, targets: tl.tensor,
    peaks: tl.tensor, rests: tl.tensor, moments: tl.tensor, target_logits: tl.tensor, rescales: tl.tensor,
    width: int, cap: float, wants_moment: int,
    CAPPED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    target = tl.load(targets + row)
    if (target >= 0) & (target < width):
        tl.store(target_logits + row, _capped(tl.load(logits + target), cap, CAPPED))
    old_peak, old_rest, old_moment = tl.load(peaks + row), tl.load(rests + row), tl.load(moments + row)

    highest = tl.full((COLUMNS,), float("-inf"), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        z = _capped(tl.load(logits + columns, mask=columns < width, other=0.0), cap, CAPPED)
        highest = tl.where(columns < width, tl.maximum(highest, z), highest)
    peak = tl.maximum(old_peak, tl.max(highest))
    tl.debug_barrier()  # every thread has read the target's logit and the old state before any is overwritten

    rest = tl.zeros((COLUMNS,), tl.float32)
    moment = tl.zeros((COLUMNS,), tl.float32)
    for block in range(tl.cdiv(width, COLUMNS)):
        columns = block_range(block, COLUMNS)
        z = _capped(tl.load(logits + columns, mask=columns < width, other=0.0), cap, CAPPED)
        weights = tl.exp(tl.where((columns < width) & (columns != target), z - peak, float("-inf")))
        rest += weights
        moment += weights * z
        if CAPPED:
            weights *= 1 - (z / cap) * (z / cap)
        tl.store(logits + columns, weights, mask=columns < width)

    rescale = tl.exp(old_peak - peak)
    tl.store(rescales + row, rescale)
    tl.store(peaks + row, peak)
    tl.store(rests + row, old_rest * rescale + tl.sum(rest))
    tl.store(moments + row, old_moment * rescale + tl.sum(moment), mask=wants_moment != 0)


def absorb_logits(logits: Tensor, targets: Tensor, cap: float | None, state: SoftmaxState) -> Tensor:
    rescale = torch.empty_like(state.peak)
    moment = state.rest if state.moment is None else state.moment
    _absorb[(len(logits),)](
        logits, logits.stride(0), targets.contiguous(), state.peak, state.rest, moment, state.target, rescale,
        logits.shape[1], float(cap or 0), int(state.moment is not None),
        CAPPED=bool(cap), COLUMNS=COLUMN_TILE, num_warps=8,
    )  # fmt: skip
    return rescale
