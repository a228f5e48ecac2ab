"""Distillation has the gradient of its definition, with any teacher that has the student's tokens."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lora_ops.kernels.trials import relative_error
from lora_ops.training.rollouts.sampler import rollouts_of
from lora_ops.training.rollouts.teaching import PADDING_LOG_PROB
from lora_ops.training.trainer import Trainer
from mlkit_core.store.runs import request_stop
from tests.rollouts import SMALL, flattened, record_groups, record_updates, save_model_that_stops
from tests.tokenizer import VOCABULARY, byte_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model_that_stops(tmp_path_factory.mktemp("teacher"), hidden_size=64, num_hidden_layers=4)


def reply_log_probs(model, sequence, temperature):
    token_ids = torch.tensor(sequence.token_ids).long()
    log_probs = (model(input_ids=token_ids[None, :-1]).logits[0] / temperature).log_softmax(1)
    log_probs = torch.nn.functional.pad(log_probs, (0, 2 * VOCABULARY), value=PADDING_LOG_PROB)
    return log_probs.gather(1, token_ids[1:, None])[sequence.supervised[1:], 0]


def assert_last_step_follows_the_definition(result, student_folder, teacher, groups, updates, temperature=1.0):
    base = AutoModelForCausalLM.from_pretrained(student_folder)
    student = PeftModel.from_pretrained(base, result["adapter"], is_trainable=True)
    student.load_state_dict(updates[-1].weights, strict=False)
    sequences = [rollout.sequence for rollout in rollouts_of(groups[-1])]
    ours, theirs = (
        torch.cat([reply_log_probs(model, sequence, temperature) for sequence in sequences])
        for model in (student, teacher)
    )
    advantages = (theirs - ours).detach()
    (-advantages * ours).mean().backward()
    expected = {name: student.get_parameter(name).grad for name in updates[-1].gradients}
    assert relative_error(flattened(updates[-1].gradients), flattened(expected)) < 1e-4
    assert result["kl"] == pytest.approx(-advantages.mean().item(), abs=1e-4)
    assert result["final_loss"] == pytest.approx(result["kl"], abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"teacher_stream_weights": "on", "temperature": 1.5},
        pytest.param({"nproc": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_gradient_follows_the_definition(sample_and_train, policy, teacher, monkeypatch, options):
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    outcome = sample_and_train(teacher=teacher, max_steps=2, **options)
    assert f"{4 if 'teacher_stream_weights' in options else 0} streamed layers" in outcome.err
    model = AutoModelForCausalLM.from_pretrained(teacher)
    assert_last_step_follows_the_definition(
        outcome.result, policy, model, groups, updates, options.get("temperature", 1)
    )


@pytest.mark.parametrize("padded", ["student", "teacher"])
def test_vocabularies_may_differ_by_padding(sample_and_train, tmp_path, monkeypatch, padded):
    sizes = {role: 2 * VOCABULARY if role == padded else VOCABULARY for role in ("student", "teacher")}
    student, teacher = (save_model_that_stops(tmp_path / role, vocab_size=size) for role, size in sizes.items())
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    result = sample_and_train(model=student, teacher=teacher, max_steps=2).result
    drew_padding = any(max(rollout.reply_ids) >= VOCABULARY for rollout in rollouts_of(groups[-1]))
    assert drew_padding == (padded == "student")
    assert_last_step_follows_the_definition(
        result, student, AutoModelForCausalLM.from_pretrained(teacher), groups, updates
    )


@pytest.mark.parametrize("shape", [{}, {"dora": True}, {"train_tokens": "<|im_end|>"}], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_base_model_can_be_the_teacher(sample_and_train, policy, monkeypatch, shape):
    parent = sample_and_train(reward="rewards.py:by_ids", max_steps=2, output="parent", **shape).result["adapter"]
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    outcome = sample_and_train(adapter=parent, teacher=policy, max_steps=2)
    assert ("needs no weights of its own" in outcome.err) == (not shape)
    assert_last_step_follows_the_definition(
        outcome.result, policy, AutoModelForCausalLM.from_pretrained(policy), groups, updates
    )


def test_cut_replies_can_be_left_out(sample_and_train, teacher, monkeypatch):
    groups = record_groups(monkeypatch)
    result = sample_and_train(teacher=teacher, skip_cut_replies=True, max_steps=1).result
    assert 0 < result["tokens"] == sum(len(each.sequence) for each in rollouts_of(groups[0]) if not each.is_cut)


def test_an_adapter_can_be_the_teacher(sample_and_train, policy, mlkit, monkeypatch):
    first = sample_and_train(reward="rewards.py:by_ids", max_steps=2, rank=64, output="taught").result
    taught = first["adapter"]
    plans = [mlkit("optimize plan", model=policy, teacher=name, dora=True).result for name in (policy, taught)]
    assert plans[1]["teacher_bytes"] - plans[0]["teacher_bytes"] == 4 * first["trainable_parameters"]
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    result = sample_and_train(teacher=first["task_id"], max_steps=2).result
    teacher = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(policy), taught)
    assert_last_step_follows_the_definition(result, policy, teacher, groups, updates)
    assert sample_and_train(teacher=taught, output=taught, overwrite=True).error(2)["code"] == "bad_path"


def test_a_quantized_teacher_lowers_the_divergence_on_unseen_prompts(sample_and_train, teacher):
    options = {"eval_fraction": 0.3, "max_steps": 20, "group_size": 32, "max_tokens": 1}
    outcome = sample_and_train(teacher=teacher, teacher_quantize="nf4", **options)
    assert "quantize nf4" in outcome.err
    assert "step 1/20  kl" in outcome.err
    assert outcome.result["kl"] < 0.8 * outcome.result["base_kl"]


def test_a_teacher_that_does_not_fit_beside_the_student_is_streamed(sample_and_train, mlkit, policy, tmp_path):
    teacher = save_model_that_stops(tmp_path / "large", hidden_size=128, intermediate_size=512, num_hidden_layers=24)
    options = {"model": policy, "teacher": teacher, "data": "prompts.jsonl", "dtype": "float32", **SMALL}
    plan = mlkit("optimize plan", **options).result
    resident = sample_and_train(teacher=teacher, max_steps=1).result
    assert plan["teacher_bytes"] < resident["peak_bytes"] <= plan["peak_bytes"]

    limit = plan["peak_bytes"] - plan["teacher_bytes"] // 2
    streamed = sample_and_train(teacher=teacher, max_steps=1, memory_limit=limit, output="streamed").result
    assert streamed["warnings"][1].startswith("The teacher does not fit whole beside the student.")
    assert streamed["streamed_layers"] == 0
    assert streamed["peak_bytes"] <= limit
    assert streamed["kl"] == pytest.approx(resident["kl"], rel=1e-5)


def test_a_resumed_run_needs_the_same_teacher(sample_and_train, mlkit, teacher, monkeypatch):
    shutil.copytree(teacher, "teacher")
    step = Trainer._step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", lambda trainer: (step(trainer), request_stop(trainer.state.task_id))[0])
        sample_and_train(teacher="teacher", max_steps=2).error(130)
    save_model_that_stops(Path("teacher"))
    assert mlkit("optimize train", output="out", resume=True).error(2)["code"] == "teacher_changed"
    shutil.copytree(teacher, "teacher", dirs_exist_ok=True)
    resumed = mlkit("optimize train", output="out", resume=True).result
    assert resumed["kl"] == sample_and_train(teacher="teacher", max_steps=2, output="whole").result["kl"]
    assert Path("out/adapter_model.safetensors").read_bytes() == Path("whole/adapter_model.safetensors").read_bytes()


def test_another_vocabulary_is_refused_before_any_weight_is_loaded(sample_and_train, teacher, monkeypatch):
    shutil.copytree(teacher, "other")
    byte_tokenizer(special=("<|im_end|>", "<|im_start|>")).save_pretrained("other")
    monkeypatch.setattr("lora_ops.loading.assembly.load_base", lambda *_: pytest.fail("It was loaded."))
    error = sample_and_train(teacher="other").error(2)
    assert error["code"] == "bad_teacher"
    assert "The id 259 is '<|im_end|>' in" in error["message"]
    assert "--teacher" in sample_and_train(teacher="./absent").error(3)["hint"]
