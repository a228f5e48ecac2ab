"""Runs a whole decoder layer as one autograd node, which owns the residuals, the chunking and offloading.

A node for each layer, rather than one for the model, lets gradient hooks fire and memory be freed layer by layer.
Every checkpointing policy does the same arithmetic in the same chunks, so their gradients are identical.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lora_ops.architectures import spec as specs
from lora_ops.engine.blocks.composite import NormedBlock, NormedSaved
from lora_ops.engine.blocks.interface import PER_LAYER_INPUT, Batch, Compute, chunks
from lora_ops.engine.blocks.projection import Lora
from lora_ops.engine.modules import without_autocast
from lora_ops.engine.nested import put_tensors, take_tensors
from lora_ops.engine.offload import OffloadBuffer
from lora_ops.engine.weights.interface import WeightStore


class _SublayerSaved(NamedTuple):
    """Holds what one sublayer's backward pass starts from."""

    x: Tensor | None
    """This is the sublayer's input. The first sublayer has None, since its input is saved as the layer's."""
    by_chunk: list[NormedSaved]
    """This is what the block saved for each chunk of tokens. If it is empty, the block recomputes that."""


@dataclass(frozen=True)
class Sublayer:
    """Computes x + residual_scale · block(x).

    A block that does not mix tokens, such as the MLP, gets them in chunks, so that its wide tensors stay small.
    """

    spec: specs.SublayerSpec
    block: NormedBlock

    def forward(self, x: Tensor, batch: Batch, in_place: bool) -> tuple[Tensor, list[NormedSaved]]:
        """Return the output for x, (tokens, hidden), and what each chunk saved. `in_place` writes the output over x."""
        y = x if in_place else None
        parts = self._split_into_chunks(x, batch)
        if not parts:
            update, whole_saved = self.block.forward(x, batch)
            saved = [whole_saved] if batch.saving else []
            del whole_saved
            residual = batch.select_outputs(x) if self.spec.mixes_tokens else x
            if y is None:  # The update may have a wider dtype than the residual stream.
                y = torch.empty_like(residual)
            return torch.add(residual, update, alpha=self.spec.residual_scale, out=y), saved

        saved = []
        for part in parts:
            update, part_saved = self.block.forward(x[part.chunk], part)
            if batch.saving:
                saved.append(part_saved)
            del part_saved
            if y is None:  # It is allocated only now, when the block's workspace is free again.
                y = torch.empty_like(x)
            torch.add(x[part.chunk], update, alpha=self.spec.residual_scale, out=y[part.chunk])
            del update
        assert y is not None
        return y, saved

    def backward(
        self, dy: Tensor, x: Tensor, saved: list[NormedSaved], batch: Batch, needs_dx: bool, in_place: bool
    ) -> Tensor | None:
        """Add to the adapters' gradients, and return dx if it is needed. `in_place` allows writing dx over x."""
        parts = self._split_into_chunks(x, batch)
        if not parts:
            return self._backward_once(dy, x, saved[0] if saved else None, batch, needs_dx)

        dx = x if in_place else None
        for index, part in enumerate(parts):
            part_saved = saved[index] if saved else None
            dx_part = self._backward_once(dy[part.chunk], x[part.chunk], part_saved, part, needs_dx)
            if dx_part is not None:
                if dx is None:
                    dx = torch.empty_like(x)
                dx[part.chunk] = dx_part
            del dx_part
        return dx

    def _backward_once(
        self, dy: Tensor, x: Tensor, saved: NormedSaved | None, batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        """Return the gradient of all the tokens, or of one chunk, through both the block and the residual."""
        scale = self.spec.residual_scale
        dresidual = batch.select_outputs_backward(dy) if self.spec.mixes_tokens else dy
        dupdate = dy if scale == 1 else dy * scale
        return self.block.backward(dupdate, x, saved, batch, needs_dx, skip=dresidual)

    def _split_into_chunks(self, x: Tensor, batch: Batch) -> list[Batch]:
        """Return the batch once for each chunk of tokens, with `chunk` set to it, or nothing if they fit in one."""
        tokens = x.shape[0]
        chunk_tokens = batch.compute.tiling.chunk_tokens(self.spec)
        if tokens <= chunk_tokens:
            return []
        return [replace(batch, chunk=chunk) for chunk in chunks(tokens, chunk_tokens)]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Runs one decoder layer. Calling it makes the autograd node, which in turn calls `forward` and `backward`."""

    sublayers: Sequence[Sublayer]
    output_scale: Tensor | None
    adapters: Sequence[Lora]
    reads: tuple[str, ...]
    """The layer takes the tensors of these names from `Batch.shared`."""
    writes: tuple[str, ...]
    """The layer puts tensors of these names into `Batch.shared`, for later layers."""
    index: int
    weights: WeightStore

    def __call__(self, x: Tensor, batch: Batch, keep: bool, offload: OffloadBuffer | None) -> Tensor:
        """Map x, (tokens, hidden), to the layer's output. Unless `keep`, only x is saved for the backward pass."""
        inputs = [x]
        inputs += [batch.shared[name] for name in self.reads]
        for adapter in self.adapters:
            inputs += adapter.parameters
        needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if not needs_backward:
            offload = None
        # The shared tensors reach the node as its inputs instead, so that autograd tracks them.
        node_batch = replace(batch, shared={}, saving=keep and needs_backward)
        y: Tensor
        y, *written = _LayerNode.apply(self, node_batch, offload, *inputs)  # type: ignore[no-untyped-call]
        batch.shared.update(zip(self.writes, written, strict=True))
        return y

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, list[_SublayerSaved]]:
        """Return the layer's output, and if `batch.saving`, what each sublayer saved."""
        saved = []
        for index, sublayer in enumerate(self.sublayers):
            is_first = index == 0
            input_is_saved = is_first or batch.saving
            y, by_chunk = sublayer.forward(x, batch, in_place=not input_is_saved)
            if batch.saving:
                saved.append(_SublayerSaved(None if is_first else x, by_chunk))
            x = y
        if self.output_scale is not None:
            x.mul_(self.output_scale)
        return x, saved

    def backward(
        self, dy: Tensor, x: Tensor, saved: list[_SublayerSaved], batch: Batch, needs_dx: bool
    ) -> Tensor | None:
        """Add to the adapters' gradients, and return dx if it is needed. If `saved` is empty, recompute it first."""
        recomputes = not saved
        if recomputes:
            saved = self._recompute(x, batch)
        if PER_LAYER_INPUT in self.reads:
            batch.shared_gradients[PER_LAYER_INPUT] = torch.empty_like(batch.shared[PER_LAYER_INPUT])
        if self.output_scale is not None:
            dy = dy * self.output_scale.to(dy.dtype)
        for sublayer in reversed(self.sublayers[1:]):
            sublayer_input, by_chunk = saved.pop()
            assert sublayer_input is not None
            # A recomputed input belongs to this pass alone, so its gradient may be written over it.
            dinput = sublayer.backward(dy, sublayer_input, by_chunk, batch, needs_dx=True, in_place=recomputes)
            assert dinput is not None
            dy = dinput
            del sublayer_input, by_chunk
        return self.sublayers[0].backward(dy, x, saved.pop().by_chunk, batch, needs_dx, in_place=False)

    def _recompute(self, x: Tensor, batch: Batch) -> list[_SublayerSaved]:
        """Recompute each sublayer's input, and what a sublayer that mixes tokens saves.

        A sublayer that takes chunks recomputes the rest a chunk at a time, in its own backward pass.
        """
        saved = []
        for sublayer in self.sublayers[:-1]:
            y, by_chunk = sublayer.forward(x, replace(batch, saving=sublayer.spec.mixes_tokens), in_place=False)
            saved.append(_SublayerSaved(x, by_chunk))
            x = y
        saved.append(_SublayerSaved(x, []))
        return saved

    @contextmanager
    def one_pass(self, device: torch.device, compute: Compute, backward: bool) -> Iterator[None]:
        """Make the layer's weights and adapters ready within the block, and start fetching the next layer's weights."""
        next_layer = self.index - 1 if backward else self.index + 1
        prefetch = next_layer if next_layer >= 0 else None
        try:
            with without_autocast(device), self.weights.layer(self.index, prefetch):
                Lora.begin_pass(self.adapters, compute, backward)
                yield
        finally:
            for adapter in self.adapters:
                adapter.end_pass()


class _LayerNode(torch.autograd.Function):
    """Connects a layer's two hand-derived passes to autograd."""

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, batch: Batch, offload: OffloadBuffer | None, x: Tensor, *other_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the layer's output, and then the shared tensors that it writes.

        `other_inputs` are the shared tensors that the layer reads, and then its adapters' parameters.
        """
        ctx.layer = layer
        ctx.batch = batch
        ctx.offload = offload
        ctx.other_input_count = len(other_inputs)
        ctx.offload_key = offload.put(x) if offload else None
        batch = replace(batch, shared=dict(zip(layer.reads, other_inputs, strict=False)))
        with layer.one_pass(x.device, batch.compute, backward=False):
            y, saved = layer.forward(x, batch)
        activations, ctx.saved_without_tensors = take_tensors(saved)
        # The parameters are saved so that autograd notices an update between the two passes.
        ctx.save_for_backward(None if offload else x, *other_inputs, *activations)
        written = [batch.shared[name] for name in layer.writes]
        return y, *written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, *dwritten: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        x, *tensors = ctx.saved_tensors
        other_inputs = tensors[: ctx.other_input_count]
        activations = tensors[ctx.other_input_count :]
        batch = replace(
            ctx.batch,
            shared=dict(zip(layer.reads, other_inputs, strict=False)),
            shared_gradients=dict(zip(layer.writes, dwritten, strict=True)),
        )
        if x is None:
            x = ctx.offload.take(ctx.offload_key)
        saved = put_tensors(activations, ctx.saved_without_tensors)
        needs_dx = ctx.needs_input_grad[3]  # x follows the layer, the batch and the offload buffer.
        with layer.one_pass(x.device, batch.compute, backward=True):
            dx = layer.backward(dy, x, saved, batch, needs_dx=needs_dx)
            dparameters = [gradient for adapter in layer.adapters for gradient in adapter.gradients()]
        dread = [batch.shared_gradients[name] for name in layer.reads]
        return None, None, None, dx, *dread, *dparameters
