"""Adapters that PEFT can make and mlkit cannot train give PEFT's log-probabilities, in a session and in `predict`."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from lora_ops.inference.generator import Generator
from lora_ops.loading.assembly import load_for_evaluation
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import find_pretrained
from mlkit_core.progress import Progress
from session_ops.backends import model_cache
from session_ops.backends.interface import LocalModelConfig
from tests.crossing.checkpoints import save_checkpoint
from tests.lora_ops.inference.helpers import completions
from tests.models import FAMILIES, tiny_model
from tests.tokenizer import VOCABULARY, byte_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
PROMPT = [5, 6, 7, 8, 9]


def as_a_session_loads(model, adapter):
    options = {"device": "cpu", "dtype": "auto", "quantize": "none", "trust_remote_code": False}
    wanted = LocalModelConfig(name=str(model), adapter=adapter and str(adapter), **options)
    return model_cache.load(wanted, with_adapter=True, has_images=False, progress=Progress()).generator


def as_predict_loads(model, adapter):
    pretrained = find_pretrained(str(model), str(adapter))
    hardware = choose_hardware(HardwareConfig(device="cpu", dtype="float32"), pretrained.spec, pretrained.lora)
    loaded = load_for_evaluation(pretrained, hardware, None, Progress(), only_generates=True)
    return Generator({None: loaded}, warn=print)


with_each_loader = pytest.mark.parametrize("load", [as_a_session_loads, as_predict_loads])


def save_in_bfloat16(family, folder, **overrides):
    tiny_model(family, vocab_size=VOCABULARY, **FAMILIES[family] | overrides).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def assert_generates_as_peft(load, auto_class, folder, lora):
    """Save an adapter with these settings for the model in `folder`, and compare mlkit's log-probabilities."""
    torch.manual_seed(0)
    base = auto_class.from_pretrained(folder / "model", dtype=torch.float32)
    reference = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=4, **lora)).eval()
    for name, parameter in reference.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.2)
    reference.save_pretrained(folder / "adapter", save_embedding_layers=False)

    (reply,) = completions(load(folder / "model", folder / "adapter"), [PROMPT], stop_ids=())
    ids = torch.tensor(PROMPT + reply.token_ids)
    log_probs = reference(input_ids=ids[None]).logits[0, len(PROMPT) - 1 : -1].log_softmax(dim=1)
    expected = log_probs.gather(1, ids[len(PROMPT) :, None])[:, 0]
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@with_each_loader
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj"], "lora_bias": True},
        {"target_modules": ["in_proj"], "lora_bias": True},
    ],
    ids=["tied embeddings", "general path", "transformers' runner"],
)
def test_on_a_model_whose_matrices_would_be_narrowed(load, lora, tmp_path):
    save_in_bfloat16("lfm2", tmp_path / "model", tie_word_embeddings=True)
    assert_generates_as_peft(load, AutoModelForCausalLM, tmp_path, lora)


@with_each_loader
@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"modules_to_save": ["multi_modal_projector"]}], ids=str)
def test_on_a_vision_tower_too(load, lora, tmp_path):
    save_checkpoint("gemma3_text", "multimodal", tmp_path / "model")
    assert_generates_as_peft(load, AutoModelForImageTextToText, tmp_path, lora | {"target_modules": ["q_proj"]})


def test_4_bit_weights_that_are_stored_as_floats_are_not_kept_dequantized(tmp_path):
    save_in_bfloat16("llama", tmp_path / "dense", hidden_size=64, intermediate_size=128)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.bfloat16)
    quantized = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", device_map="cpu", quantization_config=config)
    quantized.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    runner = as_a_session_loads(Path(tmp_path, "model"), adapter=None)._runner
    assert runner._replayer is None
