"""A conversation can use an OpenAI-compatible endpoint, which a local server with scripted answers stands in for."""

import pytest

from tests.endpoints import events, refusal, stream


def test_a_conversation_with_an_endpoint(endpoint, create, say, home):
    session = create(model="remote", system="Be brief.")
    first = say(session, "One").result
    assert first["text"] == "Grüße. END more"
    assert first["finish_reason"] == "length"
    assert first["ran_in"] == "endpoint"
    assert first["prompt_tokens"] == 9
    assert first["cached_tokens"] == 4

    second = say(session, "Two", stop=" END", seed=3, temperature=0.5).result
    assert second["text"] == "Grüße."
    assert second["finish_reason"] == "stop"

    path, authorization, body = endpoint.calls[-1]
    assert path == "/v1/chat/completions"
    assert authorization == "Bearer sk-secret"
    assert body["model"] == "big"
    assert body["seed"] == 3
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "One", first["text"], "Two"]
    assert not any(b"sk-secret" in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_overflow_drops_turns_until_the_endpoint_accepts(endpoint, create, say):
    overflow = 400, "application/json", '{"error": {"message": "the request exceeds the available context size"}}'

    def answer(body):
        is_too_long = len(body["messages"]) > 4 or "huge" in str(body)
        return overflow if is_too_long else stream("ok")

    endpoint.answer = answer
    session = create(model="remote", system="S")
    assert [say(session, f"Q{n}").result["dropped_turns"] for n in range(4)] == [[], [], [1], [1, 2]]
    assert endpoint.calls[-1][2]["messages"][0]["content"] == "S"
    assert say(session, "huge").error(2)["code"] == "prompt_too_long"


@pytest.mark.parametrize(
    ("answer", "exit_code"),
    [
        ((401, "text/plain", "bad key sk-secret"), 4),
        ((404, "text/plain", "no model for sk-secret"), 3),
        ((503, "text/plain", "loading"), 5),
        (refusal("insufficient_quota", 429), 4),
        ((200, "text/html", "<html>"), 4),
        ((200, "text/event-stream", 'data: {"error": "it broke"}\n\n'), 5),
        (stream("half", finish=None), 5),
    ],
)
def test_a_failure_adds_no_turn(endpoint, mlkit, create, say, answer, exit_code):
    endpoint.answer = lambda body: answer
    session = create(model="remote")
    assert "sk-secret" not in str(say(session, "Hi").error(exit_code))
    assert mlkit("session show", session).result["turns"] == 0


def test_what_an_endpoint_cannot_do(endpoint, mlkit, create, say, train, monkeypatch):
    session = create(model="remote")
    assert "endpoint" in train(model="remote").error(2)["message"]
    assert "endpoint" in mlkit("session create", model="remote", adapter="any").error(2)["message"]
    monkeypatch.delenv("TEST_KEY")
    assert "TEST_KEY" in say(session, "Hi").error(4)["message"]
    mlkit("models unregister", "remote")
    assert say(session, "Hi").error(3)["code"] == "model_not_found"
    assert endpoint.calls == []


def test_tool_calls_and_reasoning(endpoint, mlkit, create, say):
    call_start = {"index": 0, "id": "x1", "function": {"name": "weather", "arguments": '{"ci'}}
    call_end = {"index": 0, "function": {"arguments": 'ty": 1}'}}
    endpoint.answer = lambda body: events(
        {"reasoning": "Hm."}, {"tool_calls": [call_start]}, {"tool_calls": [call_end]}
    )
    session = create(model="remote", tools='{"name": "weather"}')
    result = say(session, "Hi").result
    assert result["tool_calls"] == [{"id": "x1", "name": "weather", "arguments": {"city": 1}}]
    assert result["reasoning"] == "Hm."
    assert mlkit("session generate", session, tool_result="mild").code == 0
    body = endpoint.calls[-1][2]
    assert body["tools"][0]["function"] == {"name": "weather"}
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"city": 1}'
    assert body["messages"][2] == {"role": "tool", "content": "mild", "tool_call_id": "x1"}


@pytest.mark.parametrize(
    ("answer", "reasoning", "text"),
    [
        (events({"content": "<th"}, {"content": "ink>Hm.</thi"}, {"content": "nk>\n\nYes"}), "Hm.", "Yes"),
        (events({"content": "<"}), None, "<"),
        (events({"tool_calls": [{"function": {"name": "weather"}}]}, finish="length"), None, "weather("),
    ],
    ids=["a think block", "the start of a tag", "a call that is cut off"],
)
def test_markup_is_parsed_only_if_it_is_complete(endpoint, create, say, answer, reasoning, text):
    endpoint.answer = lambda body: answer
    result = say(create(model="remote"), "Hi").result
    assert result["reasoning"] == reasoning
    assert result["text"] == text
    assert result["tool_calls"] == []


def test_a_filter_a_refusal_and_the_newer_limit(endpoint, create, say, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    answers = iter([events({"content": "Ha"}, finish="content_filter"), events({"refusal": "I cannot."})])
    endpoint.answer = lambda body: (
        refusal("Use max_completion_tokens instead.") if "max_tokens" in body else next(answers)
    )
    filtered = say(create(model="remote"), "Hi").result
    refused = say(create(model="remote"), "Hi").result
    assert filtered["finish_reason"] == "content_filter"
    assert refused["refusal"] == "I cannot."
    assert refused["text"] == "I cannot."
    _, authorization, body = endpoint.calls[-1]
    assert authorization == "Bearer sk-secret"
    assert body["max_completion_tokens"] == 12


def test_a_model_that_takes_no_temperature(endpoint, create, say):
    def answer(body):
        unsupported = sorted(body.keys() & {"temperature", "top_p"})
        return refusal(f"Unsupported value: '{unsupported[0]}'") if unsupported else stream("ok")

    endpoint.answer = answer
    result = say(create(model="remote"), "Hi").result
    assert result["text"] == "ok"
    assert result["warnings"] == [
        "remote refuses a temperature of 0, so it replies at its own default, which is random."
    ]
    assert "temperature" in say(create(model="remote"), "Hi", temperature=0.5).error(1)["message"]


def test_reasoning_that_the_template_has_opened(endpoint, create, say):
    endpoint.answer = lambda body: stream("Let me ", "see.</thi", "nk>\n\n", "Yes")
    session = create(model="remote")
    result = say(session, "Hi").result
    assert result["reasoning"] == "Let me see."
    assert result["text"] == "Yes"
    assert "was taken for reasoning" in result["warnings"][0]
    assert say(session, "Again", json=False).out == "Yes\n"
    assert say(create(model="remote", thinking="on"), "Hi", stop="see", json=False).out == "Yes\n"
    assert say(create(model="remote", thinking="off"), "Hi").result["text"].startswith("Let me see.</think>")

    endpoint.answer = lambda body: stream("Let me ", finish="length")
    assert "may be only reasoning" in say(create(model="remote", thinking="on"), "Hi").result["warnings"][0]


@pytest.mark.parametrize("wants_reasoning", [True, False], ids=["DeepSeek", "a server that refuses it"])
def test_reasoning_goes_back_in_a_tool_round(endpoint, mlkit, create, say, wants_reasoning):
    call = {"id": "x1", "function": {"name": "weather", "arguments": "{}"}}
    endpoint.answer = lambda body: events({"reasoning_content": "Hm."}, {"tool_calls": [call]})
    session = create(model="remote", tools='{"name": "weather"}')
    say(session, "Hi")

    def answer(body):
        has_reasoning = body["messages"][1].get("reasoning_content") == "Hm."
        return stream("Mild.") if has_reasoning == wants_reasoning else refusal("Bad reasoning_content")

    endpoint.answer = answer
    assert mlkit("session generate", session, tool_result="12 C").result["text"] == "Mild."


def test_thinking_is_switched_off_in_each_servers_way(endpoint, create, say):
    def like_ollama(body):
        return stream("Yes") if body.get("reasoning_effort") == "none" else events({"reasoning": "Hm."})

    def like_an_older_vllm(body):
        assert body["chat_template_kwargs"] == {"enable_thinking": False}
        return refusal("The effort must be low, medium or high") if "reasoning_effort" in body else stream("Yes")

    for endpoint.answer in (like_ollama, like_an_older_vllm):
        assert say(create(model="remote", thinking="off"), "Hi").result["warnings"] == []
    endpoint.answer = lambda body: events({"reasoning": "Hm."}, {"content": "Yes"})
    assert say(create(model="remote", thinking="off"), "Hi").result["warnings"] == [
        "remote reasons in spite of --thinking off."
    ]
