"""`predict` and `eval` put their rows to a registered endpoint, which a server with scripted answers stands in for."""

import json
import threading
from functools import partial
from pathlib import Path

import pytest

from lora_ops.evaluation import endpoint_answers
from tests.endpoints import events, refusal, stream
from tests.workspace import chat, write_jsonl


@pytest.fixture(autouse=True)
def rows(endpoint, monkeypatch):
    """Write six sums, of which the endpoint gets the even ones right, and make retries instant."""
    monkeypatch.setattr(endpoint_answers, "BACKOFF", lambda state: 0)
    write_jsonl(Path("sums.jsonl"), [chat(f"Say {n}", str(n)) | {"topic": "sums"} for n in range(6)])
    endpoint.answer = half_right


def number_in(body):
    return int(body["messages"][-1]["content"].split()[-1])


def half_right(body):
    return stream(str(number_in(body) // 2 * 2))


def predict(mlkit, **options):
    return mlkit("optimize predict", **{"model": "remote", "data": "sums.jsonl", "output": "out.jsonl"} | options)


def evaluate(mlkit, **options):
    return mlkit("optimize eval", **{"model": "remote", "data": "sums.jsonl", "metric": "exact_match"} | options)


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_a_few_rows_are_asked_at_a_time_and_written_in_order(mlkit, endpoint):
    three_at_once = threading.Barrier(3, timeout=30)
    places = threading.Semaphore(3)

    def answer(body):
        assert places.acquire(blocking=False)
        three_at_once.wait()
        places.release()
        return half_right(body)

    endpoint.answer = answer
    result = predict(mlkit, concurrency=3, system="Be brief.").result
    assert result["model"] == "remote"
    assert [line["prediction"] for line in lines()] == ["0", "0", "2", "2", "4", "4"]
    assert lines()[1]["references"] == ["1"]
    assert lines()[1]["columns"] == {"topic": "sums"}
    assert [message["role"] for message in endpoint.calls[0][2]["messages"]] == ["system", "user"]


def test_each_sample_has_a_seed_of_its_own_that_repeats(mlkit, endpoint):
    endpoint.answer = lambda body: stream(str(body["seed"]))
    for name in ("first.jsonl", "second.jsonl"):
        assert predict(mlkit, samples=2, temperature=0.7, output=name).result["rows"] == 12
    assert len({line["prediction"] for line in lines("first.jsonl")}) == 12
    assert lines("first.jsonl") == lines("second.jsonl")


def test_a_busy_endpoint_is_asked_again_but_not_for_ever(mlkit, endpoint):
    failures = [(429, "text/plain", "slow down"), stream("half", finish=None), (503, "text/plain", "loading")]
    endpoint.answer = lambda body: failures.pop() if failures else half_right(body)
    assert evaluate(mlkit, concurrency=1).result["metrics"] == {"exact_match": 0.5}

    endpoint.calls.clear()
    endpoint.answer = lambda body: (503, "text/plain", "loading")
    assert predict(mlkit, concurrency=1).error(5)["code"] == "endpoint_failed"
    assert len(endpoint.calls) == endpoint_answers.ATTEMPTS


@pytest.mark.parametrize("command", [predict, evaluate])
def test_after_a_failure_no_reply_is_paid_for_twice(mlkit, endpoint, command):
    endpoint.answer = lambda body: refusal("insufficient_quota", 429) if number_in(body) == 4 else half_right(body)
    assert command(mlkit, concurrency=1).error(4)["code"] == "quota_used_up"
    endpoint.answer = half_right
    endpoint.calls.clear()
    assert command(mlkit).code == 0
    assert sorted(number_in(body) for _, _, body in endpoint.calls) == [4, 5]


def test_replies_are_kept_until_they_have_been_scored(mlkit, endpoint):
    Path("own.py").write_text("def brief(completion_ids):\n    return [len(ids) for ids in completion_ids]")
    assert "each of the completion_ids is None" in evaluate(mlkit, metric="own.py:brief").error(1)["hint"]
    result = evaluate(mlkit).result
    assert result["metrics"] == {"exact_match": 0.5}
    assert "6 of remote's replies come from an earlier evaluation" in result["warnings"][-1]
    assert len(endpoint.calls) == 6
    evaluate(mlkit)
    assert len(endpoint.calls) == 12


def test_a_field_is_left_out_only_for_rows_that_can_spare_it(mlkit, endpoint):
    write_jsonl(Path("sums.jsonl"), [chat("Say 1"), chat("Say 2") | {"chat_template_kwargs": {"style": "curt"}}])
    endpoint.answer = lambda body: refusal("No chat_template_kwargs") if "chat_template_kwargs" in body else stream("1")
    assert "line 2" in predict(mlkit, thinking="off", concurrency=1).error(1)["message"]


def test_retry_after_is_obeyed(mlkit, endpoint, monkeypatch):
    waits = []
    monkeypatch.setattr(endpoint_answers, "Retrying", partial(endpoint_answers.Retrying, sleep=waits.append))
    endpoint.headers = {"Retry-After": "7"}
    endpoint.answer = lambda body: half_right(body) if waits else refusal("slow down", 429)
    assert predict(mlkit, concurrency=1).code == 0
    assert waits == [pytest.approx(7, abs=1)]


def test_a_row_that_is_too_long_is_named(mlkit, endpoint):
    endpoint.answer = lambda body: refusal("context length exceeded") if number_in(body) == 1 else half_right(body)
    assert "line 2" in predict(mlkit).error(2)["message"]
    result = predict(mlkit, skip_invalid=True).result
    assert lines()[1]["finish_reason"] == "too_long"
    assert "line 2 is too long" in " ".join(result["warnings"])


def test_only_a_whole_reply_becomes_training_data(mlkit, endpoint):
    broken_call = {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}
    answers = [
        stream("Fine"),
        stream("Cut", finish="length"),
        stream("Also fine"),
        events(broken_call),
        events({"refusal": "I cannot."}),
        stream("Ha", finish="content_filter"),
    ]
    endpoint.answer = lambda body: answers[number_in(body)]
    assert "4 of the 6 replies will not be trained on" in predict(mlkit, format="messages").result["warnings"][-1]
    assert [line["messages"][-1].get("weight") for line in lines()] == [None, 0, None, 0, 0, 0]
    assert predict(mlkit, overwrite=True).result["cut_replies"] == 1
    assert [line["finish_reason"] for line in lines()][-2:] == ["refusal", "content_filter"]


def test_a_tool_round_becomes_training_data(mlkit, endpoint, model):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    earlier = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12 C"}]
    row = {"messages": [*chat("Weather?")["messages"], *earlier], "tools": [{"name": "weather"}]}
    write_jsonl(Path("round.jsonl"), [row])
    next_call = {"id": "x", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    endpoint.answer = lambda body: events({"reasoning": "Hm."}, {"tool_calls": [next_call]}, finish="tool_calls")
    assert predict(mlkit, data="round.jsonl", format="messages").code == 0

    _, sent_call, sent_result = endpoint.calls[0][2]["messages"]
    assert sent_result["tool_call_id"] == sent_call["tool_calls"][0]["id"]
    trained = mlkit("optimize inspect", model=model, data="out.jsonl", max_length=512).result["samples"][-1]
    assert "Rome" in trained["supervised_text"]
    assert "Oslo" not in trained["supervised_text"]


@pytest.mark.slow
def test_an_endpoint_is_a_baseline(mlkit, model):
    options = {"model": model, "compare_with": "remote", "max_tokens": 2, "output": "rows.jsonl"}
    result = evaluate(mlkit, check="exact_match<baseline", **options).result
    assert result["compared_with"]["metrics"] == {"exact_match": 0.5}
    assert list(result["differences"]) == ["exact_match"]
    assert result["differences"]["exact_match"]["value"] == -0.5
    assert [line["baseline"]["reply"] for line in lines("rows.jsonl")] == ["0", "0", "2", "2", "4", "4"]
    assert "endpoint remote" in evaluate(mlkit, json=False, overwrite=True, **options).out


def test_what_cannot_reach_an_endpoint_is_refused(mlkit, endpoint):
    Path("prose.txt").write_text("Once upon a time")
    assert "--quantize is for a model on this machine" in predict(mlkit, quantize="nf4").error(2)["message"]
    assert "only chats" in predict(mlkit, data="prose.txt").error(2)["message"]
    assert "loss cannot be measured" in mlkit("optimize eval", model="remote", data="sums.jsonl").error(2)["message"]
    assert "--compare-with remote" in evaluate(mlkit, compare_with="adapter").error(2)["hint"]
    assert "endpoint's loss" in evaluate(mlkit, check="loss<1").error(2)["message"]
    assert endpoint.calls == []
