"""Tests adapters that other programs, or older versions of them, have saved."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora_ops.saved_files import adapter_in_out, read_tensors  # noqa: F401
from tests.workspace import save_model

WEIGHTS = Path("out/adapter_model.safetensors")


@pytest.fixture
def evaluate(mlkit, data):
    """Return a function that runs `optimize eval` on an adapter."""
    return lambda adapter="out": mlkit("optimize eval", adapter=adapter, data=data, dtype="float32")


class MakesAFolder:
    """Creates the folder `ran` if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.slow
@pytest.mark.usefixtures("adapter_in_out")
def test_a_pickled_adapter_loads_and_runs_no_code(evaluate):
    expected = evaluate().result["loss"]
    torch.save(load_file(WEIGHTS), "out/adapter_model.bin")
    WEIGHTS.unlink()
    assert evaluate().result["loss"] == expected

    torch.save({"weight": MakesAFolder()}, "out/adapter_model.bin")
    assert evaluate().error(2)["code"] == "bad_adapter"
    assert not Path("ran").exists()


def test_an_mlx_adapter_is_named(evaluate):
    Path("mlx").mkdir()
    Path("mlx/adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}))
    save_file({"model.layers.0.self_attn.q_proj.lora_a": torch.ones(24, 8)}, "mlx/adapters.safetensors")
    assert "MLX" in evaluate("mlx").error(2)["message"]


@pytest.mark.slow
def test_lora_on_the_k_of_a_layer_that_reuses_k_is_unused(train, evaluate):
    train(model=save_model(Path("gemma"), "gemma4"), max_steps=1, targets="q_proj,k_proj")
    expected = evaluate().result["loss"]
    tensors = read_tensors(WEIGHTS)
    first_k = {name: tensor for name, tensor in tensors.items() if "layers.0.self_attn.k_proj" in name}

    def add_to_layer(index):
        added = {name.replace("layers.0", f"layers.{index}"): tensor.clone() for name, tensor in first_k.items()}
        save_file(tensors | added, WEIGHTS)

    add_to_layer(2)
    result = evaluate().result
    assert result["loss"] == expected
    assert "layers.2.self_attn.k_proj" in result["warnings"][0]

    add_to_layer(9)  # The model has no such layer, so this is another model's adapter.
    assert evaluate().error(2)["code"] == "bad_adapter"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_adapter_on_nf4_experts_replies_as_its_merged_model(train, mlkit, data):
    train(model=save_model(Path("moe"), "qwen3_moe"), quantize="nf4", dtype="float32", lr=0.05, max_steps=2)
    mlkit("optimize merge", adapter="out", output="merged")
    for name, source in {"adapter": {"adapter": "out"}, "merged": {"model": "merged"}}.items():
        mlkit("optimize predict", data=data, output=f"{name}.jsonl", max_tokens=6, dtype="float32", **source)
    assert Path("adapter.jsonl").read_text() == Path("merged.jsonl").read_text()
