"""Calls the C kernels of `rowwise.c`, which work on one row at a time.

Each public function has the signature and the meaning of its namesake in `reference/`.
"""

import math
from ctypes import c_float

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.cpu.library import DTYPES, library, matrix, pointer
from lora_ops.kernels.matmul import in_dtype, new_like
from lora_ops.kernels.reference.cross_entropy import SoftmaxState


def rms_norm_forward(x: Tensor, weight: Tensor, offset: float, eps: float, dtype: torch.dtype) -> Tensor:
    """Return RMSNorm of each row of x (tokens, width), in `dtype`."""
    y = _new_output(x, dtype)
    library().rms_norm_forward(
        *_threads_rows_width(x), matrix(x), matrix(weight[None]), matrix(y), c_float(offset), c_float(eps)
    )
    return in_dtype(y, dtype)


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, offset: float, eps: float, dresidual: Tensor | None
) -> Tensor:
    """Return the gradient of RMSNorm's input (tokens, width), plus `dresidual`."""
    dx = _new_output(x, x.dtype)
    library().rms_norm_backward(
        *_threads_rows_width(x),
        matrix(dy),
        matrix(x),
        matrix(weight[None]),
        matrix(dresidual),
        matrix(dx),
        c_float(offset),
        c_float(eps),
    )
    return in_dtype(dx, x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Return x (tokens, heads, head_dim) rotated by the angles of `cos` and `sin` (tokens, pairs)."""
    y = new_like(x)
    head_dim = x.shape[2]
    pairs = cos.shape[1]
    sign = -1 if backward else 1
    library().rope(
        *_threads_rows_width(x), head_dim, pairs, matrix(x), matrix(cos), matrix(sin), matrix(y), c_float(sign)
    )
    return y


def glu_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return h = act(gate)·up (tokens, width)."""
    h = new_like(gate)
    _run_glu(activation, gate, up, dh=None, h_or_dgate=h, dup=None)
    return h


def glu_backward(dh: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Return the gradients of gate and up (tokens, width)."""
    dgate = new_like(gate)
    dup = new_like(gate)
    _run_glu(activation, gate, up, dh=dh, h_or_dgate=dgate, dup=dup)
    return dgate, dup


def softmax_tile(logits: Tensor, targets: Tensor, scale: float, cap: float | None, state: SoftmaxState) -> Tensor:
    """Add a tile of logits to `state`, overwrite it with its gradient, and return the factor for earlier sums."""
    rescale = torch.empty_like(state.max_logit)
    targets = targets.long().contiguous()
    library().softmax_tile(
        *_threads_rows_width(logits),
        matrix(logits),
        pointer(targets),
        pointer(state.max_logit),
        pointer(state.sum_exp),
        pointer(state.moment),
        pointer(state.target_logit),
        pointer(rescale),
        c_float(scale),
        c_float(cap or 0),
    )
    return rescale


def _run_glu(
    activation: Activation, gate: Tensor, up: Tensor, dh: Tensor | None, h_or_dgate: Tensor, dup: Tensor | None
) -> None:
    """Call the one C function behind both passes. It writes h if `dh` is None, and otherwise the two gradients."""
    linear, cubic = activation.polynomial
    limit = math.inf if activation.limit is None else activation.limit
    library().glu(
        *_threads_rows_width(gate),
        matrix(gate),
        matrix(up),
        matrix(dh),
        matrix(h_or_dgate),
        matrix(dup),
        c_float(linear),
        c_float(cubic),
        c_float(limit),
        c_float(activation.up_offset),
    )


def _new_output(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate an output like x in `dtype`. Under autocast C may be unable to write that, and gets float32."""
    return new_like(x, dtype if dtype in DTYPES else torch.float32)


def _threads_rows_width(x: Tensor) -> tuple[int, int, int]:
    """Return the first three arguments of every function in `rowwise.c`."""
    rows, *other_axes = x.shape
    return torch.get_num_threads(), rows, math.prod(other_axes)
