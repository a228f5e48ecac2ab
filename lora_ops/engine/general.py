"""Runs the general path: the model's own layers under autograd, followed by mlkit's head.

The layers get one sequence at a time, so padding is never computed here either.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lora_ops.engine.head import Head
from lora_ops.engine.images import FeatureStore, model_inputs
from lora_ops.engine.modules import Unsupported, evaluating, without_autocast
from lora_ops.engine.offload import offloading_saved_tensors
from lora_ops.engine.packing import PackedBatch
from lora_ops.engine.rope import forget_earlier_lengths, rope_depends_on_length
from lora_ops.engine.sdpa import efficient_sdpa
from lora_ops.memory.footprint import CheckpointPolicy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def general_hidden_states(model: "PreTrainedModel", batch: PackedBatch, policy: CheckpointPolicy) -> Tensor:
    """Return the final hidden states of the scored tokens, (scored, hidden)."""
    checkpoint_all_but(model, policy.kept_layers)
    needs_whole_length = rope_depends_on_length(model)
    offloading = offloading_saved_tensors(model.device) if policy.offload else nullcontext()
    with offloading, efficient_sdpa():
        by_sequence = [_sequence_states(model, batch, span, needs_whole_length) for span in batch.rows.spans]
    with without_autocast(model.device):  # Under autocast, cat refuses the other 16-bit dtype.
        states = torch.cat(by_sequence)
    return states[batch.scored.to(states.device)]


def _sequence_states(model: "PreTrainedModel", batch: PackedBatch, span: slice, needs_whole_length: bool) -> Tensor:
    """Return the final hidden states of the sequence that lies at `span` in the batch, (tokens, hidden)."""
    token_ids = batch.token_ids[span]
    positions = batch.positions[span]
    if not needs_whole_length:
        return _backbone_states(model, token_ids, positions, batch.image_features)
    # Packing dropped the sequence's unsupervised end. Any tokens can stand in for it, since attention is causal.
    last_position = int(batch.last_positions[span.start])
    whole_positions = torch.arange(int(positions[0]), last_position + 1)
    dropped_count = len(whole_positions) - len(token_ids)
    whole_ids = torch.cat([token_ids, token_ids[-1].expand(dropped_count)])
    forget_earlier_lengths(model)
    return _backbone_states(model, whole_ids, whole_positions, batch.image_features)[: len(token_ids)]


def require_separable_head(model: "PreTrainedModel", head: Head) -> None:
    """Raise `Unsupported` unless a trial shows that the model's logits are its backbone's states through `head`."""
    if head.module is None or model.base_model is model:
        raise Unsupported("the model is not a decoder followed by a head")

    def spread_logits(module: nn.Module, inputs: object, logits: Tensor) -> Tensor:
        # Large values bring out a softcap that the trial's small logits would hide.
        return logits + torch.linspace(-60, 60, logits.shape[-1], device=logits.device, dtype=logits.dtype)

    token_ids = torch.arange(3)
    positions = torch.arange(3)
    with evaluating(model), torch.no_grad(), head.module.register_forward_hook(spread_logits):
        theirs = type(model).forward(model, input_ids=token_ids[None].to(model.device), use_cache=False).logits[0]
        ours = head.logits(_backbone_states(model, token_ids, positions))
    tolerance = max(4 * torch.finfo(model.dtype).eps, 1e-4)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs.to(ours), rtol=tolerance, atol=tolerance):
        raise Unsupported("the model changes its logits by more than logits_scaling, logit_scale or a softcap")


def _backbone_states(
    model: "PreTrainedModel", token_ids: Tensor, positions: Tensor, image_features: FeatureStore | None = None
) -> Tensor:
    """Run the model without its head on one sequence, (tokens,), and return its states, (tokens, hidden)."""
    inputs = model_inputs(token_ids, model, image_features)
    # Some models number their positions in their own way, so positions that start at zero are left to them.
    if positions[0] != 0:
        inputs["position_ids"] = positions[None].to(model.device)
    last_hidden_state: Tensor = model.base_model(**inputs, use_cache=False)[0]
    return last_hidden_state[0]


def checkpointable_layers(model: "PreTrainedModel") -> list[GradientCheckpointingLayer]:
    """Return the decoder's layers, or none if transformers cannot checkpoint this model."""
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers if model.supports_gradient_checkpointing else []


def checkpoint_all_but(model: "PreTrainedModel", kept_layers: int) -> None:
    """Switch on transformers' gradient checkpointing for all the layers but the last `kept_layers`."""
    layers = checkpointable_layers(model)
    recomputed_count = len(layers) - kept_layers
    is_enabled = any(layer.gradient_checkpointing for layer in layers)
    if recomputed_count > 0 and not is_enabled:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False, "context_fn": _checkpoint_contexts})
    for index, layer in enumerate(layers):
        layer.gradient_checkpointing = index < recomputed_count


def _checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts of a checkpointed layer's forward pass and of its recomputation.

    The recomputation runs in the backward pass, after the `efficient_sdpa` around the forward pass has ended.
    """
    return nullcontext(), efficient_sdpa()
