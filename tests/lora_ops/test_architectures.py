"""Checks each family's spec against transformers and PEFT, and `plan` against `train`."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.registry import FAMILIES as DESCRIBED
from lora_ops.architectures.registry import describe, text_config
from lora_ops.architectures.spec import AttentionSpec
from lora_ops.loading.configs import find_described
from tests.models import FAMILIES, MULTIMODAL, tiny_config, tiny_model
from tests.workspace import save_model, write_jsonl

SOURCE = Path(__file__).parents[2]
WIDER = {"hidden_size": 64, "intermediate_size": 192, "shared_intermediate_size": 192}


def test_every_described_family_is_tested():
    assert {name.split()[0] for name in FAMILIES} == DESCRIBED.keys() - {"gpt2"}


def test_the_limit_of_gpt_oss_comes_from_its_config():
    config = tiny_config("gpt_oss", swiglu_limit=1.5, **FAMILIES["gpt_oss"])
    _attention, experts = describe(config.to_dict()).layers[0].bodies
    assert experts.activation.limit == 1.5


def test_only_architectures_knows_a_model_type():
    quoted_model_type = re.compile("|".join(f'"{name}"' for name in DESCRIBED))
    for package in ("lora_ops", "session_ops", "cli"):
        for path in (SOURCE / package).rglob("*.py"):
            if "architectures" not in path.parts:
                assert not quoted_model_type.search(path.read_text()), path


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
@pytest.mark.parametrize("tied", [False, True])
def test_parameters_are_counted_exactly(family, tied):
    model = tiny_model(family, tie_word_embeddings=tied, **FAMILIES.get(family, {}))
    assert describe(model.config.to_dict()).parameters == model.num_parameters()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_counts_what_transformers_builds(preset):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text_config(PRESETS[preset].config)))
    spec = describe(PRESETS[preset].config)
    assert spec.exact
    assert spec.not_fused_because is None
    assert spec.parameters == model.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL])
@pytest.mark.exhaustive
def test_plan_fills_in_an_omitted_key_as_transformers_does(family, tmp_path):
    full_config = json.loads(tiny_config(family, **FAMILIES.get(family, {})).to_json_string(use_diff=False))
    for key in text_config(full_config).keys() - {"model_type", "hidden_size"}:
        config = copy.deepcopy(full_config)
        del text_config(config)[key]
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            expected = describe(AutoConfig.from_pretrained(tmp_path).to_dict())
            expected_parameters = expected.parameters
        except Exception:  # noqa: BLE001 - This key's default does not go with the other tiny sizes.
            continue
        if any(body.heads % body.kv_heads for body in expected.bodies if isinstance(body, AttentionSpec)):
            continue  # This default gives a model that cannot run, which plan refuses.
        _name, _config, actual = find_described(str(tmp_path))
        assert actual.parameters == expected_parameters, key
        assert actual.not_fused_because == expected.not_fused_because, key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (*FAMILIES, *MULTIMODAL)),
        ("gpt_oss", {"targets": "all-linear,experts", "quantize": "nf4", "memory": "recompute"}),
        ("qwen3_moe", {"targets": "gate_proj,up_proj", "quantize": "nf4", "memory": "offload"}),
        ("qwen3_moe", {"targets": "q_proj,v_proj"}),
        ("qwen3_5_moe_text", {"targets": "gate_up_proj,down_proj", "quantize": "nf4"}),
        ("gemma4", {"targets": "q_proj,v_proj", "quantize": "nf4"}),
        ("llama", {"targets": "all-linear,lm_head"}),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_plan_and_train_agree(mlkit, tmp_path, family, options):
    model = save_model(tmp_path / "model", family, **FAMILIES.get(family, {}) | WIDER)
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": "The quick brown fox jumps over a lazy dog. " * 10}])
    sizes = {"rank": 4, "max_length": 400, "batch_size": 1, "device": "cpu", "dtype": "float32"}
    planned = mlkit("optimize plan", model=model, **sizes | options).result
    trained = mlkit("optimize train", plan=planned["optimization_run_id"], data=data, output="out").result
    for key in (
        "path",
        "path_reason",
        "autograd_blocks",
        "adapted_modules",
        "trainable_parameters",
        "memory",
        "quantize",
    ):
        assert planned[key] == trained[key], key
    assert planned["path"] == "fused"

    saved_tensors = load_file("out/adapter_model.safetensors").values()
    assert sum(tensor.numel() for tensor in saved_tensors) == planned["trainable_parameters"]

    # The plan allows for one expert getting every token, and gpt-oss's experts hold the most memory for each token.
    lowest_ratio = 0.85 if family == "gpt_oss" else 0.9
    assert lowest_ratio <= trained["peak_bytes"] / planned["peak_bytes"] <= 1.05

    evaluated = mlkit("optimize eval", adapter="out", data=data, max_length=400, dtype="float32").result
    assert evaluated["loss"] < trained["first_loss"]


@pytest.mark.slow
def test_experts_that_are_left_out_are_named_with_the_way_to_adapt_them(mlkit, train, tmp_path):
    model = save_model(tmp_path / "model", "gpt_oss", **FAMILIES["gpt_oss"])
    for result in (mlkit("optimize plan", model=model).result, train(model=model, max_steps=1).result):
        assert "experts are not adapted" in result["warnings"][0]
        assert "--targets all-linear,experts" in result["warnings"][0]
    refusal = train(model=model, output="other", targets="experts", dropout=0.1).error(2)
    assert "dropout" in refusal["message"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "qwen3_moe"])
def test_plan_measures_a_model_with_several_kinds_of_layer(mlkit, tmp_path, family):
    model = save_model(tmp_path / "model", family, **FAMILIES[family] | WIDER)
    options = {"max_length": 200, "batch_size": 1, "device": "cpu", "dtype": "float32", "measure": True}
    result = mlkit("optimize plan", model=model, **options).result
    assert 0 < result["measurement"]["gradient_error"] < 1e-4
    assert 0.9 <= result["peak_bytes"] / result["parts"]["mlkit"]["total"] <= 1.05


@pytest.mark.slow
def test_a_run_that_passes_its_memory_limit_says_so(train, tmp_path):
    model = save_model(tmp_path / "model", "cohere")
    options = {"max_steps": 1, "memory": "keep", "device": "cpu"}
    peak_bytes = train(model=model, **options).result["peak_bytes"]
    limited = train(model=model, output="limited", memory_limit=peak_bytes * 2 // 3, **options).result
    assert "passed --memory-limit" in limited["warnings"][-1]
