"""Quantizes and dequantizes weights in bitsandbytes' NF4 format."""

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
