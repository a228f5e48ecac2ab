"""Calls each group of kernels on random data, so that back ends, dtypes and speeds can be compared.

A trial is a function that is named after a group in `interface.GROUPS`. It runs that group's forward and backward
kernels, and returns every tensor that they produce. The run-time self-check, the tests and the benchmarks all use these
trials.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import nf4
from lora_ops.kernels.cache import CachedSequences, LayerCache
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.interface import Kernels
from lora_ops.kernels.matmul import accumulation_dtype, upcast
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import AttentionOptions, Rows

SWIGLU = Activation()
Draw = Callable[..., Tensor]
"""A draw is called with a shape, such as `draw(3, 4)`, and returns a random tensor of that shape."""


@dataclass(frozen=True)
class Case:
    """Holds the sizes and options of a trial. Each trial reads only the fields that concern its kernels."""

    tokens: int = 300
    inputs: int = 640
    """This is the width of a projection's input, like a model's hidden size."""
    outputs: int = 2112
    """This is the width of a projection's output, of the gated activation and of a tile of logits."""
    rank: int = 16
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    dropout: float = 0.0
    cap: float | None = None
    """This is the softcap on the logits and on attention's scores."""
    logit_scale: float = 1.0
    window: int | None = None
    shared: int = 0
    """The second of attention's three sequences shares this many tokens, and the third shares one more."""
    sinks: bool = False
    norm_offset: float = 0.0
    rotary_fraction: float = 1.0
    """RoPE rotates this fraction of each head."""
    activation: Activation = SWIGLU
    experts: int = 4
    """A MoE has this many experts. Each token goes to two, and none to the second expert if there are more than two."""
    expert_outputs: int = 384
    state_dim: int = 128
    """This is the size of the delta rule's keys and values, as in every Qwen3.5."""
    quantized: bool = False
    """If this is true, the experts are in NF4."""
    weight_dtype: torch.dtype | None = None
    """The experts' weights are stored in this dtype. None means the dtype of the inputs."""


Trial = Callable[[Kernels, Draw, Case], list[Tensor]]


def seeded_draw(device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype | None = None) -> Draw:
    """Return a function that draws normally distributed tensors from a fixed seed.

    The values are first rounded to `rounded_to`, which is `dtype` by default. A float64 draw that is rounded to
    bfloat16 therefore gives exactly the numbers of a bfloat16 draw.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(rounded_to or dtype).to(device, dtype)

    return draw


def lora(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run the LoRA kernels for two adapters on one input. The second adapter's output is a quarter as wide."""
    x = draw(case.tokens, case.inputs)
    up = draw(case.tokens, case.inputs)
    a = draw(2 * case.rank, case.inputs)
    widths = (case.outputs, math.ceil(case.outputs / 4))
    dys = [draw(case.tokens, width) for width in widths]
    bs = [draw(width, case.rank) for width in widths]
    da = _accumulator_like(a)
    dbs = [_accumulator_like(b) for b in bs]
    dropout = Dropout(case.dropout, seed=2**31 - 5, first_row=7)
    scale = 1 / 32

    u, ys = kernels.lora_forward(x, a, bs, scale, dropout)
    du = kernels.lora_backward_b(dys, u, bs, scale, dbs)
    dx = kernels.lora_backward_a(du, x, a, dropout, da, None, True)
    assert dx is not None

    # The remaining calls reach the other modes: adding to an existing dx, computing no dx, going on through the gated
    # activation, and computing u alone. All but the second take only the first adapter.
    first = slice(case.rank)
    kernels.lora_backward_a(du[:, first], x, a[first], dropout, da[first], dx, True)
    kernels.lora_backward_a(du, x, a, dropout, da, None, False)
    dgate, dup = kernels.lora_glu_backward(
        du[:, first], x, up, case.activation, a[first], dropout, da[first], dx.clone()
    )
    u_alone, _ = kernels.lora_forward(x, a[first], [], scale, dropout)
    return [u, *ys, du, *dbs, da, dx, dgate, dup, u_alone]


def rms_norm(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run RMSNorm at the hidden size and at the size of a head, with and without a residual's gradient."""
    eps = 0.01
    results = []
    for width in (case.inputs, case.head_dim):
        x = draw(case.tokens, width)
        dy = draw(case.tokens, width)
        dresidual = draw(case.tokens, width)
        weight = draw(width)
        results.append(kernels.rms_norm_forward(x, weight, case.norm_offset, eps, x.dtype))
        results.append(kernels.rms_norm_backward(dy, x, weight, case.norm_offset, eps, dresidual))
        results.append(kernels.rms_norm_backward(dy, x, weight, case.norm_offset, eps, None))
    return results


def rope(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run the rotary embedding in both directions."""
    x = draw(case.tokens, case.heads, case.head_dim)
    pairs = max(1, int(case.head_dim * case.rotary_fraction) // 2)
    cos = draw(case.tokens, pairs).to(accumulation_dtype(x.dtype))
    sin = draw(case.tokens, pairs).to(accumulation_dtype(x.dtype))
    return [kernels.rope(x, cos, sin, backward) for backward in (False, True)]


def glu(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run the gated activation and its backward pass."""
    gate = draw(case.tokens, case.outputs)
    up = draw(case.tokens, case.outputs)
    dh = draw(case.tokens, case.outputs)
    h = kernels.glu_forward(gate, up, case.activation)
    dgate, dup = kernels.glu_backward(dh, gate, up, case.activation)
    return [h, dgate, dup]


def cross_entropy(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run the online softmax over a vocabulary of two tiles, with the targets scattered over both."""
    first_tile = _writable_copy(draw(case.tokens, case.outputs)).mul_(4)
    second_tile = _writable_copy(draw(case.tokens, case.outputs)).mul_(4)
    targets = torch.arange(case.tokens, device=first_tile.device) * 997 % (2 * case.outputs)
    state = SoftmaxState.start(first_tile, entropy=True)
    kernels.softmax_tile(first_tile, targets, case.logit_scale, case.cap, state)
    rescale = kernels.softmax_tile(second_tile, targets - case.outputs, case.logit_scale, case.cap, state)
    state_tensors = [tensor for tensor in state if tensor is not None]
    return [first_tile, second_tile, rescale, *state_tensors]


def attention(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run attention and its backward pass over three packed sequences of different lengths."""
    q = draw(case.tokens, case.heads, case.head_dim).contiguous()
    dout = draw(case.tokens, case.heads, case.head_dim).contiguous()
    k = draw(case.tokens, case.kv_heads, case.head_dim).contiguous()
    v = draw(case.tokens, case.kv_heads, case.head_dim).contiguous()
    sinks = draw(case.heads) if case.sinks else None

    shared = (0, case.shared, case.shared + 1) if case.shared else ()
    sequences = Rows(_three_lengths(case.tokens), q.device, shared)
    options = AttentionOptions(scale=0.9 * case.head_dim**-0.5, window=case.window, softcap=case.cap, sinks=sinks)

    out, lse = kernels.attention_forward(q, k, v, sequences, options)
    dq, dk, dv = kernels.attention_backward(dout, q, k, v, out, lse, sequences, options)
    return [out, dq, dk, dv]


def experts(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run both passes of the experts' projection with an adapter, in two sections of unequal size."""
    x = draw(case.tokens, case.inputs)
    dy = draw(case.tokens, case.expert_outputs)
    weights = _expert_matrices(draw(case.experts, case.expert_outputs, case.inputs), case)
    bias = draw(case.experts, case.expert_outputs)
    a = draw(case.experts, case.rank, case.inputs)
    b = draw(case.experts, case.expert_outputs, case.rank)
    da, db, y, dx = map(_accumulator_like, (a, b, dy, x))
    scale = 1 / 32

    preferences = torch.rand(case.tokens, case.experts, generator=torch.Generator().manual_seed(0))
    preferences[:, 1] = -1
    chosen = preferences.topk(2, dim=1).indices.to(x.device)
    for section in Section.sort(chosen, case.experts, section_rows=math.ceil(0.9 * chosen.numel())):
        x_rows = x[section.tokens]
        dy_rows = dy[section.tokens]
        u = kernels.grouped_linear(x_rows, ExpertMatrices(a), section, scale, None, None)
        du = kernels.grouped_linear(dy_rows, ExpertMatrices(b, is_transposed=True), section, scale, None, None)
        kernels.grouped_outer(dy_rows, u, section, db)
        kernels.grouped_outer(x_rows, du, section, da.mT)
        y_rows = kernels.grouped_linear(x_rows, weights, section, 1.0, bias, LowRank(u, b))
        dx_rows = kernels.grouped_linear(dy_rows, weights.transposed(), section, 1.0, None, LowRank(du, a.mT))
        kernels.add_by_token(y_rows, section, y)
        kernels.add_by_token(dx_rows, section, dx)
    return [y, dx, da, db]


def _expert_matrices(weight: Tensor, case: Case) -> ExpertMatrices:
    """Return the weight, (experts, out, in), as the kernels take it. NF4 is made on the CPU, whatever the device."""
    if not case.quantized:
        return ExpertMatrices(weight.to(case.weight_dtype or weight.dtype))
    packed, states = nf4.quantize_experts(weight.cpu().float())
    scales = nf4.stack_states(states)
    scales.dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
    scales.to(weight.device)
    return ExpertMatrices(packed.to(weight.device), scales=scales)


def convolution(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run a convolution of four taps with a bias, and one of three without, over random neighbours."""
    x = draw(case.tokens, case.inputs)
    neighbours = torch.randint(-1, case.tokens, (4, case.tokens), generator=torch.Generator().manual_seed(0))
    neighbours[-1] = torch.arange(case.tokens)
    neighbours = neighbours.to(x.device)
    return [
        kernels.convolve(x, draw(case.inputs, 4), draw(case.inputs), neighbours),
        kernels.convolve(x, draw(case.inputs, 3), None, neighbours[1:]),
    ]


def delta_rule(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run both passes of the delta rule over three sequences, first from zeros and then from given states."""
    q = draw(case.tokens, case.kv_heads, case.state_dim)
    k = draw(case.tokens, case.kv_heads, case.state_dim)
    v = draw(case.tokens, case.heads, case.state_dim)
    dout = draw(case.tokens, case.heads, case.state_dim)
    beta = upcast(draw(case.tokens, case.heads)).sigmoid()
    log_decay = upcast(draw(case.tokens, case.heads)).square() / -32  # A state then outlasts a chunk.
    inputs = DeltaRuleInputs(q, k, v, beta, log_decay)
    sequences = Rows(_three_lengths(case.tokens), q.device)
    first_states, dlast_states = upcast(draw(2, len(sequences.lengths), case.heads, case.state_dim, case.state_dim)) / 8

    out, _ = kernels.delta_rule_forward(inputs, sequences, None, False)
    gradients, _ = kernels.delta_rule_backward(dout, None, inputs, sequences, None)
    continued_out, last_states = kernels.delta_rule_forward(inputs, sequences, first_states, True)
    continued_gradients, dfirst_states = kernels.delta_rule_backward(
        dout, dlast_states, inputs, sequences, first_states
    )
    assert last_states is not None
    assert dfirst_states is not None
    return [out, *gradients, continued_out, *continued_gradients, last_states, dfirst_states]


def _three_lengths(tokens: int) -> tuple[int, ...]:
    """Return the unequal lengths of three sequences, or of fewer if there are too few tokens."""
    lengths = [tokens // 3, tokens // 6]
    lengths.append(tokens - sum(lengths))
    return tuple(length for length in lengths if length > 0)


def decoding(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run a decoding step's kernels for three sequences whose tokens are scattered over one cache."""
    x = _writable_copy(draw(3, case.inputs))
    normalized = kernels.add_rms_norm(x, draw(3, case.inputs), 0.5, draw(case.inputs), case.norm_offset, 0.01)

    slot_count = case.tokens + 3
    cache = LayerCache(*(_writable_copy(draw(slot_count, case.kv_heads, case.head_dim)) for _ in range(2)))
    lengths = torch.tensor([case.tokens + 1, case.tokens // 3 + 1, 1], dtype=torch.int32)
    # The sequences share their earlier tokens. Each has one of the last three slots for its newest.
    new_slots = torch.arange(case.tokens, slot_count, dtype=torch.int32)
    slot_table = torch.randperm(case.tokens, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    slot_table = torch.cat([slot_table, new_slots]).repeat(3, 1)
    slot_table[torch.arange(3), lengths - 1] = new_slots
    sequences = CachedSequences(slot_table.to(x.device), lengths.to(x.device))

    q = draw(3, case.heads, case.head_dim)
    k = draw(3, case.kv_heads, case.head_dim)
    v = draw(3, case.kv_heads, case.head_dim)
    pairs = max(1, int(case.head_dim * case.rotary_fraction) // 2)
    q_cos, q_sin, k_cos, k_sin = (draw(3, pairs).to(accumulation_dtype(x.dtype)) / 2 for _ in range(4))
    new_slots = new_slots.to(x.device)
    unrotated_q = kernels.rope_and_store(q, v, k, None, None, cache, new_slots)
    unrotated_keys = cache.keys.clone()
    q = kernels.rope_and_store(q, k, v, (q_cos, q_sin), (k_cos, k_sin), cache, new_slots)

    sinks = draw(case.heads) if case.sinks else None
    options = AttentionOptions(0.9 * case.head_dim**-0.5, case.window, case.cap, sinks)
    out = kernels.decode_attention(q, cache, sequences, options)
    return [x, normalized, unrotated_q, unrotated_keys[-3:], q, cache.keys[-3:], cache.values, out]


TRIALS = (lora, rms_norm, rope, glu, cross_entropy, attention, experts, convolution, delta_rule, decoding)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual - expected‖ / ‖expected‖, or infinity if either tensor holds a NaN."""
    difference_norm = (actual.to(expected.device).double() - expected.double()).norm()
    expected_norm = expected.double().norm().clamp(min=1e-30)
    return float((difference_norm / expected_norm).nan_to_num(nan=torch.inf, posinf=torch.inf))


def _accumulator_like(parameter: Tensor) -> Tensor:
    """Return a gradient buffer of ones, which exposes a kernel that overwrites it instead of adding to it."""
    return parameter.new_ones(parameter.shape, dtype=accumulation_dtype(parameter.dtype))


def _writable_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
