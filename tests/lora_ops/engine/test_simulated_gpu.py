"""The CUDA path without a GPU: the real engine on `meta` tensors, at the widths of real models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.models import llama_8b, random_model, with_adapter
from benchmarks.simulated_gpu import (
    adapted_preset,
    count_layers,
    leave_in_files,
    random_rows,
    rows_with,
    trace_step,
    trace_wave,
)
from benchmarks.tracing import META, tracing
from lora_ops.architectures.presets import PRESETS
from lora_ops.data.examples import Example, TokenSequence
from lora_ops.engine import offload
from lora_ops.engine.blocks.interface import Compute
from lora_ops.engine.frozen import resident_bytes
from lora_ops.engine.patch import engine_of
from lora_ops.engine.weights.prefetch import Prefetcher
from lora_ops.engine.weights.transfer import GpuTransfer
from lora_ops.kernels.interface import REFERENCE
from lora_ops.kernels.rows import upload
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.memory.tiling import GPU_TILING
from lora_ops.model.batching import packed_tokens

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
    """Replace the folder's fixture of this name, so that these tests use a GPU's own tile sizes."""


@pytest.fixture(scope="module")
def llama():
    return with_adapter(llama_8b(3, torch.bfloat16, META))


def assert_within_the_plan(model, rows, memory, gpu_has_flash=True, least=0.7):
    trace = trace_step(model, rows, memory, gpu_has_flash)
    engine = engine_of(model)
    with tracing(gpu_has_flash):  # The plan depends on the kernels that this GPU gets.
        footprint = engine.footprint(engine.choose_path())
    tokens = packed_tokens([Example("rows", tuple(rows))], shares_prefixes=True)
    planned = footprint.step_bytes(tokens, CheckpointPolicy.of(memory, engine.report.layers))
    assert engine.report.path == "fused"
    assert trace.faults == []
    assert least * planned < trace.peak_bytes <= planned
    return trace


@pytest.mark.parametrize("memory", ["keep", "recompute", "offload"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.slow
def test_a_step_stays_on_the_device_and_within_its_plan(llama, batch, memory):
    trace = assert_within_the_plan(llama, random_rows(*BATCHES[batch]), memory)
    names = [kernel.name for kernel in trace.middle_layer]
    assert names.count("attention._backward_kv" if "prefix" in batch else "_flash_attention_backward") == 1


@pytest.mark.parametrize(
    "preset", ["QWEN_3_8B", pytest.param("GEMMA_2_9B", marks=pytest.mark.exhaustive), "GEMMA_3_4B"]
)
@pytest.mark.slow
def test_so_do_other_families(preset):
    model = with_adapter(random_model(preset, 6, torch.bfloat16, META))
    assert_within_the_plan(model, random_rows(8, 64, 4000), "recompute")


@pytest.mark.parametrize(
    ("preset", "dtype", "gpu_has_flash", "changes"),
    [
        ("LLAMA_3_1_8B", torch.float16, False, {}),
        ("LLAMA_3_1_8B", torch.float32, True, {}),
        ("GEMMA_4_26B_A4B", torch.bfloat16, True, {"enable_moe_block": False}),
    ],
    ids=["a T4", "float32", "heads of 512"],
)
@pytest.mark.parametrize("batch", ["one row", "8 rows after a long prefix"])
@pytest.mark.slow
def test_so_does_attention_that_flash_cannot_take(preset, dtype, gpu_has_flash, changes, batch):
    model = with_adapter(random_model(preset, 6 if changes else 2, dtype, META, **changes))
    trace = assert_within_the_plan(model, random_rows(*BATCHES[batch]), "recompute", gpu_has_flash)
    last_layer = list(trace.layers.values())[-1]
    expected = "attention._backward_kv" if changes else "_scaled_dot_product_efficient_attention_backward"
    assert expected in {kernel.name for kernel in last_layer}


@pytest.mark.slow
def test_so_does_a_softcap_in_bfloat16_without_tritons_attention():
    model = with_adapter(random_model("GEMMA_2_9B", 2, torch.bfloat16, META))
    assert_within_the_plan(model, random_rows(1, 8192), "recompute", gpu_has_flash=False, least=0.6)


@pytest.mark.parametrize("memory", ["keep", "recompute"])
@pytest.mark.parametrize("batch", ["one row", "64 rows after a long prefix"])
@pytest.mark.parametrize(
    ("preset", "nf4"),
    [("QWEN_3_30B_A3B", False), ("QWEN_3_30B_A3B", True), ("GPT_OSS_20B", False), ("QWEN_3_5_9B", False)],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_so_do_experts_and_linear_attention(preset, nf4, batch, memory):
    # With the real vocabulary, the head's tiles would hide the layers' workspace.
    model = adapted_preset(preset, 3, nf4, vocab_size=2048)
    # The plan for linear attention has room for the worst tree of prefixes, which the next test comes near.
    assert_within_the_plan(model, random_rows(*BATCHES[batch]), memory, least=0.6 if "3_5" in preset else 0.7)


@pytest.mark.slow
def test_so_does_linear_attention_with_a_branch_in_every_chunk():
    pairs = []
    for row in random_rows(56, own=66, shared=64):
        other_ids = row.token_ids.copy()
        other_ids[-2] += 1
        pairs += [row, TokenSequence(other_ids, row.supervised)]
    assert_within_the_plan(adapted_preset("QWEN_3_5_9B", 3, vocab_size=2048), pairs, "recompute", least=0.85)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_no_layer_of_any_preset_takes_many_launches_or_makes_the_host_wait(preset):
    layers = count_layers(preset, rows_with(4096, 13))
    assert layers
    for layer in layers:
        assert 40 < len(layer.kernels) <= (200 if preset == "QWEN_3_30B_A3B" else 300), layer.kind
        assert layer.host_syncs == 0, layer.kind


@pytest.mark.parametrize("nf4", [False, True])
@pytest.mark.slow
def test_a_moes_launches_do_not_depend_on_its_number_of_experts(nf4):
    def kernel_names(experts):
        model = adapted_preset("QWEN_3_30B_A3B", 3, nf4, num_experts=experts)
        return [kernel.name for kernel in trace_step(model, rows_with(4096, 13), "keep").middle_layer]

    assert kernel_names(16) == kernel_names(128)


@pytest.mark.parametrize("rows", [1, 13, 15, 1024])
@pytest.mark.slow
def test_linear_attention_takes_any_number_of_rows_at_once(rows):
    counts = count_layers("QWEN_3_5_9B", rows_with(4096, rows))[0].as_json()
    assert counts["kind"] == "linear_attention"
    assert counts["launches"] <= 250
    assert 5e9 < counts["bytes"] <= 10e9
    assert counts["host_syncs"] == 0


@pytest.mark.slow
def test_many_rows_after_one_prefix_take_one_call_for_every_32():
    counts = count_layers("QWEN_3_5_9B", random_rows(64, own=48, shared=1000))[0].as_json()
    assert counts["launches"] <= 320
    assert counts["host_syncs"] == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_counts_are_printed_as_json():
    flags = ["--model", "GEMMA_2_9B", "--tokens", "4096", "--rows", "13", "--json"]
    command = [sys.executable, "-m", "benchmarks.simulated_gpu", *flags]
    layers = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))["layers"]
    assert [layer["kind"] for layer in layers] == ["sliding_attention", "full_attention"]
    assert layers[0].keys() == {"kind", "launches", "host_syncs", "bytes"}


def trace_streamed_70b(layers, memory, pinned_bytes=0):
    """A step of eight rows of 2,048 tokens, in two micro-batches."""
    base = random_model("LLAMA_3_70B_INSTRUCT", layers, torch.bfloat16, META)
    streamed = leave_in_files(base)
    model = with_adapter(base)
    rows = random_rows(8, 2048)
    return model, trace_wave(model, [rows[:4], rows[4:]], memory, streamed, pinned_bytes)


@pytest.mark.parametrize(
    ("layers", "memory", "pinned_bytes"),
    [(4, "offload", 0), (4, "recompute", 2**32), pytest.param(80, "offload", 0, marks=pytest.mark.exhaustive)],
)
@pytest.mark.slow
def test_a_streamed_70b_stays_within_its_plan_and_copies_while_it_computes(
    mlkit, tmp_path, layers, memory, pinned_bytes
):
    config = PRESETS["LLAMA_3_70B_INSTRUCT"].config | {"num_hidden_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"device": "cuda", "memory_limit": "12GiB", "stream_weights": "on", "memory": memory}
    plan = mlkit("optimize plan", model=tmp_path, **options).result
    assert plan["fits"] is True
    assert plan["rows_per_pass"] == 4
    assert plan["streaming"]["waves_per_step"] == 1

    model, trace = trace_streamed_70b(layers, memory, pinned_bytes)
    peak = resident_bytes(model) + plan["parts"]["mlkit"]["optimizer"] + trace.peak_bytes
    assert trace.faults == []
    assert 0.9 * plan["peak_bytes"] < peak <= plan["peak_bytes"]
    # Each layer is copied twice, and each of the head's tiles once. Only the first has nothing to be hidden behind.
    assert len(trace.overlaps) == 2 * layers + 8
    assert trace.overlaps[0] == 0
    assert min(trace.overlaps[1:]) >= 8


@pytest.mark.parametrize(
    ("target", "name", "mistake", "fault"),
    [
        (GpuTransfer, "wait_for", lambda *_: None, "races with work on another stream"),
        (GpuTransfer, "mark_computation", lambda _: torch.cuda.Event(), "copy_ races with work on another stream"),
        (offload, "_finish_copy", lambda _, copying: copying.clear(), "freed while a copy may still use it"),
        (Prefetcher, "prefetch", lambda *_: None, None),
    ],
    ids=["no wait for a copy", "no wait for the kernels", "no wait before freeing", "no prefetch"],
)
@pytest.mark.slow
def test_the_simulation_notices_copies_that_are_out_of_order(monkeypatch, target, name, mistake, fault):
    monkeypatch.setattr(target, name, mistake)
    _, trace = trace_streamed_70b(2, "offload")
    assert any(fault in each for each in trace.faults) if fault else set(trace.overlaps) == {0}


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
    assert trace.host_syncs.total() == 1
