"""Reports how likely a model finds given tokens, and which tokens it finds likeliest in their places."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.kernels.rows import upload


class TokenScore(NamedTuple):
    """Holds the model's own log-probabilities at one position, before any temperature, penalty or constraint."""

    token_id: int
    log_prob: float
    likeliest: list[tuple[int, float]]
    """These are the likeliest tokens with their log-probabilities, from the highest down."""


def score_tokens(logits: Tensor, token_ids: Sequence[int], likeliest_count: int) -> list[TokenScore]:
    """Score one token for each row of the logits, (tokens, vocabulary)."""
    log_probs = logits.log_softmax(dim=1)
    own = log_probs.gather(1, upload(torch.tensor(token_ids), logits.device)[:, None])[:, 0]
    top = log_probs.topk(min(likeliest_count, logits.shape[1]), dim=1)
    rows = zip(token_ids, own.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        TokenScore(token_id, log_prob, list(zip(top_ids, top_log_probs, strict=True)))
        for token_id, log_prob, top_ids, top_log_probs in rows
    ]
