"""Computes once the tokens that rows begin with alike, such as a system prompt.

Attention is causal, so such tokens have the same states in every row. Each row attends to the one copy, and the
backward pass adds up what the rows ask of it, so the gradients are exact. Dropout would make the copies differ.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from lora_ops.backprop.packing import PackedBatch
from lora_ops.kernels.attention import Rows
from lora_ops.memory.tiling import shared_length


def share_prefixes(batch: PackedBatch) -> PackedBatch:
    rows, device = batch.rows, batch.rows.device
    if len(rows.lengths) < 2:
        return batch
    # A token and its position, as one number.
    marks = (batch.positions << 32 | batch.token_ids).cpu().numpy()
    # Sorted, each row follows the one that it has the most in common with.
    spans = sorted(pairwise(rows.bounds), key=lambda span: marks[slice(*span)].tolist())
    shared = (0, *(shared_length(marks[slice(*before)], marks[slice(*span)]) for before, span in pairwise(spans)))
    if not any(shared):
        return batch

    own = [np.arange(start + count, stop) for (start, stop), count in zip(spans, shared, strict=True)]
    kept, rows = torch.from_numpy(np.concatenate(own)).to(device), Rows(tuple(map(len, own)), device, shared)
    moved_to = torch.empty_like(batch.positions)
    for (start, stop), path in zip(spans, rows.paths, strict=True):
        moved_to[start:stop] = path
    return replace(
        batch,
        token_ids=batch.token_ids[kept],
        positions=batch.positions[kept],
        rows=rows,
        scored=moved_to[batch.scored],
    )
