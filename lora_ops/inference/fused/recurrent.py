"""Computes the recurrent blocks for generation: LFM2's short convolution, and Qwen3.5's Gated DeltaNet.

Such a block keeps no keys and values. It carries a state of a fixed size from each token of a sequence to the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.engine.blocks.convolution import CausalConvolution, ShortConvBlock
from lora_ops.engine.blocks.delta_net import DeltaNetBlock
from lora_ops.engine.blocks.interface import Batch, LazyInput, chunks
from lora_ops.engine.private_apis import copy_each
from lora_ops.inference.fused.blocks import ForwardOnly
from lora_ops.inference.fused.projections import Projector
from lora_ops.inference.fused.step import as_step
from lora_ops.inference.runner import Chunk
from lora_ops.kernels.matmul import upcast
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs, run_chunk
from lora_ops.memory.tiling import DELTA_RULE_CHUNK


@dataclass(frozen=True, kw_only=True)
class RecurrentBlock(ForwardOnly, ABC):
    """Projects the input, mixes each sequence's tokens with its state, and projects the result."""

    layer_index: int
    inputs: Projector
    output: Projector

    def forward(self, x: LazyInput, batch: Batch) -> tuple[Tensor, None]:
        step = as_step(batch)
        projected = self.inputs(x(), step.adapters)
        parts = []
        if decoding := step.layout.decoding:
            parts.append(self._mix_sequences(upcast(projected[: len(decoding), None]), decoding))
        for chunk, tokens in step.layout.prompts:
            parts.append(self._mix_sequences(upcast(projected[None, tokens]), [chunk]))
        return self.output(torch.cat(parts).to(projected.dtype), step.adapters), None

    def _mix_sequences(self, projected: Tensor, sequences: Sequence[Chunk]) -> Tensor:
        """Mix (sequences, tokens, width), update the sequences' states, and return (sequences·tokens, width)."""
        for chunk in sequences:
            if self.layer_index not in chunk.state:
                chunk.state[self.layer_index] = [projected.new_zeros(shape) for shape in self.state_shapes()]
        tensors_by_kind = list(zip(*(chunk.state[self.layer_index] for chunk in sequences), strict=True))
        y, new_state = self.mix(projected, [torch.stack(tensors) for tensors in tensors_by_kind])
        for tensors, updated in zip(tensors_by_kind, new_state, strict=True):
            copy_each(list(tensors), list(updated))
        return y.flatten(0, 1)

    @abstractmethod
    def state_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each tensor in one sequence's state."""

    @abstractmethod
    def mix(self, projected: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output, (sequences, tokens, width), and the new state. `state` has a row for each sequence."""


@dataclass(frozen=True, kw_only=True)
class ShortConv(RecurrentBlock):
    block: ShortConvBlock

    def state_shapes(self) -> list[tuple[int, ...]]:
        return [_state_shape(self.block.convolution)]

    def mix(self, projected: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        input_gate, output_gate, x = projected.chunk(3, dim=2)
        convolved, latest_inputs = _convolve(self.block.convolution, input_gate * x, state[0])
        return output_gate * convolved, [latest_inputs]


@dataclass(frozen=True, kw_only=True)
class DeltaNet(RecurrentBlock):
    block: DeltaNetBlock

    def state_shapes(self) -> list[tuple[int, ...]]:
        spec = self.block.spec
        return [_state_shape(self.block.convolution), (spec.heads, spec.key_dim, spec.value_dim)]

    def mix(self, projected: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        block = self.block
        earlier_inputs, matrices = state
        qkv, gate, beta_logits, decay_logits = projected.split(self.inputs.widths, dim=2)
        convolved, latest_inputs = _convolve(block.convolution, qkv, earlier_inputs)
        inputs = block.rule_inputs(F.silu(convolved), beta_logits, decay_logits)

        outputs = []
        for chunk in chunks(projected.shape[1], DELTA_RULE_CHUNK):
            out, matrices = run_chunk(DeltaRuleInputs(*(tensor[:, chunk] for tensor in inputs)), matrices)
            outputs.append(out)
        normalized = F.rms_norm(torch.cat(outputs, dim=1), (block.spec.value_dim,), eps=block.norm.eps)
        return (normalized * block.norm.weight).flatten(2) * F.silu(gate), [latest_inputs, matrices]


def _state_shape(convolution: CausalConvolution) -> tuple[int, int]:
    """Return the shape of the earlier inputs that a convolution needs for the next token."""
    channels, taps = convolution.filters.shape
    return taps - 1, channels


def _convolve(convolution: CausalConvolution, x: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve x, (sequences, tokens, channels), after the `earlier` inputs. Also return the latest inputs."""
    first_tap, *later_taps = convolution.filters.T
    inputs = torch.cat([earlier, x], dim=1)
    tokens = x.shape[1]
    y = inputs[:, :tokens] * first_tap
    for offset, tap in enumerate(later_taps, start=1):
        y.addcmul_(inputs[:, offset : offset + tokens], tap)
    if convolution.bias is not None:
        y += convolution.bias
    return y, inputs[:, tokens:]
