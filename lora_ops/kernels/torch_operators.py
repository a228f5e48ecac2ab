"""Wraps the private PyTorch operators that the kernels call, so that a change in PyTorch is mended in one place.

The public `scaled_dot_product_attention` neither returns the log-sum-exp of the scores nor takes it back, and a
backward pass without autograd needs both. `tests/lora_ops/kernels/test_reference.py` runs every function here.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class VarlenLayout(NamedTuple):
    """Says where each sequence lies among the queries and the keys of a FlashAttention call."""

    cu_seqlens_q: Tensor
    """These (sequences + 1,) int32 offsets bound each sequence's queries. `cu_seqlens_k` does the same for the keys."""
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def has_onednn_linear() -> bool:
    """Return whether this build of PyTorch has the operator that `onednn_linear` calls."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear(x, weight)` on the CPU with oneDNN."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # "none" fuses no activation.
    return y


def cpu_attention_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output (batch, heads, queries, head_dim) and the log-sum-exp (batch, heads, queries) of attention.

    `mask` (queries, keys) is added to the scores. Without a mask, attention is causal.
    """
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, is_causal=mask is None, attn_mask=mask, scale=scale
    )
    return out, lse


def cpu_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `cpu_attention_forward`."""
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        dout, q, k, v, out, lse, dropout_p=0.0, is_causal=mask is None, attn_mask=mask, scale=scale
    )
    return dq, dk, dv


def flash_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, layout: VarlenLayout, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Return the output (queries, heads, head_dim) and the log-sum-exp (heads, queries) of causal FlashAttention.

    Where a sequence has more keys than queries, the causal mask lines its last query up with its last key.
    """
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale, **_window_sizes(window)
    )
    return out, lse


def flash_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    layout: VarlenLayout,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `flash_attention_forward`."""
    rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # It is never read, since there is no dropout.
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        dout,
        q,
        k,
        v,
        out,
        lse,
        *layout,
        dropout_p=0.0,
        is_causal=True,
        rng_state=rng_state,
        unused=rng_state,
        scale=scale,
        **_window_sizes(window),
    )
    return dq, dk, dv


def _window_sizes(window: int | None) -> dict[str, int]:
    """Return a sliding window as FlashAttention's arguments, which do not count the query's own key."""
    if not window:
        return {}
    return {"window_size_left": window - 1, "window_size_right": 0}
