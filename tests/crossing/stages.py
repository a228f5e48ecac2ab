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
from lora_ops.training.rollouts.sampler import Group
from tests.crossing import reference
from tests.crossing.checkpoints import UNKNOWN_FAMILY, save_checkpoint
from tests.crossing.table import Case
from tests.images import data_uri
from tests.rollouts import record_groups, write_rewards
from tests.session_ops.endpoint.conftest import serving
from tests.workspace import Outcome, write_jsonl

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
        self.rows = reference.make_rows(Path("model"), case["form"])
        if case["objective"] in ("sft", *SAMPLING):
            lines = [row.columns(completion=row.chosen) for row in self.rows]
        else:
            lines = [row.columns(chosen=row.chosen, rejected=row.rejected) for row in self.rows]
        write_jsonl(Path("rows.jsonl"), lines)
        write_jsonl(Path("prompts.jsonl"), [row.columns() for row in self.rows])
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

    def row_of(self, group: Group) -> reference.Row:
        line = int(group.prompt.row.place.removeprefix("line "))
        return self.rows[line - 1]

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
        return reference.greedy_replies(self.second_model, self.rows)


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
        groups = [(run.row_of(group), [each.reply_ids for each in group.rollouts]) for group in run.sampled_groups[-1]]
        loss = reference.sampled_loss(before, groups, run.teacher)
        (gap,) = run.mlkit("tasks metrics", result["task_id"], metric="log_prob_gap").result["metrics"]
        assert gap["last_value"] < TOLERANCE
    else:
        loss = reference.loss(objective, run.rows, before, reference_model=before)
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
    for group in run.sampled_groups[-1]:
        for rollout in group.rollouts:
            expected = reference.log_probs_of(run.first_model, run.row_of(group), rollout.reply_ids).tolist()
            assert rollout.sequence.loss_inputs[REFERENCE_LOG_PROBS] == pytest.approx(expected, abs=TOLERANCE)
            assert rollout.sequence.loss_inputs[SAMPLER_LOG_PROBS] != pytest.approx(expected, abs=TOLERANCE)


@torch.no_grad()
def check_eval(run: Run) -> None:
    """Check the loss under the adapter's objective. DPO's reference is the adapter that the run continued."""
    objective = "sft" if run.case["objective"] in SAMPLING else run.case["objective"]
    result = run.optimize("eval", adapter=run.adapter, data="rows.jsonl").result
    assert result["objective"] == objective
    expected = reference.loss(objective, run.rows, run.second_model, reference_model=run.first_model).item()
    assert result["loss"] == pytest.approx(expected, rel=TOLERANCE, abs=1e-6)


def check_predict(run: Run) -> None:
    """Check the greedy replies, which must also be unlike the base model's."""
    options = {"adapter": run.adapter, "data": "prompts.jsonl", "max_tokens": reference.REPLY_TOKENS}
    result = run.optimize("predict", output="replies.jsonl", **options).result
    assert result["streamed_layers"] == run.first_result["streamed_layers"]
    replies = [json.loads(line)["prediction"] for line in Path("replies.jsonl").read_bytes().splitlines()]
    assert replies == run.expected_replies
    assert replies != reference.greedy_replies(run.base_model, run.rows)


def check_session(run: Run) -> None:
    """Check the greedy reply of a new session to each prompt."""
    options = {"no_worker": True, "temperature": 0, "max_tokens": reference.REPLY_TOKENS}
    for row, expected in zip(run.rows, run.expected_replies, strict=True):
        session = run.mlkit("session create", adapter=run.adapter, **HARDWARE).result["session_id"]
        image = {"image": row.image} if row.image else {}
        assert run.mlkit("session generate", session, row.prompt, **image, **options).result["text"] == expected


@torch.no_grad()
def check_endpoint(run: Run) -> None:
    """Check the served adapter's greedy replies, and how it and its base model score a prompt."""
    ids = run.rows[0].tokenizer.encode("<|im_start|>user\n2 + 2?<|im_end|>", add_special_tokens=False)
    options = {"model": "tuned", "temperature": 0, "max_tokens": reference.REPLY_TOKENS}
    with serving(model="model", adapter=f"tuned={run.adapter}", **HARDWARE) as server:
        for row, expected in zip(run.rows, run.expected_replies, strict=True):
            parts = [{"type": "image_url", "image_url": {"url": data_uri(row.image)}}] if row.image else []
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": row.prompt}]}]
            response = server.client.chat.completions.create(messages=messages, **options)
            assert response.choices[0].message.content == expected
        for name, model in (("tuned", run.second_model), ("model", run.base_model)):
            body = {"model": name, "prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
            (choice,) = requests.post(f"{server.url}/completions", json=body).json()["choices"]
            logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
            log_probs = logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(log_probs.tolist(), abs=10 * TOLERANCE)


@torch.no_grad()
def check_merge(run: Run) -> None:
    """Check the logits of the merged model, as plain transformers loads it."""
    folder = run.mlkit("optimize merge", adapter=run.adapter, output="merged").result["output"]
    merged_model = reference.load_model(Path(folder), multimodal=run.case["form"] in reference.MULTIMODAL_FORMS)
    found, expected = (reference.logits(model, run.rows[-1], reply=[]) for model in (merged_model, run.second_model))
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=3 * TOLERANCE)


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
