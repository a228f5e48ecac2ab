"""With images of several sizes, every family has PEFT's gradients and transformers' greedy replies."""

import json
from pathlib import Path

import pytest
import torch

from lora_ops.engine import engine
from lora_ops.memory import generation
from lora_ops.training.optimizer import Optimizer
from tests.images import FUSED, GENERAL, Reference, asked, reply, save_image, save_vision_model
from tests.workspace import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

QUICK = ["idefics3", "qwen3_5", "gemma3", "gemma4", "mistral3", "qwen3_vl"]
CASES = [
    *(
        pytest.param(name, {}, marks=() if name in QUICK else pytest.mark.exhaustive, id=name)
        for name in FUSED + GENERAL
    ),
    *(
        pytest.param(name, {option: value}, marks=pytest.mark.exhaustive, id=f"{name}-{option}-{value}")
        for name, option, value in [
            ("gemma3", "dora", True),
            ("qwen3_5", "dora", True),
            ("gemma4", "memory", "offload"),
            ("gemma3", "backend", "torch"),
            ("gemma3", "backend", "triton"),
            ("gemma4", "stream_weights", "on"),
            ("qwen3_5_moe", "stream_weights", "on"),
        ]
    ),
]
HARDWARE = {"device": "cpu", "dtype": "float32"}
ONE_STEP = {"max_steps": 1, "lr": 0.05, "warmup": 0, "max_grad_norm": 0, "batch_size": 8}


@pytest.fixture
def chats(mlkit):
    """Return chats of which two differ only in their image, and two only in what follows the same image."""
    wide, other, tall = (
        save_image(f"{seed}.png", size, seed) for seed, size in enumerate([(40, 16), (40, 16), (16, 32)])
    )
    earlier = [asked("First?", tall), reply("One") | {"weight": 0}]
    return [
        [asked("What is this?", wide), reply("A cat")],
        [asked("What is this?", other), reply("A cat")],
        [asked("What is it?", wide), reply("No dog")],
        [*earlier, asked("And these?", wide, tall), reply("Two")],
        [{"role": "user", "content": "No image here"}, reply("Right")],
    ]


def record_gradients(monkeypatch):
    """Return a dict that gets the adapter's gradients by name at each step."""
    gradients = {}
    create = Optimizer.__init__
    step = Optimizer.step
    modules = []
    monkeypatch.setattr(
        Optimizer, "__init__", lambda self, module, *rest: modules.append(module) or create(self, module, *rest)
    )

    def recording_step(*arguments, **options):
        gradients.update(
            {name: each.grad.clone() for name, each in modules[-1].named_parameters() if each.grad is not None}
        )
        return step(*arguments, **options)

    monkeypatch.setattr(Optimizer, "step", recording_step)
    return gradients


@pytest.mark.parametrize(("model_type", "options"), CASES)
def test_gradients_and_replies(mlkit, chats, monkeypatch, model_type, options):
    save_vision_model("model", model_type)
    write_jsonl(Path("rows.jsonl"), [{"messages": messages} for messages in chats])
    settings = {"data": "rows.jsonl", **HARDWARE, **ONE_STEP, **options}
    first = mlkit("optimize train", model="model", output="first", rank=4, **settings).result
    assert first["path"] == ("fused" if model_type in FUSED and "dora" not in options else "general")
    assert first["duplicate_rows"] == 0

    gradients = record_gradients(monkeypatch)
    shared = []
    share_prefixes = engine.share_prefixes
    monkeypatch.setattr(
        engine, "share_prefixes", lambda *arguments: shared.append(share_prefixes(*arguments)) or shared[-1]
    )
    second = mlkit("optimize train", adapter="first", output="second", **settings).result
    reference = Reference("model", "first", torch.float64)
    loss = -torch.cat([reference.reply_log_probs(messages) for messages in chats]).mean()
    loss.backward()
    expected = {name: each.grad for name, each in reference.model.named_parameters() if each.grad is not None}
    assert second["first_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert all("language_model" in name or "text_model" in name for name in expected)
    found, wanted = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
    assert (found - wanted).norm() / wanted.norm() < 1e-4
    if first["path"] == "fused":
        assert max(shared[-1].rows.shared) > len("<user\nWhat is ") + 8

    # Steps of 16 tokens are shorter than some images, so a prompt is computed in several chunks.
    monkeypatch.setitem(generation.STEP_TOKENS, "cpu", 16)
    generating = {name: value for name, value in options.items() if name in ("backend", "stream_weights")}
    mlkit(
        "optimize predict",
        adapter="second",
        data="rows.jsonl",
        output="out.jsonl",
        max_tokens=6,
        **HARDWARE,
        **generating,
    )
    replies = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_bytes().splitlines()]
    reference = Reference("model", "second")
    assert replies == [reference.greedy_reply(messages[:-1], 6) for messages in chats]
