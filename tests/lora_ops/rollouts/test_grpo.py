"""GRPO has TRL's gradient, and all that an SFT run has."""

import runpy
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

from lora_ops.engine.engine import Engine
from lora_ops.inference.generator import Generator
from lora_ops.kernels.trials import relative_error
from lora_ops.training.rollouts.sampler import rollouts_of
from lora_ops.training.trainer import Trainer
from mlkit_core.store.run_file import CHECKPOINT_FILE
from mlkit_core.store.runs import request_stop
from tests.rollouts import (
    SMALL,
    flattened,
    record_groups,
    record_updates,
    save_model_that_stops,
    write_prompts,
    write_rewards,
)
from tests.workspace import chat, write_jsonl

pytestmark = pytest.mark.slow

BY_IDS = ("--reward", "rewards.py:by_ids")
BY_ROW = ("--reward", "rewards.py:by_row")


def weights_of(result):
    return Path(result["adapter"], "adapter_model.safetensors").read_bytes()


def trl_step(policy, parent, weights, groups, functions, **settings):
    """Return the gradient and the metrics of one step of GRPOTrainer on these groups. Its reference is `parent`."""
    trl = pytest.importorskip("trl")
    tokenizer = AutoTokenizer.from_pretrained(policy)
    replies = {tuple(group.prompt.token_ids): iter(group.rollouts) for group in groups}
    gradients = {}

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [next(replies[tuple(ids)]).reply_ids for ids in prompt_ids], None, None

    class Recording(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update({name: model.get_parameter(name).grad.clone() for name in weights})

    config = trl.GRPOConfig(
        "trl",
        num_generations=SMALL["group_size"],
        per_device_train_batch_size=SMALL["group_size"],
        gradient_accumulation_steps=len(groups),
        max_completion_length=SMALL["max_tokens"],
        max_steps=1,
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(policy), parent, is_trainable=True)
    rows = pytest.importorskip("datasets").Dataset.from_list([dict(group.prompt.row.fields) for group in groups])
    rewards = [runpy.run_path("rewards.py")[name] for name in functions]
    trainer = Replaying(model, rewards, config, rows, processing_class=tokenizer, callbacks=[Recording()])
    model.load_state_dict(weights, strict=False)
    trainer.train()
    return gradients, trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("flags", "functions", "settings"),
    [
        ([], ["by_row"], {}),
        (["--beta=0.3", "--temperature=0.7"], ["by_row"], {"beta": 0.3, "temperature": 0.7}),
        (
            ["--no-scale-rewards", "--skip-cut-replies", "--reward-weights=2,-0.5"],
            ["by_ids", "by_row"],
            {"scale_rewards": "none", "mask_truncated_completions": True, "reward_weights": [2, -0.5]},
        ),
    ],
    ids=["defaults", "a KL term at a temperature", "the other options"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_gradient_equals_trls(sample_and_train, policy, series, monkeypatch, flags, functions, settings):
    parent = sample_and_train(*BY_IDS, max_steps=1, output="parent").result["adapter"]
    write_prompts(3)
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    rewards = [f"--reward=rewards.py:{name}" for name in functions]
    result = sample_and_train(*rewards, *flags, adapter=parent, max_steps=2).result
    assert {rollout.is_cut for rollout in rollouts_of(groups[1])} == {True, False}

    # In the second step, the policy differs from its reference.
    expected, logged = trl_step(policy, parent, updates[1].weights, groups[1], functions, **settings)
    assert relative_error(flattened(updates[1].gradients), flattened(expected)) < 1e-4
    ours = series(result)
    assert ours["loss/train"] == pytest.approx(logged["loss"], abs=1e-4)
    assert ours["rewards.by_row/train"] == pytest.approx(logged["rewards/by_row/mean"])
    assert ours["reply_tokens/train"] == pytest.approx(logged["completions/mean_length"])
    assert ours["cut_fraction/train"] == pytest.approx(logged["completions/clipped_ratio"])
    assert ours["log_prob_gap/train"] < 1e-5
    if not flags:
        assert ours["entropy/train"] == pytest.approx(logged["entropy"], rel=0.05)  # TRL averages by micro-batch.


def test_a_prompt_is_computed_once_and_a_group_without_a_gradient_not_at_all(sample_and_train, monkeypatch):
    write_rewards("def f(completion_ids, level):\n  return [sum(i) * (n > 0) for i, n in zip(completion_ids, level)]")
    rows = [{"prompt": f"{n} is a long prompt. " * 8, "level": n} for n in range(3)]
    write_jsonl(Path("prompts.jsonl"), rows)
    groups = record_groups(monkeypatch)
    computed = []
    lay_out = Engine._laid_out

    def count_tokens(*arguments):
        wave = lay_out(*arguments)
        computed.extend(len(batch.token_ids) for batch in wave)
        return wave

    monkeypatch.setattr(Engine, "_laid_out", count_tokens)
    assert (
        sample_and_train(reward="rewards.py:f", max_steps=1).result["rollout_metrics"]["equal_reward_fraction"] == 1 / 3
    )
    prompt_tokens = len(groups[0][0].prompt.token_ids)
    assert 2 * prompt_tokens <= sum(computed) <= 2 * (prompt_tokens + SMALL["group_size"] * SMALL["max_tokens"])


def test_the_reward_rises_and_leads_the_report(sample_and_train, mlkit):
    write_rewards("def is_short(completion_ids):\n    return [len(ids) <= 1 for ids in completion_ids]")
    options = {"reward": "rewards.py:is_short", "eval_fraction": 0.3, "max_steps": 12, "group_size": 32}
    outcome = sample_and_train(**options)
    result = outcome.result
    assert result["reward"] > result["base_reward"] + 0.2
    assert result["eval_loss"] is None
    assert result["objective"] == "grpo"
    assert list(result).index("reward") < list(result).index("final_loss")
    assert "step 1/12  reward" in outcome.err
    assert {sample["reward"] for sample in result["samples"]} <= {0.0, 1.0}
    assert "is_short 1: " in mlkit("tasks logs", result["task_id"], json=False).out
    assert mlkit("tasks check", result["task_id"], "reward>0.2", "rewards.is_short/val>0.2").code == 0
    assert "rewards.py:is_short" in Path("out/README.md").read_text()
    assert str(Path.cwd()) not in Path("out/README.md").read_text()


@pytest.mark.parametrize("stops_within_a_step", [False, True])
def test_a_stopped_run_resumes_to_the_bit(sample_and_train, mlkit, monkeypatch, series, stops_within_a_step):
    options = {"max_steps": 4, "beta": 0.1, "eval_fraction": 0.3, "eval_every": 4}
    if not stops_within_a_step:  # The reference is then this adapter.
        options["adapter"] = sample_and_train(*BY_IDS, max_steps=1, output="parent").result["adapter"]
    step = Trainer._step

    def stopping_step(trainer):
        if trainer.state.step == 2 and stops_within_a_step:
            request_stop(trainer.state.task_id)
        metrics = step(trainer)
        if trainer.state.step == 3:
            request_stop(trainer.state.task_id)
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", stopping_step)
        error = sample_and_train(*BY_IDS, **options).error(130)
    assert f"after step {2 if stops_within_a_step else 3} of 4" in error["message"]
    _, _, resume_command = error["hint"].partition("mlkit ")
    resumed = mlkit(resume_command).result
    whole = sample_and_train(*BY_IDS, output="whole", **options).result
    assert weights_of(resumed) == weights_of(whole)
    for key in ("reward", "base_reward", "rollout_metrics", "samples", "tokens", "function_files"):
        assert resumed[key] == whole[key], key
    assert series(resumed) == series(whole)


@pytest.mark.exhaustive
def test_two_ranks_sample_the_same_replies_and_get_the_same_gradient(sample_and_train, monkeypatch):
    groups = record_groups(monkeypatch)
    updates = record_updates(monkeypatch)
    own_requests = []
    add = Generator.add
    monkeypatch.setattr(Generator, "add", lambda *arguments: own_requests.append(arguments) or add(*arguments))
    assert sample_and_train(*BY_IDS, max_steps=2, beta=0.2, nproc=2).result["ranks"] == 2
    assert len(own_requests) == SMALL["batch_size"] * SMALL["group_size"]  # That is half of two steps' replies.
    assert sample_and_train(*BY_IDS, max_steps=2, beta=0.2, output="alone").result["ranks"] == 1
    on_two_ranks, alone = ([each.reply_ids for each in rollouts_of(groups[index])] for index in (1, 3))
    assert on_two_ranks == alone
    assert relative_error(flattened(updates[1].gradients), flattened(updates[3].gradients)) < 1e-3


@pytest.mark.exhaustive
def test_two_ranks_stop_in_the_middle_of_sampling(sample_and_train, monkeypatch):
    step = Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda trainer: request_stop(trainer.state.task_id) or step(trainer))
    assert "after step 0 of 2, with a checkpoint" in sample_and_train(*BY_IDS, nproc=2).error(130)["message"]


def test_the_models_generation_config_does_not_bias_the_samples(sample_and_train, tmp_path):
    folder = save_model_that_stops(tmp_path / "biased")
    config = GenerationConfig.from_pretrained(folder)
    config.update(do_sample=True, repetition_penalty=5.0, min_p=0.9, top_k=1, min_new_tokens=5)
    config.save_pretrained(folder)
    biased = sample_and_train(*BY_IDS, model=folder, max_steps=1).result
    assert weights_of(biased) == weights_of(sample_and_train(*BY_IDS, max_steps=1, output="plain").result)


def test_a_run_that_can_learn_nothing_says_why(sample_and_train):
    write_rewards("def zero(completions):\n    return [0] * len(completions)")
    result = sample_and_train(reward="rewards.py:zero", max_tokens=1, temperature=50, max_steps=7).result
    equal, cut, nothing = result["warnings"]
    assert "has learned nothing" in nothing
    assert "At step 6, all the replies had the same reward in 18 of the last 18 groups, most often 0." in equal
    assert "cut at --max-tokens 1" in cut
    assert result["tokens"] == 0


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2 + 2?", "answer": 4},
        {"prompt": "2 + 2?", "completion": "It is 4."},
        {"question": "2 + 2?", "answer": "So #### 4"},
        {"prompt": [{"role": "user", "content": "2 + 2?"}], "question": "Raw text", "answer": "4"},
        {"messages": [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]},
        {"messages": [{"role": "user", "content": "2 + 2?"}], "answer": None, "solution": "4"},
        {"messages": [{"role": "user", "content": "Raw text"}], "prompt": "2 + 2?", "ground_truth": "4"},
    ],
    ids=lambda row: "-".join(row),
)
def test_a_metric_finds_the_answer(sample_and_train, row):
    write_jsonl(Path("prompts.jsonl"), [row])
    sample = sample_and_train(reward="last_number", max_steps=1).result["samples"][0]
    assert sample["prompt"] == "2 + 2?"
    assert "4" in sample["reference"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (
            {"prompt": "2 + 2?", "response": "7", "ground_truth": "4"},
            "only your functions see its column ground_truth",
        ),
        ({"question": "2 + 2?", "context": "A secret", "answer": "4"}, "the column context is added to each prompt"),
        ({"prompt": chat("2 + 2?", "It is")["messages"], "answer": "4"}, "left out of the prompt"),
    ],
)
def test_a_column_that_is_used_in_a_surprising_way_gets_a_warning(sample_and_train, row, words):
    write_jsonl(Path("prompts.jsonl"), [row])
    assert words in sample_and_train(*BY_IDS, reward="last_number", max_steps=1).result["warnings"][0]


def test_a_short_last_batch_is_no_reason_for_a_warning(sample_and_train):
    write_prompts(17)
    write_rewards("def f(completion_ids):\n    return [sum(ids) * (len(completion_ids) > 4) for ids in completion_ids]")
    assert sample_and_train(reward="rewards.py:f", batch_size=8, max_tokens=30).result["warnings"] == []


def test_the_weight_of_the_kl_term_is_not_taken_for_dpos_beta(sample_and_train, mlkit):
    adapter = sample_and_train(*BY_IDS, beta=0.001, max_steps=1).result["adapter"]
    write_jsonl(Path("pairs.jsonl"), [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    default, given = (
        mlkit("optimize eval", *flags, adapter=adapter, data="pairs.jsonl") for flags in ([], ["--beta=0.1"])
    )
    assert default.result["loss"] == given.result["loss"]


def test_eval_finds_the_same_answer(mlkit, policy):
    write_jsonl(Path("sums.jsonl"), [{"prompt": "2 + 2?", "answer": 4}])
    result = mlkit("optimize eval", model=policy, data="sums.jsonl", metric="last_number", max_tokens=2).result
    assert result["samples"][0]["reference"] == "4"


def test_inspect_and_plan_see_the_prompts_and_plan_bounds_the_run(sample_and_train, mlkit, policy):
    given = {"model": policy, "data": "prompts.jsonl", "objective": "grpo"}
    inspected = mlkit("optimize inspect", **given).result
    assert inspected["rows"] == 6
    assert inspected["supervised_tokens"] == 0
    assert inspected["warnings"] == []
    assert inspected["samples"][0]["segments"][-1]["text"].endswith("assistant\n")

    plan = mlkit("optimize plan", **given, **SMALL | {"max_tokens": 40}, dtype="float32").result
    assert plan["max_length"] == inspected["samples"][0]["tokens"] + 40
    result = mlkit("optimize train", *BY_IDS, plan=plan["optimization_run_id"], temperature=9, output="out").result
    assert result["steps"] == plan["steps"]
    assert result["rollout_metrics"]["reply_tokens"] > 30
    assert result["peak_bytes"] <= plan["peak_bytes"]


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 1, "group_size": 16, "max_tokens": 128}, {"batch_size": 1, "max_tokens": 8, "eval_fraction": 0.8}],
    ids=["a group beyond a usual micro-batch", "more validation prompts than a step has"],
)
@pytest.mark.exhaustive
def test_plan_bounds_the_peak(sample_and_train, mlkit, tmp_path, options):
    write_prompts(40)
    wide = save_model_that_stops(tmp_path / "wide", hidden_size=64, intermediate_size=512, num_hidden_layers=6)
    options = SMALL | {"model": wide, "data": "prompts.jsonl", "dtype": "float32", "max_steps": 1} | options
    plan = mlkit("optimize plan", objective="grpo", **options).result
    assert sample_and_train(*BY_IDS, temperature=50, **options).result["peak_bytes"] <= plan["peak_bytes"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objective": "grpo"}, "grpo needs --reward"),
        ({"reward": "valid_json", "objective": "dpo"}, "--reward is for grpo"),
        ({"reward": "valid_json", "teacher": "x"}, "exclude each other"),
        ({"reward": "accuracy"}, "FILE.py:FUNCTION, or one of"),
        ({"reward": "valid_json", "group_size": 1}, "at least 2"),
        ({"reward": "valid_json", "reward_weights": "1,2"}, "2 weights for 1 reward"),
        ({"reward": "valid_json", "shard": True, "nproc": 2}, "cannot go with --shard"),
        ({"reward": "valid_json", "max_length": 5}, "line 1: its prompt of"),
        ({"reward": "last_number"}, "line 1 has no reply"),
    ],
)
def test_settings_that_cannot_work_are_refused(sample_and_train, options, words):
    assert words in sample_and_train(**options).error(2)["message"]
    assert not Path("out", CHECKPOINT_FILE).exists()


def test_other_objectives_warn_of_these_settings(train):
    warnings = train(group_size=3, no_scale_rewards=True, max_steps=1).result["warnings"]
    assert [warning.split()[0] for warning in warnings] == ["--group-size", "--scale-rewards"]
