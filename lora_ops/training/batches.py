"""Splitting rows into micro-batches, and running the model on one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ops.backprop.packing import IGNORED
from lora_ops.data.examples import Example
from lora_ops.memory.tiling import shared_length


def micro_batches(examples: Iterable[Example], most_tokens: int, sharing: bool) -> Iterator[list[Example]]:
    """Groups of at most `most_tokens` once packed, longest rows first. A longer row goes alone."""
    group: list[Example] = []
    room = most_tokens
    for example in sorted(examples, key=len, reverse=True):
        if group and _added_tokens(example, group[-1] if sharing else None) > room:
            yield group
            group, room = [], most_tokens
        room -= _added_tokens(example, group[-1] if group and sharing else None)
        group.append(example)
    if group:
        yield group


def packed_tokens(group: Sequence[Example], sharing: bool) -> int:
    return len(group[0]) + sum(_added_tokens(row, before if sharing else None) for before, row in pairwise(group))


def _added_tokens(row: Example, before: Example | None) -> int:
    return len(row) - (shared_length(before.token_ids, row.token_ids) if before else 0)


def loss_share(model: Any, rows: Sequence[Example], supervised_tokens: int) -> Tensor:
    """The rows' summed loss over `supervised_tokens`, the count of the whole step, so that the shares add up."""
    ids = np.concatenate([row.token_ids for row in rows]).astype(np.int64)
    arrays = {
        "input_ids": ids,
        "labels": np.where(np.concatenate([row.supervised for row in rows]), ids, IGNORED),
        "position_ids": np.concatenate([np.arange(len(row)) for row in rows]),
    }
    inputs = {name: torch.from_numpy(array)[None].to(model.device) for name, array in arrays.items()}
    loss: Tensor = model(**inputs, use_cache=False).loss
    # Weighted here, because not every model's own loss heeds num_items_in_batch.
    return loss * (count_supervised(rows) / supervised_tokens)


def count_supervised(rows: Iterable[Example]) -> int:
    return sum(row.supervised_tokens for row in rows)


def count_tokens(rows: Iterable[Example]) -> int:
    return sum(map(len, rows))
