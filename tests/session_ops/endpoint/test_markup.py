"""Reasoning, tool calls and schemas, with a model whose wishes are scripted."""

import json

import pytest
import requests
import torch

from lora_ops.inference import generator
from tests.lora_ops.chat.templates import TOOLS
from tests.session_ops.endpoint.conftest import serving
from tests.session_ops.test_tools import CALL
from tests.tokenizer import CHATML, byte_tokenizer
from tests.workspace import save_model

TOKENIZER = byte_tokenizer()
QUESTION = [{"role": "user", "content": "Weather?"}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Return a server whose chat template opens the reasoning if thinking is on."""
    switch = "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    model = save_model(tmp_path_factory.mktemp("model"), template=CHATML + switch, max_position_embeddings=2048)
    with serving(model=str(model)) as running:
        yield running


@pytest.fixture
def wish(monkeypatch):
    """Return a function that makes the model prefer a reply, and returns a list that gains each prompt."""
    choose_tokens = generator.choose_tokens

    def set_reply(text):
        token_ids = TOKENIZER.encode(text + "<|im_end|>", add_special_tokens=False)
        prompts = []

        def choose(logits, samplers, histories):
            position = len(histories[0]) - samplers[0].prompt_length
            if position == 0:
                prompts.append(TOKENIZER.decode(histories[0]))
            logits = torch.zeros_like(logits)
            logits[0, token_ids[min(position, len(token_ids) - 1)]] = 100
            return choose_tokens(logits, samplers, histories)

        monkeypatch.setattr(generator, "choose_tokens", choose)
        return prompts

    return set_reply


def both_ways(server, messages=QUESTION, **options):
    """Return the choice of a whole response, after checking that the client's stream helper puts the same together."""
    options = {"model": server.client.models.list().data[0].id, "messages": messages, "max_tokens": 300} | options
    (whole,) = server.client.chat.completions.create(**options).choices
    deltas = [
        chunk.choices[0].delta.to_dict() for chunk in server.client.chat.completions.create(stream=True, **options)
    ]
    message = whole.message.to_dict()
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
    streamed_calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert streamed_calls == [call["function"] for call in message.get("tool_calls", ())]
    return whole


def test_a_round_of_reasoning_and_tool_calls(server, wish):
    wish(f"<think>\nAsk.\n</think>\n\n{CALL}\n{CALL}")
    choice = both_ways(server, tools=TOOLS)
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert choice.message.reasoning_content == "Ask."
    first, second = choice.message.tool_calls
    assert first.id != second.id
    assert json.loads(first.function.arguments) == {"city": "Oslo"}
    assert len(both_ways(server, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1

    prompts = wish("It is mild.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "12 C"} for call in (first, second)]
    answer = both_ways(server, [*QUESTION, choice.message, *results], tools=TOOLS)
    assert answer.message.content == "It is mild."
    assert CALL in prompts[0]
    assert prompts[0].count("12 C") == 2


def test_with_tool_choice_none_the_model_is_shown_no_tools(server, wish):
    prompts = wish("No.")
    assert both_ways(server, tools=TOOLS, tool_choice="none").finish_reason == "stop"
    assert "weather" not in prompts[0]


def test_a_reply_that_is_cut_within_its_reasoning(server, wish):
    wish("Let me see.</think>Yes")
    choice = both_ways(server, extra_body=THINKING, max_tokens=13)
    assert choice.finish_reason == "length"
    assert choice.message.reasoning_content == "Let me see.</"
    assert choice.message.content == ""


def test_a_schema_binds_only_what_follows_the_reasoning(server, wish):
    yes_or_no = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"type": "boolean"}}}
    wish("Not JSON.</think>tXXX and more")
    choice = both_ways(server, extra_body=THINKING, response_format=yes_or_no)
    assert choice.message.reasoning_content == "Not JSON."
    assert choice.message.content == "true"

    name = server.client.models.list().data[0].id
    body = {"model": name, "prompt": "<think>", "response_format": yes_or_no}
    assert requests.post(f"{server.url}/completions", json=body).json()["choices"][0]["text"] in ("true", "false")

    wish("I would rather stop here.")
    assert (
        both_ways(server, extra_body=THINKING, response_format=yes_or_no, max_tokens=40, seed=0).finish_reason
        == "length"
    )
