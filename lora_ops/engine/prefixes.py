"""Packs a prefix that several sequences share, such as a system prompt, so that it is computed only once.

Attention is causal, so such tokens have the same states in every sequence. Each sequence attends to the one copy, and
the backward pass adds up their gradients for it, so the result is exact. Dropout would make the copies differ.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from lora_ops.engine.packing import PackedBatch
from lora_ops.kernels.rows import Rows
from lora_ops.memory.tiling import shared_length


def share_prefixes(batch: PackedBatch, long_rope_from: int | None = None, dynamic_rope: bool = False) -> PackedBatch:
    """Return the batch with each common prefix held once. Sequences with different RoPE frequencies share nothing.

    Sequences of more than `long_rope_from` tokens take other frequencies. With `dynamic_rope`, each length has its own.
    """
    if len(batch.rows.lengths) < 2:
        return batch

    def rope_group(span: slice) -> int:
        """Return a number that is the same for two sequences only if their RoPE frequencies are."""
        if not long_rope_from:
            return 0
        last_position = int(batch.last_positions[span.start])
        if last_position < long_rope_from:
            return 0
        return last_position if dynamic_rope else long_rope_from

    # Two tokens are the same only if their ids and positions are, so each key holds both in one number.
    token_keys = ((batch.positions << 32) + batch.token_ids).numpy()
    # Once they are sorted, each sequence follows the one that it has the most in common with.
    spans = sorted(batch.rows.spans, key=lambda span: (rope_group(span), token_keys[span].tolist()))
    prefix_lengths = [0]
    for previous, span in pairwise(spans):
        can_share = rope_group(previous) == rope_group(span)
        prefix_lengths.append(shared_length(token_keys[previous], token_keys[span]) if can_share else 0)
    if not any(prefix_lengths):
        return batch
    return _drop_prefixes(batch, spans, prefix_lengths)


def _drop_prefixes(batch: PackedBatch, spans: list[slice], prefix_lengths: list[int]) -> PackedBatch:
    """Repack the sequences in the order of `spans`, each without the tokens that it shares with the one before it."""
    own_indices = [
        np.arange(span.start + prefix, span.stop) for span, prefix in zip(spans, prefix_lengths, strict=True)
    ]
    own_lengths = tuple(len(indices) for indices in own_indices)
    rows = Rows(own_lengths, batch.rows.device, tuple(prefix_lengths))
    kept = torch.from_numpy(np.concatenate(own_indices))

    new_index_of = np.empty(len(batch.token_ids), dtype=np.int64)
    for span, new_indices in zip(spans, rows.host_indices, strict=True):
        new_index_of[span] = new_indices
    return replace(
        batch,
        token_ids=batch.token_ids[kept],
        positions=batch.positions[kept],
        last_positions=batch.last_positions[kept],
        rope_axes=None if batch.rope_axes is None else batch.rope_axes[:, kept],
        rows=rows,
        origin=None,
        scored=torch.from_numpy(new_index_of)[batch.scored],
    )
