"""Runs attention over a whole packed batch with PyTorch's variable-length FlashAttention, on the GPUs that have it.

Shapes are as in `reference/attention.py`. Wherever FlashAttention does not apply, the function `otherwise` runs, which
is normally that of `triton/attention.py`.

FlashAttention needs each sequence's keys side by side, so a sequence with a shared prefix needs its own copy of that
prefix's K and V. Sequences are therefore taken in groups, each with no more keys than the batch has tokens. That way,
memory does not grow with the number of sequences that share a prefix. The time would, so a batch of more than a few
groups does not come here.
"""

from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_ops.kernels.matmul import accumulation_dtype
from lora_ops.kernels.reference import attention as reference
from lora_ops.kernels.rows import AttentionBackward, AttentionForward, AttentionOptions, Rows, upload
from lora_ops.kernels.torch_operators import VarlenLayout, flash_attention_backward, flash_attention_forward
from lora_ops.memory.tiling import MAX_FLASH_HEAD_DIM

MAX_CALLS = 3
"""This is enough for preference pairs, and for chats with a common system prompt."""


class _SequenceGroup(NamedTuple):
    """Holds the consecutive sequences that go into one FlashAttention call."""

    queries: slice
    keys: slice | Tensor
    """This selects the keys from the batch. With shared prefixes it is an index tensor, in which they repeat."""
    layout: VarlenLayout


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, sequences: Rows, options: AttentionOptions, otherwise: AttentionForward
) -> tuple[Tensor, Tensor]:
    """Return attention's output (tokens, heads, head_dim) and the log-sum-exp of its scores (heads, tokens)."""
    groups = _calls_for(q, sequences, options)
    if not groups:
        return otherwise(q, k, v, sequences, options)
    results = [
        flash_attention_forward(q[queries], k[keys], v[keys], layout, options.scale, options.window)
        for queries, keys, layout in groups
    ]
    if len(results) == 1:
        out, lse = results[0]
    else:
        outs, lses = zip(*results, strict=True)
        out = torch.cat(outs)
        lse = torch.cat(lses, dim=1)
    return reference.apply_sinks(out, lse, options.sinks)


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    sequences: Rows,
    options: AttentionOptions,
    otherwise: AttentionBackward,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `attention_forward`."""
    groups = _calls_for(q, sequences, options)
    if not groups:
        return otherwise(dout, q, k, v, out, lse, sequences, options)
    dout = dout.contiguous()
    if not sequences.shared:
        layout = groups[0].layout
        return flash_attention_backward(dout, q, k, v, out, lse.contiguous(), layout, options.scale, options.window)

    def gradients_of(group: _SequenceGroup) -> tuple[Tensor, Tensor, Tensor]:
        return flash_attention_backward(
            dout[group.queries],
            q[group.queries],
            k[group.keys],
            v[group.keys],
            out[group.queries],
            lse[:, group.queries].contiguous(),
            group.layout,
            options.scale,
            options.window,
        )

    # A shared key gets a gradient from each of its copies, and a 16-bit sum would be rounded after each of them.
    dq = q.new_empty(q.shape)
    dk = k.new_zeros(k.shape, dtype=accumulation_dtype(k.dtype))
    dv = k.new_zeros(k.shape, dtype=accumulation_dtype(k.dtype))
    for group in groups:
        assert isinstance(group.keys, Tensor)
        dq[group.queries], group_dk, group_dv = gradients_of(group)
        dk.index_add_(0, group.keys, group_dk.to(dk.dtype))
        dv.index_add_(0, group.keys, group_dv.to(dv.dtype))
        del group_dk, group_dv  # They must be freed before the next group's are allocated.
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether FlashAttention supports heads of this dtype and size on at least some GPUs."""
    return dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= MAX_FLASH_HEAD_DIM


@cache
def has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether FlashAttention can run both passes on this device, for heads of this dtype and size."""
    if device.type != "cuda" or torch.version.hip or not takes(dtype, head_dim):
        return False
    # PyTorch knows which GPUs and head sizes its build supports. It checks the backward pass only if the inputs need
    # gradients.
    with torch.inference_mode(False), torch.enable_grad():
        sample = torch.empty(1, 1, 8, head_dim, dtype=dtype, device=device, requires_grad=True)
        # The arguments are q, k, v, the mask, the dropout probability, is_causal and enable_gqa.
        parameters = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False)
        return torch.backends.cuda.can_use_flash_attention(parameters)


def _calls_for(q: Tensor, sequences: Rows, options: AttentionOptions) -> list[_SequenceGroup]:
    """Return the FlashAttention calls for a batch, or none if FlashAttention does not suit it."""
    if options.softcap or not has_flash(q.device, q.dtype, q.shape[2]):
        return []
    return _sequence_groups(sequences, options.window)


@lru_cache(maxsize=4)
def _sequence_groups(sequences: Rows, window: int | None) -> list[_SequenceGroup]:
    """Split a batch into FlashAttention calls, or return none if it would take too many.

    The cache lets all layers use one upload of the batch's layout.
    """
    if not sequences.shared:
        layout = _upload_layout(sequences.lengths, sequences.lengths, sequences.device)
        return [_SequenceGroup(slice(None), slice(None), layout)]

    key_indices = [_visible_keys(sequences, index, window) for index in range(len(sequences.lengths))]
    key_counts = tuple(len(indices) for indices in key_indices)
    bounds = list(pairwise(_group_bounds(key_counts, max_keys=sequences.cu_seqlens[-1])))
    if len(bounds) > MAX_CALLS:
        return []
    groups = []
    for start, stop in bounds:
        queries = slice(sequences.cu_seqlens[start], sequences.cu_seqlens[stop])
        keys = upload(np.concatenate(key_indices[start:stop]), sequences.device)
        layout = _upload_layout(sequences.lengths[start:stop], key_counts[start:stop], sequences.device)
        groups.append(_SequenceGroup(queries, keys, layout))
    return groups


def _group_bounds(key_counts: tuple[int, ...], max_keys: int) -> list[int]:
    """Return the index of each group's first sequence, followed by the number of sequences."""
    starts = [0]
    keys_in_group = 0
    for index, key_count in enumerate(key_counts):
        if keys_in_group + key_count > max_keys:
            starts.append(index)
            keys_in_group = 0
        keys_in_group += key_count
    return [*starts, len(key_counts)]


def _visible_keys(sequences: Rows, index: int, window: int | None) -> NDArray[np.int32]:
    """Return the batch indices of the keys that one sequence's queries see. A window may hide part of its prefix."""
    first_key = max(0, sequences.shared[index] - window + 1) if window else 0
    return sequences.host_indices[index][first_key:]


def _upload_layout(query_counts: tuple[int, ...], key_counts: tuple[int, ...], device: torch.device) -> VarlenLayout:
    offsets = np.array([[0, *accumulate(query_counts)], [0, *accumulate(key_counts)]], dtype=np.int32)
    cu_seqlens_q, cu_seqlens_k = upload(offsets, device)
    return VarlenLayout(cu_seqlens_q, cu_seqlens_k, max(query_counts), max(key_counts))
