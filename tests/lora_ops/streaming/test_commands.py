"""--stream-weights through the commands: what it chooses, what it says, and what it refuses."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lora_ops.engine.layer import Layer
from lora_ops.loading import conversion, weight_cache
from lora_ops.model.local import LocalModel
from lora_ops.model.replica import Replica
from lora_ops.training.trainer import Trainer
from mlkit_core.locks import named_lock
from mlkit_core.store.recorder import RunRecorder
from tests.models import FAMILIES, tiny_model
from tests.tokenizer import VOCABULARY, byte_tokenizer
from tests.workspace import chat, save_model, save_mxfp4_model, write_jsonl

pytestmark = pytest.mark.slow

LAYERS = 5
OPTIONS = {"lr": 1e-3, "device": "cpu"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers take far more memory than a step of the tests' rows does."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": LAYERS}
    tiny_model(vocab_size=VOCABULARY, **sizes).save_pretrained(folder, max_shard_size="1MB")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"Question {n}", "chosen": "Yes " * n, "rejected": "No"} for n in range(1, 7)]
    return write_jsonl(tmp_path / "pairs.jsonl", rows)


def assert_same_adapter(first, second):
    first, second = (load_file(f"{folder}/adapter_model.safetensors") for folder in (first, second))
    # Adam magnifies the rounding of a gradient near zero. One step moves a weight by the learning rate, 1e-3.
    torch.testing.assert_close(first, second, rtol=0, atol=2e-4)
    assert all(each.abs().max() > 5e-4 for each in first.values())


def train_both_ways(train, **options):
    resident = train(output="resident", **OPTIONS | options).result
    streamed = train(stream_weights="on", **OPTIONS | options).result
    assert resident["streamed_layers"] == 0
    assert streamed["streamed_layers"] > 0
    assert streamed["final_loss"] == pytest.approx(resident["final_loss"], rel=1e-4)
    assert_same_adapter("resident", "out")
    return resident, streamed


def before_step(monkeypatch, step, action):
    take_step = Trainer._step

    def take_step_after_action(trainer):
        if trainer.state.step == step:
            action()
        return take_step(trainer)

    monkeypatch.setattr(Trainer, "_step", take_step_after_action)


def test_sft_and_its_validation_and_eval(train, mlkit, data):
    resident, streamed = train_both_ways(train, eval_data=data)
    assert streamed["streamed_layers"] == LAYERS
    assert streamed["warnings"] == resident["warnings"]
    assert streamed["eval_loss"] == pytest.approx(resident["eval_loss"], rel=1e-4)
    for name in ("adapter_config.json", "generation_config.json"):
        assert sorted(Path("out", name).read_text().split()) == sorted(Path("resident", name).read_text().split())

    options = {"adapter": "out", "data": data, "dtype": "float32", "compare": True}
    off, on = (mlkit("optimize eval", stream_weights=mode, **options).result for mode in ("auto", "on"))
    assert off["streamed_layers"] == 0
    assert on["streamed_layers"] == LAYERS
    assert (on["loss"], on["base_loss"]) == pytest.approx((off["loss"], off["base_loss"]), rel=1e-5)


def test_dpo_on_a_continued_adapter(train, mlkit, pairs):
    start = train(output="start", max_steps=1, **OPTIONS).result["adapter"]
    resident, streamed = train_both_ways(train, adapter=start, data=pairs, eval_data=pairs)
    assert streamed["reward_margin"] == pytest.approx(resident["reward_margin"], rel=1e-3)
    measured = mlkit("optimize eval", adapter="out", data=pairs, dtype="float32", stream_weights="on").result
    assert measured["reward_margin"] == pytest.approx(streamed["reward_margin"], rel=1e-3)


@pytest.mark.parametrize("options", [{"train_tokens": "<|im_end|>"}, {"targets": "q_proj,embed_tokens"}], ids=str)
def test_embeddings_that_are_trained_stay_resident(train, mlkit, data, options):
    train_both_ways(train, **options)
    outcome = mlkit("optimize eval", adapter="out", data=data, dtype="float32", stream_weights="on")
    assert "The embeddings and the head stay resident" in outcome.err
    expected = mlkit("optimize eval", adapter="out", data=data, dtype="float32").result["loss"]
    assert outcome.result["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_4_bit_checkpoint_is_streamed_from_its_own_files(train, mlkit, model):
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"]
    )
    AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, device_map="cpu").save_pretrained("packed")
    byte_tokenizer().save_pretrained("packed")
    assert train_both_ways(train, model="packed")[1]["quantize"] == "nf4"
    assert mlkit("optimize cache").result["items"] == []


@pytest.mark.parametrize(("quantize", "form"), [("none", "float32"), ("nf4", "nf4")])
def test_mxfp4_experts_are_converted_into_the_cache(train, mlkit, tmp_path, quantize, form):
    model = save_mxfp4_model(tmp_path / "mxfp4")
    train_both_ways(train, model=model, targets="all-linear,experts", quantize=quantize)
    assert [each["form"] for each in mlkit("optimize cache").result["items"]] == [form]


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_copy_of_a_tied_head_counts_as_it_does_in_transformers(train, tmp_path, differs):
    path = save_model(tmp_path / "tied", tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 + differs)
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    train_both_ways(train, model=path.parent)


def test_auto_streams_only_what_does_not_fit_and_keeps_to_the_limit(train):
    options = OPTIONS | {"rank": 1, "batch_size": 1, "max_rows": 1, "overwrite": True}
    needed = train(memory="offload", **options).result["peak_bytes"]
    layer_bytes = 4 * 128 * 128 * 6
    limits = [needed + layer_bytes, *(needed - count * layer_bytes // 2 for count in (1, 3))]
    results = [train(memory_limit=limit, **options).result for limit in limits]
    streamed = [each["streamed_layers"] for each in results]
    assert 0 == streamed[0] < streamed[1] < streamed[2] <= LAYERS
    assert all(each["peak_bytes"] <= limit for each, limit in zip(results, limits, strict=True))
    assert results[0]["warnings"] == []
    (warning,) = results[1]["warnings"]
    assert all(words in warning for words in (f"streams {streamed[1]} of the 5 layers", "A step reads", "estimated"))

    refused = train(memory_limit=limits[2], stream_weights="off", **options).error(1)
    assert refused["code"] == "does_not_fit"
    assert "--stream-weights auto" in refused["hint"]
    assert "even with the weights streamed" in train(memory_limit=layer_bytes, **options).error(1)["message"]


def test_validation_replies_from_streamed_weights_are_the_same_and_keep_to_the_limit(train):
    options = OPTIONS | {"rank": 1, "batch_size": 1, "max_rows": 4, "eval_fraction": 0.5, "eval_metric": "chrf"}
    resident = train(output="resident", **options).result
    limit = 3_000_000
    streamed = train(output="streamed", memory_limit=limit, **options).result
    assert streamed["streamed_layers"] > 0
    assert streamed["samples"] == resident["samples"]
    assert streamed["peak_bytes"] <= limit < resident["peak_bytes"]


def test_a_run_whose_validation_replies_cannot_fit_is_refused_at_once(train):
    write_jsonl(Path("short.jsonl"), [chat("Hi", "Ho")])
    write_jsonl(Path("long.jsonl"), [chat("Hi", "Ho" * 100)])
    options = OPTIONS | {"data": "short.jsonl", "eval_data": "long.jsonl", "rank": 1, "memory_limit": 3_000_000}
    error = train(eval_metric="chrf", **options).error(1)
    assert error["code"] == "does_not_fit"
    assert "reply for --eval-metric" in error["message"]


def test_predict_streams_a_model_that_does_not_fit(mlkit, model, data, monkeypatch):
    options = {"model": model, "data": data, "device": "cpu", "dtype": "float32", "max_tokens": 6}
    assert mlkit("optimize predict", output="resident.jsonl", **options).result["streamed_layers"] == 0
    monkeypatch.setattr("lora_ops.training.memory_fit.available_host_bytes", lambda: 2_600_000)
    result = mlkit("optimize predict", output="streamed.jsonl", **options).result
    assert result["streamed_layers"] > 0
    assert "for each token that a batch of replies grows by" in result["warnings"][0]
    assert Path("streamed.jsonl").read_bytes() == Path("resident.jsonl").read_bytes()


def test_eval_streams_a_model_that_does_not_fit(mlkit, model, data, monkeypatch):
    options = {"model": model, "data": data, "device": "cpu", "dtype": "float32"}
    expected = mlkit("optimize eval", **options).result
    monkeypatch.setattr("lora_ops.training.memory_fit.available_host_bytes", lambda: 1_800_000)
    result = mlkit("optimize eval", **options).result
    assert result["streamed_layers"] > 0
    assert "does not fit whole" in result["warnings"][0]
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-3)


@pytest.mark.parametrize("options", [{"memory": "keep"}, {"memory": "offload", "quantize": "nf4"}], ids=str)
def test_train_follows_a_streamed_plan_to_its_peak(mlkit, model, tmp_path, options):
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{n} is a number. " * 40} for n in range(4)])
    sizes = {"rank": 4, "max_length": 400, "batch_size": 4, "device": "cpu", "dtype": "float32"}
    planned = mlkit("optimize plan", model=model, stream_weights="on", **sizes | options).result
    trained = mlkit("optimize train", plan=planned["optimization_run_id"], data=data, output="out").result
    assert planned["streamed_layers"] == LAYERS
    assert trained["streamed_layers"] == LAYERS
    assert planned["rows_per_pass"] == 2
    assert 0.8 <= trained["peak_bytes"] / planned["peak_bytes"] <= 1.03


@pytest.mark.parametrize(("first", "then"), [("on", "off"), ("off", "on")])
def test_a_run_resumes_whether_or_not_it_was_streamed(train, monkeypatch, first, then):
    options = OPTIONS | {"quantize": "nf4"}
    train(output="whole", **options)
    with monkeypatch.context() as patch:
        steps_begun = []
        before_step(patch, 1, lambda: steps_begun.append(1))
        patch.setattr(RunRecorder, "stop_wanted", lambda recorder: bool(steps_begun))
        assert train(stream_weights=first, **options).error(130)["code"] == "stopped"
    assert bool(train(resume=True, stream_weights=then, **options).result["streamed_layers"]) == (then == "on")
    assert_same_adapter("whole", "out")


def overwrite_a_byte_and_restore_the_time(path):
    status = path.stat()
    with path.open("rb+") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"x")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_with_zeros(path):
    path.with_suffix(".new").write_bytes(bytes(path.stat().st_size))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("damage", "words", "options"),
    [
        (lambda path: os.truncate(path, 100), "was truncated", {}),
        (overwrite_a_byte_and_restore_the_time, "was changed", {}),
        (replace_with_zeros, "was changed", {"quantize": "nf4"}),
        (Path.unlink, "was removed", {}),
    ],
)
@pytest.mark.exhaustive
def test_a_damaged_file_ends_the_run_with_a_checkpoint(train, model, monkeypatch, damage, words, options):
    options = OPTIONS | options | {"model": shutil.copytree(model, "copy"), "stream_weights": "on"}
    train(output="whole", **options)
    (_, shard, *_) = sorted(Path("copy").resolve().glob("*.safetensors"))
    backward = Layer.backward
    calls = iter(range(1000))

    def damage_during_the_second_step(layer, *arguments, **named):
        if next(calls) == LAYERS:
            damage(shard)
        return backward(layer, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Layer, "backward", damage_during_the_second_step)
        error = train(**options).error(2)
    assert error["code"] == "model_changed"
    assert f"{shard} {words}" in error["message"]
    shutil.copy(model / shard.name, shard)
    outcome = train(resume=True, **options)
    assert "Resuming after step 1" in outcome.err
    assert_same_adapter("whole", "out")


def test_a_file_that_goes_during_the_reference_pass_leaves_a_checkpoint_too(train, model, pairs, monkeypatch):
    options = OPTIONS | {"model": shutil.copytree(model, "copy"), "data": pairs, "stream_weights": "on"}
    shard = min(Path("copy").glob("*.safetensors"))
    log_probs = LocalModel.log_probs
    with monkeypatch.context() as patch:
        patch.setattr(LocalModel, "log_probs", lambda *arguments: shard.unlink() or log_probs(*arguments))
        assert train(**options).error(2)["code"] == "model_changed"
    shutil.copy(model / shard.name, shard)
    assert "Resuming after step 0" in train(resume=True, **options).err


def test_a_resident_run_no_longer_needs_its_files(train, model, monkeypatch):
    options = OPTIONS | {"model": shutil.copytree(model, "copy")}
    train(output="whole", **options)

    def overwrite_in_place():
        for path in Path("copy").glob("*.safetensors"):
            with path.open("rb+") as file:
                file.write(bytes(path.stat().st_size))

    before_step(monkeypatch, 1, overwrite_in_place)
    train(**options)
    assert_same_adapter("whole", "out")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is not a whole safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "is not a whole safetensors file"),
        (lambda path: save_file({"other": torch.zeros(1)}, path), "has no weights for"),
        (Path.unlink, "Cannot load the weights"),
    ],
)
def test_a_file_that_is_damaged_already_is_refused(train, model, damage, words):
    damage(sorted(Path(shutil.copytree(model, "copy")).glob("*.safetensors"))[1])
    error = train(model="copy", stream_weights="on").error(2)
    assert error["code"] == "bad_model"
    assert words in error["message"]


def test_the_model_is_quantized_once_into_a_cache_that_can_be_cleared(train, mlkit, model, monkeypatch):
    options = {"model": shutil.copytree(model, "copy"), "quantize": "nf4", "stream_weights": "on", "max_steps": 1}
    quantized = []
    quantize = conversion.quantize
    monkeypatch.setattr(conversion, "quantize", lambda matrix: quantized.append(1) or quantize(matrix))
    first = train(**options)
    assert "Quantizing the weights to NF4" in first.err
    assert "weight 35/35" in first.err
    (entry,) = mlkit("optimize cache").result["items"]
    assert entry["model"] == str(Path("copy").resolve())
    assert entry["form"] == "nf4"
    assert entry["complete"] is True
    assert 0.5 < entry["size_bytes"] / (LAYERS * 6 * 128 * 128) < 0.7

    overwrite_a_byte_and_restore_the_time(min(Path(entry["folder"]).glob("*.safetensors")))
    cleared_meanwhile = []
    with monkeypatch.context() as patch:
        before_step(patch, 0, lambda: cleared_meanwhile.extend(weight_cache.clear_cache()))
        assert train(output="again", **options).result["final_loss"] == first.result["final_loss"]
    assert len(quantized) == 35 + 1
    assert cleared_meanwhile == []

    overwrite_a_byte_and_restore_the_time(min(Path("copy").glob("*.safetensors")))
    gc.collect()  # The earlier runs' models hold on to the cache until they are freed.
    train(output="changed", **options)
    (newer,) = mlkit("optimize cache").result["items"]
    assert len(quantized) == 2 * 35 + 1
    assert newer["folder"] != entry["folder"]

    own_file = Path(newer["folder"]).with_name("notes.txt")
    own_file.write_text("Not mlkit's.")
    gc.collect()
    assert "Removed" in mlkit("optimize cache", clear=True, json=False).out
    assert list(own_file.parent.iterdir()) == [own_file]


def test_an_interrupted_conversion_is_listed_as_such_and_goes_on(train, mlkit, home, monkeypatch):
    options = {"quantize": "nf4", "stream_weights": "on", "max_steps": 1}

    def count_converted():
        return len(list(home.glob("weights/*/*.stamp")))

    with monkeypatch.context() as patch:
        patch.setattr(RunRecorder, "stop_request", lambda recorder: count_converted() >= 5)
        assert train(**options).error(130)["code"] == "cancelled"
    (entry,) = mlkit("optimize cache").result["items"]
    assert entry["complete"] is False
    left_to_convert = 35 - count_converted()
    assert 0 < left_to_convert <= 30

    monkeypatch.setattr(conversion, "WAITING_SECONDS", 0.01)
    other_process = named_lock(f"converting {entry['folder']}")
    other_process.acquire()
    monkeypatch.setattr("mlkit_core.progress.Progress.check_stop", lambda progress: other_process.release())
    outcome = train(**options)
    assert "Waiting for another process" in outcome.err
    assert f"weight {left_to_convert}/{left_to_convert}" in outcome.err


def test_what_cannot_stream_is_refused_and_says_why(train, mlkit, model, data, tmp_path):
    adapters = {
        "pissa": {"init_lora_weights": "pissa"},
        "aLoRA": {"alora_invocation_tokens": [5]},
        "layer_replication": {"layer_replication": [(0, 5), (3, 5)]},
    }
    for name, lora in adapters.items():
        config = LoraConfig(task_type="CAUSAL_LM", **lora)
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(name)
    on = {"stream_weights": "on"}
    train(dora=True, output="DoRA", max_steps=1)
    refusals = {
        "uses DoRA": mlkit("optimize predict", adapter="DoRA", data=data, output="replies.jsonl", **on),
        "DoRA": train(dora=True, **on),
        "gpt2": train(model=save_model(tmp_path / "gpt2", "gpt2"), **on),
        "--shard": mlkit("optimize plan", model=model, nproc=2, shard=True, **on),
        **{name: train(adapter=name, **on) for name in adapters},
    }
    for words, outcome in refusals.items():
        error = outcome.error(2)
        assert error["code"] == "cannot_stream", error
        assert words in error["message"], error


def test_a_layer_that_fails_its_check_is_not_run_on_placeholders(train, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda module, x: x)
    assert "differs from transformers' own" in train(stream_weights="on").error(2)["message"]


def test_running_out_of_memory_splits_the_wave(train, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{n} is a number. " * 40} for n in range(2)])
    model = save_model(tmp_path / "long", num_hidden_layers=3, max_position_embeddings=1024)
    options = OPTIONS | {"model": model, "data": data, "epochs": 3, "memory": "offload", "stream_weights": "on"}
    train(output="roomy", **options)
    forward = Replica._forward

    def fail_on_several_micro_batches(replica, wave, temperature):
        log_probs = forward(replica, wave, temperature)
        if len(wave) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return log_probs

    monkeypatch.setattr(Replica, "_forward", fail_on_several_micro_batches)
    assert "going through the layers together" in train(**options).result["warnings"][-1]
    assert_same_adapter("roomy", "out")


@pytest.mark.exhaustive
def test_each_rank_streams_for_itself(train, tmp_path):
    model = save_model(tmp_path / "moe", "qwen3_moe", **FAMILIES["qwen3_moe"])
    options = OPTIONS | {"model": model, "quantize": "nf4"}
    train(output="resident", **options)
    assert train(nproc=2, stream_weights="on", **options).result["streamed_layers"] == 3
    assert_same_adapter("resident", "out")
