"""Runs token sequences through the engine for mlkit's own loop, and returns their log-probabilities."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lora_ops.data.examples import TokenSequence
from lora_ops.engine.engine import Engine
from lora_ops.engine.images import model_inputs, rope_axes
from lora_ops.engine.packing import IGNORED, PackedBatch, next_token_labels, pack
from lora_ops.engine.rope import forget_earlier_lengths
from lora_ops.engine.sdpa import efficient_sdpa
from lora_ops.kernels.rows import upload


def token_log_probs(
    module: nn.Module, engine: Engine, wave: Sequence[Sequence[TokenSequence]], temperature: float = 1.0
) -> list[Tensor]:
    """Return a tensor of shape (supervised tokens,) for each sequence of each micro-batch in the wave.

    `module` is the PEFT model around the engine's model, or that model itself if it has no adapter.
    """
    if engine.report.path == "stock":
        assert temperature == 1, "The objectives that have a temperature are refused on this path."
        ((sequence,),) = wave
        return [_stock_log_probs(module, engine, sequence)]
    packed = [_packed(sequences, engine) for sequences in wave]
    log_probs = engine.score(packed, in_own_loop=True, temperature=temperature).log_probs
    counts = [sequence.supervised_tokens for sequences in wave for sequence in sequences]
    return list(log_probs.split(counts))


def _packed(sequences: Sequence[TokenSequence], engine: Engine) -> PackedBatch:
    input_ids, labels = _input_ids_and_labels(sequences)
    # A position of zero marks the start of each sequence.
    position_ids = torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None]
    targets = next_token_labels(labels)
    packed = pack(input_ids, targets, None, position_ids, engine.spec.vocab_size, engine.model.device)
    if not (packed.token_ids < 0).any():
        return packed
    store = engine.image_features
    assert store is not None, "A model that is given images needs their features."
    packed = replace(packed, image_features=store)
    if not engine.spec.has_rope_axes:
        return packed
    assert packed.origin, "A batch that mlkit has packed knows which tokens it has kept."
    _, kept_tokens = packed.origin
    axes = np.concatenate([rope_axes(sequence.token_ids, store) for sequence in sequences], axis=1)
    return replace(packed, rope_axes=torch.from_numpy(axes)[:, kept_tokens])


def _stock_log_probs(module: nn.Module, engine: Engine, sequence: TokenSequence) -> Tensor:
    """Run the model's own forward pass. That gives only a mean loss, so every token gets the mean log-probability."""
    input_ids, labels = _input_ids_and_labels([sequence])
    forget_earlier_lengths(module)
    with efficient_sdpa():
        inputs = model_inputs(input_ids[0], engine.model, engine.image_features)
        output = type(module).forward(module, **inputs, labels=upload(labels, engine.model.device), use_cache=False)
    mean: Tensor = -output.loss
    return mean.expand(sequence.supervised_tokens)


def _input_ids_and_labels(sequences: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
    """Lay the sequences end to end on the host, as two tensors of shape (1, tokens)."""
    token_ids = np.concatenate([sequence.token_ids for sequence in sequences]).astype(np.int64)
    supervised = np.concatenate([sequence.supervised for sequence in sequences])
    labels = np.where(supervised, token_ids, IGNORED)
    return torch.from_numpy(token_ids)[None], torch.from_numpy(labels)[None]
