"""Causal attention over packed rows, one row at a time, on PyTorch's own attention kernels.

q is (tokens, heads, size); k and v are (tokens, kv_heads, size). The forward pass returns the output and a tensor for
the backward pass: the log-sum-exp where the kernel gives it, and otherwise nothing of use.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.kernels.products import wide_type

MASKED_QUERIES = 256
"""Queries per block where a mask is needed, which keeps it small and skips the keys out of reach."""

_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Rows:
    """The rows that lie end to end in a packed batch."""

    lengths: tuple[int, ...]
    device: torch.device
    shared: tuple[int, ...] = ()
    """For each row, the leading tokens that it has in common with the row before. `lengths` counts only the rest."""

    @cached_property
    def bounds(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @cached_property
    def device_bounds(self) -> Tensor:
        return torch.tensor(self.bounds, dtype=torch.int32, device=self.device)

    @cached_property
    def paths(self) -> list[Tensor]:
        """For each row, where all its tokens lie, the shared ones first."""
        paths = [torch.arange(start, stop, device=self.device) for start, stop in pairwise(self.bounds)]
        for row, count in enumerate(self.shared):
            paths[row] = torch.cat([paths[row - 1][:count], paths[row]])
        return paths


class _Block(NamedTuple):
    queries: slice
    keys: slice | Tensor
    mask: Tensor | None
    """Added to the scores. Without one the block is square and causal."""


def attention_forward(q: Tensor, k: Tensor, v: Tensor, rows: Rows, window: int | None) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(q)
    lse = q.new_empty(q.shape[:2], dtype=wide_type(q.dtype))
    for queries, keys, mask in _blocks(rows, window, _working_type(q)):
        inputs = _heads_first(q[queries], k[keys], v[keys])
        if q.is_cpu:
            block_out, block_lse = _cpu_forward(*inputs, is_causal=mask is None, attn_mask=mask)
            lse[queries] = _tokens_first(block_lse)
        else:
            block_out = _portable_forward(inputs, mask)
        out[queries] = _tokens_first(block_out)
    return out, lse


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rows: Rows, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for queries, keys, mask in _blocks(rows, window, _working_type(q)):
        block_dout, *inputs = _heads_first(dout[queries], q[queries], k[keys], v[keys])
        if q.is_cpu:
            saved = _heads_first(out[queries], lse[queries])
            gradients = _cpu_backward(block_dout, *inputs, *saved, 0.0, mask is None, attn_mask=mask)
        else:
            gradients = _portable_backward(block_dout, inputs, mask)
        block_dq, block_dk, block_dv = map(_tokens_first, gradients)
        dq[queries] = block_dq
        dk[keys] += block_dk
        dv[keys] += block_dv
    return dq, dk, dv


def _portable_forward(inputs: list[Tensor], mask: Tensor | None) -> Tensor:
    # Repeated heads rather than enable_gqa: with that flag, float32 falls to a kernel that stores all the scores.
    q, k, v = inputs
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)


def _portable_backward(dout: Tensor, inputs: list[Tensor], mask: Tensor | None) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in inputs]
        return torch.autograd.grad(_portable_forward(leaves, mask), leaves, dout)


def _blocks(rows: Rows, window: int | None, dtype: torch.dtype) -> Iterator[_Block]:
    for row, (start, stop) in enumerate(pairwise(rows.bounds)):
        shared = rows.shared[row] if rows.shared else 0
        # From here on, places count from the row's first token, shared or not.
        origin, length = start - shared, shared + stop - start
        reach = min(window or length, length)
        if not shared:
            yield _Block(slice(start, start + reach), slice(start, start + reach), None)
        for first in range(shared or reach, length, MASKED_QUERIES):
            end, first_key = min(first + MASKED_QUERIES, length), max(0, first - reach + 1)
            seen = torch.ones(end - first, end - first_key, dtype=torch.bool, device=rows.device)
            seen.tril_(first - first_key).triu_(first - first_key - reach + 1)
            mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)
            keys = rows.paths[row][first_key:end] if shared else slice(origin + first_key, origin + end)
            yield _Block(slice(origin + first, origin + end), keys, mask)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(_working_type(tensor)).transpose(0, 1)[None] for tensor in tensors]


def _working_type(tensor: Tensor) -> torch.dtype:
    """A CPU's 16-bit attention is slower than its float32 one, even with native bfloat16."""
    return wide_type(tensor.dtype) if tensor.is_cpu else tensor.dtype


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
