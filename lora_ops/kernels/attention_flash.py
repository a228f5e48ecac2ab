"""The functions of `attention.py` as one call to PyTorch's FlashAttention for all rows, on the GPUs that have it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lora_ops.kernels import attention
from lora_ops.kernels.attention import Rows


def attention_forward(q: Tensor, k: Tensor, v: Tensor, rows: Rows, window: int | None) -> tuple[Tensor, Tensor]:
    if not _applies(q):
        return attention.attention_forward(q, k, v, rows, window)
    if rows.shared:
        k, v = (part[torch.cat(rows.paths)] for part in (k, v))
    out, lse, *_ = torch.ops.aten._flash_attention_forward(q, k, v, **_layout(rows, window), return_debug_mask=False)
    return out, lse


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rows: Rows, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if not _applies(q):
        return attention.attention_backward(dout, q, k, v, out, lse, rows, window)
    no_dropout = torch.empty(2, dtype=torch.uint64, device=q.device)
    keys = torch.cat(rows.paths) if rows.shared else slice(None)
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        dout.contiguous(),
        q,
        k[keys],
        v[keys],
        out,
        lse,
        **_layout(rows, window),
        rng_state=no_dropout,
        unused=no_dropout,
    )
    if isinstance(keys, Tensor):
        dk, dv = (k.new_zeros(k.shape, dtype=torch.float32).index_add_(0, keys, d.float()).to(k) for d in (dk, dv))
    return dq, dk, dv


def _layout(rows: Rows, window: int | None) -> dict[str, Any]:
    bounds, longest = rows.device_bounds, max(rows.lengths)
    layout = {"cum_seq_q": bounds, "cum_seq_k": bounds, "max_q": longest, "max_k": longest}
    if rows.shared:
        # With more keys than queries, FlashAttention lines the last query up with the last key.
        whole = Rows(tuple(map(len, rows.paths)), rows.device)
        layout |= {"cum_seq_k": whole.device_bounds, "max_k": max(whole.lengths)}
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return {**layout, **reach, "dropout_p": 0.0, "is_causal": True}


def _applies(q: Tensor) -> bool:
    return q.is_cuda and q.element_size() == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= 128 and _has_flash(q.device)


@cache
def _has_flash(device: torch.device) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return built and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
