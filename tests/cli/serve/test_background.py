"""A long call can be started, waited for from another server, and cancelled."""

from pathlib import Path

import pytest

from mlkit_cli.serve.background import MAX_RUNNING
from mlkit_core.locks import named_lock

pytestmark = pytest.mark.slow


def test_a_call_gives_its_result_to_any_server(connect, mlkit, model, data):
    arguments = {"model": str(model), "data": str(data)}
    started = connect().call("evaluate_lora_adapter", background=True, output="rows.jsonl", **arguments)
    assert started.keys() == {"call_id"}
    finished = connect().call("wait_for_call", timeout=200, **started)
    assert finished["result"]["loss"] == pytest.approx(mlkit("optimize eval", **arguments).result["loss"])
    assert len(Path("rows.jsonl").read_text().splitlines()) == 10
    assert connect().call("cancel_call", **started)["status"] == "completed"
    assert connect(read_only=True).error("evaluate_lora_adapter", output="a", **arguments)["code"] == "read_only"


def test_a_call_waits_its_turn_can_be_cancelled_and_keeps_its_error(connect, model):
    agent = connect()
    arguments = {"model": str(model), "data": "missing.jsonl", "background": True}
    slots = [named_lock(f"background call {slot}").acquire() for slot in range(MAX_RUNNING)]
    cancelled, failing = (agent.call("inspect_training_data", **arguments) for _ in range(2))
    assert agent.error("wait_for_call", timeout=0.3, **cancelled)["code"] == "timeout"
    assert agent.call("cancel_call", **cancelled)["status"] == "stopped"

    slots[0].lock.release()
    error = agent.error("wait_for_call", **failing)
    assert error["code"] == "data_not_found"
    assert error["hint"].endswith("Then call inspect_training_data again.")
    assert agent.error("wait_for_call", call_id="call-" + "0" * 32)["code"] == "call_not_found"
    assert "was cancelled" in agent.error("wait_for_call", **cancelled)["message"]
    assert "wait_for_call" in agent.error("wait_for_task", task_id=failing["call_id"])["hint"]


def test_a_retry_gets_the_same_call_and_starts_it_again_only_if_it_has_failed(connect):
    agent = connect()
    arguments = {"adapter": "missing", "output": "merged", "background": True, "request_id": "once"}
    slots = [named_lock(f"background call {slot}").acquire() for slot in range(MAX_RUNNING)]
    started = agent.call("merge_lora_adapter", **arguments)
    assert agent.call("merge_lora_adapter", **arguments) == started
    assert agent.call("cancel_call", **started)["status"] == "stopped"

    assert agent.call("merge_lora_adapter", **arguments) == started
    assert agent.error("wait_for_call", timeout=0.3, **started)["code"] == "timeout"
    agent.call("cancel_call", **started)
    slots[0].lock.release()
