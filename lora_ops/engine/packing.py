"""Lays the sequences of a padded batch end to end, without the tokens that no loss depends on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.engine.images import FeatureStore
from lora_ops.engine.modules import Unsupported
from lora_ops.kernels.rows import Rows
from mlkit_core.errors import BadInput

IGNORED = -100
"""This label marks a token that has no loss, as it does in transformers."""


@dataclass(frozen=True, kw_only=True)
class PackedBatch:
    """Holds sequences that lie end to end. Its tensors are on the host, and are (tokens,) unless they say otherwise."""

    token_ids: Tensor
    positions: Tensor
    last_positions: Tensor
    """This is the highest position in each token's whole sequence, by which some RoPE scalings choose frequencies."""
    rows: Rows
    """This says where each sequence lies among the packed tokens."""
    scored: Tensor
    """These are the indices of the packed tokens whose next token is supervised, (scored,)."""
    targets: Tensor
    """These are the ids of those next tokens, (scored,)."""
    scored_mask: Tensor
    """This marks the scored tokens in the padded batch, (batch, length)."""
    origin: tuple[Tensor, Tensor] | None = None
    """This is the padded batch's ids, (batch, length), and each packed token's index among them when flattened."""
    embeds_padded: bool = False
    """If true, the padded batch is embedded and then packed, since NEFTune's noise depends on the padded length."""
    image_features: FeatureStore | None = None
    """This is set if some of the tokens are an image's."""
    rope_axes: Tensor | None = None
    """Under M-RoPE, a batch with images has each token's position on three axes here, (3, tokens)."""


def next_token_labels(labels: Tensor) -> Tensor:
    """Shift labels, (batch, length), so that each position holds the label of the token after it."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def pack(
    input_ids: Tensor,
    targets: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    vocabulary: int,
    device: torch.device,
) -> PackedBatch:
    """Pack a batch, (batch, length), whose `targets` hold at each position the label of the next token.

    A break in `position_ids` starts a new sequence, and no label crosses it. Padding is dropped, and so is everything
    after a sequence's last supervised token. `vocabulary` is the number of token ids that a label may have.
    """
    _check_shapes(input_ids, targets, attention_mask)
    shape = input_ids.shape
    is_real = torch.ones(shape, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    positions = torch.arange(shape[1]) if position_ids is None else position_ids.cpu()
    positions = positions.expand(shape)
    targets = targets.cpu()

    starts_sequence = _find_sequence_starts(is_real, positions)
    next_starts_sequence = F.pad(starts_sequence[:, 1:], (0, 1))
    scored_mask = is_real & (targets != IGNORED) & ~next_starts_sequence
    scored_targets = targets[scored_mask]
    _check_targets(scored_targets, vocabulary)

    # From here on, each tensor has one value for each token of the flattened batch.
    is_real = is_real.flatten()
    is_scored = scored_mask.flatten()
    positions = positions.flatten().long()
    sequence_numbers = starts_sequence.flatten().cumsum(0)
    sequence_count = int(starts_sequence.sum())

    def sequence_maximum(values: Tensor, among: Tensor) -> Tensor:
        """Return for each token the largest value among the marked tokens of its sequence, or -1 if there is none."""
        maxima = torch.full((sequence_count + 1,), -1)  # The sequences are numbered from 1.
        maxima.scatter_reduce_(0, sequence_numbers[among], values[among], "amax")
        return maxima[sequence_numbers]

    indices = torch.arange(shape.numel())
    last_scored_index = sequence_maximum(indices, among=is_scored)
    kept = indices[is_real & (indices <= last_scored_index)]
    _, lengths = sequence_numbers[kept].unique_consecutive(return_counts=True)
    return PackedBatch(
        token_ids=input_ids.cpu().flatten()[kept],
        positions=positions[kept],
        last_positions=sequence_maximum(positions, among=is_real)[kept],
        rows=Rows(tuple(lengths.tolist()), device),
        scored=is_scored[kept].nonzero().squeeze(1),
        targets=scored_targets,
        scored_mask=scored_mask,
        origin=(input_ids, kept),
    )


def _find_sequence_starts(is_real: Tensor, positions: Tensor) -> Tensor:
    """Return a mask, (batch, length), of the tokens that begin a sequence. `is_real` is false for padding."""
    previous_is_real = F.pad(is_real[:, :-1], (1, 0))
    is_first_real = is_real & ~previous_is_real
    if (is_first_real.sum(dim=1) > 1).any():
        raise Unsupported("the attention mask has padding between tokens")
    position_jumps = F.pad(positions.diff() != 1, (1, 0))
    return is_first_real | (is_real & position_jumps)


def _check_shapes(input_ids: Tensor, targets: Tensor, attention_mask: Tensor | None) -> None:
    mask_has_other_shape = attention_mask is not None and attention_mask.shape != input_ids.shape
    if input_ids.ndim != 2 or mask_has_other_shape:
        raise Unsupported("input_ids and attention_mask are not both (batch, length)")
    if targets.shape != input_ids.shape:
        message = f"labels has the shape {tuple(targets.shape)}, but input_ids has {tuple(input_ids.shape)}."
        raise BadInput("bad_labels", message, f"Give a label for each token, and {IGNORED} where there is no loss.")


def _check_targets(targets: Tensor, vocabulary: int) -> None:
    if ((targets < 0) | (targets >= vocabulary)).any():
        message = f"A label lies outside the vocabulary of {vocabulary:,} tokens."
        raise BadInput("bad_labels", message, f"Use the model's own tokenizer, and {IGNORED} where there is no loss.")
