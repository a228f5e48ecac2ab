"""The CUDA path without a GPU: the real engine on `meta` tensors, at the widths of real models."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.models import llama_8b, random_model, with_adapter
from benchmarks.simulated_gpu import META, random_rows, trace_step, tracing
from lora_ops.data.examples import Example
from lora_ops.engine.blocks.interface import Compute
from lora_ops.engine.micro_batches import packed_tokens
from lora_ops.engine.patch import engine_of
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.rows import upload
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.memory.tiling import GPU_TILING

BATCHES = {
    "one row": (1, 4097),
    "just over a chunk": (1, 4100),
    "short rows": (8, 130),
    "8 rows after a long prefix": (8, 64, 4000),
    "64 rows after a long prefix": (64, 64, 4000),
}
H100_MULTIPROCESSORS = 132


@pytest.fixture(autouse=True)
def small_tiles():
    """In place of the folder's fixture: these tests take a GPU's own tiling."""


@pytest.fixture(scope="module")
def llama():
    return with_adapter(llama_8b(3, torch.bfloat16, META))


def assert_within_the_plan(model, rows, memory):
    trace, engine = trace_step(model, rows, memory), engine_of(model)
    policy = CheckpointPolicy.of(memory, engine.report.layers)
    planned = engine.footprint(engine.choose_path()).step_bytes(
        packed_tokens([Example("rows", tuple(rows))], sharing=True), policy
    )
    assert (engine.report.path, trace.faults) == ("fused", [])
    assert 0.7 * planned < trace.peak_bytes <= planned
    return trace


@pytest.mark.parametrize("memory", ["keep", "recompute", "offload"])
@pytest.mark.parametrize("batch", BATCHES)
def test_a_step_stays_on_the_device_and_within_its_plan(llama, batch, memory):
    trace = assert_within_the_plan(llama, random_rows(*BATCHES[batch]), memory)
    assert "_flash_attention_backward" in {kernel.name for kernel in trace.middle_layer}


@pytest.mark.parametrize(
    "preset", ["QWEN_3_8B", pytest.param("GEMMA_2_9B", marks=pytest.mark.exhaustive), "GEMMA_3_4B"]
)
def test_so_do_other_families(preset):
    model = with_adapter(random_model(preset, 6, torch.bfloat16, META))
    assert_within_the_plan(model, random_rows(8, 64, 4000), "recompute")


def test_dropout_needs_nothing_from_the_host():
    assert_within_the_plan(with_adapter(llama_8b(3, torch.bfloat16, META), dropout=0.1), random_rows(1, 4097), "keep")


@pytest.mark.parametrize("tokens", [1024, 4096])
def test_every_grid_fills_the_gpu(llama, tokens):
    layer = trace_step(llama, random_rows(1, tokens + 1), "keep").middle_layer
    assert min(kernel.programs for kernel in layer if kernel.programs) >= H100_MULTIPROCESSORS


def test_a_layers_launches_and_traffic(llama):
    layer = trace_step(llama, random_rows(1, 4097), "keep").middle_layer
    assert sum(kernel.is_compute_bound for kernel in layer) == 2 * 7 + 2
    assert len(layer) <= 70
    assert 2e9 < sum(kernel.bytes for kernel in layer if not kernel.is_compute_bound) <= 3.3e9


def test_the_simulation_notices_what_it_is_there_for(llama):
    x = torch.empty(4, device=META)
    with tracing() as trace:
        x[upload(torch.tensor([1]), META)]
        assert trace.faults == []
        x[torch.tensor([1])]
        with (
            engine_of(llama)
            .choose_path()
            .layers[0]
            .one_pass(META, Compute(REFERENCE, torch.float32, GPU_TILING), False)
        ):
            torch.tensor([1]).to(META)
        with pytest.raises(RuntimeError, match="meta"):
            x.sum().item()
    assert trace.faults == ["aten.index mixes devices", "aten._to_copy makes the host wait in a layer"]
