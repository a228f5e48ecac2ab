"""Reads checkpoints of format 1, so that the rest of the code sees only the current layout.

Two releases wrote format 1: 0.1 wrote the first layout, and 0.2 added fields to it under the same number. An
old checkpoint is upgraded as it is read. Where a later release changed how a run treats its data or its weights, the
upgraded state has `EarlierRules` that keep the run going as it began. The readers apply the rules for rows through
`data/earlier_rules.py`. This module does not import torch, because a checkpoint's state is read before torch is.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from lora_ops.data.examples import Example, sequences_of
from lora_ops.training.split import split_at_random

if TYPE_CHECKING:
    from torch import Tensor

_UNRECORDED_SETTINGS = {
    "quantize": "none",
    "train_tokens": [],
    "split_text": False,
    "objective": "sft",
    "eval_metric": [],
}
"""A run that began before a setting existed behaved as it does with this value."""

TOKENS_CHANGED_WARNING = (
    "The run began with an earlier mlkit, and its rows now tokenize differently: each reply follows the prompt "
    "that inference sends. It goes on with the new tokens, and cannot check that the data is unchanged."
)


class EarlierRules(BaseModel):
    """The ways in which a resumed run must behave as the release that began it did. A new run has none of them."""

    dense_experts: bool = False
    """In mlkit 0.1, NF4 left a MoE's experts as they were. The run must resume on the same weights."""
    split_by_row: bool = False
    """mlkit 0.1 drew validation rows one by one, whatever their prompts. The run must keep its split."""
    fingerprint_of_whole_chats: bool = False
    """mlkit 0.1 rendered each chat only once. Its data fingerprint holds only for rows of plain text and turns."""
    row_reading: bool = False
    """Both releases ignored a row's template arguments and media, and a cell's format. The run must keep its tokens."""


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a format 1 checkpoint as the current format has it."""
    upgraded = dict(state)
    upgraded["settings"] = _UNRECORDED_SETTINGS | state["settings"]
    upgraded["earlier_rules"] = EarlierRules(
        dense_experts=not state.get("quantized_experts"),
        split_by_row=not state.get("splits_by_prompt"),
        fingerprint_of_whole_chats=not state.get("continues_prompts"),
        row_reading=not state.get("reads_whole_rows"),
    )
    for name in ("first_validated", "last_validated", "best"):
        if state.get(name):
            upgraded[name] = _upgrade_validation(state[name])
    return upgraded


def validation_of_best_weights(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the validation result in the metadata of a format 1 file of best weights, as the current format has it."""
    if "validated" in metadata:
        return _upgrade_validation(json.loads(metadata["validated"]))
    # mlkit 0.1 measured only the loss.
    return {"step": int(metadata["step"]), "metrics": {"loss": float(metadata["loss"])}}


def _upgrade_validation(validation: dict[str, Any]) -> dict[str, Any]:
    return validation | {"metrics": validation["figures"]}


def reference_by_sequence(stored: "Tensor", pairs: Sequence[Example]) -> "Tensor":
    """Return DPO's stored reference log-probabilities with one value for each sequence, (sequences,).

    mlkit 0.2 stored one for each reply, (pairs, 2). The loss adds up a reply's sequences, so its first gets the whole
    value.
    """
    if stored.ndim == 1:
        return stored
    first_sequences = []
    start = 0
    for pair in pairs:
        first_sequences += [start, start + len(pair.chosen)]
        start += len(pair.sequences)
    by_sequence = stored.new_zeros(len(sequences_of(pairs)))
    by_sequence[first_sequences] = stored.flatten()
    return by_sequence


def split_by_row(
    examples: Sequence[Example], gaps: Sequence[int], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Return the training and validation examples of a run that mlkit 0.1 began.

    That release counted some rows that are now left out. For each, `gaps` has the number of examples before it.
    """
    with_gaps: list[Example | None] = list(examples)
    for gap in reversed(gaps):
        with_gaps.insert(gap, None)
    train, validation = split_at_random(with_gaps, fraction, seed)
    return [each for each in train if each is not None], [each for each in validation if each is not None]
