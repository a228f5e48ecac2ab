"""A whole decoder layer as one autograd node.

A node for each layer, rather than one for the model, lets gradient hooks fire and memory be freed layer by layer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lora_ops.backprop.attention_block import AttentionBlock, AttentionSaved
from lora_ops.backprop.description import Compute, Layer, Positions, chunks
from lora_ops.backprop.mlp_block import MlpBlock, MlpSaved
from lora_ops.backprop.offload import Shelf
from lora_ops.backprop.projection import ProjectionPass


class _Kept(NamedTuple):
    middle: Tensor
    attention: AttentionSaved
    mlp: list[MlpSaved]

    def flatten(self) -> list[Tensor | None]:
        return [self.middle, *self.attention, *(tensor for chunk in self.mlp for tensor in chunk)]

    @classmethod
    def unflatten(cls, tensors: list[Any]) -> "_Kept":
        first, size = 1 + len(AttentionSaved._fields), len(MlpSaved._fields)
        mlp = [MlpSaved(*tensors[start : start + size]) for start in range(first, len(tensors), size)]
        return cls(tensors[0], AttentionSaved(*tensors[1:first]), mlp)


@dataclass(frozen=True)
class LayerCall:
    """A layer applied to one batch. All policies do the same arithmetic, so their gradients are identical."""

    layer: Layer
    compute: Compute
    positions: Positions
    shelf: Shelf | None
    """Where the input waits for the backward pass, if not on the device."""
    wanted: Tensor | None = None
    """The tokens whose output is used, if not all. The others serve attention and go no further."""

    def __call__(self, x: Tensor, keep: bool) -> Tensor:
        """Map x (tokens, hidden) to the layer's output. Unless `keep`, only x is saved for the backward pass."""
        parameters = [matrix for adapter in self.layer.adapters for matrix in (adapter.a, adapter.b)]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters))
        y: Tensor = _LayerNode.apply(self, keep and trains, x, *parameters)  # type: ignore[no-untyped-call]
        return y

    def forward(self, x: Tensor, keep: bool) -> tuple[Tensor, _Kept | None]:
        attention, mlp = self._blocks()
        middle, saved = attention.forward(x)
        kept = _Kept(middle, saved, []) if keep else None
        del saved
        y = torch.empty_like(middle) if keep else middle
        for chunk in self._chunks(middle):
            y[chunk], saved_chunk = mlp.forward(middle[chunk], chunk.start)
            if kept:
                kept.mlp.append(saved_chunk)
            del saved_chunk
        return y, kept

    def backward(self, dy: Tensor, x: Tensor, kept: _Kept | None, wants_dx: bool) -> list[Tensor | None]:
        """Return dx, then dA and dB of each adapter."""
        attention, mlp = self._blocks()
        middle, saved = (kept.middle, kept.attention) if kept else attention.forward(x)
        dmiddle = torch.empty_like(middle) if kept else middle
        for index, chunk in enumerate(self._chunks(middle)):
            dmiddle[chunk] = mlp.backward(dy[chunk], middle[chunk], kept.mlp[index] if kept else None, chunk.start)
        dx = attention.backward(dmiddle, x, saved, wants_dx)
        adapters = [projection.low_rank for projection in mlp.projections.values() if projection.low_rank]
        return [dx, *(gradient for adapter in adapters for gradient in adapter.gradients)]

    def _blocks(self) -> tuple[AttentionBlock, MlpBlock]:
        layer, compute = self.layer, self.compute
        projections = {name: ProjectionPass(projection, compute) for name, projection in layer.projections.items()}
        wanted = slice(None) if self.wanted is None else self.wanted
        return AttentionBlock(layer, projections, compute, self.positions, wanted), MlpBlock(
            layer, projections, compute
        )

    def _chunks(self, x: Tensor) -> list[slice]:
        return chunks(len(x), self.compute.tiling.mlp_tokens)


class _LayerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LayerCall, keep: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.place = call.shelf.put(x) if call.shelf and any(ctx.needs_input_grad) else None
        with torch.autocast(x.device.type, enabled=False), call.layer.gathered():
            y, kept = call.forward(x, keep)
        ctx.call, ctx.parameter_count = call, len(parameters)
        # The parameters are saved so that autograd notices an update between the two passes.
        ctx.save_for_backward(*parameters, x if ctx.place is None else None, *(kept.flatten() if kept else ()))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors[ctx.parameter_count :]
        if x is None:
            x = ctx.call.shelf.take(ctx.place)
        with torch.autocast(x.device.type, enabled=False), ctx.call.layer.gathered():
            gradients = ctx.call.backward(dy, x, _Kept.unflatten(kept) if kept else None, ctx.needs_input_grad[2])
        return None, None, *gradients
