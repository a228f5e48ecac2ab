"""One call of each kernel on random data, for comparing back ends, dtypes and speeds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import Kernels
from lora_ops.kernels.matmul import accumulation_dtype
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.rows import AttentionOptions, Rows

SWIGLU = Activation()
Draw = Callable[..., Tensor]
"""Makes a random tensor of the given shape."""


@dataclass(frozen=True)
class Case:
    tokens: int = 300
    inputs: int = 640
    outputs: int = 2112
    rank: int = 16
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    dropout: float = 0.0
    cap: float | None = None
    logit_scale: float = 1.0
    window: int | None = None
    shared: int = 0
    sinks: bool = False
    norm_offset: float = 0.0
    rotary_share: float = 1.0
    activation: Activation = SWIGLU


def seeded_draw(device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype | None = None) -> Draw:
    """Two draws with the same `rounded_to` (by default `dtype`) give the same numbers, whatever their dtypes."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(rounded_to or dtype).to(device, dtype)


def lora(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Two adapters on one input, the second with a narrower output."""
    x, up, a = draw(case.tokens, case.inputs), draw(case.tokens, case.inputs), draw(2 * case.rank, case.inputs)
    widths = (case.outputs, -(-case.outputs // 4))
    dys, bs = [draw(case.tokens, width) for width in widths], [draw(width, case.rank) for width in widths]
    da, *dbs = (like.new_ones(like.shape, dtype=accumulation_dtype(like.dtype)) for like in (a, *bs))
    dropout, scale = Dropout(case.dropout, seed=2**31 - 5, first_row=7), 1 / 32
    u, ys = kernels.lora_forward(x, a, bs, scale, dropout)
    du = kernels.lora_backward_b(dys, u, bs, scale, dbs)
    dx = kernels.lora_backward_a(du, x, a, dropout, da, None, True)
    assert dx is not None
    first = slice(case.rank)
    kernels.lora_backward_a(du[:, first], x, a[first], dropout, da[first], dx, True)
    kernels.lora_backward_a(du, x, a, dropout, da, None, False)
    gated = kernels.lora_glu_backward(du[:, first], x, up, case.activation, a[first], dropout, da[first], dx.clone())
    return [u, *ys, du, *dbs, da, dx, *gated, kernels.lora_forward(x, a[first], [], scale, dropout)[0]]


def rms_norm(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    results = []
    for width in (case.inputs, case.head_dim):
        x, dy, skip = (draw(case.tokens, width) for _ in range(3))
        weight = draw(width)
        results.append(kernels.rms_norm_forward(x, weight, case.norm_offset, 0.01, x.dtype))
        results += [kernels.rms_norm_backward(dy, x, weight, case.norm_offset, 0.01, each) for each in (skip, None)]
    return results


def rope(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    x = draw(case.tokens, case.heads, case.head_dim)
    pairs = max(1, int(case.head_dim * case.rotary_share) // 2)
    cos, sin = (draw(case.tokens, pairs).to(accumulation_dtype(x.dtype)) for _ in range(2))
    return [kernels.rope(x, cos, sin, backward) for backward in (False, True)]


def glu(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    gate, up, dh = (draw(case.tokens, case.outputs) for _ in range(3))
    return [kernels.glu_forward(gate, up, case.activation), *kernels.glu_backward(dh, gate, up, case.activation)]


def cross_entropy(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    first, second = (_output(draw(case.tokens, case.outputs)).mul_(4) for _ in range(2))
    targets = torch.arange(case.tokens, device=first.device) * 997 % (2 * case.outputs)
    state = SoftmaxState.start(first, entropy=True)
    kernels.softmax_tile(first, targets, case.logit_scale, case.cap, state)
    rescale = kernels.softmax_tile(second, targets - case.outputs, case.logit_scale, case.cap, state)
    return [first, second, rescale, *(figure for figure in state if figure is not None)]


def attention(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    q, dout = (draw(case.tokens, case.heads, case.head_dim).contiguous() for _ in range(2))
    k, v = (draw(case.tokens, case.kv_heads, case.head_dim).contiguous() for _ in range(2))
    lengths = tuple(
        filter(None, (case.tokens // 3, case.tokens // 6, case.tokens - case.tokens // 3 - case.tokens // 6))
    )
    rows = Rows(lengths, q.device, (0, case.shared, case.shared + 1) if case.shared else ())
    options = AttentionOptions(0.9 * case.head_dim**-0.5, case.window, sinks=draw(case.heads) if case.sinks else None)
    out, lse = kernels.attention_forward(q, k, v, rows, options)
    return [out, *kernels.attention_backward(dout, q, k, v, out, lse, rows, options)]


TRIALS = (lora, rms_norm, rope, glu, cross_entropy, attention)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖; infinite if either holds a NaN."""
    difference = (actual.to(expected.device).double() - expected.double()).norm()
    return float((difference / expected.double().norm().clamp(min=1e-30)).nan_to_num(nan=torch.inf, posinf=torch.inf))


def _output(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
