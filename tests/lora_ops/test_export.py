"""Tests what `optimize export` hands to llama.cpp. Stand-ins for its converters zip their input."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from lora_ops.export.base_files import _update_tokenizer_config
from lora_ops.export.chat_formats import ChatFormat
from lora_ops.export.decoding import GreedyDecoding
from lora_ops.export.gguf import for_adapter_converter
from mlkit_core.progress import Progress
from tests.images import save_vision_model
from tests.lora_ops.saved_files import adapter_in_out, read_json  # noqa: F401
from tests.tokenizer import CHATML, byte_tokenizer

CONVERTER = """
import shutil, sys
target = sys.argv[sys.argv.index("--outfile") + 1]
shutil.move(shutil.make_archive(target, "zip", sys.argv[1]), target)
if "q8_0" in sys.argv:
    sys.exit("Model Tiny is not supported")
if "--mmproj" in sys.argv and "llava" in open(sys.argv[1] + "/config.json").read():
    sys.exit("The tower is not supported")
"""


@pytest.fixture
def export(mlkit, tmp_path_factory, monkeypatch):
    """Return a function that runs `optimize export` with the stand-in converters."""
    folder = tmp_path_factory.mktemp("llama.cpp")
    for name in ("convert_hf_to_gguf.py", "convert_lora_to_gguf.py"):
        (folder / name).write_text(CONVERTER)
    monkeypatch.setenv("LLAMA_CPP_DIR", str(folder))
    return lambda **options: mlkit("optimize export", **{"adapter": "out", "output": "gguf"} | options)


def converter_input(result):
    """Unpack the folder that the stand-in converter was given, and return its path."""
    zipfile.ZipFile(result["files"][0]).extractall("seen")
    return Path("seen")


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "has_projector"), [("idefics3", True), ("llava", False)])
def test_a_vision_model_gets_its_projector_or_a_warning(train, export, model_type, has_projector):
    train(model=save_vision_model("vision", model_type), max_steps=1)
    result = export().result
    assert Path("gguf/mmproj-model.gguf").exists() == has_projector
    assert result["files"][-1].endswith("mmproj-model.gguf") == has_projector
    assert any("for text only" in warning for warning in result.get("warnings", [])) != has_projector


@pytest.mark.parametrize("tokenizer_adds_it", [True, False])
def test_a_templates_bos_is_sent_once(tokenizer_adds_it):
    tokenizer = byte_tokenizer("{{ bos_token }}" + CHATML)
    if not tokenizer_adds_it:
        tokenizer.backend_tokenizer.post_processor = None
    chat = ChatFormat(tokenizer, None, Progress())
    assert chat.adds_bos == tokenizer_adds_it
    assert ("<s>" in chat.modelfile("model.gguf", GreedyDecoding([]))) != tokenizer_adds_it


@pytest.mark.slow
def test_the_trained_format_reaches_the_converter(train, export):
    train(max_steps=1, system='Be "brief".')
    seen = converter_input(export().result)
    config = read_json(seen / "tokenizer_config.json")
    assert config["eos_token"] == "<|im_end|>"
    assert config["add_bos_token"] is False
    tokenizer = AutoTokenizer.from_pretrained(seen)
    assert len(tokenizer.encode("a")) == 1
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert prompt == '<|im_start|>system\nBe "brief".<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n'
    modelfile = Path("gguf/Modelfile").read_text()
    for part in (
        "FROM ./model.gguf\n",
        'PARAMETER stop "<|im_end|>"',
        '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}"""',
    ):
        assert part in modelfile


@pytest.mark.slow
def test_an_adapters_scale_is_folded_into_b(train, export):
    train(max_steps=2, rslora=True, rank=4)
    result = export(format="gguf-adapter", output="a.gguf").result
    assert "<|im_end|>, which the base model does not stop on" in result["warnings"][0]
    seen = load_file(converter_input(result) / "adapter_model.safetensors")
    for name, tensor in load_file("out/adapter_model.safetensors").items():
        torch.testing.assert_close(seen[name], tensor * (2 if "lora_B" in name else 1))
    train(max_steps=1, dora=True, overwrite=True)
    assert "--format gguf." in export(format="gguf-adapter").error(2)["hint"]


@pytest.mark.slow
@pytest.mark.usefixtures("adapter_in_out")
def test_a_type_that_the_converter_lacks_is_made_by_llama_quantize(export):
    quantizer = Path(os.environ["LLAMA_CPP_DIR"], "llama-quantize")
    quantizer.write_text('#!/bin/sh\ntest -s "$1" && printf %s "$3" > "$2"\n')
    quantizer.chmod(0o755)
    gguf = export(gguf_type="q4_k_m").result["files"][0]
    assert Path(gguf).read_text() == "Q4_K_M"


def test_the_adapter_converter_cannot_read_granites_layers_through_transformers(tmp_path):
    config = {"model_type": "granitemoehybrid", "layer_types": ["attention"]}
    (tmp_path / "config.json").write_text(json.dumps(for_adapter_converter(config)))
    with pytest.raises(ValueError, match="as-written"):
        AutoConfig.from_pretrained(tmp_path)
    assert for_adapter_converter({"model_type": "llama"}) == {"model_type": "llama"}


@pytest.mark.slow
@pytest.mark.usefixtures("adapter_in_out")
def test_a_failure_leaves_nothing_and_nothing_is_overwritten(export, monkeypatch):
    assert "Tiny is not supported" in export(gguf_type="q8_0").error(1)["message"]
    assert not Path("gguf").exists()
    Path("Modelfile").write_text("mine")
    assert export(output=".").error(2)["code"] == "output_exists"
    assert export(output=".", overwrite=True, gguf_type="q8_0").code == 1
    assert Path("Modelfile").read_text() == "mine"
    monkeypatch.delenv("LLAMA_CPP_DIR")
    assert "LLAMA_CPP_DIR" in export().error(4)["hint"]


@pytest.mark.slow
def test_cards_have_the_metrics_and_no_path(train, mlkit, model, tmp_path):
    loss = train(eval_fraction=0.2, rank=4).result["eval_loss"]
    mlkit("optimize merge", adapter="out", output="merged")
    for folder, library in (("out", "peft"), ("merged", "transformers")):
        text = Path(folder, "README.md").read_text()
        assert ModelCard(text).data.library_name == library
        assert f"{loss:.6g}" in text
        assert "chats.jsonl" in text
        assert "| rank | 4 |" in text
        assert str(tmp_path.parent) not in text
    Path("out/README.md").write_text("Mine")
    train(overwrite=True, max_steps=1)
    assert Path("out/README.md").read_text() == "Mine"
    assert Path("out/MODEL_CARD.md").exists()


def test_an_adapters_added_tokens_reach_the_files_that_converters_read():
    tokenizer = byte_tokenizer()
    config = {"added_tokens_decoder": {str(number): {} for number in tokenizer.added_tokens_decoder}}
    tokenizer.add_tokens(["<new>"])
    _update_tokenizer_config(config, tokenizer)
    assert config["added_tokens_decoder"][str(len(tokenizer) - 1)]["content"] == "<new>"


@pytest.mark.slow
@pytest.mark.usefixtures("adapter_in_out")
def test_overwriting_a_gguf_leaves_a_users_modelfile(export):
    export(output="a.gguf")
    assert Path(export(output="b.gguf", overwrite=True).result["files"][1]).name == "Modelfile"
    Path("Modelfile").write_text("mine")
    assert Path(export(output="b.gguf", overwrite=True).result["files"][1]).name == "Modelfile.mlkit"
    assert Path("Modelfile").read_text() == "mine"
