import json
import shlex
from pathlib import Path
from typing import get_args

import pytest
import yaml

from lora_ops.architectures.presets import PRESETS, PresetName
from lora_ops.training import trial
from tests.workspace import save_model, write_jsonl

GIB = 2**30
# The language models' parameter counts, and the adapter's parameters for each unit of rank.
PUBLISHED = {
    "LLAMA_3_70B_INSTRUCT": (70_553_706_496, 12_943_360),
    "LLAMA_3_1_8B": (8_030_261_248, 2_621_440),
    "LLAMA_3_2_1B": (1_235_814_400, 704_512),
    "LLAMA_3_2_3B": (3_212_749_824, 1_519_616),
    "QWEN_2_5_CODER_32B": (32_763_876_352, 8_388_608),
    "QWEN_2_5_7B": (7_615_616_512, 2_523_136),
    "QWEN_3_8B": (8_190_735_360, 2_727_936),
    "MISTRAL_7B_V0_3": (7_248_023_552, 2_621_440),
    "GEMMA_2_9B": (9_241_705_984, 3_376_128),
    "QWEN_3_30B_A3B": (30_532_122_624, 62_281_728),
    "QWEN_3_5_9B": (8_953_803_264, 2_704_896),
    "QWEN_3_5_27B": (26_895_998_464, 7_295_488),
    "GEMMA_3_4B": (3_880_263_168, 1_862_656),
    "GEMMA_4_26B_A4B": (25_233_141_760, 1_249_920),
    "GPT_OSS_20B": (20_914_757_184, 497_664),
    "SMOLLM2_135M_INSTRUCT": (134_515_008, 305_280),
}


@pytest.fixture
def plan(mlkit):
    return lambda *flags, **options: mlkit("optimize plan", *flags, **options)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 5}
    return save_model(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("preset", get_args(PresetName))
def test_presets_have_their_published_size(plan, preset):
    result = plan(model=preset, gpu="H200", rank=1).result
    assert (result["parameters"], result["trainable_parameters"]) == PUBLISHED[preset]
    assert plan(model=PRESETS[preset].hub_id, gpu="h200", rank=1).result == result


def test_the_parts_are_what_arithmetic_gives(plan):
    result = plan(model="LLAMA_3_70B_INSTRUCT", gpu="A100 80GB", quantize="nf4", memory="recompute").result
    ours = result["parts"]["mlkit"]
    baseline = result["parts"]["peft_checkpointing"]
    assert ours["weights"] / GIB == pytest.approx(36.8, abs=0.01)
    assert ours["adapter"] == 4 * 16 * 12_943_360
    assert ours["optimizer"] == 12 * 16 * 12_943_360
    layer_inputs = 80 * result["rows_per_pass"] * 2048 * 8192 * 2
    assert layer_inputs < ours["activations"] < 1.2 * layer_inputs
    assert result["peak_bytes"] == ours["total"]
    assert result["baseline"] == "peft_checkpointing"
    assert result["baseline_peak_bytes"] == baseline["total"]
    assert result["vram_peak_memory_savings_pct"] == round(100 - 100 * result["peak_bytes"] / baseline["total"], 1)
    assert result["basis"] == "estimated"
    assert result["fits"] is True


def test_less_memory_gives_slower_policies_and_shorter_rows(plan):
    options = {"model": "LLAMA_3_1_8B", "gpu": "H100", "max_length": 16384, "stream_weights": "off"}
    results = [plan(memory_limit=f"{size}GiB", **options).result for size in (80, 40, 23.5, 20, 16)]
    assert [each["memory"] for each in results] == ["keep", "mixed", "recompute", "offload", "offload"]
    for each in results:
        assert each["fits"] == (each["peak_bytes"] + each["overhead_bytes"] <= each["budget_bytes"])
    longest = results[3]["max_sequence_length"]
    fits = [plan(**options | {"memory_limit": "20GiB", "max_length": longest + more}).result["fits"] for more in (0, 1)]
    assert fits == [True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"model": "LLAMA_3_70B_INSTRUCT", "gpu": "H100", "stream_weights": "off"},
        {"model": "LLAMA_3_70B_INSTRUCT", "gpu": "RTX4090", "stream_weights": "off"},
        {"model": "LLAMA_3_70B_INSTRUCT", "gpu": "RTX3060", "max_length": 32768},
        {"model": "LLAMA_3_1_8B", "gpu": "L4", "memory": "keep", "max_length": 8192},
        {"model": "QWEN_2_5_7B", "device": "cpu", "dtype": "float32", "memory_limit": "20GiB", "stream_weights": "off"},
    ],
)
def test_each_remedy_makes_the_run_fit(plan, options):
    result = plan(**options).result
    assert result["fits"] is False
    assert len(result["would_fit_with"]) > 1
    for remedy in result["would_fit_with"]:
        flags, _, replaced = remedy.partition(" in place of ")
        changed = {word[2:].replace("-", "_") for word in shlex.split(f"{flags} {replaced}") if word.startswith("--")}
        kept = {
            key: value
            for key, value in options.items()
            if key not in changed | {"device"} - {"device" * (not replaced)}
        }
        assert plan(*shlex.split(flags), **kept).result["fits"], remedy


@pytest.mark.parametrize(
    "options",
    [{"memory": "keep"}, {"memory": "offload"}, {"quantize": "nf4"}, {"dtype": "float32", "weight_dtype": "bfloat16"}],
)
def test_train_follows_the_plan_to_its_peak(plan, mlkit, wide_model, tmp_path, options):
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{n} is a number. " * 40} for n in range(2)])
    sizes = {"rank": 4, "max_length": 400, "batch_size": 1, "device": "cpu", "dtype": "float32"}
    planned = plan(model=wide_model, **sizes | options).result
    trained = mlkit("optimize train", plan=planned["optimization_run_id"], data=data, output="out").result
    assert trained["peak_bytes"] == pytest.approx(planned["peak_bytes"], rel=0.05)
    assert [trained[key] for key in ("memory", "quantize", "weight_dtype")] == [
        planned[key] for key in ("memory", "quantize", "weight_dtype")
    ]
    assert yaml.safe_load(Path("out/mlkit_settings.yaml").read_text())["rank"] == 4


@pytest.mark.parametrize("device", [{"gpu": "RTX4090"}, {"device": "cuda", "memory_limit": "12GiB"}], ids=str)
def test_a_70b_fits_a_small_gpu_by_streaming(plan, device):
    result = plan(model="LLAMA_3_70B_INSTRUCT", **device).result
    assert result["fits"] is True
    assert result["weight_dtype"] == "bfloat16"
    assert result["quantize"] == "none"
    layer_bytes = 2 * 855_638_016
    head_bytes = 2 * 128_256 * 8192
    assert result["streaming"]["read_bytes_per_step"] == 2 * result["streamed_layers"] * layer_bytes + head_bytes
    # One more resident layer would not fit.
    assert 0 <= result["budget_bytes"] - result["peak_bytes"] - result["overhead_bytes"] < layer_bytes
    assert result["parts"]["peft"]["weights"] == 2 * result["parameters"]
    assert any("assumes that the host can pin" in each for each in result["warnings"])
    out = plan(model="LLAMA_3_70B_INSTRUCT", json=False, **device).out
    assert all(words in out for words in ("streamed", "reading", "no waiting from", "wait for the disk", "(estimated)"))
    assert max(map(len, out.splitlines())) <= 80


def test_a_plan_that_does_not_stream_gives_the_longest_sequence_for_resident_weights(plan):
    settings = {"model": "LLAMA_3_1_8B", "gpu": "RTX4090", "max_length": 512}
    by_default = plan(**settings).result
    resident = plan(**settings, stream_weights="off").result
    assert by_default["streamed_layers"] == 0
    assert by_default["max_sequence_length"] == resident["max_sequence_length"]
    assert plan(**settings, stream_weights="on").result["max_sequence_length"] > resident["max_sequence_length"]


def test_a_plan_says_when_only_the_overhead_is_too_much(plan):
    settings = {"model": "LLAMA_3_1_8B", "device": "cuda", "stream_weights": "off", "memory": "recompute"}
    settings |= {"batch_size": 1}
    peak = plan(**settings, memory_limit="80GiB").result["peak_bytes"]
    for limit, is_said in ((peak, True), (peak - 1, False)):
        result = plan(**settings, memory_limit=limit).result
        assert result["fits"] is False
        assert any("tensors alone fit" in each for each in result["warnings"]) == is_said


def test_reading_is_hidden_once_the_forward_pass_takes_as_long(plan):
    result = plan(model="LLAMA_3_70B_INSTRUCT", gpu="RTX4090", stream_weights="on").result
    # A weight takes 2 bytes and 2 operations a token, so the number of weights cancels out.
    assert result["streamed_layers"] == 80
    assert result["streaming"]["tokens_to_hide_host_reads"] == 165e12 / 25e9
    assert result["streaming"]["tokens_to_hide_disk_reads"] == pytest.approx(165e12 / 3e9, abs=1)
    moe = plan(model="QWEN_3_30B_A3B", gpu="RTX4090", stream_weights="on", targets="q_proj").result
    assert 10 < moe["streaming"]["tokens_to_hide_host_reads"] / (165e12 / 25e9) < 16


def test_a_model_that_fits_is_not_streamed_and_a_huge_step_goes_in_waves(plan):
    fitting = plan(model="LLAMA_3_1_8B", gpu="RTX4090").result
    assert fitting["streamed_layers"] == 0
    assert fitting["streaming"] is None
    huge = plan(model="LLAMA_3_70B_INSTRUCT", gpu="RTX4090", batch_size=512).result
    assert huge["fits"] is True
    assert huge["streaming"]["waves_per_step"] > 1
    tight = plan(model="LLAMA_3_70B_INSTRUCT", device="cuda", memory_limit="10GiB", max_length=1024, batch_size=52)
    # Memory holds 26 rows at once, but a wave takes only whole micro-batches.
    assert tight.result["rows_per_pass"] == 5
    assert tight.result["streaming"]["waves_per_step"] == 3


def test_flags_outrank_a_plan(plan, train, model):
    plan_id = plan(model=model, rank=4, device="cpu", dtype="float16").result["optimization_run_id"]
    assert train(plan=plan_id, rank=2).result["weight_dtype"] == "float32"
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert train(plan="plan-0", output="other").error(3)["code"] == "plan_not_found"


def test_train_refuses_before_it_reads_the_weights(train, wide_model, tmp_path):
    folder = tmp_path / "no-weights"
    folder.mkdir()
    for file in (*wide_model.glob("*.json"), *wide_model.glob("*.jinja")):
        (folder / file.name).write_bytes(file.read_bytes())
    error = train(model=folder, memory_limit="5MiB", rank=4, stream_weights="off").error(1)
    assert error["code"] == "does_not_fit"
    assert "--quantize nf4" in error["hint"]


@pytest.mark.parametrize(("memory", "quantize"), [("keep", "none"), ("offload", "nf4")])
@pytest.mark.slow
def test_measuring_agrees_with_the_estimate_and_with_extrapolation(plan, wide_model, monkeypatch, memory, quantize):
    options = {"max_length": 300, "batch_size": 1, "device": "cpu", "dtype": "float32", "measure": True}
    whole = plan(model=wide_model, memory=memory, quantize=quantize, **options).result
    assert whole["basis"] == "measured"
    assert whole["measurement"]["layers_run"] == 5
    assert 0 < whole["measurement"]["gradient_error"] < 1e-4
    assert whole["peak_bytes"] == pytest.approx(whole["parts"]["mlkit"]["total"], rel=0.05)

    monkeypatch.setitem(trial.MAX_FLOPS, "cpu", 0)
    part = plan(model=wide_model, memory=memory, quantize=quantize, **options).result
    assert part["basis"] == "extrapolated"
    assert "extrapolated" in part["warnings"][0]
    for key in ("peak_bytes", "baseline_peak_bytes"):
        assert part[key] == pytest.approx(whole[key], rel=0.05)


def test_the_table_has_bars_and_says_that_it_is_an_estimate(plan):
    out = plan(model="QWEN_2_5_CODER_32B", gpu="T4", stream_weights="off", json=False).out
    assert all(words in out for words in ("█", "(estimated)", "would fit with", "float16 weights"))
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("options", "exit_code", "words"),
    [
        ({}, 2, "LLAMA_3_70B_INSTRUCT"),
        ({"model": "LLAMA_3_70B"}, 3, "Did you mean LLAMA_3_70B_INSTRUCT"),
        ({"model": "./nowhere"}, 3, "no folder"),
        ({"model": "QWEN_3_8B", "gpu": "Z80"}, 2, "H100"),
        ({"model": "QWEN_3_8B", "targets": "q_prj"}, 2, "q_proj"),
        ({"model": "QWEN_3_8B", "dtype": "float16", "weight_dtype": "float32"}, 2, "--dtype float32"),
    ],
)
def test_mistakes_get_a_clear_error(plan, monkeypatch, options, exit_code, words):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    error = plan(**options).error(exit_code)
    assert words in f"{error['message']} {error['hint']}"


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        "{}",
        '{"model_type": "llama"}',
        '{"model_type": "llama", "hidden_size": 8, "vocab_size": 9, "num_hidden_layers": "30"}',
    ],
)
def test_a_broken_config_is_refused(plan, tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    assert plan(model=tmp_path).error(2)["code"] == "bad_model"


def test_a_moe_plans_its_true_adapter_and_fits_24_gb_in_4_bits_with_a_small_one(plan):
    options = {"model": "QWEN_3_30B_A3B", "gpu": "RTX4090", "quantize": "nf4", "stream_weights": "off"}
    whole = plan(**options).result
    assert round(whole["trainable_parameters"] / 1e5) == 9965
    assert whole["fits"] is False
    assert "--targets q_proj,k_proj,v_proj,o_proj" in whole["would_fit_with"]
    assert plan(targets="q_proj,k_proj,v_proj,o_proj", **options).result["fits"]


def test_dora_is_planned_on_the_general_path(plan):
    options = {"model": "LLAMA_3_1_8B", "gpu": "H200", "max_length": 8192, "memory": "keep", "batch_size": 1}
    lora = plan(**options).result
    dora = plan(dora=True, **options).result
    assert dora["path"] == "general"
    assert "not an upper bound" in dora["warnings"][0]
    assert dora["peak_bytes"] > 2 * lora["peak_bytes"]
