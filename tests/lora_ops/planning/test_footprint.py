import pytest
import torch

from lora_ops import optimize_model
from lora_ops.backprop.patch import engine_of
from lora_ops.planning import host
from lora_ops.training.meter import measuring_peak
from tests.models import tiny_peft


@pytest.mark.parametrize("memory", ["keep", "recompute"])
@pytest.mark.parametrize(
    ("architecture", "tokens", "dropout", "dtype"),
    [("llama", 300, 0.0, torch.float32), ("qwen3", 1500, 0.1, torch.float32), ("qwen2", 700, 0.1, torch.bfloat16)],
)
def test_the_estimate_bounds_the_measured_step(architecture, tokens, dropout, dtype, memory):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64, "num_hidden_layers": 4, "vocab_size": 3000}
    model = optimize_model(tiny_peft(architecture, {"lora_dropout": dropout}, dtype, **sizes).cpu(), memory)
    ids, engine = torch.ones(1, tokens + 1, dtype=torch.long), engine_of(model)
    model(input_ids=ids[:, :2], labels=ids[:, :2]).loss.backward()
    with measuring_peak(ids.device) as peak:
        model(input_ids=ids, labels=ids).loss.backward()
    estimate = engine.footprint(engine.choose_path()).step_bytes(tokens, model.mlkit_report.kept_layers)
    assert peak.bytes <= estimate <= 2 * peak.bytes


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
