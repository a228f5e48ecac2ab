"""Loss masks on the models' own chat templates, as TRL ships them."""

import importlib.util
import json
import re
from itertools import groupby
from pathlib import Path

import pytest

from lora_ops.data.examples import Encoder
from lora_ops.data.formats import Format
from tests.tokenizer import byte_tokenizer
from tests.workspace import chat

STOP_TOKENS = {
    "gemma3": "<end_of_turn>",
    "llama3_1": "<|eot_id|>",
    "mistral": "</s>",
    "phi3": "<|end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "smollm2": "<|im_end|>",
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}}]


def stock_tokenizer(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs TRL's copies of the templates")
    template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return byte_tokenizer(template, sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", template))))


def encode(tokenizer, row):
    """The example, the text of each supervised stretch, and the warnings."""
    warnings = []
    example = Encoder(tokenizer, warnings.append).encode("row", Format("messages", ("messages",)).read(row))
    runs = groupby(zip(example.token_ids.tolist(), example.supervised, strict=True), key=lambda pair: pair[1])
    return (
        example,
        [tokenizer.decode([token for token, _ in run]) for learned, run in runs if learned],
        " ".join(warnings),
    )


def tool_chat(arguments, **content):
    call = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    question, reply = chat("Rain?", "No")["messages"]
    result = {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "SUNNY"}
    return {
        "messages": [question, {"role": "assistant", "tool_calls": [call], **content}, result, reply],
        "tools": TOOLS,
    }


@pytest.mark.parametrize("name", STOP_TOKENS)
def test_replies_and_their_stop_tokens_are_supervised(name):
    # The replies also appear in the questions, and in the template's own words.
    tokenizer, row = stock_tokenizer(name), chat("Say user", "user", "And été?", "été", "user", "user")
    row["messages"].insert(0, {"role": "system", "content": "Be brief"})
    example, replies, warnings = encode(tokenizer, row)
    assert example.token_ids.tolist() == tokenizer.apply_chat_template(row["messages"], return_dict=False)
    assert replies == [reply + STOP_TOKENS[name] for reply in ("user", "été", "user")]
    assert not warnings


def test_the_final_eos_is_supervised_when_it_is_also_the_padding():
    tokenizer = byte_tokenizer(eos="<|im_end|>")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert encode(tokenizer, chat("Q", "A"))[1] == ["A<|im_end|>"]


def test_reasoning_is_supervised_where_the_template_shows_it():
    row = chat("Q", "<think>\nold\n</think>\n\nA", "R", "<think>\nnew\n</think>\n\nB")
    assert encode(stock_tokenizer("qwen3"), row)[1] == ["A<|im_end|>", "<think>\nnew\n</think>\n\nB<|im_end|>"]


@pytest.mark.parametrize("name", [*STOP_TOKENS, "deepseekv3", "gptoss"])
def test_tool_calls_are_learned_and_results_are_not(name):
    tokenizer, arguments = stock_tokenizer(name), {"city": "Oslo"}
    example, (call, reply), _ = encode(tokenizer, tool_chat(arguments))
    assert "weather" in call
    assert '{"city": "Oslo"}' in call
    assert reply.startswith("No<")
    assert "SUNNY" not in call
    assert all(word in tokenizer.decode(example.token_ids) for word in ("SUNNY", "The forecast"))
    for other in (
        tool_chat(json.dumps(arguments)),
        tool_chat(arguments, content=None),
        tool_chat(arguments, content=""),
    ):
        assert encode(tokenizer, other)[0].token_ids.tolist() == example.token_ids.tolist()


def test_tools_go_through_a_template_that_knows_them():
    tokenizer, row = stock_tokenizer("qwen2_5"), tool_chat({"city": "Oslo"}, content="")
    example, _, warnings = encode(tokenizer, row)
    assert example.token_ids.tolist() == tokenizer.apply_chat_template(row["messages"], TOOLS, return_dict=False)
    assert not warnings


def test_a_template_that_drops_tool_calls_is_reported():
    assert "drops tool calls" in encode(stock_tokenizer("smollm2"), tool_chat({}))[2]


def test_a_template_without_a_system_role_is_reported():
    tokenizer, row = stock_tokenizer("gemma"), chat("Q", "A")
    row["messages"].insert(0, {"role": "system", "content": "S"})
    example, replies, warnings = encode(tokenizer, row)
    assert "user\nS\n\nQ" in tokenizer.decode(example.token_ids)
    assert replies == ["A<end_of_turn>"]
    assert "no system role" in warnings


def test_a_template_without_a_stop_token_is_reported():
    _, replies, warnings = encode(
        byte_tokenizer("{% for m in messages %}{{ m.content }}. {% endfor %}"), chat("Q", "A")
    )
    assert replies == ["A"]
    assert "no stop token" in warnings


def test_a_base_model_gets_the_default_template():
    tokenizer = byte_tokenizer(template=None)
    example, replies, warnings = encode(tokenizer, chat("Q", "A"))
    assert tokenizer.decode(example.token_ids) == "<s>User: Q\n\nAssistant: A</s>\n\n"
    assert replies == ["A</s>"]
    assert "no chat template" in warnings
