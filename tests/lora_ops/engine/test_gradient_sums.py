"""Checks that a gradient to which many sequences add is summed in float32, whatever the compute dtype.

In each test every sequence adds the same amount to a shared token. A bfloat16 sum stops growing after 256 such terms.
"""

import pytest
import torch

from lora_ops.engine.blocks import segments
from lora_ops.engine.blocks.convolution import CausalConvolution
from lora_ops.engine.blocks.interface import Batch, Compute
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.memory.tiling import tiling_for

SEQUENCE_COUNT = 320
ONE_FOR_EACH_LATER_SEQUENCE = (1,) * (SEQUENCE_COUNT - 1)
ROWS = Rows((2, *ONE_FOR_EACH_LATER_SEQUENCE), torch.device("cpu"), shared=(0, *ONE_FOR_EACH_LATER_SEQUENCE))
"""Each of these sequences has two tokens, and they all share the first."""
TOKENS = SEQUENCE_COUNT + 1


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_attention_sums_key_and_value_gradients_in_float32(softcap):
    def key_and_value_gradients(dtype):
        q = torch.ones(TOKENS, 1, 8, dtype=dtype)
        k = torch.zeros_like(q)
        v = torch.zeros_like(q)
        v[0] = 1
        options = AttentionOptions(scale=1.0, softcap=softcap)
        out, lse = REFERENCE.attention_forward(q, k, v, ROWS, options)
        return REFERENCE.attention_backward(torch.ones_like(q), q, k, v, out, lse, ROWS, options)[1:]

    expected = [each.bfloat16() for each in key_and_value_gradients(torch.float64)]
    torch.testing.assert_close(list(key_and_value_gradients(torch.bfloat16)), expected)


BATCH = Batch(Compute(REFERENCE, torch.bfloat16, tiling_for("cpu")), ROWS, rope={})


def test_a_convolution_sums_in_float32():
    module = torch.nn.Conv1d(1, 1, kernel_size=2, dtype=torch.bfloat16)
    torch.nn.init.ones_(module.weight)
    dy = torch.ones(TOKENS, 1, dtype=torch.bfloat16)
    dy[0] = 0
    assert CausalConvolution(module).backward(dy, BATCH)[0].item() == SEQUENCE_COUNT


@pytest.mark.slow
def test_the_delta_rule_sums_in_float32():
    ones = torch.ones(TOKENS, 1, 1, dtype=torch.bfloat16)
    # Only the first token writes, and nothing decays. So every output is the first token's value.
    beta = torch.zeros(TOKENS, 1)
    beta[0] = 1
    dout = ones.clone()
    dout[0] = 0
    gradients = segments.backward(dout, DeltaRuleInputs(ones, ones, ones, beta, torch.zeros_like(beta)), BATCH)
    assert gradients.v[0].item() == SEQUENCE_COUNT
