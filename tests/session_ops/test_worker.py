"""The worker keeps models warm between calls, survives its callers, and is replaced when it has to be."""

import json
import signal
import socket
import stat

import psutil
import pytest
import torch

from mlkit_core.errors import Misconfigured
from mlkit_core.locks import is_held
from mlkit_core.progress import Progress
from mlkit_core.session_worker import running_as_worker
from mlkit_core.spelling import ToolNames, spelled_for_tools
from mlkit_core.store.runs import find_run
from session_ops.backends import local
from session_ops.worker import client, protocol, server
from tests.workspace import save_model, spawn, wait_until


@pytest.fixture
def workers(monkeypatch):
    """Yield a list that gains the process of each worker that the test starts. They are killed afterwards."""
    started = []
    start_child = client.Child

    def start_and_record(*arguments, **options):
        child = start_child(*arguments, **options)
        started.append(child.process)
        return child

    monkeypatch.setattr(client, "Child", start_and_record)
    yield started
    for process in started:
        process.kill()
        process.wait()


def worker_request(model, max_tokens=1, dtype="auto", thinking=None):
    """Return what a caller sends to the worker to get a reply to "Hi"."""
    options = {"adapter": None, "trust_remote_code": False, "device": "cpu", "dtype": dtype, "quantize": "none"}
    question = {
        "conversation_id": "c",
        "system": None,
        "turns": [[{"role": "user", "content": "Hi"}]],
        "thinking": thinking,
        "sampling": {"max_tokens": max_tokens},
    }
    return {"model": {"name": str(model), **options}, "question": question, "tool_names": None}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_worker_stays_warm_and_is_replaced_when_killed_or_outdated(mlkit, create, say, workers, model, monkeypatch):
    """These cases share one test because each new worker takes seconds to import torch."""

    def ask(session, prompt):
        return mlkit("session generate", session, prompt, max_tokens=12)

    # One worker answers both turns, just as this process does.
    session = create()
    twin = create()
    assert ask(session, "One").result["text"] == say(twin, "One").result["text"]
    second = ask(session, "Two").result
    assert second["text"] == say(twin, "Two").result["text"]
    assert second["ran_in"] == "worker"
    assert second["cached_tokens"] > 0
    assert len(workers) == 1
    assert stat.S_IMODE(protocol.address().parent.stat().st_mode) == 0o700
    assert ask(session, "x" * 600).error(2)["code"] == "prompt_too_long"

    # Its messages name an argument for a tool, and then a flag for a command again.
    with spelled_for_tools(ToolNames({"--thinking": "thinking"}, {})):
        assert "so thinking does nothing" in ask(create(thinking="on"), "Hi").err
    assert "so --thinking does nothing" in ask(create(thinking="on"), "Hi").err

    # Ctrl-C stops a caller while the worker is busy, and that turn is not kept.
    psutil.Process(workers[0].pid).suspend()
    caller = spawn("session", "generate", session, "Never mind")
    wait_until(lambda: is_held(f"conversation {session}"))
    caller.send_signal(signal.SIGINT)
    printed, _ = caller.communicate(timeout=60)
    assert printed == ""
    assert caller.returncode == 130
    psutil.Process(workers[0].pid).resume()
    assert ask(session, "Three").result["turn"] == 3
    assert len(workers) == 1

    # Neither a caller that never asks nor one that does not read its long reply holds up another.
    with socket.socket(socket.AF_UNIX) as never_asks, socket.socket(socket.AF_UNIX) as does_not_read:
        never_asks.connect(str(protocol.address()))
        does_not_read.connect(str(protocol.address()))
        protocol.send(does_not_read, worker_request(model, max_tokens=400))
        assert ask(create(), "Meanwhile").result["turn"] == 1
        assert len(workers) == 1
        assert any('"result"' in line for line in does_not_read.makefile())

    # A worker that was killed is replaced.
    workers[0].kill()
    fourth = ask(session, "Four").result
    assert fourth["turn"] == 4
    assert fourth["cached_tokens"] == 0
    assert len(workers) == 2

    # A worker that is out of date is replaced, and the new one exits once it is idle.
    versions = iter(["a newer one"])
    monkeypatch.setattr(client, "version", lambda: next(versions, None) or protocol.version())
    monkeypatch.setenv("MLKIT_WORKER_IDLE_SECONDS", "2")
    assert ask(session, "Five").result["turn"] == 5
    assert workers[1].wait(10) == 0
    assert workers[-1].wait(30) == 0
    assert not protocol.address().exists()


@pytest.mark.slow
def test_unload_ends_the_worker(mlkit, workers):
    client._connect(Progress()).close()
    assert mlkit("session unload").result["unloaded"] is True
    assert mlkit("session unload").result["unloaded"] is False
    assert workers[0].wait(10) == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_refused_run_names_a_live_worker(mlkit, train, workers):
    client._connect(Progress()).close()
    error = train(memory_limit="1KiB").error(1)
    assert error["code"] == "does_not_fit"
    assert error["hint"].count("mlkit session unload") == 1

    task_id = train(memory_limit="1KiB", detach=True).result["task_id"]
    wait_until(lambda: find_run(task_id).status == "failed")
    assert "mlkit session unload" in find_run(task_id).status_reason

    mlkit("session unload")
    assert "worker" not in train(memory_limit="1KiB", output="other").error(1)["hint"]


@pytest.mark.slow
@pytest.mark.parametrize("raised", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")], ids=repr)
def test_running_out_of_memory_names_a_live_worker(create, say, workers, monkeypatch, raised):
    def load(*arguments):
        raise raised

    client._connect(Progress()).close()
    monkeypatch.setattr(local, "load", load)
    error = say(create(), "Hi").error(1)
    assert error["code"] == "out_of_memory"
    assert "mlkit session unload" in error["hint"]


def answer_as_the_worker(request):
    """Return the messages with which the worker's code, run in this process, answers a request."""
    job = server._Job(request)
    with running_as_worker():
        server._answer(job)
    return [json.loads(job.outbox.get()) for _ in range(job.outbox.qsize())]


def warnings_in(messages):
    return [message["note"] for message in messages if message.get("level") == "warning"]


@pytest.mark.slow
def test_the_worker_spells_messages_for_its_caller_and_not_for_whoever_started_it(model):
    names = ToolNames({"--thinking": "thinking"}, {})
    from_command = worker_request(model, thinking=True)
    from_tool = from_command | {"tool_names": json.loads(json.dumps(names))}
    assert "so thinking does nothing" in warnings_in(answer_as_the_worker(from_tool))[-1]
    with spelled_for_tools(names):
        assert "so --thinking does nothing" in warnings_in(answer_as_the_worker(from_command))[-1]


def test_the_worker_does_not_blame_itself(model, monkeypatch):
    def load(*arguments):
        raise MemoryError

    monkeypatch.setattr(local, "load", load)
    _kind, code, _message, hint = answer_as_the_worker(worker_request(model))[-1]["error"]
    assert code == "out_of_memory"
    assert "worker" not in hint


@pytest.mark.slow
def test_the_worker_passes_warnings_on_to_its_caller(tmp_path):
    gemma = save_model(tmp_path / "gemma", "gemma3_text")
    warnings = warnings_in(answer_as_the_worker(worker_request(gemma, dtype="float16")))
    assert any("known to overflow in float16" in warning for warning in warnings)


def test_a_deep_home_still_gets_a_private_socket(tmp_path, monkeypatch):
    monkeypatch.setenv("MLKIT_HOME", str(tmp_path / ("deep" * 30)))
    folder = protocol.address().parent
    assert len(str(folder)) < protocol.MAX_ADDRESS_BYTES
    folder.chmod(0o755)
    with pytest.raises(Misconfigured, match="not private"):
        protocol.address()
    folder.rmdir()
