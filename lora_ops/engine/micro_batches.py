"""Splitting a step's rows into micro-batches for gradient accumulation, and running the model on one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.engine.packing import IGNORED
from lora_ops.engine.patch import target_log_probs
from lora_ops.memory.tiling import shared_length


def micro_batches(examples: Iterable[Example], max_tokens: int, sharing: bool) -> Iterator[list[Example]]:
    """Groups of at most `max_tokens` once packed, longest rows first. A longer row goes alone."""
    group: list[Example] = []
    room = max_tokens
    for example in sorted(examples, key=len, reverse=True):
        if group and _added_tokens(example, group[-1] if sharing else None) > room:
            yield group
            group, room = [], max_tokens
        room -= _added_tokens(example, group[-1] if group and sharing else None)
        group.append(example)
    if group:
        yield group


def packed_tokens(group: Sequence[Example], sharing: bool) -> int:
    return len(group[0]) + sum(_added_tokens(row, before if sharing else None) for before, row in pairwise(group))


def _added_tokens(row: Example, before: Example | None) -> int:
    return len(row) - (shared_length(before.token_ids, row.token_ids) if before else 0)


def sequence_log_probs(model: Any, rows: Sequence[Example]) -> Tensor:
    """For each row, the summed log-probability of its supervised tokens."""
    ids = np.concatenate([row.token_ids for row in rows]).astype(np.int64)
    labels = np.where(np.concatenate([row.supervised for row in rows]), ids, IGNORED)
    positions = np.concatenate([np.arange(len(row)) for row in rows])
    log_probs = target_log_probs(model, *(torch.from_numpy(array)[None] for array in (ids, labels, positions)))
    return torch.stack([part.sum() for part in log_probs.split([row.supervised_tokens for row in rows])])
