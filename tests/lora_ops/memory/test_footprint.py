"""The estimates against the allocator. The activations here outweigh the weights, so they cannot hide behind them."""

import pytest
import torch

from lora_ops import optimize_model
from lora_ops.backprop.frozen import resident_bytes
from lora_ops.backprop.general import checkpoint_all_but
from lora_ops.backprop.patch import engine_of
from lora_ops.memory import host
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import Saving
from lora_ops.memory.setup import ranks_of
from lora_ops.memory.shape import KNOWN_ARCHITECTURES, Shape
from lora_ops.training.meter import measuring_peak
from tests.models import tiny_model, tiny_peft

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


def measured_peak(model, tokens):
    ids = torch.ones(1, tokens, dtype=torch.long)
    model(input_ids=ids[:, :3], labels=ids[:, :3]).loss.backward()
    with measuring_peak(ids.device) as peak:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return resident_bytes(model) + 3 * sum(p.nbytes for p in model.parameters() if p.requires_grad) + peak.bytes


def assert_within_5_percent(model, tokens, monkeypatch):
    engine = engine_of(optimize_model(model))
    footprint, layers = engine.footprint(engine.choose_path()), engine.shape.layers
    for saving in (Saving(layers), Saving(1), Saving(0), Saving(0, offload=True)):
        monkeypatch.setattr(engine, "_saving", lambda *_, saving=saving: saving)
        estimate = footprint.setup.resident_bytes + footprint.step_bytes(tokens, saving)
        assert estimate == pytest.approx(measured_peak(model, tokens), rel=0.05), saving


@pytest.mark.parametrize("tokens", [150, 1100])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("architecture", SHAPES)
def test_every_policy_is_estimated_within_5_percent(architecture, adapter, tokens, monkeypatch):
    assert_within_5_percent(
        tiny_peft(architecture, ADAPTERS[adapter], **SHAPES[architecture]).cpu(), tokens, monkeypatch
    )


def test_16_bits_are_estimated_within_5_percent(monkeypatch):
    assert_within_5_percent(tiny_peft("qwen3", dtype=torch.bfloat16, **SHAPES["qwen3"]).cpu(), 200, monkeypatch)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("architecture", SHAPES)
def test_the_baselines_are_estimated_within_5_percent(architecture, adapter, checkpointing):
    model, twin = (tiny_peft(architecture, ADAPTERS[adapter], **SHAPES[architecture]).cpu() for _ in range(2))
    engine = engine_of(optimize_model(twin))
    ours, kept = engine.footprint(engine.choose_path()), 0 if checkpointing else engine.shape.layers
    checkpoint_all_but(model.get_base_model(), kept)
    estimate = ours.setup.resident_bytes + PeftFootprint(ours.setup, ours.tiling).step_bytes(600, Saving(kept))
    assert estimate == pytest.approx(measured_peak(model, 600), rel=0.05)


@pytest.mark.parametrize("architecture", sorted(KNOWN_ARCHITECTURES))
@pytest.mark.parametrize("tied", [False, True])
def test_parameters_are_counted_exactly(architecture, tied):
    model = tiny_model(architecture, tie_word_embeddings=tied)
    shape = Shape.from_config(model.config.to_dict())
    assert shape.parameters == model.num_parameters()
    adapter = sum(rank * sum(shape.projections[name]) for name, rank in ranks_of(shape, None, 4).items())
    assert shape.layers * adapter == tiny_peft(architecture).get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(("limit", "expected"), [("1000", 600), ("max", 10**9)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, limit, expected):
    for name, text in {
        "memory.max": limit,
        "memory.current": "700",
        "memory.stat": "anon 1\ninactive_file 300",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 10**9}))
    assert host.available_host_bytes() == expected
