"""Checks the convolution and the delta rule on packed trees of prefixes, against each sequence on its own."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lora_ops.engine.blocks import segments
from lora_ops.engine.blocks.convolution import CausalConvolution
from lora_ops.engine.blocks.interface import Batch, Compute
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs, run_chunk
from lora_ops.kernels.trials import seeded_draw
from lora_ops.memory.tiling import CPU_TILING
from tests.lora_ops.kernels.cases import rows_of

CPU = torch.device("cpu")
TREES = st.lists(st.tuples(st.integers(1, 12), st.floats(0, 1)), min_size=1, max_size=7)
"""Each pair is a sequence's own length, and the fraction of the previous sequence that it begins with."""


def one_sequence_at_a_time(function, inputs, rows, dout):
    """Return the outputs of each sequence's own tokens, and the gradients of the inputs, by autograd."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    parts = []
    for sequence, tokens in enumerate(rows.indices):
        parts.append(function(*(leaf[tokens] for leaf in leaves))[rows.shared_by(sequence) :])
    out = torch.cat(parts)
    return [out, *torch.autograd.grad(out, leaves, dout)]


@settings(max_examples=40)
@given(tree=TREES, taps=st.integers(1, 4), has_bias=st.booleans())
def test_the_convolution(tree, taps, has_bias):
    rows = rows_of(tree, CPU)
    batch = Batch(Compute(REFERENCE, torch.float64, CPU_TILING), rows, rope={})
    module = torch.nn.Conv1d(3, 3, taps, groups=3, bias=has_bias, dtype=torch.float64).requires_grad_(False)
    x, dy = seeded_draw(CPU, torch.float64)(2, rows.cu_seqlens[-1], 3)

    convolution = CausalConvolution(module)
    expected = one_sequence_at_a_time(lambda x: module(F.pad(x.T, (taps - 1, 0))).T, [x], rows, dy)
    assert_close([convolution.forward(x, batch), convolution.backward(dy, batch)], expected)


@pytest.mark.slow
@settings(max_examples=80)
@given(tree=TREES, max_segments=st.integers(1, 3))
def test_the_delta_rule(tree, max_segments):
    rows = rows_of(tree, CPU)
    tiling = replace(CPU_TILING, delta_rule_segments=max_segments)
    batch = Batch(Compute(REFERENCE, torch.float64, tiling), rows, rope={})
    draw = seeded_draw(CPU, torch.float64)
    tokens = rows.cu_seqlens[-1]
    q, k = draw(2, tokens, 1, 3)
    v, dout = draw(2, tokens, 2, 4)
    inputs = DeltaRuleInputs(q, k, v, draw(tokens, 2).sigmoid(), -draw(tokens, 2).square() / 8)

    def whole_sequence(*tensors):
        out, _ = run_chunk(DeltaRuleInputs(*(tensor[None] for tensor in tensors)), v.new_zeros(1, 2, 3, 4))
        return out[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "DELTA_RULE_CHUNK", 3)
        patch.setattr(segments, "_plan", segments._plan.__wrapped__)
        actual = [segments.forward(inputs, batch), *segments.backward(dout, inputs, batch)]
    assert_close(actual, one_sequence_at_a_time(whole_sequence, inputs, rows, dout))
