"""Counts what a decoding step asks of a GPU, on `meta` tensors at Llama-8B's widths."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.models import llama_8b, with_adapter
from benchmarks.simulated_gpu import adapted_preset, trace_decoding
from benchmarks.tracing import META
from lora_ops.inference.sampling import Sampling

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("rows", "sampling"), [(1, {}), (5, {"temperature": 1, "top_p": 0.9})], ids=str)
def test_a_step_takes_few_launches_waits_once_and_keeps_its_shapes(rows, sampling):
    model = with_adapter(llama_8b(32, torch.bfloat16, META))
    first, second = trace_decoding(model, rows, Sampling(max_tokens=4, **sampling), steps=2)
    assert second.faults == []
    assert 32 * 10 < len(second.kernels) <= 700
    assert second.host_waits == 1
    assert second.kernels == first.kernels
    assert second.graph_shape == first.graph_shape


@pytest.mark.parametrize("nf4", [False, True])
def test_a_moe_decodes_with_the_same_launches_for_any_experts_and_can_be_replayed(nf4):
    def second_step(experts):
        model = adapted_preset("QWEN_3_30B_A3B", 2, nf4, num_experts=experts)
        first, second = trace_decoding(model, 5, Sampling(max_tokens=4), steps=2)
        assert second.faults == []
        assert second.host_waits == 1
        assert second.graph_shape == first.graph_shape
        return [kernel.name for kernel in second.kernels]

    assert second_step(16) == second_step(128)
