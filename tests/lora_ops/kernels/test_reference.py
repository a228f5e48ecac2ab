"""Compares the reference kernels with autograd on the textbook formulas. The other back ends are then held to them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import flash_attention, matmul
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.matmul import add_linear, linear
from lora_ops.kernels.reference import attention
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.kernels.trials import seeded_draw
from tests.lora_ops.kernels.flash_on_cpu import flash_on_cpu

CPU = torch.device("cpu")


@pytest.fixture
def draw():
    return seeded_draw(CPU, torch.float64)


def differentiate(function, inputs, dy):
    """Return a function's output, followed by autograd's gradient of each input."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


@pytest.mark.parametrize("dropout", [Dropout(), Dropout(0.3, seed=5)])
def test_lora(draw, dropout):
    x = draw(9, 7)
    a = draw(6, 7)
    # Two adapters, of ranks 2 and 4, are the same as one whose B is block-diagonal.
    bs = [draw(5, 2), draw(5, 4)]
    dy = draw(9, 10)

    def textbook(x, a, b):
        return 1.5 * (x * dropout.mask(x)) @ a.T @ b.T

    y, dx, da, db = differentiate(textbook, (x, a, torch.block_diag(*bs)), dy)

    u, ys = REFERENCE.lora_forward(x, a, bs, 1.5, dropout)
    assert_close(torch.cat(ys, dim=1), y)

    our_dbs = [torch.zeros_like(b) for b in bs]
    du = REFERENCE.lora_backward_b(dy.chunk(2, dim=1), u, bs, 1.5, our_dbs)
    assert_close(our_dbs, [db[:5, :2], db[5:, 2:]])

    our_da = torch.zeros_like(a)
    assert_close(REFERENCE.lora_backward_a(du, x, a, dropout, our_da, None, True), dx)
    assert_close(REFERENCE.lora_backward_a(du, x, a, dropout, our_da, x.clone(), True), x + dx)
    assert_close(our_da, 2 * da)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(draw, offset):
    x, dy, dresidual = draw(3, 5, 11)
    weight = draw(11)
    y, dx = differentiate(lambda x: F.rms_norm(x, (11,), offset + weight, 0.1), (x,), dy)
    assert_close(REFERENCE.rms_norm_forward(x, weight, offset, 0.1, x.dtype), y)
    assert_close(REFERENCE.rms_norm_backward(dy, x, weight, offset, 0.1, dresidual), dx + dresidual)


@pytest.mark.parametrize("head_dim", [6, 10])
def test_rope(draw, head_dim):
    x, dy = draw(2, 5, 3, head_dim)
    cos, sin = draw(2, 5, 3)

    def as_complex_product(x):
        rotated = torch.complex(x[..., :3], x[..., 3:6]) * torch.complex(cos, sin)[:, None]
        return torch.cat([rotated.real, rotated.imag, x[..., 6:]], dim=2)

    y, dx = differentiate(as_complex_product, (x,), dy)
    assert_close(REFERENCE.rope(x, cos, sin, backward=False), y)
    assert_close(REFERENCE.rope(dy, cos, sin, backward=True), dx)


GLUS = {
    Activation(): lambda gate, up: gate * gate.sigmoid() * up,
    Activation("gelu_pytorch_tanh"): lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    Activation("silu", alpha=1.7, limit=0.5, up_offset=1.0): lambda gate, up: (
        F.silu(1.7 * gate.clamp(max=0.5)) / 1.7 * (up.clamp(-0.5, 0.5) + 1)
    ),
}


@pytest.mark.parametrize("activation", GLUS, ids=str)
def test_glu(draw, activation):
    gate, up, dh = draw(3, 4, 9)
    h, dgate, dup = differentiate(GLUS[activation], (gate, up), dh)
    assert_close(REFERENCE.glu_forward(gate, up, activation), h)
    assert_close(REFERENCE.glu_backward(dh, gate, up, activation), (dgate, dup))


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, 2.0)])
def test_cross_entropy_over_tiles(draw, scale, cap):
    logits = 5 * draw(6, 10)
    targets = torch.tensor([0, 3, 4, 7, 8, 9])
    state = SoftmaxState.start(logits, entropy=False)
    for start in (0, 4, 8):
        REFERENCE.softmax_tile(logits[:, start : start + 4].clone(), targets - start, scale, cap, state)
    sum_with_target = state.sum_exp + (state.target_logit - state.max_logit).exp()
    loss = state.max_logit + sum_with_target.log() - state.target_logit
    z = cap * (scale * logits / cap).tanh() if cap else scale * logits
    assert_close(loss, F.cross_entropy(z, targets, reduction="none"))


@pytest.mark.parametrize("section_rows", [1, 7, 100])
def test_grouped_matmuls_give_each_token_its_own_experts(draw, section_rows):
    x = draw(9, 7)
    dy = draw(9, 5)
    weights = draw(4, 5, 7)
    bias = draw(4, 5)
    a = draw(4, 2, 7)
    b = draw(4, 5, 2)
    chosen = draw(9, 4).topk(3, dim=1).indices

    def textbook(x, a, b):
        return (torch.einsum("tkoi,ti->tko", (weights + b @ a)[chosen], x) + bias[chosen]).sum(dim=1)

    y, _, _, db = differentiate(textbook, (x, a, b), dy)
    our_y = torch.zeros_like(y)
    our_db = torch.zeros_like(b)
    for section in Section.sort(chosen, 4, section_rows):
        rows = x[section.tokens]
        u = REFERENCE.grouped_linear(rows, ExpertMatrices(a), section, 1.0, None, None)
        y_rows = REFERENCE.grouped_linear(rows, ExpertMatrices(weights), section, 1.0, bias, LowRank(u, b))
        REFERENCE.add_by_token(y_rows, section, our_y)
        REFERENCE.grouped_outer(dy[section.tokens], u, section, our_db)
    assert_close([our_y, our_db], [y, db])


def textbook_delta_rule(q, k, v, beta, log_decay, state):
    """Take one sequence a token at a time, and return its outputs and its last state."""
    heads_per_key = v.shape[1] // k.shape[1]
    q, k = ((x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(heads_per_key, 1) for x in (q, k))
    outputs = []
    for token in range(len(q)):
        state = state * log_decay[token, :, None, None].exp()
        write = beta[token, :, None] * (v[token] - torch.einsum("hkv,hk->hv", state, k[token]))
        state = state + k[token, :, :, None] * write[:, None, :]
        outputs.append(torch.einsum("hkv,hk->hv", state, q[token]) / q.shape[2] ** 0.5)
    return torch.stack(outputs), state


def test_the_delta_rule_over_several_chunks_from_given_states(draw):
    sequences = Rows((1, 70, 64), CPU)
    inputs = DeltaRuleInputs(
        draw(135, 1, 3), draw(135, 1, 3), draw(135, 2, 5), draw(135, 2).sigmoid(), -draw(135, 2).square() / 32
    )
    dout = draw(135, 2, 5)
    first_states, dlast_states = draw(2, 3, 2, 3, 5)
    out, last_states = REFERENCE.delta_rule_forward(inputs, sequences, first_states, True)
    gradients, dfirst_states = REFERENCE.delta_rule_backward(dout, dlast_states, inputs, sequences, first_states)

    for sequence, span in enumerate(sequences.spans):
        leaves = [tensor.clone().requires_grad_() for tensor in (*inputs.at(span), first_states[sequence])]
        expected = textbook_delta_rule(*leaves)
        expected_gradients = torch.autograd.grad(expected, leaves, (dout[span], dlast_states[sequence]))
        assert_close((out[span], last_states[sequence]), expected)
        assert_close((*gradients.at(span), dfirst_states[sequence]), expected_gradients)


def packed_sequences(shapes, has_prefixes, window):
    """Return a packed batch, and the mask (queries, keys) of the keys that each of its tokens may see.

    Each shape is a sequence's own length, and the fraction of the previous sequence that it begins with.
    """
    lengths = tuple(length for length, _ in shapes)
    tokens = sum(lengths)
    is_visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    shared = []
    sequence = []
    start = 0
    for length, shared_fraction in shapes:
        shared.append(int(shared_fraction * len(sequence)) if has_prefixes else 0)
        sequence = [*sequence[: shared[-1]], *range(start, start + length)]
        start += length
        for position, token in enumerate(sequence):
            keys = sequence[: position + 1]
            is_visible[token, keys[-window:] if window else keys] = True
    return Rows(lengths, CPU, tuple(shared) if has_prefixes else ()), is_visible


def textbook_attention(q, k, v, is_visible, options):
    tokens, heads, _ = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    v = v.repeat_interleave(heads // v.shape[1], dim=1)
    scores = options.scale * torch.einsum("qhd,khd->hqk", q, k)
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    scores = scores.masked_fill(~is_visible, -torch.inf)
    sinks = torch.full((heads,), -torch.inf) if options.sinks is None else options.sinks
    weights = torch.cat([scores, sinks[:, None, None].expand(heads, tokens, 1)], dim=2).softmax(dim=2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


@pytest.mark.parametrize(
    "method",
    ["cpu", pytest.param("gpu without flash", marks=pytest.mark.slow), pytest.param("flash", marks=pytest.mark.slow)],
)
@settings(max_examples=40)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 14), st.floats(0, 1)), min_size=1, max_size=5),
    has_prefixes=st.booleans(),
    window=st.none() | st.integers(1, 9),
    kv_heads=st.sampled_from([1, 2, 4]),
    softcap=st.sampled_from([None, None, 0.7]),
    has_sinks=st.booleans(),
)
@pytest.mark.slow
def test_attention(method, shapes, has_prefixes, window, kv_heads, softcap, has_sinks):
    """This also calls PyTorch's private attention operators, so it fails if their signatures change."""
    draw = seeded_draw(CPU, torch.float64)
    sequences, is_visible = packed_sequences(shapes, has_prefixes, window)
    tokens = len(is_visible)
    options = AttentionOptions(0.3, window, softcap, sinks=draw(4) if has_sinks else None)
    q, dout = draw(2, tokens, 4, 6)
    k, v = draw(2, tokens, kv_heads, 6)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MASKED_QUERIES", 4)
        patch.setattr(attention, "SCORED_QUERIES", 3)
        patch.setattr(flash_attention, "MAX_CALLS", len(shapes))
        if method == "gpu without flash":
            patch.setattr(torch.Tensor, "is_cpu", False)
        kernels = REFERENCE.with_flash_attention() if method == "flash" else REFERENCE
        with flash_on_cpu() as keys_per_call:
            out, lse = kernels.attention_forward(q, k, v, sequences, options)
            gradients = kernels.attention_backward(dout, q, k, v, out, lse, sequences, options)

    textbook = partial(textbook_attention, is_visible=is_visible, options=options)
    assert_close([out, *gradients], differentiate(textbook, (q, k, v), dout))
    should_use_flash = method == "flash" and not softcap
    assert bool(keys_per_call) == should_use_flash
    assert all(keys <= tokens for keys in keys_per_call)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("onednn", [False, True] if torch.backends.mkldnn.is_available() else [False])
def test_matmuls_take_any_strides(rows, width, onednn, monkeypatch):
    """This also calls PyTorch's private oneDNN operator, so it fails if that changes."""
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", onednn)
    draw = seeded_draw(CPU, torch.float32)
    for x in (draw(rows, width), draw(width, rows).T, draw(rows, 9)[:, :width], draw(1, 1).expand(rows, width)):
        for weight in (draw(3, width), draw(width, 3).T, draw(3, 9)[:, :width]):
            total = draw(rows, 3)
            assert_close(linear(x, weight), x @ weight.T)
            assert_close(add_linear(total.clone(), x, weight, 0.5), total + 0.5 * x @ weight.T)


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.9])
def test_dropout_masks_look_independent(probability):
    like = torch.empty(1000, 1000)
    mask = Dropout(probability, seed=1).mask(like)
    other = Dropout(probability, seed=2).mask(like)
    assert mask.mean() == pytest.approx(1 - probability, abs=0.002)
    binomial_std = (probability * (1 - probability) / 1000) ** 0.5
    for axis in (0, 1):
        assert mask.mean(axis).std() == pytest.approx(binomial_std, rel=0.1)
    for neighbour in (other, mask.roll(1, 0), mask.roll(1, 1), mask.T):
        assert torch.corrcoef(torch.stack([mask.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.005


def test_dropout_mask_ignores_chunking():
    dropout = Dropout(0.4, seed=9)
    like = torch.empty(20, 30)
    assert torch.equal(dropout.from_row(13).mask(like[13:]), dropout.mask(like)[13:])
