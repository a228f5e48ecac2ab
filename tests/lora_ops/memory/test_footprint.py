"""Compares the estimates of a step's memory with the allocator. The weights are left out, so they hide no error."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_ops import optimize_model
from lora_ops.architectures.execution import Precision, choose_execution
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.registry import describe
from lora_ops.engine.general import checkpoint_all_but
from lora_ops.engine.meter import measuring_peak
from lora_ops.engine.patch import engine_of
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy
from lora_ops.memory.planner import Budget, Planner, estimate
from mlkit_core.spelling import ToolNames, spelled_for_tools
from tests.models import FAMILIES, family_peft, slow_except_llama, tiny_peft

SHAPES = {
    "llama": {"hidden_size": 128, "intermediate_size": 352, "head_dim": 32, "num_hidden_layers": 4, "vocab_size": 2500},
    "qwen3": {"hidden_size": 96, "intermediate_size": 256, "head_dim": 48, "num_hidden_layers": 3, "vocab_size": 700},
    "qwen2": {"hidden_size": 64, "intermediate_size": 512, "head_dim": 16, "num_hidden_layers": 2, "vocab_size": 4000},
}
ADAPTERS = {
    "rank 8": {"r": 8},
    "rank 64, dropout": {"r": 64, "lora_dropout": 0.1},
    "q and v": {"r": 16, "target_modules": ["q_proj", "v_proj"]},
}
WIDER = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "shared_intermediate_size": 384,
    "head_dim": 32,
    "moe_intermediate_size": 96,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "sliding_window": 2048,
}


def measured_step(model, tokens, shared=0):
    """Return the peak of a step, after a short first step has allocated the gradients.

    With `shared`, the last token belongs to a second sequence, which begins with that many tokens of the first.
    """
    ids = torch.randint(3, 97, (1, tokens + 1), generator=torch.Generator().manual_seed(0))
    labels = ids
    if shared:
        ids = ids[:, :tokens].repeat(2, 1)
        ids[1, shared] = 2
        labels = ids.clone()
        labels[1, shared + 2 :] = -100
    model(input_ids=ids[:1, :3], labels=ids[:1, :3], use_cache=False).loss.backward()
    with measuring_peak(ids.device) as peak:
        model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
    return peak.bytes


def fractions_of_the_estimate(model, tokens, shared):
    """Yield the measured peak divided by the estimated one, under each kind of checkpointing policy."""
    engine = engine_of(optimize_model(model.cpu()))
    footprint = engine.footprint(engine.choose_path())
    layers = engine.report.layers
    for policy in (
        CheckpointPolicy(layers),
        CheckpointPolicy(1),
        CheckpointPolicy(0),
        CheckpointPolicy(0, offload=True),
    ):
        with patch.object(engine.policy, "choose", return_value=policy):
            measured = measured_step(model, tokens, shared)
        yield measured / footprint.step_bytes(tokens, policy)


def assert_bounded(model, tokens, shared=0):
    fractions = list(fractions_of_the_estimate(model, tokens, shared))
    assert min(fractions) >= 0.8, fractions
    assert max(fractions) <= 1.03, fractions


@pytest.mark.parametrize("tokens", [150, 1100])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("architecture", SHAPES)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_estimate_bounds_every_policy_closely(architecture, adapter, tokens):
    assert_bounded(tiny_peft(architecture, ADAPTERS[adapter], **SHAPES[architecture]), tokens)


@pytest.mark.parametrize("family", slow_except_llama(FAMILIES))
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_estimate_bounds_every_family(family):
    # The estimate for the delta rule has room for shared prefixes, which it needs more memory for.
    assert_bounded(family_peft(family, **WIDER), 600, shared=70 if family.startswith("qwen3_5") else 0)


@pytest.mark.slow
def test_the_estimate_bounds_experts_that_get_every_token():
    assert_bounded(family_peft("qwen3_moe without normalizing", **WIDER, num_experts=2), 600)


@pytest.mark.slow
def test_the_estimate_bounds_a_16_bit_step(monkeypatch):
    # With AVX-512 but no bfloat16 instructions, oneDNN keeps float32 copies of its operands. A GPU has no such copies.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_bounded(tiny_peft("qwen3", dtype=torch.bfloat16, **SHAPES["qwen3"]), 200)


@pytest.mark.parametrize("family", ["qwen3", "lfm2", "qwen3_moe"])
@pytest.mark.slow
def test_the_estimate_bounds_the_float32_sums_of_16_bit_gradients(family):
    assert_bounded(family_peft(family, torch.float16, **WIDER), 200)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("architecture", SHAPES)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_baselines_are_estimated_within_10_percent(architecture, adapter, checkpointing):
    model = tiny_peft(architecture, ADAPTERS[adapter], **SHAPES[architecture]).cpu()
    engine = engine_of(optimize_model(copy.deepcopy(model)))
    ours = engine.footprint(engine.choose_path())
    kept = 0 if checkpointing else engine.report.layers
    checkpoint_all_but(model.get_base_model(), kept)
    estimated = PeftFootprint(ours.setup, ours.tiling).step_bytes(600, CheckpointPolicy(kept))
    assert estimated == pytest.approx(measured_step(model, 600), rel=0.1)


def preset_footprint(preset, device="cuda"):
    spec = describe(PRESETS[preset].config)
    execution = choose_execution(spec, None, Precision("bfloat16", "bfloat16"))
    return estimate(spec, LoraSpec(), execution, device, quantized=False, shards=1, threads=2, native=False)


@settings(max_examples=60)
@given(
    footprint=st.builds(preset_footprint, st.sampled_from(sorted(PRESETS)), st.sampled_from(["cpu", "cuda"])),
    tokens=st.sampled_from([128, 512, 4096, 8192, 65536]) | st.integers(1, 20_000),
    policy=st.sampled_from([CheckpointPolicy(0, offload=True), CheckpointPolicy(0), CheckpointPolicy(5)]),
)
def test_more_tokens_never_need_less(footprint, tokens, policy):
    assert footprint.step_bytes(tokens, policy) < footprint.step_bytes(tokens + 1, policy)


def test_pinned_memory_is_taken_in_blocks_and_must_fit_the_host():
    footprint = preset_footprint("LLAMA_3_1_8B")
    assert footprint.offloaded_bytes(32768) == 8192 * 2**20
    assert footprint.offloaded_bytes(32769) == (8192 + 32) * 2**20
    planner = Planner(footprint, Budget(24 * 2**30, host_bytes=8 * 2**30), "auto", 32769)
    assert not planner.fits()
    assert not planner.choose(1).fits
    assert planner.longest_sequence() == 32768
    assert replace(planner, budget=Budget(24 * 2**30, host_bytes=9 * 2**30)).fits()


def test_remedies_are_spelled_for_the_front_end():
    planner = Planner(preset_footprint("LLAMA_3_1_8B"), Budget(12 * 2**30), "auto", 1024)
    assert list(planner.remedies()) == ["--quantize nf4", "--nproc 2 --shard"]

    arguments = {"--quantize": "quantize", "--nproc": "nproc", "--shard": "shard"}
    with spelled_for_tools(ToolNames(arguments, tools={})):
        assert list(planner.remedies()) == ["quantize=nf4", "nproc=2 shard=true"]
