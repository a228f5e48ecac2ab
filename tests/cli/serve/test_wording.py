"""An agent is told of tools and arguments, wherever a message is made, and always has a next step."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from clearml_ops.commands import tasks
from mlkit_cli.serve.catalog import TOOLS, tool_names_for
from mlkit_cli.serve.errors import error_document
from mlkit_cli.serve.tools import describe_as_offered
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag, spelled_for_tools
from tests.workspace import wait_until


def hint_for(hint, code="some_code", offered=TOOLS):
    return error_document(BadInput(code, "It failed.", hint), "create_session", offered)["error"]["hint"]


def test_a_hint_that_names_an_offered_tool_stays():
    assert hint_for("See: list_tasks") == "See: list_tasks"


def test_a_hint_without_a_tool_gains_one():
    assert hint_for("Lower rank.") == "Lower rank. Then call create_session again."
    assert hint_for("Wait.", "run_unfinished") == "Wait. Call wait_for_task first."
    assert hint_for("Wait.", "run_unfinished", offered=["create_session"]) == "Wait. Then call create_session again."


@pytest.mark.slow
def test_a_hint_says_when_the_server_must_be_restarted(connect):
    for error in (connect().error("list_queues"), connect().error("start_lora_training", clearml_queue="gpu")):
        assert error["hint"].startswith("Tell the user")
        assert "must be restarted" in error["hint"]
        assert "again" not in error["hint"]


@pytest.mark.slow
def test_missing_data_names_the_data_files_nearby(connect, model, data):
    Path("sets/old").mkdir(parents=True)
    Path("sets/old/train.csv").touch()
    shutil.copytree(model, "model")
    hint = connect().error("start_lora_training", model="model", data="trian.csv")["hint"]
    assert "nearby: sets/old/train.csv, chats.jsonl." in hint


def test_a_hint_never_names_a_tool_that_is_not_offered():
    hint = hint_for("See: list_tasks", offered=["create_session"])
    assert "not offered" in hint
    assert "list_tasks" not in hint


@pytest.mark.parametrize("name", ["--trust-remote-code", "--no-worker"])
def test_a_hint_says_when_only_a_command_can_help(name):
    with spelled_for_tools(tool_names_for("create_session")):
        hint = hint_for(f"Pass {flag(name)}.")
    assert hint == f"Only a command can get past this, with {name}. Tell the user; create_session will fail again."


@pytest.mark.parametrize(
    ("tool", "argument"), [("optimize_lora_backpropagation", "lora_rank"), ("start_lora_training", "rank")]
)
def test_a_flag_is_spelled_as_the_called_tools_own_argument(tool, argument):
    with spelled_for_tools(tool_names_for(tool)):
        assert flag("--rank") == argument


def test_an_aside_is_left_out_with_its_tool(monkeypatch):
    guidance = "Look at a task[, by an id from {tasks list}][; wait_for_task blocks]. Returns it."
    monkeypatch.setitem(TOOLS, "some_tool", replace(TOOLS["get_task_info"], guidance=guidance))
    entry = describe_as_offered("some_tool", offered=["list_tasks"], toolsets=["tasks"])
    assert entry["description"] == "Look at a task, by an id from list_tasks. Returns it."


def test_a_users_text_that_looks_like_a_flag_is_not_reworded(connect):
    assert "--max-length" in connect().error("list_tasks", project="--max-length")["message"]


@pytest.mark.slow
def test_progress_names_arguments(connect, monkeypatch):
    messages = []

    async def on_progress(done, total, message):
        messages.append(message)

    def wait_with_advice(request, progress):
        progress.note(f"Give {flag('--timeout', 5)}.")
        wait_until(lambda: messages)
        raise BadInput("some_code", "It failed.", "Try again.")

    monkeypatch.setattr(tasks, "wait_for_task", wait_with_advice)
    connect().start("wait_for_task", on_progress, task_id="local-1").result()
    assert messages == ["Give timeout=5."]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_detached_run_names_arguments(connect, model, data):
    agent = connect()
    task = agent.call("start_lora_training", model=str(model), data=str(data), train_tokens=["<|no such token|>"])
    agent.start("wait_for_task", task_id=task["task_id"], timeout=200).result()
    reason = agent.call("get_task_info", task_id=task["task_id"])["status_reason"]
    assert "train_tokens" in reason
    assert "--" not in reason
