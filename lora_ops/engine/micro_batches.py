"""Splitting a step's rows into micro-batches for gradient accumulation, and running the model on one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ops.data.examples import Example, TokenSequence, sequences_of
from lora_ops.engine.packing import IGNORED
from lora_ops.engine.patch import target_log_probs
from lora_ops.memory.tiling import shared_length


def micro_batches(items: Iterable[Example], max_tokens: int, sharing: bool) -> Iterator[list[Example]]:
    """Groups of at most `max_tokens` once packed, in the items' order. A longer item goes alone."""
    group: list[Example] = []
    room = max_tokens
    for item in items:
        added = packed_tokens([item], sharing, after=group[-1].sequences[-1] if group else None)
        if group and added > room:
            yield group
            group, room, added = [], max_tokens, packed_tokens([item], sharing)
        room -= added
        group.append(item)
    if group:
        yield group


def packed_tokens(group: Sequence[Example], sharing: bool, after: TokenSequence | None = None) -> int:
    sequences = sequences_of(group)
    pairs = pairwise([after, *sequences] if after else sequences) if sharing else ()
    return sum(map(len, sequences)) - sum(shared_length(before.token_ids, each.token_ids) for before, each in pairs)


def sequence_log_probs(model: Any, sequences: Sequence[TokenSequence]) -> Tensor:
    """For each sequence, the summed log-probability of its supervised tokens."""
    ids = np.concatenate([each.token_ids for each in sequences]).astype(np.int64)
    labels = np.where(np.concatenate([each.supervised for each in sequences]), ids, IGNORED)
    positions = np.concatenate([np.arange(len(each)) for each in sequences])
    log_probs = target_log_probs(model, *(torch.from_numpy(array)[None] for array in (ids, labels, positions)))
    return torch.stack([part.sum() for part in log_probs.split([each.supervised_tokens for each in sequences])])
