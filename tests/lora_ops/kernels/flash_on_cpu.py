"""PyTorch's two variable-length FlashAttention operators, for CPU tensors, as their CUDA kernels define them."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from lora_ops.kernels import flash_attention


def rows_of(
    q, k, cum_seq_q, cum_seq_k, max_q, max_k, is_causal, window_size_left=None, window_size_right=None, scale=None
):
    """For each row: its queries, its keys, and its masked scores (heads, queries, keys)."""
    assert (cum_seq_q.dtype, cum_seq_k.dtype, is_causal, window_size_right or 0) == (torch.int32, torch.int32, True, 0)
    assert (cum_seq_q[-1], cum_seq_k[-1]) == (len(q), len(k))
    assert (cum_seq_q.diff().max(), cum_seq_k.diff().max()) == (max_q, max_k)
    for queries, keys in zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = scale * torch.einsum("qhd,khd->hqk", q[queries], repeated(k[keys], q))
        # The causal mask lines the last query up with the last key.
        distance = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
        seen = (distance >= 0) & (distance <= (len(k) if window_size_left is None else window_size_left))
        yield queries, keys, scores.masked_fill(~seen, -torch.inf)


def repeated(kv, q):
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def forward(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options):
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q))
    for queries, keys, scores in rows_of(q, k, cum_seq_q, cum_seq_k, max_q, max_k, is_causal, **options):
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), repeated(v[keys], q))
        lse[:, queries] = scores.logsumexp(dim=2)
    return out, lse, *(q.new_empty(0) for _ in range(3))


def backward(dout, q, k, v, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, rng, unused, **options):
    """From the output and the log-sum-exp that it is given, as the CUDA kernel works."""
    assert (lse.shape, lse.is_contiguous(), dout.is_contiguous()) == ((q.shape[1], len(q)), True, True)
    dq, dk, dv = (each.new_empty(len(each), *q.shape[1:]) for each in (q, k, v))
    for queries, keys, scores in rows_of(q, k, cum_seq_q, cum_seq_k, max_q, max_k, is_causal, **options):
        weights = (scores - lse[:, queries, None]).exp()
        dweights = torch.einsum("qhd,khd->hqk", dout[queries], repeated(v[keys], q))
        dscores = options["scale"] * weights * (dweights - (dout[queries] * out[queries]).sum(dim=2).T[..., None])
        dq[queries] = torch.einsum("hqk,khd->qhd", dscores, repeated(k[keys], q))
        dk[keys] = torch.einsum("hqk,qhd->khd", dscores, q[queries])
        dv[keys] = torch.einsum("hqk,qhd->khd", weights, dout[queries])
    return dq, *(each.unflatten(1, (k.shape[1], -1)).sum(dim=2) for each in (dk, dv))


@contextmanager
def flash_on_cpu():
    """Yields a list that gains the number of keys in each forward call."""
    calls = []

    def counted_forward(q, k, *args, **options):
        calls.append(len(k))
        return forward(q, k, *args, **options)

    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        library.impl("_flash_attention_forward", counted_forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        patch.setattr(flash_attention, "has_flash", lambda *_: True)
        yield calls
