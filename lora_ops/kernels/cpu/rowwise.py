"""Calls `rowwise.c`."""

import math

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.cpu.library import DTYPES, floats, library, matrix, pointer
from lora_ops.kernels.reference.cross_entropy import SoftmaxState


def rms_norm_forward(x: Tensor, weight: Tensor, offset: float, eps: float, dtype: torch.dtype) -> Tensor:
    y = _result_like(x, dtype)
    library().rms_norm_forward(*_grid(x), *map(matrix, (x, weight[None], y)), *floats(offset, eps))
    return y.to(dtype)


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float, skip: Tensor | None) -> Tensor:
    dx = _result_like(x, x.dtype)
    library().rms_norm_backward(*_grid(x), *map(matrix, (dy, x, weight[None], skip, dx)), *floats(offset, eps))
    return dx.to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    y = x.new_empty(x.shape)
    library().rope(*_grid(x), x.shape[2], cos.shape[1], *map(matrix, (x, cos, sin, y)), *floats(-1 if backward else 1))
    return y


def glu_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    h = gate.new_empty(gate.shape)
    _glu(activation, gate, up, None, h, None)
    return h


def glu_backward(dh: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    dgate, dup = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    _glu(activation, gate, up, dh, dgate, dup)
    return dgate, dup


def softmax_tile(logits: Tensor, targets: Tensor, scale: float, cap: float | None, state: SoftmaxState) -> Tensor:
    rescale, targets = torch.empty_like(state.max_logit), targets.long().contiguous()
    vectors = map(pointer, (targets, *state, rescale))
    library().softmax_tile(*_grid(logits), matrix(logits), *vectors, *floats(scale, cap or 0))
    return rescale


def _glu(activation: Activation, gate: Tensor, *others: Tensor | None) -> None:
    limit = math.inf if activation.limit is None else activation.limit
    library().glu(
        *_grid(gate), *map(matrix, (gate, *others)), *floats(*activation.polynomial, limit, activation.up_offset)
    )


def _result_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast the residual stream can have a dtype that C does not write."""
    return x.new_empty(x.shape, dtype=dtype if dtype in DTYPES else torch.float32)


def _grid(x: Tensor) -> tuple[int, int, int]:
    """Threads, rows and width."""
    return torch.get_num_threads(), len(x), math.prod(x.shape[1:])
