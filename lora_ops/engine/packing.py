"""Lays a padded batch end to end, without the tokens that no loss depends on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.engine.modules import Unsupported
from lora_ops.kernels.rows import Rows
from mlkit_core.errors import BadInput

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class PackedBatch:
    """Its tensors are on the host."""

    token_ids: Tensor
    positions: Tensor
    last_positions: Tensor
    """For each token, the highest position of its whole row, by which some RoPE scalings choose their frequencies."""
    rows: Rows
    scored: Tensor
    """The packed tokens whose next token is supervised."""
    targets: Tensor
    """Those next tokens."""
    scored_mask: Tensor
    """`scored`, as a mask over the padded batch."""
    origin: tuple[Tensor, Tensor] | None = None
    """The padded batch's ids, and where each packed token lies among them."""
    embeds_padded: bool = False


def next_token_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def pack(
    input_ids: Tensor,
    targets: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    vocabulary: int,
    device: torch.device,
) -> PackedBatch:
    """Pack a batch whose `targets` hold, at each position, the label of the next token.

    A break in `position_ids` starts a new row, and no label crosses it. Padding and everything after a row's last
    supervised token is dropped.
    """
    if input_ids.ndim != 2 or (attention_mask is not None and attention_mask.shape != input_ids.shape):
        raise Unsupported("input_ids and attention_mask are not both (batch, length)")
    if targets.shape != input_ids.shape:
        message = f"labels has the shape {tuple(targets.shape)} and input_ids {tuple(input_ids.shape)}."
        raise BadInput("bad_labels", message, f"Give a label for each token, and {IGNORED} where there is no loss.")
    shape = input_ids.shape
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
    index, is_real, is_scored = torch.arange(shape.numel()), real.flatten(), scored.flatten()

    def row_maximum(values: Tensor, among: Tensor) -> Tensor:
        maxima = torch.full((int(starts.sum()) + 1,), -1)
        return maxima.scatter_reduce_(0, row_of[among], values[among], "amax")[row_of]

    needed = index[is_real & (index <= row_maximum(index, is_scored))]
    positions = positions.flatten().long()
    return PackedBatch(
        token_ids=input_ids.cpu().flatten()[needed],
        positions=positions[needed],
        last_positions=row_maximum(positions, is_real)[needed],
        rows=Rows(tuple(row_of[needed].unique_consecutive(return_counts=True)[1].tolist()), device),
        scored=is_scored[needed].nonzero().squeeze(1),
        targets=targets[scored],
        scored_mask=scored,
        origin=(input_ids, needed),
    )
