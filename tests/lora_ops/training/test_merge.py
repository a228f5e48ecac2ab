import math
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests.workspace import save_model

IDS = torch.arange(3, 20)[None]
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")


def assert_merged_logits_match(model, adapter):
    base = AutoModelForCausalLM.from_pretrained(model)
    before, expected = base(IDS).logits, PeftModel.from_pretrained(base, adapter)(IDS).logits
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"dora": True}])
def test_the_merged_model_stands_alone(train, mlkit, model, data, options):
    train(**options)
    assert not mlkit("optimize merge", adapter="out", output="merged").result["untied_embeddings"]
    assert_merged_logits_match(model, "out")
    merged, adapted = (
        mlkit("optimize eval", data=data, dtype="float32", **source).result
        for source in ({"model": "merged"}, {"adapter": "out"})
    )
    assert merged["loss"] == pytest.approx(adapted["loss"], rel=1e-5)
    assert merged["perplexity"] == math.exp(merged["loss"])
    assert merged["supervised_tokens"] == 3 * 55 + 10
    assert "259" not in Path("merged/generation_config.json").read_text()
    assert "260" in Path("merged/generation_config.json").read_text()  # <|im_end|>


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_on_tied_weights_unties_them(mlkit, model, lora):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(task_type="CAUSAL_LM", **lora))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained("foreign")
    assert mlkit("optimize merge", adapter="foreign", output="merged").result["untied_embeddings"]
    assert_merged_logits_match(model, "foreign")


def test_merge_guards_its_inputs_and_output(train, mlkit, model):
    train(max_steps=1)
    for output in ("out", model):
        assert mlkit("optimize merge", adapter="out", output=output, overwrite=True).error(2)["code"] == "bad_path"
    assert mlkit("optimize merge", adapter="out", output=".").error(2)["code"] == "output_exists"
    assert mlkit("optimize merge", adapter="none", output="merged").error(3)["code"] == "adapter_not_found"


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str)
def test_an_adapter_for_another_model_is_refused(train, mlkit, data, tmp_path, other):
    train(max_steps=1, targets="q_proj")
    model = save_model(tmp_path / "other", **other)
    assert mlkit("optimize eval", adapter="out", model=model, data=data).error(2)["code"] == "bad_adapter"


def test_whole_modules_are_not_trained_in_16_bits(train, model):
    config = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained("foreign")
    assert "--dtype float32" in train(adapter="foreign", dtype="bfloat16").error(2)["hint"]
    assert train(adapter="foreign", max_steps=1).code == 0
