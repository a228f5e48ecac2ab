"""Each of these tests fails if another library changes a private name that loading, export or the metrics use.

sacrebleu's private methods are covered by `test_metrics.py`, which compares the scores with the library's own.
"""

import subprocess
import sys

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import model as peft_lora
from peft.tuners.lora.layer import ParamWrapper
from torch import nn
from torch.nn.utils import parametrize
from transformers import AddedToken, AutoConfig, AutoModelForCausalLM, GenerationConfig, modeling_utils
from transformers.utils import hub

from lora_ops.engine.weights.files import TensorFile
from lora_ops.export.base_files import _token_as_json
from lora_ops.inference.generation_config import add_stop_tokens
from lora_ops.loading import adapters, quantization, weights
from lora_ops.loading.prequantized import forget_quantizer
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.renaming import parameter_names, tensors_by_parameter_name
from tests.models import FAMILIES, tiny_model
from tests.workspace import save_model


def test_a_missing_file_is_none(model):
    pretrained = Pretrained(str(model), None, trust_remote_code=False)
    assert pretrained.find_file("config.json") == model / "config.json"
    assert pretrained.find_file("absent.json") is None
    assert "_raise_exceptions_for_connection_errors" in hub.cached_files.__code__.co_varnames


def test_the_renaming_rules_stack_the_experts(tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])
    skeleton = AutoModelForCausalLM.from_pretrained(folder)
    tensors, computed = tensors_by_parameter_name([TensorFile(folder / "model.safetensors")], skeleton)
    assert tensors.keys() == skeleton.state_dict().keys()
    assert not computed
    name = next(name for name in tensors if name.endswith("experts.gate_up_proj"))
    assert torch.equal(tensors[name].read(), skeleton.get_parameter(name).flatten())


def test_the_renaming_rules_follow_older_names():
    names = parameter_names(["language_model.model.norm.weight"], tiny_model("gemma3"))
    assert names == {"model.language_model.norm.weight"}


def test_a_model_lists_the_checkpoint_keys_that_it_ignores():
    patterns = adapters._ignored_checkpoint_keys(tiny_model("gemma4_text", **FAMILIES["gemma4_text"]))
    assert any("k_proj" in pattern for pattern in patterns)


def test_a_configs_choice_of_attention_can_be_dropped(model):
    config = AutoConfig.from_pretrained(model, attn_implementation="flash_attention_2")
    built = AutoModelForCausalLM.from_config(weights._with_default_attention(config))
    assert built.config._attn_implementation == "sdpa"


def test_transformers_opens_files_through_the_function_that_is_replaced(model, monkeypatch):
    backends = []
    real_open = weights.safe_open

    def recording_open(*arguments, **options):
        backends.append(options["backend"])
        return real_open(*arguments, **options)

    monkeypatch.setattr(weights, "safe_open", recording_open)
    with weights._reading_instead_of_mapping():
        AutoModelForCausalLM.from_pretrained(model)
    assert set(backends) == {"pread"}


def test_transformers_preallocates_through_the_function_that_is_replaced(model, monkeypatch):
    calls = []
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", lambda *arguments: calls.append(arguments))
    with weights._without_dense_preallocation():
        AutoModelForCausalLM.from_pretrained(model, device_map={"": "cpu"})
    assert not calls
    AutoModelForCausalLM.from_pretrained(model, device_map={"": "cpu"})
    assert calls


def test_a_quantizers_conversions_are_forgotten_with_it(model):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    assert hasattr(loaded, "_weight_conversions")
    loaded.hf_quantizer = object()
    forget_quantizer(loaded)
    assert "_weight_conversions" not in vars(loaded)


@pytest.mark.parametrize("mark", [None, "is_loaded_in_4bit", "is_loaded_in_8bit"])
def test_peft_looks_for_bitsandbytes_only_in_a_quantized_model(monkeypatch, mark):
    lookups = []
    monkeypatch.setattr(peft_lora, "is_bnb_available", lambda: lookups.append("8-bit"))
    monkeypatch.setattr(peft_lora, "is_bnb_4bit_available", lambda: lookups.append("4-bit"))
    base = tiny_model("llama")
    if mark:
        setattr(base, mark, True)
    adapters.add_new_adapter(base, LoraConfig(target_modules=["q_proj"]), seed=0)
    assert set(lookups) == ({"4-bit", "8-bit"} if mark else set())


def test_peft_applies_an_update_to_experts_through_the_method_that_is_replaced():
    assert "_activate_lora" in ParamWrapper.forward.__code__.co_names


def test_a_parametrization_can_be_hidden():
    module = parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Identity())
    stand_in = nn.Parameter(torch.zeros(2, 2))
    with quantization._without_parametrizations(module, {"weight": stand_in}):
        assert not parametrize.is_parametrized(module)
        assert module.weight is stand_in
    assert parametrize.is_parametrized(module, "weight")
    assert module.weight is module.parametrizations.weight.original


def test_an_added_token_is_written_with_the_keys_that_transformers_reads():
    token = AddedToken("<new>", lstrip=True, special=True)
    read_back = AddedToken(**_token_as_json(token))
    assert read_back.content == "<new>"
    assert read_back.lstrip
    assert read_back.special


def test_added_stop_tokens_are_no_longer_taken_from_the_models_config():
    config = GenerationConfig.from_model_config(tiny_model("llama", eos_token_id=2).config)
    assert config._from_model_config
    add_stop_tokens(config, {2, 7})
    assert config.eos_token_id == [2, 7]
    assert not config._from_model_config


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU can use the library")
@pytest.mark.exhaustive
def test_without_a_gpu_qwen3_5_loads_without_flash_linear_attention():
    program = """
import sys
from lora_ops.loading.weights import hiding_unusable_gpu_kernels
with hiding_unusable_gpu_kernels():
    import transformers.models.qwen3_5.modeling_qwen3_5
print([name for name in sys.modules if name.partition(".")[0] == "fla"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
