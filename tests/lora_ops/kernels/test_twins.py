"""The twins against autograd on the textbook formulas. The Triton kernels are then held to the twins."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lora_ops.kernels import attention, products
from lora_ops.kernels.attention import Rows
from lora_ops.kernels.cross_entropy import SoftmaxState
from lora_ops.kernels.dropout import Dropout
from lora_ops.kernels.interface import TWINS
from lora_ops.kernels.products import add_linear, linear
from lora_ops.kernels.trials import seeded_draw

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
    x, a, b, dy = draw(9, 7), draw(3, 7), draw(5, 3), draw(9, 5)
    expected = differentiate(lambda x, a, b: 1.5 * (x * dropout.mask(x)) @ a.T @ b.T, (x, a, b), dy)
    y, dx, da, db = map(torch.zeros_like, expected)
    u = TWINS.lora_forward(x, a, b, 1.5, dropout, y)
    TWINS.lora_backward_a(TWINS.lora_backward_b(dy, u, b, 1.5, db), x, a, dropout, da, dx)
    assert_close([y, dx, da, db], expected)


def test_rms_norm(draw):
    x, weight, dy, skip = draw(5, 11), draw(11), draw(5, 11), draw(5, 11)
    y, dx = differentiate(lambda x: F.rms_norm(x, (11,), weight, 0.1), (x,), dy)
    assert_close(TWINS.rms_norm_forward(x, weight, 0.1, x.dtype), y)
    assert_close(TWINS.rms_norm_backward(dy, x, weight, 0.1, skip), dx + skip)


def test_rope(draw):
    x, dy, cos, sin = draw(5, 3, 6), draw(5, 3, 6), draw(5, 3), draw(5, 3)

    def as_complex_product(x):
        rotated = torch.complex(*x.chunk(2, dim=2)) * torch.complex(cos, sin)[:, None]
        return torch.cat([rotated.real, rotated.imag], dim=2)

    actual = [TWINS.rotate(x, cos, sin, False), TWINS.rotate(dy, cos, sin, True)]
    assert_close(actual, differentiate(as_complex_product, (x,), dy))


def test_swiglu(draw):
    gate, up, dh = draw(4, 9), draw(4, 9), draw(4, 9)
    expected = differentiate(lambda gate, up: gate * gate.sigmoid() * up, (gate, up), dh)
    assert_close([TWINS.swiglu_forward(gate, up), *TWINS.swiglu_backward(dh, gate, up)], expected)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_cross_entropy_over_tiles(draw, cap):
    logits, targets = 5 * draw(6, 10), torch.tensor([0, 3, 4, 7, 8, 9])
    state = SoftmaxState.start(logits, entropy=False)
    for start in (0, 4, 8):
        TWINS.absorb_logits(logits[:, start : start + 4].clone(), targets - start, cap, state)
    loss = state.peak + (state.rest + (state.target - state.peak).exp()).log() - state.target
    assert_close(loss, F.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="none"))


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(1, 14), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 9),
    kv_heads=st.sampled_from([1, 2, 4]),
    portable=st.booleans(),
)
def test_attention(lengths, window, kv_heads, portable):
    draw, tokens, rows = seeded_draw(CPU, torch.float64), sum(lengths), Rows(tuple(lengths), CPU)
    q, dout, k, v = (draw(tokens, heads, 6) for heads in (4, 4, kv_heads, kv_heads))
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    seen = (row[:, None] == row) & (distance >= 0) & (distance < (window or tokens))

    def textbook(q, k, v):
        k, v = (part.repeat_interleave(4 // kv_heads, dim=1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k).div(6**0.5).masked_fill(~seen, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MASKED_QUERIES", 4)
        if portable:
            patch.setattr(torch.Tensor, "is_cpu", False)
        out, lse = TWINS.attention_forward(q, k, v, rows, window)
        actual = [out, *TWINS.attention_backward(dout, q, k, v, out, lse, rows, window)]
    assert_close(actual, differentiate(textbook, (q, k, v), dout))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("onednn", [False, True] if torch.backends.mkldnn.is_available() else [False])
def test_products_take_any_strides(rows, width, onednn, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", onednn)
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
