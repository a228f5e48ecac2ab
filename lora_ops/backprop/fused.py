"""The fused path: a packed batch through hand-derived layers."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lora_ops.backprop.description import Compute, Decoder, Norm, Positions
from lora_ops.backprop.layer import LayerCall
from lora_ops.backprop.offload import shelf_for
from lora_ops.backprop.packing import PackedBatch
from lora_ops.kernels.products import wide_type
from lora_ops.memory.footprint import Saving


def fused_hidden_states(
    model: Any, decoder: Decoder, batch: PackedBatch, compute: Compute, saving: Saving, stream_type: torch.dtype
) -> Tensor:
    """The final hidden states of the scored tokens, (scored, hidden)."""
    x = _embed(model.get_input_embeddings(), batch.token_ids).to(stream_type)
    positions = _positions(model.model.rotary_emb, batch, x.new_empty(0, dtype=wide_type(x.dtype)))
    shelf = shelf_for(x.device) if saving.offload and torch.is_grad_enabled() else None
    wanted, order = batch.scored.unique(return_inverse=True)
    # The last layers are the kept ones: their memory is free again by the time the others are recomputed.
    first_kept = len(decoder.layers) - saving.kept_layers
    for index, layer in enumerate(decoder.layers):
        narrows = index == len(decoder.layers) - 1 and len(wanted) < len(x)
        x = LayerCall(layer, compute, positions, shelf, wanted if narrows else None)(x, keep=index >= first_kept)
    x = x[order]
    hidden: Tensor = _NormNode.apply(x, decoder.final_norm, compute)  # type: ignore[no-untyped-call]
    return hidden


def _embed(embedding: torch.nn.Module, token_ids: Tensor) -> Tensor:
    x: Tensor = embedding(token_ids[None])[0]
    # Trainers make the embeddings require a gradient for their checkpointing; the first layer can skip it.
    return x if any(parameter.requires_grad for parameter in embedding.parameters()) else x.detach()


def _positions(rotary: torch.nn.Module, batch: PackedBatch, like: Tensor) -> Positions:
    """Ask the model's own rotary module for the angles, so that every RoPE scaling is its own."""
    asked = torch.cat([batch.positions, batch.positions.new_tensor([batch.last_position])])
    cos, sin = (table[0, :-1, : table.shape[2] // 2].contiguous() for table in rotary(like, asked[None]))
    return Positions(batch.rows, cos, sin)


class _NormNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, compute: Compute) -> Tensor:
        ctx.norm, ctx.compute = norm, compute
        ctx.save_for_backward(x)
        with torch.autocast(x.device.type, enabled=False):
            return compute.normalize(x, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        with torch.autocast(dy.device.type, enabled=False):
            return ctx.compute.normalize_backward(dy, *ctx.saved_tensors, ctx.norm), None, None
