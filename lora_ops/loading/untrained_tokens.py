"""Finding the special tokens that a base model never learned, and that LoRA alone cannot teach it to write."""

from collections.abc import Collection
from typing import Any

import torch

ROWS_AT_ONCE = 4096
SAME_ROW = 0.02
"""Two rows of the head count as equal if they are nearer than this share of a typical row's length."""


def untrained_tokens(model: Any, token_ids: Collection[int]) -> list[int]:
    """Those whose row of the frozen head equals another token's, so that no hidden state can prefer either."""
    head = model.get_output_embeddings()
    if not token_ids or type(head) is not torch.nn.Linear or head.weight.requires_grad:
        return []
    weight, ids = head.weight.detach(), sorted(token_ids)
    rows, typical = weight[ids].float(), weight[:ROWS_AT_ONCE].float().norm(dim=1).median()
    distances = torch.cat([torch.cdist(rows, block.float()) for block in weight.split(ROWS_AT_ONCE)], dim=1)
    has_double = (distances < SAME_ROW * typical).sum(dim=1) > 1
    return [token for token, doubled in zip(ids, has_double.tolist(), strict=True) if doubled]
