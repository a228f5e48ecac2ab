"""Converts weights to and from bitsandbytes' NF4 format, and keeps the scales of a MoE's experts in one stack.

A byte holds two 4-bit codes, the first in its upper half. Each block of 64 values has a scale. That scale is
itself an 8-bit code, times a factor for each 256 blocks, plus an offset for the whole matrix.
"""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState


def quantize(matrix: Tensor) -> tuple[Tensor, "QuantState"]:
    """Return a matrix's NF4 bytes, of shape (values / 2, 1), and their scales, with double quantization."""
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4")
    return packed, state


def quantize_experts(weight: Tensor) -> tuple[Tensor, list["QuantState"]]:
    """Quantize a weight of shape (experts, rows, columns) to bytes of shape (experts, rows * columns / 2)."""
    packed_experts = []
    states = []
    for expert in weight:
        packed, state = quantize(expert)
        packed_experts.append(packed.flatten())
        states.append(state)
    return torch.stack(packed_experts), states


def dequantize(packed: Tensor, state: "QuantState") -> Tensor:
    """Return the dense matrix of a 4-bit weight, whichever dtype its packed bytes are stored as."""
    from bitsandbytes.functional import dequantize_4bit

    weight: Tensor = dequantize_4bit(packed.view(torch.uint8).view(-1, 1), state)
    return weight


def stack_states(states: Sequence["QuantState"]) -> "QuantState":
    """Return one state whose scales, factors and offsets each have a first axis for the experts."""
    return _with_scales(
        states[0],
        codes=torch.stack([state.absmax for state in states]),
        factors=torch.stack([state.state2.absmax for state in states]),
        offset=torch.stack([state.offset for state in states]),
    )


def expert_state(stacked: "QuantState", expert: int) -> "QuantState":
    """Return one expert's state, as views of what `stack_states` returned."""
    return _with_scales(stacked, stacked.absmax[expert], stacked.state2.absmax[expert], stacked.offset[expert])


def _with_scales(state: "QuantState", codes: Tensor, factors: Tensor, offset: Tensor) -> "QuantState":
    """Return a copy of a state, with other values for the three tensors that differ between experts."""
    result = copy(state)
    result.absmax = codes
    result.offset = offset
    result.state2 = copy(state.state2)
    result.state2.absmax = factors
    return result
