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
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_a_conversation_from_start_to_end(mlkit, create, say):
    session, other = create(system="Be brief."), create()
    replies = [say(session, prompt).result["text"] for prompt in ("One", "Two")]
    shown = mlkit("session show", session[:8]).result
    assert [(turn["prompt"], turn["reply"]) for turn in shown["items"]] == list(
        zip(("One", "Two"), replies, strict=True)
    )
    assert [(each["session_id"], each["turns"]) for each in mlkit("session list").result["items"]] == [
        (session, 2),
        (other, 0),
    ]

    assert mlkit("session close", session).result == mlkit("session close", session).result
    assert [say(session, "Three").error(3)["code"], mlkit("session show", session).error(3)["code"]] == [
        "session_closed"
    ] * 2
    assert "session list" in mlkit("session close", "nothing").error(3)["hint"]
    assert mlkit("session list").result["total"] == 1


def test_an_idle_conversation_expires(mlkit, create, say, monkeypatch):
    session, now = create(idle_seconds=100), time.time()
    for later in (90, 180):  # each turn starts the wait again
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert say(session, "Hi").code == 0
    monkeypatch.setattr(time, "time", lambda: now + 281)
    assert (say(session, "Hi").error(3)["code"], mlkit("session list").result["total"]) == ("session_expired", 0)


def test_a_repeated_request_returns_the_stored_result(mlkit, create, say):
    session = create(request_id="c")
    assert create(request_id="c") == session != create(request_id="d")
    first, again = (say(session, "Hi", request_id="r", temperature=2).result for _ in range(2))
    assert (first, mlkit("session show", session).result["turns"]) == (again, 1)
    assert say(session, "Hi", request_id="r", temperature=1).error(2)["code"] == "request_id_reused"
    assert mlkit("session create", model="./other", request_id="c").error(2)["code"] == "request_id_reused"


def test_calls_at_once_take_turns(create, monkeypatch):
    session, reply, seen = create(), LocalBackend.reply, []
    monkeypatch.setattr(LocalBackend, "reply", lambda *given: (seen.append(len(given[1].turns) - 1), reply(*given))[1])
    requests = [GenerateRequest(session_id=session, prompt=f"Q{n}", max_tokens=4, no_worker=True) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        turns = [result.turn for result in pool.map(lambda request: generate(request, Progress()), requests)]
    assert (sorted(turns), seen) == ([1, 2, 3, 4], [0, 1, 2, 3])


def test_an_export_is_training_data(mlkit, create, say, model, monkeypatch):
    session = create(system="Be brief.")
    pipe_in(monkeypatch, "\ufeffZwei\r\nZeilen ü\n".encode())
    reply = say(session, "-").result["text"]
    Path("chats.jsonl").write_text(mlkit("session show", session, format="jsonl", json=False).out)
    assert [each["content"] for each in json.loads(Path("chats.jsonl").read_text())["messages"]] == [
        "Be brief.",
        "Zwei\nZeilen ü",
        reply,
    ]
    assert mlkit("optimize inspect", model=model, data="chats.jsonl").result["rows"] == 1


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "at least 1"), (b"caf\xe9", "PROMPT"), (b"x" * 2**21, "at most")], ids=range(3)
)
def test_an_unusable_prompt_is_refused(create, say, monkeypatch, content, words):
    pipe_in(monkeypatch, content)
    message = say(create(), "-").error(2)["message"]
    assert (words in message, len(message) < 300) == (True, True)


def test_chat_answers_each_line(mlkit, model, monkeypatch):
    pipe_in(monkeypatch, b"One\n\n/help\nTwo\n/exit\nThree\n")
    outcome = mlkit("session chat", model=model, no_worker=True, max_tokens=3, json=False)
    (session,) = mlkit("session list").result["items"]
    assert (outcome.code, session["turns"], session["session_id"][:8] in outcome.err) == (0, 2, True)
    assert ("/tool RESULT" in outcome.err, outcome.err.count("cut off at the token limit")) == (True, 2)
    pipe_in(monkeypatch, b"Three\n")
    assert mlkit("session chat", session["session_id"], no_worker=True, max_tokens=3).result["turn"] == 3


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
    assert (outcome.code, "sk-secret" in outcome.err, mlkit("session models").result["total"]) == (2, False, 1)
