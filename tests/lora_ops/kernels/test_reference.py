"""The reference kernels against autograd on the textbook formulas. The Triton kernels are then held to them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import flash_attention, matmul
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.matmul import add_linear, linear
from lora_ops.kernels.reference import attention
from lora_ops.kernels.reference.cross_entropy import SoftmaxState
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.kernels.trials import seeded_draw
from tests.lora_ops.kernels.flash_on_cpu import flash_on_cpu

CPU = torch.device("cpu")


@pytest.fixture
def draw():
    return seeded_draw(CPU, torch.float64)


def differentiate(function, inputs, dy):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


@pytest.mark.parametrize("dropout", [Dropout(), Dropout(0.3, seed=5)])
def test_lora(draw, dropout):
    x, a, b, dy = draw(9, 7), draw(6, 7), draw(10, 6), draw(9, 10)
    b[:5, 2:] = b[5:, :2] = 0  # two adapters, of ranks 2 and 4, are one whose B is block-diagonal
    y, dx, da, db = differentiate(lambda x, a, b: 1.5 * (x * dropout.mask(x)) @ a.T @ b.T, (x, a, b), dy)
    bs, our_da = [b[:5, :2], b[5:, 2:]], torch.zeros_like(a)
    dbs = list(map(torch.zeros_like, bs))
    u, ys = REFERENCE.lora_forward(x, a, bs, 1.5, dropout)
    du = REFERENCE.lora_backward_b(dy.chunk(2, dim=1), u, bs, 1.5, dbs)
    new, added = (REFERENCE.lora_backward_a(du, x, a, dropout, our_da, given, True) for given in (None, x.clone()))
    assert_close([torch.cat(ys, dim=1), new, added, our_da, *dbs], [y, dx, x + dx, 2 * da, db[:5, :2], db[5:, 2:]])


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(draw, offset):
    x, weight, dy, skip = draw(5, 11), draw(11), draw(5, 11), draw(5, 11)
    y, dx = differentiate(lambda x: F.rms_norm(x, (11,), offset + weight, 0.1), (x,), dy)
    assert_close(REFERENCE.rms_norm_forward(x, weight, offset, 0.1, x.dtype), y)
    assert_close(REFERENCE.rms_norm_backward(dy, x, weight, offset, 0.1, skip), dx + skip)


@pytest.mark.parametrize("head_dim", [6, 10])
def test_rope(draw, head_dim):
    x, dy, cos, sin = draw(5, 3, head_dim), draw(5, 3, head_dim), draw(5, 3), draw(5, 3)

    def as_complex_product(x):
        rotated = torch.complex(x[..., :3], x[..., 3:6]) * torch.complex(cos, sin)[:, None]
        return torch.cat([rotated.real, rotated.imag, x[..., 6:]], dim=2)

    actual = [REFERENCE.rope(x, cos, sin, False), REFERENCE.rope(dy, cos, sin, True)]
    assert_close(actual, differentiate(as_complex_product, (x,), dy))


GLUS = {
    Activation(): lambda gate, up: gate * gate.sigmoid() * up,
    Activation("gelu_pytorch_tanh"): lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    Activation("silu", 1.7, 0.5, 1.0): lambda gate, up: (
        F.silu(1.7 * gate.clamp(max=0.5)) / 1.7 * (up.clamp(-0.5, 0.5) + 1)
    ),
}


@pytest.mark.parametrize("activation", GLUS, ids=str)
def test_glu(draw, activation):
    gate, up, dh = draw(4, 9), draw(4, 9), draw(4, 9)
    actual = [REFERENCE.glu_forward(gate, up, activation), *REFERENCE.glu_backward(dh, gate, up, activation)]
    assert_close(actual, differentiate(GLUS[activation], (gate, up), dh))


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, 2.0)])
def test_cross_entropy_over_tiles(draw, scale, cap):
    logits, targets = 5 * draw(6, 10), torch.tensor([0, 3, 4, 7, 8, 9])
    state = SoftmaxState.start(logits, entropy=False)
    for start in (0, 4, 8):
        REFERENCE.softmax_tile(logits[:, start : start + 4].clone(), targets - start, scale, cap, state)
    loss = state.max_logit + (state.sum_exp + (state.target_logit - state.max_logit).exp()).log() - state.target_logit
    z = cap * (scale * logits / cap).tanh() if cap else scale * logits
    assert_close(loss, F.cross_entropy(z, targets, reduction="none"))


@pytest.mark.parametrize("method", ["cpu", "gpu without flash", "flash"])
@settings(max_examples=40)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 14), st.floats(0, 1)), min_size=1, max_size=5),
    shares=st.booleans(),
    window=st.none() | st.integers(1, 9),
    kv_heads=st.sampled_from([1, 2, 4]),
    softcap=st.sampled_from([None, None, 0.7]),
    has_sinks=st.booleans(),
)
def test_attention(method, shapes, shares, window, kv_heads, softcap, has_sinks):
    """A row is its own length, and the share of the row before it that it begins with."""
    draw, whole_rows, shared, tokens = seeded_draw(CPU, torch.float64), [[]], [], 0
    for length, share in shapes:
        shared.append(int(share * len(whole_rows[-1])) if shares else 0)
        whole_rows.append([*whole_rows[-1][: shared[-1]], *range(tokens, tokens + length)])
        tokens += length
    seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    for row in whole_rows:
        for position, token in enumerate(row):
            seen[token, row[: position + 1][-(window or tokens) :]] = True
    rows = Rows(tuple(length for length, _ in shapes), CPU, tuple(shared) if shares else ())
    options = AttentionOptions(0.3, window, softcap, draw(4) if has_sinks else None)
    q, dout, k, v = (draw(tokens, heads, 6) for heads in (4, 4, kv_heads, kv_heads))

    def textbook(q, k, v):
        k, v = (part.repeat_interleave(4 // kv_heads, dim=1) for part in (k, v))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k)
        scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
        sinks = options.sinks if has_sinks else torch.full((4,), -torch.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(4, tokens, 1)], dim=2).softmax(dim=2)
        return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MASKED_QUERIES", 4)
        patch.setattr(attention, "SCORED_QUERIES", 3)
        if method == "gpu without flash":
            patch.setattr(torch.Tensor, "is_cpu", False)
        kernels = flash_attention if method == "flash" else REFERENCE
        with flash_on_cpu() as calls:
            out, lse = kernels.attention_forward(q, k, v, rows, options)
            actual = [out, *kernels.attention_backward(dout, q, k, v, out, lse, rows, options)]
    assert_close(actual, differentiate(textbook, (q, k, v), dout))
    assert bool(calls) == (method == "flash" and not softcap)
    assert all(keys <= tokens for keys in calls)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("onednn", [False, True] if torch.backends.mkldnn.is_available() else [False])
def test_matmuls_take_any_strides(rows, width, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", onednn)
    draw = seeded_draw(CPU, torch.float32)
    for x in (draw(rows, width), draw(width, rows).T, draw(rows, 9)[:, :width], draw(1, 1).expand(rows, width)):
        for weight in (draw(3, width), draw(width, 3).T, draw(3, 9)[:, :width]):
            bias, total = draw(3), draw(rows, 3)
            assert_close(linear(x, weight, bias), x @ weight.T + bias)
            assert_close(add_linear(total.clone(), x, weight), total + x @ weight.T)


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.9])
def test_dropout_masks_look_independent(probability):
    like = torch.empty(1000, 1000)
    mask, other = (Dropout(probability, seed).mask(like) for seed in (1, 2))
    assert mask.mean() == pytest.approx(1 - probability, abs=0.002)
    spread = (probability * (1 - probability) / 1000) ** 0.5
    for axis in (0, 1):
        assert mask.mean(axis).std() == pytest.approx(spread, rel=0.1)
    for neighbour in (other, mask.roll(1, 0), mask.roll(1, 1), mask.T):
        assert torch.corrcoef(torch.stack([mask.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.005


def test_dropout_mask_ignores_chunking():
    dropout, like = Dropout(0.4, seed=9), torch.empty(20, 30)
    assert torch.equal(dropout.from_row(13).mask(like[13:]), dropout.mask(like)[13:])
