"""Lays a padded batch end to end, without the tokens that no loss depends on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.backprop.description import Unsupported
from lora_ops.kernels.attention import Rows
from mlkit_core.errors import BadInput

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class PackedBatch:
    token_ids: Tensor
    positions: Tensor
    rows: Rows
    scored: Tensor
    """The packed tokens whose next token is supervised."""
    targets: Tensor
    """Those next tokens."""
    scored_mask: Tensor
    """`scored`, as a mask over the padded batch."""
    last_position: int
    """The padded batch's highest position, by which dynamic RoPE scalings choose their frequencies."""


def next_token_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def pack(
    input_ids: Tensor, targets: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, vocabulary: int
) -> PackedBatch:
    """Pack a batch whose `targets` hold, at each place, the label of the next token.

    A break in `position_ids` starts a new row, and no label crosses it. Padding and everything after a row's last
    supervised token is dropped. The work is done on the CPU, which needs the row lengths anyway.
    """
    if input_ids.ndim != 2 or (attention_mask is not None and attention_mask.shape != input_ids.shape):
        raise Unsupported("input_ids and attention_mask are not both (batch, length)")
    if targets.shape != input_ids.shape:
        message = f"labels has the shape {tuple(targets.shape)} and input_ids {tuple(input_ids.shape)}."
        raise BadInput("bad_labels", message, f"Give a label for each token, and {IGNORED} where there is no loss.")
    device, shape = input_ids.device, input_ids.shape
    real = torch.ones(shape, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    positions = (torch.arange(shape[1]) if position_ids is None else position_ids.cpu()).expand(shape)
    targets = targets.cpu()

    after_padding = real & ~F.pad(real[:, :-1], (1, 0))
    if (after_padding.sum(dim=1) > 1).any():
        raise Unsupported("the attention mask has padding between tokens")
    starts = after_padding | (real & F.pad(positions.diff() != 1, (1, 0)))
    scored = real & (targets != IGNORED) & ~F.pad(starts[:, 1:], (0, 1))
    if ((targets[scored] < 0) | (targets[scored] >= vocabulary)).any():
        message = f"A label lies outside the vocabulary of {vocabulary:,} tokens."
        raise BadInput("bad_labels", message, f"Use the model's own tokenizer, and {IGNORED} where there is no loss.")

    row_of = starts.flatten().cumsum(0)
    place = torch.arange(shape.numel())
    last_scored = torch.full((int(starts.sum()) + 1,), -1)
    last_scored.scatter_reduce_(0, row_of[scored.flatten()], place[scored.flatten()], "amax")
    needed = place[real.flatten() & (place <= last_scored[row_of])]
    return PackedBatch(
        token_ids=input_ids.flatten()[needed.to(device)],
        positions=positions.flatten()[needed].to(device),
        rows=Rows(tuple(row_of[needed].unique_consecutive(return_counts=True)[1].tolist()), device),
        scored=scored.flatten()[needed].nonzero().squeeze(1).to(device),
        targets=targets[scored].to(device),
        scored_mask=scored.to(device),
        last_position=int(positions.max()),
    )
