"""Conversations are created, continued, shown, exported and closed, and names are registered for their models."""

import io
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlkit_core.progress import Progress
from session_ops.backends.local import LocalBackend
from session_ops.commands.generate import generate
from session_ops.commands.requests import GenerateRequest


def pipe_in(monkeypatch, content):
    """Put some bytes on standard input."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.slow
def test_a_conversation_from_start_to_end(mlkit, create, say):
    session = create(system="Be brief.")
    other = create()
    first_reply = say(session, "One").result["text"]
    second_reply = say(session, "Two").result["text"]

    turns = mlkit("session show", session[:8]).result["items"]
    assert [turn["prompt"] for turn in turns] == ["One", "Two"]
    assert [turn["reply"] for turn in turns] == [first_reply, second_reply]
    listed = mlkit("session list").result["items"]
    assert [each["session_id"] for each in listed] == [session, other]
    assert [each["turns"] for each in listed] == [2, 0]

    closed = mlkit("session close", session).result
    assert mlkit("session close", session).result == closed
    assert say(session, "Three").error(3)["code"] == "session_closed"
    assert mlkit("session show", session).error(3)["code"] == "session_closed"
    assert "session list" in mlkit("session close", "nothing").error(3)["hint"]
    assert mlkit("session list").result["total"] == 1


def test_an_idle_conversation_expires(mlkit, create, say, monkeypatch):
    session = create(idle_seconds=100)
    now = time.time()
    for later in (90, 180):  # Each turn starts the wait again.
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert say(session, "Hi").code == 0
    monkeypatch.setattr(time, "time", lambda: now + 281)
    assert say(session, "Hi").error(3)["code"] == "session_expired"
    assert mlkit("session list").result["total"] == 0


def test_a_repeated_request_returns_the_stored_result(mlkit, create, say):
    session = create(request_id="c")
    assert create(request_id="c") == session
    assert create(request_id="d") != session
    first = say(session, "Hi", request_id="r", temperature=2).result
    assert say(session, "Hi", request_id="r", temperature=2).result == first
    assert mlkit("session show", session).result["turns"] == 1
    assert say(session, "Hi", request_id="r", temperature=1).error(2)["code"] == "request_id_reused"
    assert mlkit("session create", model="./other", request_id="c").error(2)["code"] == "request_id_reused"


def test_calls_at_once_take_turns(create, monkeypatch):
    session = create()
    reply = LocalBackend.reply
    earlier_turns_seen = []

    def recording_reply(backend, question, *others):
        earlier_turns_seen.append(len(question.turns) - 1)
        return reply(backend, question, *others)

    monkeypatch.setattr(LocalBackend, "reply", recording_reply)
    requests = [GenerateRequest(session_id=session, prompt=f"Q{n}", max_tokens=4, no_worker=True) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda request: generate(request, Progress()), requests))
    assert sorted(result.turn for result in results) == [1, 2, 3, 4]
    assert earlier_turns_seen == [0, 1, 2, 3]


def test_an_export_is_training_data(mlkit, create, say, model, monkeypatch):
    session = create(system="Be brief.")
    pipe_in(monkeypatch, "\ufeffZwei\r\nZeilen ü\n".encode())
    reply = say(session, "-").result["text"]
    exported = mlkit("session show", session, format="jsonl", json=False).out
    contents = [message["content"] for message in json.loads(exported)["messages"]]
    assert contents == ["Be brief.", "Zwei\nZeilen ü", reply]
    Path("chats.jsonl").write_text(exported)
    assert mlkit("optimize inspect", model=model, data="chats.jsonl").result["rows"] == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "at least 1"), (b"caf\xe9", "PROMPT"), (b"x" * 2**21, "at most")],
    ids=["empty", "not UTF-8", "too long"],
)
def test_an_unusable_prompt_is_refused(create, say, monkeypatch, content, words):
    pipe_in(monkeypatch, content)
    message = say(create(), "-").error(2)["message"]
    assert words in message
    assert len(message) < 300


def test_chat_answers_each_line(mlkit, model, monkeypatch):
    pipe_in(monkeypatch, b"One\n\n/help\nTwo\n/exit\nThree\n")
    outcome = mlkit("session chat", model=model, no_worker=True, max_tokens=3, json=False)
    (session,) = mlkit("session list").result["items"]
    assert outcome.code == 0
    assert session["turns"] == 2
    assert session["session_id"][:8] in outcome.err
    assert "/tool RESULT" in outcome.err
    assert outcome.err.count("cut off at the token limit") == 2

    pipe_in(monkeypatch, b"Three\n")
    assert mlkit("session chat", session["session_id"], no_worker=True, max_tokens=3).result["turn"] == 3


@pytest.mark.slow
def test_retry_replaces_the_last_reply_and_clear_begins_again(mlkit, create, monkeypatch):
    session = create(system="Be brief.")

    def chat(lines):
        pipe_in(monkeypatch, lines)
        outcome = mlkit("session chat", session, no_worker=True, max_tokens=12, seed=1)
        return outcome, mlkit("session show", session).result

    _, greedy = chat(b"One\nTwo\n")
    _, retried = chat(b"/retry\n")
    assert [turn["prompt"] for turn in retried["items"]] == ["One", "Two"]
    assert retried["items"][0] == greedy["items"][0]
    assert retried["items"][1]["reply"] != greedy["items"][1]["reply"]

    _, cleared = chat(b"/clear\nOne\n")
    assert [turn["reply"] for turn in cleared["items"]] == [greedy["items"][0]["reply"]]
    assert cleared["system"] == "Be brief."
    outcome, _ = chat(b"/clear\n/retry\n")
    assert outcome.error(2)["message"] == "There is no reply to retry."


@pytest.mark.slow
def test_names_and_finished_runs_are_listed_and_usable(mlkit, train, create, model):
    run = train(max_steps=1).result
    assert mlkit("models register", "tuned", adapter=run["task_id"]).result["model"] == str(model)
    assert mlkit("models register", "tuned", model=model).error(2)["code"] == "name_taken"
    first = mlkit("session models", limit=2).result
    rest = mlkit("session models", cursor=first["next_cursor"]).result
    assert [each["kind"] for each in first["items"] + rest["items"]] == ["default", "local", "adapter"]
    for options in ({"model": "tuned"}, {"model": run["task_id"]}, {"adapter": run["task_id"][6:]}):
        assert mlkit("session show", create(**options)).result["adapter"] == run["adapter"]
    assert mlkit("optimize eval", model="tuned", data="chats.jsonl").result["adapter"] == run["adapter"]

    mlkit("models unregister", "tuned")
    assert mlkit("models unregister", "tuned").error(3)["code"] == "model_not_found"


@pytest.mark.parametrize(
    "options",
    [
        {"url": "http://me:sk-secret@host/v1"},
        {"url": "host/v1?key=sk-secret"},
        {"url": "http://h", "api_key_env": "sk-secret"},
    ],
)
def test_a_secret_is_neither_stored_nor_shown(mlkit, options):
    outcome = mlkit("models register", "remote", **options)
    assert outcome.code == 2
    assert "sk-secret" not in outcome.err
    assert mlkit("session models").result["total"] == 1
