"""Tests that each format of a checkpoint either trains or is refused by name, in plan and in train alike."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from lora_ops.loading import acceptance, pretrained
from tests.lora_ops.saved_files import read_json, read_tensors
from tests.tokenizer import byte_tokenizer
from tests.workspace import save_model, spawn


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(read_json(path) | changes))


def change_weights(folder, change):
    """Replace a model's tensors by what `change` returns for them."""
    path = Path(folder, "model.safetensors")
    save_file(change(read_tensors(path)), path, {"format": "pt"})


@pytest.fixture
def model_copy(mlkit, model):
    return Path(shutil.copytree(model, "model_copy"))


@pytest.fixture
def refusal(mlkit, train):
    """Return a function that checks that plan and train refuse a model alike, and gives the message and hint."""

    def refuse(folder, exit_code=2, **options):
        planned = mlkit("optimize plan", model=folder, **options).error(exit_code)
        assert train(model=folder, **options).error(exit_code)["message"] == planned["message"]
        return f"{planned['message']} {planned['hint']}"

    return refuse


@pytest.fixture
def loss(mlkit, data):
    return lambda **options: mlkit("optimize eval", data=data, dtype="float32", **options).result["loss"]


@pytest.mark.parametrize(
    ("changes", "exit_code", "words"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, 2, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, 2, "AWQ"),
        ({"quantization_config": {"quant_method": "exl2"}}, 2, "exl2"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, 4, "pip install compressed-tensors"),
        ({"quantization": {"group_size": 64, "bits": 4}}, 2, "MLX"),
        ({"model_type": "from_the_future"}, 2, "from_the_future"),
        ({"model_type": "t5"}, 2, "causal"),
        ({"model_type": "bert"}, 2, "encoder"),
        ({"model_type": "qwen2_audio", "text_config": {"model_type": "llama"}}, 2, "qwen2_audio"),
        ({"hidden_size": 25}, 2, "attention heads"),
        ({"num_key_value_heads": 3}, 2, "key-value heads"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 100.0}}, 2, "novel"),
        ({"tie_word_embeddings": False}, 2, "lm_head"),
    ],
)
def test_plan_and_train_refuse_the_same_configs(model_copy, refusal, monkeypatch, changes, exit_code, words):
    monkeypatch.setattr(acceptance, "is_installed", lambda module: False)
    change_config(model_copy, **changes)
    assert words in refusal(model_copy, exit_code)


@pytest.mark.parametrize(("name", "words"), [("pytorch_model.bin", "save_pretrained"), ("model.Q4_0.gguf", "GGUF")])
def test_other_kinds_of_file_are_named(model_copy, refusal, name, words):
    (model_copy / "model.safetensors").rename(model_copy / name)
    assert words in refusal(model_copy)


def test_a_missing_shard_is_named(model_copy, refusal):
    (model_copy / "model.safetensors").unlink()
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_copy)).save_pretrained(
        model_copy, max_shard_size="20KB"
    )
    last = max(model_copy.glob("*.safetensors"))
    last.unlink()
    assert last.name in refusal(model_copy)


@pytest.mark.slow
def test_a_config_may_ask_for_flash_attention(model_copy, loss, model):
    change_config(model_copy, attn_implementation="flash_attention_2", _attn_implementation="flash_attention_2")
    assert loss(model=model_copy) == loss(model=model)


def test_tensors_of_another_shape_are_explained(model_copy, train):
    change_config(model_copy, intermediate_size=1000)
    assert "shapes that its config.json gives" in train(model=model_copy).error(2)["message"]


def test_scales_that_the_config_does_not_mention_are_not_ignored(model_copy, refusal):
    change_weights(model_copy, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    assert "FP8" in refusal(model_copy)


@pytest.mark.slow
def test_plan_checks_a_model_in_a_process_without_torch(model_copy):
    change_config(model_copy, model_type="t5")
    errors = spawn("optimize", "plan", "--model", model_copy, "--json").communicate()[1]
    assert "does not load as a causal language model" in errors


def test_a_plan_says_that_train_needs_the_models_own_code(model_copy, mlkit):
    change_config(
        model_copy, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    assert "--trust-remote-code" in mlkit("optimize plan", model=model_copy).result["warnings"][0]


def save_fp8_and_dense_models():
    """Save a model with FP8 weights in `fp8`, and one with the values that they stand for in `dense`."""
    dense = save_model(Path("dense"), hidden_size=32, intermediate_size=64)
    shutil.copytree(dense, "fp8")
    tensors = read_tensors(dense / "model.safetensors")
    stored = {}
    values = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = 2.0 ** torch.randint(-4, 0, [size // 16 for size in tensors[name].shape])
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        values[name] = stored[name].float() * spread
    unused = {"mtp.up_proj.weight": stored[name].clone(), "mtp.up_proj.weight_scale_inv": scales.clone()}
    change_weights("fp8", lambda tensors: tensors | stored | unused)
    change_weights(dense, lambda tensors: tensors | values)
    change_config("fp8", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})


@pytest.mark.slow
def test_fp8_weights_train_and_merge_as_the_values_that_they_stand_for(mlkit, train, loss, refusal):
    save_fp8_and_dense_models()
    assert loss(model="fp8") == pytest.approx(loss(model="dense"), rel=1e-5)
    assert "FP8" in refusal("fp8", quantize="nf4")
    assert "cannot be streamed" in refusal("fp8", stream_weights="on")
    trained = train(model="fp8", max_steps=2, output="tuned").result
    assert trained["path"] == "fused"
    assert "dequantized" in trained["warnings"][0]
    merged = mlkit("optimize merge", adapter="tuned", output="merged", dtype="float32").result
    assert any("such as mtp.up_proj" in warning for warning in merged["warnings"])
    assert loss(model="merged") == pytest.approx(loss(adapter="tuned"), rel=1e-4)


@pytest.mark.slow
def test_an_8_bit_model_trains_on_the_path_that_was_planned(mlkit, train, model, loss):
    in_8_bits = BitsAndBytesConfig(load_in_8bit=True)
    AutoModelForCausalLM.from_pretrained(model, quantization_config=in_8_bits).save_pretrained("int8")
    byte_tokenizer().save_pretrained("int8")
    planned = mlkit("optimize plan", model="int8").result
    assert "8-bit" in planned["path_reason"]
    assert train(model="int8", max_steps=2).result["path"] == planned["path"] == "general"
    assert mlkit("optimize merge", adapter="out", output="merged", dtype="float32").code == 0
    assert {tensor.dtype for tensor in load_file("merged/model.safetensors").values()} == {torch.float32}
    # bitsandbytes also rounds the activations to 8 bits, which the merged model does not.
    tuned_loss = loss(adapter="out")
    effect_of_training = abs(loss(model="int8") - tuned_loss)
    assert abs(loss(model="merged") - tuned_loss) < 0.1 * effect_of_training


@pytest.mark.slow
def test_a_4_bit_model_may_list_its_dense_modules_by_older_names(train, loss):
    dense = save_model(Path("dense"), "gemma3", hidden_size=64, intermediate_size=64, head_dim=16)
    skipped = ["lm_head", "model.vision_tower", "model.language_model.layers.1.mlp"]
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)
    AutoModelForImageTextToText.from_pretrained(dense, quantization_config=in_4_bits).save_pretrained("nf4")
    byte_tokenizer().save_pretrained("nf4")
    expected = loss(model="nf4")

    older = ["lm_head", "vision_tower", "language_model.model.layers.1.mlp"]
    change_config("nf4", quantization_config=in_4_bits.to_dict() | {"llm_int8_skip_modules": older})
    assert loss(model="nf4") == expected
    assert train(model="nf4", max_steps=1).result["path"] == "fused"


def test_a_sentencepiece_tokenizer_names_its_library(model_copy, train, monkeypatch):
    monkeypatch.setattr(pretrained, "is_installed", lambda module: False)
    (model_copy / "tokenizer.json").unlink()
    (model_copy / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    assert "pip install sentencepiece" in train(model=model_copy).error(2)["hint"]
