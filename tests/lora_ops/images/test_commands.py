"""Rows with images go through every command, and no command takes one image for another."""

import json
import shutil
from pathlib import Path

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model

from lora_ops.loading.vision_tower import VisionTower
from lora_ops.training.trainer import Trainer
from tests.endpoints import stream
from tests.images import Reference, asked, data_uri, reply, save_image, save_vision_model
from tests.lora_ops.images.test_families import HARDWARE
from tests.lora_ops.saved_files import read_json
from tests.session_ops.endpoint.conftest import serving
from tests.workspace import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def chats(mlkit):
    """Return three chats with one question, of which each has an image and an answer of its own."""
    return [[asked("What?", save_image(f"{n}.png", (32, 24), seed=n)), reply(f"No. {n}")] for n in range(3)]


@pytest.fixture
def data(chats):
    return write_jsonl(Path("rows.jsonl").absolute(), [{"messages": messages} for messages in chats])


@pytest.fixture
def tower_passes(monkeypatch):
    passes = []
    features_of = VisionTower.features_of
    monkeypatch.setattr(VisionTower, "features_of", lambda *arguments: passes.append(1) or features_of(*arguments))
    return passes


def lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


@pytest.mark.exhaustive
def test_each_image_goes_through_the_tower_once_and_leaves_nothing_behind(
    train, mlkit, chats, model, tower_passes, home
):
    result = train(epochs=3, batch_size=2, eval_data="rows.jsonl", eval_metric="chrf").result
    assert len(tower_passes) == 3
    assert not list((home / "scratch").glob("images-*"))

    evaluated = mlkit(
        "optimize eval", adapter="out", data="rows.jsonl", metric="chrf", max_tokens=3, compare=True, **HARDWARE
    ).result
    assert len(tower_passes) == 6
    assert evaluated["replies"] == 3
    for key, adapter in (("loss", "out"), ("base_loss", None)):
        expected = -torch.cat([Reference(model, adapter).reply_log_probs(messages) for messages in chats]).mean()
        assert evaluated[key] == pytest.approx(expected.item(), rel=1e-4)
    assert result["eval_loss"] == pytest.approx(evaluated["loss"], rel=1e-4)
    planned = mlkit("optimize plan", model=model, data="rows.jsonl", image_size=16, measure=True, **HARDWARE).result
    assert any("vision tower" in warning for warning in planned["warnings"])


def test_the_adapter_remembers_its_image_size_also_for_peft_and_a_merge(train, mlkit, model, chats):
    train(max_steps=2, image_size=16)
    options = {"data": "rows.jsonl", "max_tokens": 4, **HARDWARE}
    mlkit("optimize predict", adapter="out", output="out.jsonl", **options)
    assert [line["images"] for line in lines("out.jsonl")] == [["0.png"], ["1.png"], ["2.png"]]
    assert [line["references"] for line in lines("out.jsonl")] == [["No. 0"], ["No. 1"], ["No. 2"]]
    tokens = mlkit("optimize inspect", adapter="out", data="rows.jsonl").result["samples"][0]["tokens"]
    assert tokens < mlkit("optimize inspect", model=model, data="rows.jsonl").result["samples"][0]["tokens"]

    mlkit("optimize merge", adapter="out", output="merged")
    for reference in (Reference(model, "out"), Reference("merged")):
        assert reference.inputs(chats[0], add_generation_prompt=False)["input_ids"].shape[1] == tokens
    mlkit("optimize predict", model="merged", output="merged.jsonl", **options)
    assert mlkit("optimize inspect", model="merged", data="rows.jsonl").result["samples"][0]["tokens"] == tokens
    assert read_json(Path("merged/config.json"))["mlkit_image_size"] == 16
    assert lines("merged.jsonl") == lines("out.jsonl")


@pytest.mark.exhaustive
def test_pairs_and_rewards_see_their_images(train, mlkit, model, chats):
    pairs = [{"prompt": messages[:1], "chosen": messages[1:], "rejected": [reply("Nope")]} for messages in chats]
    write_jsonl(Path("pairs.jsonl"), pairs)
    result = train(data="pairs.jsonl", objective="simpo", max_steps=1, output="pairs").result
    train(data="pairs.jsonl", max_steps=2, output="dpo")
    tuned = Reference(model, "dpo")
    base = Reference(model)

    def reward(messages):
        return 0.1 * (tuned.reply_log_probs(messages).sum() - base.reply_log_probs(messages).sum())

    margins = torch.stack([reward(messages) - reward([messages[0], reply("Nope")]) for messages in chats])
    loss = mlkit("optimize eval", adapter="dpo", data="pairs.jsonl", **HARDWARE).result["loss"]
    assert loss == pytest.approx(-torch.nn.functional.logsigmoid(margins).mean().item(), rel=1e-3)
    assert result["steps"] == 1

    Path("own.py").write_text(
        "def first_id(prompts, completion_ids):\n"
        "    assert prompts[0][0]['content'][0]['image'].endswith('.png')\n"
        "    return [ids[0] for ids in completion_ids]"
    )
    sampled = train(reward="own.py:first_id", group_size=3, max_tokens=3, max_steps=2, output="grpo").result
    metrics = mlkit("tasks metrics", sampled["task_id"]).result["metrics"]
    assert next(each["last_value"] for each in metrics if each["metric"] == "log_prob_gap") < 1e-4
    assert "teacher cannot be shown images" in train(teacher=model, output="taught").error(2)["message"]


@pytest.mark.exhaustive
def test_every_rank_sees_the_images(train):
    options = {"epochs": 2, "batch_size": 3}
    alone = train(output="alone", **options).result
    together = train(output="together", nproc=2, **options).result
    assert together["ranks"] == 2
    assert together["final_loss"] == pytest.approx(alone["final_loss"], rel=1e-4)


def test_a_run_does_not_resume_on_other_images(train, monkeypatch):
    with monkeypatch.context() as patch:
        run = Trainer.train
        patch.setattr(Trainer, "train", lambda self: setattr(self.progress, "stop_requested", True) or run(self))
        assert train(max_steps=3).code == 130
    shutil.copy("1.png", "kept.png")
    save_image("1.png", (32, 24), seed=9)
    assert "data" in train(max_steps=3, resume=True).error(2)["message"]
    shutil.copy("kept.png", "1.png")
    assert train(max_steps=3, resume=True).result["steps"] == 3


def test_an_adapter_that_changes_the_tower_is_refused(mlkit, model, data):
    for name, is_zero in (("changed", False), ("unchanged", True)):
        config = LoraConfig(target_modules="all-linear", init_lora_weights=is_zero)
        get_peft_model(Reference(model).model, config).save_pretrained(name)
    assert "changes the vision tower" in mlkit("optimize eval", adapter="changed", data=data).error(2)["message"]
    assert mlkit("optimize eval", adapter="unchanged", data=data).code == 0


@pytest.mark.parametrize("model_type", ["gemma3", pytest.param("qwen3_vl", marks=pytest.mark.exhaustive)])
def test_a_conversation_and_the_endpoint_tell_images_apart(mlkit, chats, model_type, tower_passes):
    save_vision_model("model", model_type)
    reference = Reference("model")
    expected = [reference.greedy_reply(messages[:1], 8) for messages in chats]
    assert len(set(expected)) > 1

    options = {"max_tokens": 8, "no_worker": True}
    for number, text in enumerate(expected):
        session = mlkit("session create", model="model", **HARDWARE).result["session_id"]
        assert mlkit("session generate", session, "What?", image=f"{number}.png", **options).result["text"] == text
    history = [chats[-1][0], reply(expected[-1]), {"role": "user", "content": "Sure?"}]
    follow_up = reference.greedy_reply(history, 8)
    uris = [data_uri(f"{number}.png") for number in range(3)]
    Path("2.png").unlink()
    assert mlkit("session generate", session, "Sure?", **options).result["text"] == follow_up
    assert len(tower_passes) == 3
    assert mlkit("session show", session).result["items"][0]["images"] == 1
    Path("row.jsonl").write_text(mlkit("session show", session, format="jsonl", json=False).out)
    assert mlkit("optimize inspect", model="model", data="row.jsonl").result["images"] == 1
    assert "missing" in mlkit("session generate", session, "What?", image="2.png", **options).error(2)["message"]

    with serving(model="model", **HARDWARE) as server:

        def ask(url):
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
            options = {"model": "model", "temperature": 0, "max_tokens": 8}
            response = server.client.chat.completions.create(messages=[{"role": "user", "content": content}], **options)
            return response.choices[0].message.content

        assert list(map(ask, uris)) == expected
        for url in (str(Path("0.png").absolute()), "https://example.com/cat.png"):
            with pytest.raises(openai.BadRequestError, match="data URI"):
                ask(url)


def test_a_hosted_model_is_sent_the_images(mlkit, endpoint, data, model):
    endpoint.answer = lambda body: stream(body["messages"][0]["content"][0]["image_url"]["url"])
    mlkit("optimize predict", model="remote", data=data, output="out.jsonl")
    assert [line["prediction"] for line in lines("out.jsonl")] == [data_uri(f"{number}.png") for number in range(3)]

    endpoint.answer = lambda body: stream("A cat")
    Path("elsewhere").mkdir()
    mlkit("optimize predict", model="remote", data=data, output="elsewhere/chats.jsonl", format="messages")
    assert mlkit("optimize inspect", model=model, data="elsewhere/chats.jsonl").result["images"] == 3
