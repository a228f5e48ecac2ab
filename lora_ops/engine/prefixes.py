"""Computes once the tokens that rows begin with alike, such as a system prompt.

Attention is causal, so such tokens have the same states in every row. Each row attends to the one copy, and the
backward pass adds up the rows' gradients for it, so the result is exact. Dropout would make the copies differ.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from lora_ops.engine.packing import PackedBatch
from lora_ops.kernels.rows import Rows
from lora_ops.memory.tiling import shared_length


def share_prefixes(batch: PackedBatch, long_rope_from: int | None = None) -> PackedBatch:
    """Under LongRoPE a short row and a long one have different states, and share nothing."""
    if len(batch.rows.lengths) < 2:
        return batch
    # A token, its position and its RoPE frequencies, as one number.
    is_long = batch.last_positions >= long_rope_from if long_rope_from else torch.tensor(False)
    marks = (is_long.long() << 62 | batch.positions << 32 | batch.token_ids).numpy()
    # Sorted, each row follows the one that it has the most in common with.
    spans = sorted(batch.rows.spans, key=lambda span: marks[span].tolist())
    shared = (0, *(shared_length(marks[before], marks[span]) for before, span in pairwise(spans)))
    if not any(shared):
        return batch

    own = [np.arange(span.start + count, span.stop) for span, count in zip(spans, shared, strict=True)]
    kept, rows = torch.from_numpy(np.concatenate(own)), Rows(tuple(map(len, own)), batch.rows.device, shared)
    moved_to = np.empty(len(marks), dtype=np.int64)
    for span, indices in zip(spans, rows.host_indices, strict=True):
        moved_to[span] = indices
    return replace(
        batch,
        token_ids=batch.token_ids[kept],
        positions=batch.positions[kept],
        last_positions=batch.last_positions[kept],
        rows=rows,
        origin=None,
        scored=torch.from_numpy(moved_to)[batch.scored],
    )
