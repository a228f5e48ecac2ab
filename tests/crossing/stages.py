"""Takes one case through mlkit's commands, and compares what each gives with the reference."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import pytest
import requests
import torch
from peft import PeftModel

from lora_ops.data.examples import REFERENCE_LOG_PROBS, SAMPLER_LOG_PROBS
from lora_ops.training.rollouts.sampler import rollouts_of
from tests.crossing import reference
from tests.crossing.checkpoints import UNKNOWN_FAMILY, save_checkpoint
from tests.crossing.table import Case
from tests.rollouts import record_groups, write_rewards
from tests.session_ops.endpoint.conftest import serving
from tests.workspace import Outcome, chat, write_jsonl

FLAGS = {
    "plan": ["quantize", "objective", "stream_weights"],
    "train": ["quantize", "objective", "backend", "stream_weights"],
    "eval": ["backend", "stream_weights"],
    "predict": ["backend", "stream_weights"],
}
"""Each command is given these columns as flags. It must learn the others from the adapter."""
HARDWARE = {"device": "cpu", "dtype": "float32"}
LEARNING_RATE = 0.05
"""The rate is so large that two steps change the replies, so a command that skipped the adapter would fail."""
ONE_STEP = {"max_steps": 1, "lr": LEARNING_RATE, "warmup": 0, "schedule": "constant", "max_grad_norm": 0}
TOLERANCE = 1e-4
SAMPLING = {
    "grpo": {"group_size": 3, "max_tokens": 3, "reward": "rewards.py:by_ids"},
    "distill": {"group_size": 2, "max_tokens": 3, "teacher": "teacher"},
}
"""These objectives train on the model's own replies, and need these flags."""


class Run:
    """Holds a case's checkpoint and data in the working folder, and trains its adapters when they are first needed.

    The adapter `first` is one step from a new one. `second` continues it for another step, in which B is no longer
    zero, so that A has a gradient too.
    """

    def __init__(self, case: Case, mlkit: Callable[..., Outcome], monkeypatch: pytest.MonkeyPatch) -> None:
        self.case = case
        self.mlkit = mlkit
        save_checkpoint(case["family"], case["form"], Path("model"))
        rows = reference.ROWS
        if case["objective"] in ("sft", *SAMPLING):
            rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
        write_jsonl(Path("rows.jsonl"), rows)
        write_jsonl(Path("prompts.jsonl"), [{"prompt": row["prompt"]} for row in reference.ROWS])
        self.base_model = reference.load_base_model(Path("model"), case["form"], case["quantize"])
        self.sampled_groups = record_groups(monkeypatch)
        write_rewards()
        self.teacher = None
        if case["objective"] == "distill":
            self.teacher = reference.save_teacher(Path("model"), case["form"], Path("teacher"))

    def optimize(self, command: str, **options) -> Outcome:
        """Run one of the optimize commands with the case's flags."""
        flags = {column: self.case[column] for column in FLAGS[command]}
        if "objective" in flags:
            flags |= SAMPLING.get(flags["objective"], {})
        if "teacher" in flags:
            flags["teacher_stream_weights"] = flags["stream_weights"]
        return self.mlkit(f"optimize {command}", **HARDWARE, **flags, **options)

    def new_adapter_options(self) -> dict:
        """Return what plan and train are both told: the model, the data and an adapter on every matrix."""
        targets = "all-linear,experts" if reference.expert_weights(self.base_model) else "all-linear"
        return {"model": "model", "data": "rows.jsonl", "rank": 4, "targets": targets}

    @cached_property
    def first_result(self) -> dict:
        return self.optimize("train", output="first", **self.new_adapter_options(), **ONE_STEP).result

    @cached_property
    def second_result(self) -> dict:
        first = self.first_result["adapter"]
        return self.optimize("train", output="second", adapter=first, data="rows.jsonl", **ONE_STEP).result

    @property
    def adapter(self) -> str:
        """Return the folder of the adapter that is evaluated, talked to and merged."""
        return self.second_result["adapter"]

    @cached_property
    def first_model(self) -> PeftModel:
        return reference.with_adapter(self.base_model, self.first_result["adapter"])

    @cached_property
    def second_model(self) -> PeftModel:
        return reference.with_adapter(self.base_model, self.adapter)

    @cached_property
    def expected_replies(self) -> list[str]:
        return reference.greedy_replies(self.second_model)


def check_plan(run: Run) -> None:
    """Check that plan foretells the run, and that the run is of the kind that the case asks for."""
    planned = run.optimize("plan", **run.new_adapter_options()).result
    trained = run.first_result
    for key in ("trainable_parameters", "adapted_modules", "path", "quantize", "streamed_layers"):
        assert planned[key] == trained[key], key

    weights = reference.adapter_weights(run.first_model).values()
    assert trained["trainable_parameters"] == sum(weight.numel() for weight in weights)
    assert trained["path"] == ("general" if run.case["family"] == UNKNOWN_FAMILY else "fused")
    assert trained["backend"] == run.case["backend"]
    layers = run.base_model.config.get_text_config().num_hidden_layers
    assert trained["streamed_layers"] == (layers if run.case["stream_weights"] == "on" else 0)


def check_first_step(run: Run) -> None:
    """Check the step from a new adapter. B was zero, so A had no gradient and is still as it was made."""
    new_model = reference.with_adapter(run.base_model, run.first_result["adapter"])
    for name, weight in reference.adapter_weights(new_model).items():
        if "lora_B" in name:
            torch.nn.init.zeros_(weight)
    assert_same_step(run, run.first_result, before=new_model, after=run.first_model)


def check_second_step(run: Run) -> None:
    """Check the step from a trained adapter."""
    assert_same_step(run, run.second_result, before=run.first_model, after=run.second_model)


def assert_same_step(run: Run, result: dict, before: PeftModel, after: PeftModel) -> None:
    """Compare a one-step run's loss, gradient norm and update with those of PEFT's gradient at `before`."""
    objective = run.case["objective"]
    if objective in SAMPLING:
        groups = [[rollout.sequence for rollout in group.rollouts] for group in run.sampled_groups[-1]]
        loss = reference.sampled_loss(before, groups, run.teacher)
        (gap,) = run.mlkit("tasks metrics", result["task_id"], metric="log_prob_gap").result["metrics"]
        assert gap["last_value"] < TOLERANCE
    else:
        loss = reference.loss(objective, before, reference_model=before)
    assert result["first_loss"] == pytest.approx(loss.item(), rel=TOLERANCE, abs=1e-6)

    old_weights = reference.adapter_weights(before)
    gradients = torch.autograd.grad(loss, list(old_weights.values()), materialize_grads=True)
    norm = torch.nn.utils.get_total_norm(gradients).item()
    (recorded_norm,) = run.mlkit("tasks metrics", result["task_id"], metric="grad_norm").result["metrics"]
    assert recorded_norm["last_value"] == pytest.approx(norm, rel=TOLERANCE)

    # AdamW's first step keeps little more than each gradient's sign, which rounding decides where it is nearly zero.
    new_weights = reference.adapter_weights(after)
    for name, gradient in zip(old_weights, gradients, strict=True):
        is_clear = gradient.abs() > 1e-5 * norm
        update = (new_weights[name] - old_weights[name])[is_clear]
        expected_update = -LEARNING_RATE * gradient[is_clear] / (gradient[is_clear].abs() + 1e-8)
        assert torch.allclose(update, expected_update, rtol=0.01), name


def check_reference_model(run: Run) -> None:
    """Check that GRPO's KL term is measured from the adapter that the run began with, after that has changed."""
    if run.case["objective"] != "grpo":
        return
    options = ONE_STEP | {"adapter": run.first_result["adapter"], "data": "rows.jsonl", "max_steps": 2, "beta": 0.1}
    assert run.optimize("train", output="with_kl", **options).result["steps"] == 2
    for sequence in (rollout.sequence for rollout in rollouts_of(run.sampled_groups[-1])):
        expected = reference.sampled_log_probs(run.first_model, sequence).tolist()
        assert sequence.loss_inputs[REFERENCE_LOG_PROBS] == pytest.approx(expected, abs=TOLERANCE)
        assert sequence.loss_inputs[SAMPLER_LOG_PROBS] != pytest.approx(expected, abs=TOLERANCE)


@torch.no_grad()
def check_eval(run: Run) -> None:
    """Check the loss under the adapter's objective. DPO's reference is the adapter that the run continued."""
    objective = "sft" if run.case["objective"] in SAMPLING else run.case["objective"]
    result = run.optimize("eval", adapter=run.adapter, data="rows.jsonl").result
    assert result["objective"] == objective
    expected = reference.loss(objective, run.second_model, reference_model=run.first_model).item()
    assert result["loss"] == pytest.approx(expected, rel=TOLERANCE, abs=1e-6)


def check_predict(run: Run) -> None:
    """Check the greedy replies, which must also be unlike the base model's."""
    options = {"adapter": run.adapter, "data": "prompts.jsonl", "max_tokens": reference.REPLY_TOKENS}
    result = run.optimize("predict", output="replies.jsonl", **options).result
    assert result["streamed_layers"] == run.first_result["streamed_layers"]
    replies = [json.loads(line)["prediction"] for line in Path("replies.jsonl").read_bytes().splitlines()]
    assert replies == run.expected_replies
    assert replies != reference.greedy_replies(run.base_model)


def check_session(run: Run) -> None:
    """Check the greedy reply of a new session to each prompt."""
    options = {"no_worker": True, "temperature": 0, "max_tokens": reference.REPLY_TOKENS}
    for row, expected in zip(reference.ROWS, run.expected_replies, strict=True):
        session = run.mlkit("session create", adapter=run.adapter, **HARDWARE).result["session_id"]
        assert run.mlkit("session generate", session, row["prompt"], **options).result["text"] == expected


@torch.no_grad()
def check_endpoint(run: Run) -> None:
    """Check the served adapter's greedy replies, and how it and its base model score a prompt."""
    ids = reference.prompt_ids(reference.ROWS[-1]["prompt"])
    with serving(model="model", adapter=f"tuned={run.adapter}", **HARDWARE) as server:
        for row, expected in zip(reference.ROWS, run.expected_replies, strict=True):
            options = {"temperature": 0, "max_tokens": reference.REPLY_TOKENS} | chat(row["prompt"])
            assert (
                server.client.chat.completions.create(model="tuned", **options).choices[0].message.content == expected
            )
        for name, model in (("tuned", run.second_model), ("model", run.base_model)):
            body = {"model": name, "prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
            (choice,) = requests.post(f"{server.url}/completions", json=body).json()["choices"]
            log_probs = reference.logits(model, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]]
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(log_probs.tolist(), abs=10 * TOLERANCE)


@torch.no_grad()
def check_merge(run: Run) -> None:
    """Check the logits of the merged model, as plain transformers loads it."""
    folder = run.mlkit("optimize merge", adapter=run.adapter, output="merged").result["output"]
    merged_model = reference.load_model(Path(folder), multimodal=run.case["form"] == "multimodal")
    ids = reference.prompt_ids(reference.ROWS[-1]["prompt"])
    expected = reference.logits(run.second_model, ids)
    torch.testing.assert_close(reference.logits(merged_model, ids), expected, rtol=TOLERANCE, atol=TOLERANCE)


STAGES = [
    check_plan,
    check_first_step,
    check_second_step,
    check_reference_model,
    check_eval,
    check_predict,
    check_session,
    check_endpoint,
    check_merge,
]
