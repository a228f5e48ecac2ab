"""The server's replies and log-probabilities are those of plain PEFT, as the `openai` client reads them."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import llguidance.hf
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.lora_ops.inference.helpers import by_transformers, record_steps
from tests.session_ops.endpoint.conftest import reference_model, save_adapter
from tests.tokenizer import byte_tokenizer
from tests.workspace import save_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:mlkit is using its general path")

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
STOP_IDS = TOKENIZER.convert_tokens_to_ids(["</s>", "<|im_end|>"])


def ask(server, model="a", messages=HELLO, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return server.client.chat.completions.create(model=model, messages=messages, **options)


def text_of(response):
    return response.choices[0].message.content


def chat_prompt(messages=HELLO):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def expected_text(model, adapter, messages=HELLO):
    (token_ids,) = by_transformers(reference_model(model, adapter), [chat_prompt(messages)], 12, STOP_IDS)
    return TOKENIZER.decode(token_ids, skip_special_tokens=True)


def expected_log_probs(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].log_softmax(1)


def test_the_models_are_listed_by_their_names(server):
    assert [model.id for model in server.client.models.list()] == ["base", "a", "b"]
    assert server.client.models.retrieve("b").max_model_len == 2048


def test_each_name_gives_its_own_models_reply_in_one_batch(server, folders, monkeypatch):
    monkeypatch.setattr(server.generator._runner, "forward", server.generator._runner.forward)
    steps = record_steps(server.generator)
    with (
        ask(server, "a", max_tokens=2000, temperature=1, seed=1, n=8, stream=True) as busy,
        ThreadPoolExecutor() as pool,
    ):
        next(busy)
        replies = dict(zip(folders, pool.map(lambda name: text_of(ask(server, name)), folders), strict=True))
    for name, reply in replies.items():
        assert reply == expected_text(folders["base"], None if name == "base" else folders[name])
    assert len(set(replies.values())) == 3
    assert any(len({chunk.adapter for chunk in chunks}) > 1 for chunks in steps)


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_adds_up_to_the_whole_response(server, seed):
    options = {"n": 3, "seed": seed, "temperature": 1, "max_tokens": 40, "stop": list("aeiou"), "logprobs": True}
    whole = ChatCompletion.model_validate(ask(server, **options).to_dict())
    stream = ask(server, stream=True, stream_options={"include_usage": True}, **options)
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert not set(choice.message.content) & set("aeiou")
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        assert pieces[0].delta.role == "assistant"
        streamed_bytes = [each.bytes for piece in pieces if piece.logprobs for each in piece.logprobs.content]
        assert streamed_bytes == [each.bytes for each in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.usage.prompt_tokens == len(chat_prompt())
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_the_clients_stream_helper_gets_each_log_probability_once(server):
    options = {"model": "a", "messages": HELLO, "n": 3, "seed": 0, "logprobs": True, "stop": list("aeiouAEIOU")}
    with server.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    whole = server.client.chat.completions.create(**options).choices
    assert [len(each.logprobs.content) for each in streamed] == [len(each.logprobs.content) for each in whole]


def test_what_clients_send_by_habit_changes_nothing(server):
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    habits = {"frequency_penalty": 0.0, "logit_bias": {}, "user": "me", "stop": None, "tool_choice": "auto"}
    response = ask(server, messages=in_parts, max_tokens=None, max_completion_tokens=12, **habits)
    assert text_of(response) == text_of(ask(server))


def test_log_probabilities_are_the_models_own_at_any_temperature(server, folders):
    choice = ask(server, max_tokens=1, temperature=0.3, seed=0, logprobs=True, top_logprobs=4)
    (entry,) = choice.choices[0].logprobs.content
    vocabulary = llguidance.hf.from_tokenizer(TOKENIZER)
    expected = expected_log_probs(reference_model(folders["base"], folders["a"]), chat_prompt())[-1]
    assert [each.logprob for each in entry.top_logprobs] == pytest.approx(expected.topk(4).values.tolist(), abs=1e-5)
    (token_id,) = (each for each in range(len(expected)) if list(vocabulary.decode_bytes([each])) == entry.bytes)
    assert entry.logprob == pytest.approx(expected[token_id].item(), abs=1e-5)


def assert_prompts_are_scored(server, name, reference, tolerance=1e-4):
    """Send what lm-evaluation-harness sends. The prompts share a start, and one is longer than a step's logits."""
    start = torch.randint(3, 259, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [start, [*start[:40], 7, 8], [5]]
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    for choice in server.client.completions.create(model=name, prompt=prompts, **options).choices:
        prompt = prompts[choice.index]
        expected = expected_log_probs(reference, prompt)
        token_ids = torch.tensor([*prompt[1:], expected[-1].argmax()])
        first, *found = choice.logprobs.token_logprobs
        assert first is None
        assert found == pytest.approx(expected.gather(1, token_ids[:, None])[:, 0].tolist(), abs=tolerance)
        tops = choice.logprobs.top_logprobs[1:]
        is_greedy = [value == max(top.values()) for value, top in zip(found, tops, strict=True)]
        assert is_greedy == (token_ids == expected.argmax(1)).tolist()


def test_a_prompt_is_scored_again_although_it_is_cached(server, folders):
    for _ in range(2):
        assert_prompts_are_scored(server, "b", reference_model(folders["base"], folders["b"]))


@pytest.mark.slow
@pytest.mark.parametrize("other", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=["DoRA", "a whole head"])
def test_an_adapter_that_needs_another_path_shares_the_server(serve, tmp_path, other):
    model = save_model(tmp_path / "base")
    reference_model(model).bfloat16().save_pretrained(model)
    adapters = {"a": save_adapter(tmp_path / "a", model, 1), "b": save_adapter(tmp_path / "b", model, 2, **other)}
    server = serve(adapter=list(map(str, adapters.values())))
    for name, adapter in {str(model): None, **adapters}.items():
        assert_prompts_are_scored(server, name, reference_model(model, adapter))


def test_a_text_is_continued_with_its_echo_and_its_offsets(server):
    options = {"model": "base", "prompt": "Grüße", "temperature": 0, "max_tokens": 6}
    plain = Completion.model_validate(server.client.completions.create(**options).to_dict())
    echoed = server.client.completions.create(echo=True, logprobs=0, **options).choices[0]
    assert echoed.text == "Grüße" + plain.choices[0].text
    assert echoed.logprobs.tokens[:5] == ["<s>", "G", "r", "bytes:\\xc3", "bytes:\\xbc"]
    assert echoed.logprobs.text_offset[:9] == [0, 0, 1, 2, 2, 3, 3, 4, 5]
    stream = server.client.completions.create(echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in stream) == echoed.text

    only_scored = server.client.completions.create(echo=True, logprobs=0, **options | {"max_tokens": 0})
    assert only_scored.choices[0].logprobs.tokens == echoed.logprobs.tokens[:8]
    assert only_scored.usage.completion_tokens == 0


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    is_sure: bool


def test_a_model_with_random_weights_still_follows_a_schema(server):
    options = {"model": "a", "messages": HELLO, "response_format": Verdict, "n": 8, "seed": 0, "max_tokens": 60}
    choices = server.client.chat.completions.parse(**options).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert len({choice.message.parsed.model_dump_json() for choice in choices}) > 1
    assert text_of(ask(server, response_format={"type": "json_object"})).startswith("{")


@pytest.mark.slow
def test_a_trained_adapter_brings_its_template_and_its_system_prompt(serve, train, mlkit, model, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    (tmp_path / "own.jinja").write_text(template + "{% if add_generation_prompt %}[assistant]{% endif %}")
    run = train(chat_template="own.jinja", system="Be brief.").result
    server = serve(adapter=f"tuned={run['task_id']}")
    steps = record_steps(server.generator)

    def prompt_sent(name, messages):
        steps.clear()
        ask(server, name, messages, max_tokens=1)
        return TOKENIZER.decode(steps[0][0].token_ids)

    assert prompt_sent("tuned", HELLO) == "[system]Be brief.</s>[user]Hello</s>[assistant]"
    assert prompt_sent("tuned", [{"role": "developer", "content": "Own."}, *HELLO]).startswith("Own.</s>[user]")
    assert prompt_sent(str(model), HELLO) == TOKENIZER.decode(chat_prompt())

    mlkit("models register", "served", url=server.url, model="tuned")
    (tmp_path / "ask.jsonl").write_text(json.dumps({"messages": HELLO}))
    local, remote = (
        mlkit("optimize predict", data="ask.jsonl", output="-", max_tokens=8, json=False, **which).out
        for which in ({"adapter": run["task_id"]}, {"model": "served"})
    )
    assert json.loads(local) == json.loads(remote)
