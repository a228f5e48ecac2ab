"""The general path: the model's own layers under autograd, a row at a time, so that padding is still never computed."""

from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from lora_ops.backprop.description import Unsupported
from lora_ops.backprop.head import Head
from lora_ops.backprop.offload import shelving_saved_tensors
from lora_ops.backprop.packing import PackedBatch
from lora_ops.memory.footprint import Saving


def general_hidden_states(model: Any, batch: PackedBatch, saving: Saving) -> Tensor:
    """The final hidden states of the scored tokens, (scored, hidden)."""
    checkpoint_all_but(model, saving.kept_layers)
    with shelving_saved_tensors(model.device) if saving.offload else nullcontext():
        rows = [
            _backbone_states(model, batch.token_ids[start:stop], batch.positions[start:stop])
            for start, stop in pairwise(batch.rows.bounds)
        ]
    states = torch.cat(rows)
    return states[batch.scored.to(states.device)]


def read_head(model: Any) -> Head:
    return Head(model.get_output_embeddings(), getattr(model.config.get_text_config(), "final_logit_softcapping", None))


def require_separable_head(model: Any) -> None:
    """Check by trial that the model's logits are its backbone's states through `read_head`, and nothing more."""
    config, head = model.config, read_head(model)
    if head.module is None or model.base_model is model or config.is_encoder_decoder:
        raise Unsupported("the model is not a decoder followed by a head")
    if getattr(config.get_text_config(), "output_router_logits", False):
        raise Unsupported("the model adds a router loss")

    def spread(module: Any, inputs: Any, logits: Tensor) -> Tensor:
        # Large values bring out a cap that the trial's small logits would hide.
        return logits + torch.linspace(-60, 60, logits.shape[-1], device=logits.device, dtype=logits.dtype)

    positions = torch.arange(3, device=model.device)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), head.module.register_forward_hook(spread):
            theirs = model(input_ids=positions[None], use_cache=False).logits[0]
            ours = head.logits(_backbone_states(model, positions, positions))
    finally:
        for module, training in modes:
            module.training = training
    tolerance = max(4 * torch.finfo(model.dtype).eps, 1e-4)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs.to(ours), rtol=tolerance, atol=tolerance):
        raise Unsupported("the model transforms its logits in a way of its own")


def _backbone_states(model: Any, token_ids: Tensor, positions: Tensor) -> Tensor:
    # Some models number their positions in their own way, so the usual ones are left to them.
    placed = {"position_ids": positions[None]} if positions[0] else {}
    states: Tensor = model.base_model(input_ids=token_ids[None], use_cache=False, **placed)[0][0]
    return states


def checkpointable_layers(model: Any) -> list[Any]:
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers if model.supports_gradient_checkpointing else []


def checkpoint_all_but(model: Any, kept_layers: int) -> None:
    layers = checkpointable_layers(model)
    recomputed = len(layers) - kept_layers
    if recomputed > 0 and not any(layer.gradient_checkpointing for layer in layers):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for index, layer in enumerate(layers):
        layer.gradient_checkpointing = index < recomputed
