"""Servers in their own processes answer the SDK's client and plain JSON-RPC, and keep their guards."""

import json
import shutil
import subprocess

import pytest
import requests

from mlkit_core.locks import is_held
from mlkit_core.session_worker import WORKER_LOCK
from session_ops.worker.protocol import address
from tests.workspace import spawn, wait_until

pytestmark = pytest.mark.slow

TOKEN = "a-token-that-is-long-enough"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}


@pytest.fixture
def worker():
    """Stop the session worker after the test, by removing its socket."""
    yield
    address().unlink(missing_ok=True)
    wait_until(lambda: not is_held(WORKER_LOCK))


def post(url, body=INITIALIZE, **headers):
    headers = {"Accept": "application/json, text/event-stream"} | headers
    return requests.post(url, json=body, headers=headers, timeout=30)


@pytest.mark.usefixtures("worker")
@pytest.mark.parametrize("first", ["stdio", pytest.param("http", marks=pytest.mark.exhaustive)])
def test_the_whole_loop_across_two_servers(connect, http_server, model, data, first):
    shutil.copytree(model, "model")
    servers = {"stdio": ["serve"], "http": http_server()}
    agent = connect(servers.pop(first))
    (other_server,) = servers.values()
    older_agent = connect(other_server, mode="legacy")
    assert agent.client.protocol_version == "2026-07-28"
    assert older_agent.client.protocol_version == "2025-11-25"

    plan = agent.call("optimize_lora_backpropagation", model="model", lora_rank=4, dtype="float32")
    assert agent.call("inspect_training_data", model="model", data=data.name)["rows"] == 10
    task = agent.call("start_lora_training", plan=plan["optimization_run_id"], data=data.name)["task_id"]
    finished = agent.call("wait_for_task", task_id=task, timeout=200)
    assert finished["status"] == "completed"
    assert finished["adapter"].endswith(task)
    assert finished["final_loss"] > 0
    assert agent.call("compare_tasks", task_ids=[task], metrics=["loss"])["tasks"][0]["metrics"][0]["iterations"] == 2
    session = agent.call("create_session", adapter=task)["session_id"]
    replies = [
        each.call("generate_response", session_id=session, prompt="Hi", max_tokens=3)
        for each in (agent, older_agent, agent)
    ]
    assert [reply["turn"] for reply in replies] == [1, 2, 3]
    assert [reply["cached_tokens"] > 0 for reply in replies] == [False, True, True]
    assert agent.call("close_session", session_id=session)["status"] == "closed"
    assert older_agent.error("get_session", session_id=session)["code"] == "session_closed"


@pytest.mark.exhaustive
def test_standard_output_is_json_rpc_alone_and_the_run_outlives_the_server(mlkit, model, data, tmp_path, monkeypatch):
    shutil.copytree(model, "model")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    start = {"name": "start_lora_training", "arguments": {"model": "model", "data": data.name, "dtype": "float32"}}
    with (tmp_path / "imports").open("w") as imports:
        server = spawn("serve", stdin=subprocess.PIPE, stderr=imports)
    answers = []
    for number, (method, params) in enumerate([("initialize", HELLO), ("tools/list", {}), ("tools/call", start)]):
        server.stdin.write(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}) + "\n")
        if method == "initialize":
            server.stdin.write('{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
        server.stdin.flush()
        answers.append(json.loads(server.stdout.readline())["result"])
    remaining_output, _ = server.communicate()
    assert remaining_output == ""
    assert server.returncode == 0
    imported = {line.split("|")[-1].strip() for line in (tmp_path / "imports").read_text().splitlines()}
    assert imported & {"mcp", "torch", "transformers"} == {"mcp"}
    assert mlkit("tasks wait", answers[2]["structuredContent"]["task_id"], interval=0.1).result["status"] == "completed"


def test_the_http_guards(http_server, monkeypatch):
    monkeypatch.setenv("MLKIT_SERVE_TOKEN", TOKEN)
    url = http_server("--rate-limit", 8, "--allow-host", "mlkit.example")
    allowed = {"Authorization": f"Bearer {TOKEN}"}
    assert [post(url, **headers).status_code for headers in ({}, {"Authorization": "Bearer wrong-ü"})] == [401, 401]
    changes = [{}, {"Host": "mlkit.example"}, {"Origin": "http://other.example"}, {"Host": "other.example"}]
    assert [post(url, **allowed | change).status_code for change in changes] == [200, 200, 403, 421]
    assert post(url, INITIALIZE | {"padding": "x" * 2**20}, **allowed).status_code == 413
    assert [post(url, **allowed) for _ in range(8)][-1].headers["Retry-After"] == "8"


@pytest.mark.parametrize(
    ("flags", "exit_code", "words"),
    [
        (("--http", "--host", "0.0.0.0"), 4, "MLKIT_SERVE_TOKEN"),
        (("--port", 1), 2, "--http"),
        (("--root", "nowhere"), 3, "--root"),
    ],
)
def test_a_server_that_should_not_start(tmp_path, flags, exit_code, words):
    server = spawn("serve", *flags, cwd=tmp_path, stdin=subprocess.DEVNULL)
    out, err = server.communicate(timeout=60)
    assert server.returncode == exit_code
    assert out == ""
    assert words in err


def test_a_client_that_closes_its_pipes_during_a_call_ends_the_server_quietly(model, data, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    server = spawn("serve", cwd=tmp_path, stdin=subprocess.PIPE)
    arguments = {"model": "model", "data": data.name}
    call = {"name": "evaluate_lora_adapter", "arguments": arguments, "_meta": {"progressToken": 1}}
    print(json.dumps(INITIALIZE), file=server.stdin, flush=True)
    server.stdout.readline()
    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin)
    print(
        json.dumps({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call}), file=server.stdin, flush=True
    )
    server.stdout.close()
    server.stdin.close()
    assert server.stderr.read() == ""
    assert server.wait(60) == 0
