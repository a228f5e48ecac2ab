"""The kernels that only generation needs. On a GPU, the first two each do in one launch what takes several here."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lora_ops.kernels.cache import CachedSequences, CosSin, LayerCache
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.reference.attention import SDPA_BACKENDS
from lora_ops.kernels.reference.rms_norm import rms_norm_forward
from lora_ops.kernels.reference.rope import rope
from lora_ops.kernels.rows import AttentionOptions


def add_rms_norm(x: Tensor, update: Tensor, scale: float, weight: Tensor, offset: float, eps: float) -> Tensor:
    """Add scale·update to x (tokens, width) in place, and return RMSNorm of the sum."""
    x.add_(update, alpha=scale)
    return rms_norm_forward(x, weight, offset, eps, x.dtype)


def rope_and_store(
    q: Tensor, k: Tensor, v: Tensor, q_angles: CosSin | None, k_angles: CosSin | None, cache: LayerCache, slots: Tensor
) -> Tensor:
    """Rotate q and k if there are angles, store k and v in the cache's `slots` (tokens,), and return q.

    q is (tokens, heads, head_dim), and k and v are (tokens, kv_heads, head_dim).
    """
    if q_angles and k_angles:
        q = rope(q, *q_angles, backward=False)
        k = rope(k, *k_angles, backward=False)
    cache.keys[slots] = k
    cache.values[slots] = v
    return q


def decode_attention(q: Tensor, cache: LayerCache, sequences: CachedSequences, options: AttentionOptions) -> Tensor:
    """Return the attention of each sequence's newest token, whose queries are q (sequences, heads, head_dim)."""
    places = torch.arange(sequences.slot_table.shape[1], device=q.device)
    is_visible = _is_visible(sequences.lengths - 1, places, options.window)
    # A hidden place reads the newest token instead, since its own slot may hold NaN, which a weight of zero would keep.
    newest = sequences.slot_table.gather(1, sequences.lengths.long()[:, None] - 1)
    slots = torch.where(is_visible, sequences.slot_table, newest)
    return _attend(q[:, None], cache.keys[slots], cache.values[slots], is_visible[:, None], options)[:, 0]


def prefill_attention(
    q: Tensor,
    cache: LayerCache,
    slots: Tensor,
    options: AttentionOptions,
    max_scores: int,
    images: Sequence[slice] = (),
) -> Tensor:
    """Return the attention of a sequence's last few tokens, whose queries are q (tokens, heads, head_dim).

    `slots` has the slot of every token in the sequence, these included. The queries are taken in blocks whose mask or
    scores have at most `max_scores` elements. The queries in each of `images` also see the rest of their image.
    Every back end uses this function.
    """
    if options.window:
        slots = slots[-(len(q) + options.window - 1) :]
    keys = cache.keys.index_select(0, slots)[None]
    values = cache.values.index_select(0, slots)[None]
    places = torch.arange(len(slots), device=q.device)
    earlier_count = len(slots) - len(q)
    heads = q.shape[1]
    stored_heads = heads if _stores_scores(options) else heads // keys.shape[2]
    block_size = max(1, max_scores // (stored_heads * len(slots)))

    parts = []
    for start in range(0, len(q), block_size):
        queries = q[None, start : start + block_size]
        seen = earlier_count + start + queries.shape[1]
        query_places = places[earlier_count + start : seen]
        stop = start + queries.shape[1]
        own_images = [image for image in images if image.start < stop and image.stop > start]
        if own_images:
            seen = max(seen, earlier_count + own_images[-1].stop)
        is_visible = _is_visible(query_places, places[:seen], options.window)
        for image in own_images:
            rows = slice(max(0, image.start - start), image.stop - start)
            columns = slice(earlier_count + image.start, earlier_count + image.stop)
            is_visible[rows, columns] |= places[columns] > query_places[rows, None]
        parts.append(_attend(queries, keys[:, :seen], values[:, :seen], is_visible[None], options)[0])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _stores_scores(options: AttentionOptions) -> bool:
    """Return whether attention has a softcap or sinks, which PyTorch's fused kernels do not take."""
    return options.softcap is not None or options.sinks is not None


def _is_visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """Return the causal mask, (queries, keys)."""
    distances = query_positions[:, None] - key_positions
    return (distances >= 0) & (distances < window) if window else distances >= 0


def _attend(q: Tensor, k: Tensor, v: Tensor, is_visible: Tensor, options: AttentionOptions) -> Tensor:
    """Return masked attention. q, k and v are (batch, tokens, heads, head_dim), and the mask (batch, queries, keys)."""
    queries = q.shape[1]
    kv_heads = k.shape[2]
    group = q.shape[2] // kv_heads
    # The query heads that share keys become further queries of one head, so the keys need not be repeated.
    grouped = q.transpose(1, 2).unflatten(1, (kv_heads, group)).flatten(2, 3)
    mask = is_visible.repeat(1, group, 1)[:, None]
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if not _stores_scores(options):
        with sdpa_kernel(SDPA_BACKENDS):
            out = F.scaled_dot_product_attention(grouped, k, v, attn_mask=mask, scale=options.scale)
    else:
        scores = upcast(grouped) @ upcast(k).mT * options.scale
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        scores = scores.masked_fill(~mask, -torch.inf)
        log_total = scores.logsumexp(dim=-1, keepdim=True)
        if options.sinks is not None:
            sinks = options.sinks.to(scores.dtype).repeat_interleave(queries).view(kv_heads, -1, 1)
            log_total = torch.logaddexp(log_total, sinks)
        out = (scores - log_total).exp().to(v.dtype) @ v
    by_head: Tensor = out.unflatten(2, (group, queries)).flatten(1, 2)
    return by_head.transpose(1, 2)
