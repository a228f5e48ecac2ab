import json
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig

from lora_ops.engine.log_probs import token_log_probs
from lora_ops.kernels.trials import relative_error
from lora_ops.memory import planner
from lora_ops.memory.tiling import Tiling
from lora_ops.model import replica
from mlkit_core.store.database import transaction
from mlkit_core.store.runs import find_run
from tests.workspace import chat, save_model, spawn, write_jsonl


def series(task_id, metric="loss", variant="train"):
    with transaction() as db:
        query = "SELECT value FROM metrics WHERE run_id = ? AND metric = ? AND variant = ? ORDER BY step"
        return [value for (value,) in db.execute(query, (task_id, metric, variant))]


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in load_file(Path(folder, "adapter_model.safetensors")).values()])


@pytest.mark.slow
def test_a_run_learns_and_is_recorded(train, mlkit, model, data):
    result = train(epochs=4).result
    losses = series(result["task_id"])
    assert result["steps"] == 12
    assert len(losses) == 12
    assert losses[-1] == result["final_loss"]
    assert result["final_loss"] < 0.8 * result["first_loss"]
    assert result["tokens"] == 4 * mlkit("optimize inspect", model=model, data=data).result["tokens"]
    assert result["path"] == "fused"
    assert result["memory"] == "keep"
    assert find_run(result["task_id"]).status == "completed"
    assert not list(Path("out").glob("*checkpoint*"))


@pytest.mark.slow
def test_training_equals_a_plain_peft_loop(train, model, data):
    options = {"batch_size": 10, "warmup": 0, "schedule": "linear", "weight_decay": 0.1, "max_grad_norm": 0.5}
    train(output="start", max_steps=1)
    result = train(adapter="start", epochs=3, **options).result

    plain = AutoPeftModelForCausalLM.from_pretrained("start", is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for row, messages in enumerate(chats):
        end = int(batch["attention_mask"][row].sum()) - 1
        reply = slice(end - len(messages[1]["content"]) - 1, end)
        batch["labels"][row, reply] = batch["input_ids"][row, reply]
    parameters = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.1)
    losses = []
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 3)
        loss = plain(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    plain.save_pretrained("plain")
    assert series(result["task_id"]) == pytest.approx(losses, rel=1e-5)
    assert relative_error(weights("out"), weights("plain")) < 1e-4


@pytest.mark.slow
def test_micro_batches_change_nothing(train, monkeypatch):
    runs = []
    for tokens in (1, 100, 10_000):
        tiling = Tiling(
            mlp_tokens=1,
            expert_rows=1,
            delta_rule_segments=1,
            head_tokens=1,
            head_vocabulary=1,
            micro_batch_tokens=tokens,
            prefill_scores=1,
        )
        monkeypatch.setattr(planner, "tiling_for", lambda device, tiling=tiling: tiling)
        task_id = train(output=tokens, batch_size=8, epochs=2).result["task_id"]  # each epoch ends on a short step
        runs.append(series(task_id) + series(task_id, "grad_norm"))
    assert runs[0] == pytest.approx(runs[2], rel=1e-5)
    assert runs[1] == pytest.approx(runs[2], rel=1e-5)


@pytest.mark.exhaustive
def test_the_triton_kernels_train_to_the_reference_losses(train):
    pytest.importorskip("triton")
    reference = train(backend="torch", max_steps=3, batch_size=1, dropout=0.1, device="cpu").result
    process = spawn("optimize", "train", "--config", "out/mlkit_settings.yaml", "--backend", "triton", "--json")
    out, err = process.communicate()
    assert process.returncode == 0, err
    result = json.loads(out)
    assert result["backend"] == "triton"
    assert series(result["task_id"]) == pytest.approx(series(reference["task_id"]), rel=1e-5)


@pytest.mark.parametrize(
    ("architecture", "options", "path"),
    [
        ("gemma2", {}, "fused"),
        ("gpt2", {"memory": "recompute"}, "general"),
        ("mixtral", {}, "general"),
        ("llama", {"dora": True}, "general"),
        ("qwen3", {"dtype": "bfloat16", "rslora": True, "dropout": 0.1, "targets": "q_proj,down_proj"}, "fused"),
        ("qwen2", {"dtype": "float16", "epochs": 6}, "fused"),
    ],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_other_models_train_and_say_how(train, mlkit, data, tmp_path, architecture, options, path):
    model = save_model(tmp_path / "model", architecture, intermediate_size=40)
    outcome = train(model=model, **{"epochs": 3} | options)
    assert outcome.result["path"] == path
    assert ("Warning: mlkit is using its general path" in outcome.err) == (path == "general")
    before, after = (
        mlkit("optimize eval", data=data, **each).result for each in ({"model": model}, {"adapter": "out"})
    )
    assert after["loss"] < 0.95 * before["loss"]


def test_the_adapter_carries_its_template_and_stop_token(train, tmp_path):
    train(max_steps=1)
    assert GenerationConfig.from_pretrained("out").eos_token_id == [
        2,
        AutoTokenizer.from_pretrained("out").vocab["<|im_end|>"],
    ]
    train(model=save_model(tmp_path / "base", template=None), output="plain", max_steps=1)
    rendered = AutoTokenizer.from_pretrained("plain").apply_chat_template(chat("Q", "A")["messages"], tokenize=False)
    assert rendered == "<s>User: Q\n\nAssistant: A</s>\n\n"


@pytest.mark.slow
def test_the_best_adapter_is_kept(train, mlkit, tmp_path):
    validation = write_jsonl(tmp_path / "held.jsonl", [chat("Say", "ha ha xyzzy")])
    result = train(eval_data=validation, eval_every=2, max_steps=21, lr=0.05).result
    losses = series(result["task_id"], variant="val")
    assert len(losses) == 12
    assert result["base_eval_loss"] == losses[0]
    assert result["eval_loss"] == min(losses) < losses[-1]
    assert result["best_step"] == 2 * losses.index(min(losses))
    evaluated = mlkit("optimize eval", adapter=result["task_id"], data=validation, dtype="float32").result
    assert evaluated["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_evaluation_takes_no_more_memory(train, data):
    options = {"memory": "recompute", "max_steps": 1, "batch_size": 10, "device": "cpu"}
    plain = train(**options).result
    evaluated = train(output="other", eval_data=data, **options).result
    assert (
        evaluated["peak_bytes"]
        == plain["peak_bytes"]
        < train(output="keep", **options | {"memory": "keep"}).result["peak_bytes"]
    )


def test_validation_rows_are_not_trained_on(train, monkeypatch):
    trained = set()
    validated = set()

    def recording(module, engine, wave, temperature):
        seen = trained if torch.is_grad_enabled() else validated
        seen.update(sequence.token_ids.tobytes() for micro_batch in wave for sequence in micro_batch)
        return token_log_probs(module, engine, wave, temperature)

    monkeypatch.setattr(replica, "token_log_probs", recording)
    assert train(eval_fraction=0.2, epochs=2).code == 0
    assert len(trained) == 8
    assert len(validated) == 2
    assert trained.isdisjoint(validated)


def test_a_memory_limit_is_kept(train):
    options = {"batch_size": 10, "max_steps": 1, "device": "cpu"}
    limit = train(**options).result["peak_bytes"] * 2 // 3
    assert train(output="limited", memory_limit=limit, **options).result["peak_bytes"] <= limit


def test_a_non_finite_loss_fails_and_spares_the_old_adapter(train, monkeypatch):
    train(max_steps=1)
    good = weights("out")
    factors = iter([1, 1, torch.nan])

    def breaking_in_step_3(*arguments):
        factor = next(factors)
        return [factor * log_probs for log_probs in token_log_probs(*arguments)]

    monkeypatch.setattr(replica, "token_log_probs", breaking_in_step_3)
    error = train(overwrite=True, checkpoint_every=1).error(1)
    assert error["code"] == "non_finite_loss"
    assert "step 3" in error["message"]
    assert torch.equal(weights("out"), good)
    assert all(tensor.isfinite().all() for tensor in load_file("out/mlkit_checkpoint.safetensors").values())
    with transaction() as db:
        task_id = db.execute("SELECT id FROM runs WHERE status = 'failed'").fetchone()[0]
    assert series(task_id)[2] is None


def test_an_existing_output_needs_overwrite_and_keeps_other_files(train):
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    assert train().error(2)["code"] == "output_exists"
    assert train(overwrite=True, max_steps=1).code == 0
    assert Path("out/README.md").read_text() == "mine"
    assert Path("out/adapter_model.safetensors").stat().st_mode == Path("out/README.md").stat().st_mode


@pytest.mark.parametrize(
    ("options", "exit_code", "words"),
    [
        ({"model": "./nowhere"}, 3, "no folder ./nowhere"),
        ({"model": "."}, 2, "config.json"),
        ({"model": None}, 2, "--model is required"),
        ({"data": "data/none.jsonl"}, 3, "no file data/none.jsonl"),
        ({"data": None}, 2, "--data is required"),
        ({"adapter": "local-000000000000"}, 3, "No run has the id"),
        ({"rank": 0}, 2, "--rank cannot be '0'"),
        ({"lr": "nan"}, 2, "--lr cannot be"),
        ({"memory": "low"}, 2, "'auto', 'keep', 'recompute'"),
        ({"memory_limit": "lots"}, 2, "--memory-limit cannot be"),
        ({"device": "cuda:99"}, 2, "GPU"),
        ({"ranks": 4}, 2, "--rank"),
        ({"targets": "q_proj,k_prj"}, 2, "k_prj. Choose from down_proj"),
        ({"targets": "lm_head"}, 2, "share their weights"),
        ({"max_length": 513}, 2, "at most 512 tokens"),
        ({"eval_fraction": 0.99}, 2, "none of the 10 rows"),
        ({"eval_fraction": 0.1, "eval_data": "x"}, 2, "exclude each other"),
        ({"output": "chats.jsonl/out"}, 2, "not a folder"),
        ({"memory_limit": "10KiB", "stream_weights": "off"}, 1, "The weights of"),
        ({"memory_limit": "10KiB"}, 1, "even with the weights streamed"),
        ({"memory_limit": "420KiB", "memory": "keep"}, 1, "--memory recompute"),
    ],
)
def test_mistakes_get_a_clear_error(train, options, exit_code, words):
    error = train(**options).error(exit_code)
    assert words in f"{error['message']} {error['hint']}"
    assert not Path("out").exists()


@pytest.mark.slow
def test_running_out_of_memory_is_explained(train, monkeypatch):
    monkeypatch.setattr(replica, "token_log_probs", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    error = train().error(1)
    assert error["code"] == "out_of_memory"
    assert "--quantize nf4" in error["hint"]


@pytest.mark.slow
def test_a_float16_step_that_overflows_is_taken_again(train, monkeypatch):
    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=2.0**30))
    half, full = (train(dtype=dtype, output=dtype).result for dtype in ("float16", "float32"))
    assert series(half["task_id"], "grad_norm") == pytest.approx(series(full["task_id"], "grad_norm"), rel=0.05)
