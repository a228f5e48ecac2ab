"""Tool calls match their commands, fit an agent's context, can be cancelled, and stay inside the root."""

import json
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from clearml_ops.commands import tasks
from mlkit_cli.serve.catalog import TOOLS
from mlkit_cli.serve.cutting import MAX_BYTES, as_json
from mlkit_core.session_worker import running_as_worker
from mlkit_core.store.database import transaction
from mlkit_core.store.recorder import recording
from mlkit_core.store.runs import all_runs
from tests.workspace import wait_until


def record(run_id="local-1", **options):
    defaults = {"name": "n", "project": "p", "tags": [], "output": "o", "parameters": {"model": "m"}}
    return recording(run_id, **defaults | options)


def assert_small(document):
    sent = {"content": [{"type": "text", "text": as_json(document)}], "structuredContent": document}
    assert len(as_json(sent).encode()) <= MAX_BYTES


@pytest.mark.slow
@pytest.mark.exhaustive
def test_reads_equal_the_commands_json_and_change_nothing(connect, mlkit, train, model, data):
    task = train().result["task_id"]
    session = mlkit("session create", model=model).result["session_id"]
    values = {"task_id": task, "task_ids": [task], "model_id": task, "session_id": session, "query": "out"}
    values |= {"project_name": "mlkit", "conditions": ["loss/train<99"], "pattern": "ml", "experiment_pattern": "o"}
    with transaction() as db:
        before = list(db.iterdump())
    agent = connect(read_only=True)
    for name, operation in TOOLS.items():
        needs_clearml = name in ("list_queues", "list_datasets")
        if needs_clearml or name == "wait_for_call" or not operation.safety.read_only:
            continue
        required = [key for key, field in operation.request.model_fields.items() if field.is_required()]
        arguments = {key: values[key] for key in operation.positional or required}
        options = {"adapter": task, "data": str(data)} if "data" in operation.request.model_fields else {}
        result = agent.call(name, **arguments, **options)
        if operation.command is None:
            assert result["total"] == 1, name
            continue

        words = []
        for value in arguments.values():
            words += [value] if isinstance(value, str) else value
        if "store" in operation.request.model_fields:
            words.append("--no-store")
        expected = mlkit(operation.command, *words, **options).result
        if name == "evaluate_lora_adapter":  # The tool ran with another number of threads.
            for key in ("loss", "perplexity", "peak_bytes"):
                expected[key] = pytest.approx(expected[key], rel=0.05)
        assert result == expected, name
    with transaction() as db:
        assert list(db.iterdump()) == before


@pytest.mark.slow
def test_a_long_series_is_cut_and_keeps_its_spike(connect):
    with record(), transaction() as db:
        points = [(step, 99.0 if step == 31_337 else 1 / (step + 3)) for step in range(60_000)]
        db.executemany("INSERT INTO metrics VALUES ('local-1', 'loss', 'train', ?, ?, 0, 0)", points)
    answer = connect().call("get_task_metrics", task_id="local-1", points=60_000)
    assert_small(answer)
    assert [31_337, 99.0] in answer["metrics"][0]["curve"]
    assert "points was lowered" in answer["cut"]
    assert "mlkit" not in answer["cut"]


@pytest.mark.slow
def test_a_plot_comes_as_an_image_and_a_cut_reply_is_read_once(connect, monkeypatch):
    with record() as recorder:
        recorder.log("\n".join(["x" * 200] * 1000))
        recorder.report(1, {("loss", "train"): 1.0})
    agent = connect()
    text, image = agent.start("compare_tasks", task_ids=["local-1"], plot=True).result().content
    assert image.mime_type == "image/png"
    assert image.data.startswith("iVBOR")
    assert '"curve":null' in text.text

    read_log = Mock(wraps=tasks.task_log)
    monkeypatch.setattr(tasks, "task_log", read_log)
    assert "cut" in agent.call("get_task_logs", task_id="local-1", tail=1000)
    assert read_log.call_count == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_cut_pages_lose_nothing(connect):
    lines = [f"{number} " + "x" * 200 for number in range(1000)]
    for number in range(150):
        with record(f"local-{number:03}", name="n" * 400) as recorder:
            recorder.log("\n".join(lines) if number == 0 else "")
    agent = connect()

    def pages(tool, **arguments):
        page = {"next_cursor": None}
        while page := agent.call(tool, cursor=page["next_cursor"], **arguments):
            assert_small(page)
            yield page
            if not page["next_cursor"]:
                return
            assert "next_cursor" in page["cut"]

    assert len({task["id"] for page in pages("list_tasks", limit=10_000) for task in page["items"]}) == 150
    log = reversed(list(pages("get_task_logs", task_id="local-000", tail=5000)))
    assert [line["text"] for page in log for line in page["lines"]] == lines


@pytest.mark.slow
def test_one_huge_value_is_trimmed(connect):
    with record(parameters={f"key {n}": "v" * 5000 for n in range(2000)}) as recorder:
        recorder.log("ü" * 2_000_000)
    for tool in ("get_task_parameters", "get_task_logs"):
        answer = connect().call(tool, task_id="local-1")
        assert_small(answer)
        assert "shortened" in answer["cut"]


@pytest.mark.slow
def test_a_wait_reports_progress_blocks_nothing_and_can_be_cancelled(connect, monkeypatch):
    agent = connect()
    reports = []
    ended = []
    wait = tasks.wait_for_task

    def watched(*arguments):
        try:
            return wait(*arguments)
        finally:
            ended.append(True)

    async def on_progress(*report):
        reports.append(report)

    monkeypatch.setattr(tasks, "wait_for_task", watched)
    with record() as recorder:
        recorder.start_at(3, 10, {})
        waiting = agent.start("wait_for_task", on_progress, task_id="local-1", timeout=1000)
        wait_until(lambda: reports)
        assert agent.call("get_task_info", task_id="local-1")["step"] == 3
        assert reports == [(3, 10, "step 3/10")]
        waiting.cancel()
        wait_until(lambda: ended, seconds=20)


@pytest.mark.slow
def test_cancelling_a_heavy_call_ends_its_process(connect, model, data):
    def children():
        return [
            each
            for each in psutil.Process().children()
            if each.status() != "zombie" and "mlkit_cli.serve.child" in each.cmdline()
        ]

    call = connect().start("evaluate_lora_adapter", model=str(model), data=str(data))
    wait_until(children)
    (child,) = children()
    time.sleep(0.5)
    call.cancel()
    wait_until(lambda: not child.is_running(), seconds=20)
    assert call.cancelled()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_runs_start_once_and_take_turns(connect, model, data):
    agent = connect()
    options = {"model": str(model), "data": str(data), "max_steps": 10**6}
    first, again, second, third = (agent.call("start_lora_training", request_id=key, **options) for key in "aabc")
    try:
        assert first == again
        assert len(all_runs()) == 3
        with transaction() as db:  # This is as if the server had died before it stored the result.
            db.execute("DELETE FROM answers")
        assert agent.call("start_lora_training", request_id="a", **options)["task_id"] == first["task_id"]
        assert [each["status"] for each in (first, second, third)] == ["in_progress", "queued", "queued"]
        assert agent.call("cancel_lora_training", task_id=first["task_id"])["status"] == "stopped"
        wait_until(lambda: all_runs()[1].status == "in_progress")
        assert agent.call("get_task_info", task_id=third["task_id"])["status"] == "queued"
    finally:
        for each in (third, second, first):
            assert agent.call("cancel_lora_training", task_id=each["task_id"])["status"] == "stopped"


@pytest.mark.slow
def test_tools_stay_inside_the_root(connect, mlkit, train, model, data, home, tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside")
    shutil.copy(data, outside / "secret.jsonl")
    shutil.copytree(model, "model")
    shutil.copytree(model, "linked")
    Path("linked/tokenizer.json").unlink()
    Path("linked/tokenizer.json").symlink_to(model / "tokenizer.json")
    Path("door").symlink_to(outside)
    elsewhere = train(output=outside / "adapter", max_steps=1).result["task_id"]
    inside = train(max_steps=1).result["task_id"]
    session = mlkit("session create", model=model).result["session_id"]
    agent = connect(confined=True)
    before = sorted(outside.rglob("*"))

    calls = [
        ("inspect_training_data", {"model": "model", "data": "door/secret.jsonl"}),
        (
            "start_lora_training",
            {"model": "model", "data": "chats.jsonl", "eval_data": f"../{outside.name}/secret.jsonl"},
        ),
        ("start_lora_training", {"model": "model", "data": "chats.jsonl", "output": "door/new"}),
        ("optimize_lora_backpropagation", {"model": str(outside / "missing")}),
        ("create_session", {"model": "linked"}),
        ("create_session", {"model": "model", "adapter": elsewhere}),
        ("create_session", {"adapter": inside}),  # Its base model is outside.
        ("generate_response", {"session_id": session, "prompt": "Hi"}),
        ("merge_lora_adapter", {"model": "model", "adapter": inside, "output": "~/merged"}),
        ("download_model", {"model_id": inside, "output": "door"}),
        ("download_model", {"model_id": elsewhere, "output": "copy"}),
    ]
    for tool, arguments in calls:
        assert agent.error(tool, **arguments)["code"] == "outside_root", (tool, arguments)
    assert agent.error("start_lora_training", model="model", data="-")["code"] == "no_input"
    assert agent.error("download_model", model_id=inside, output=str(home / "locks"))["code"] == "bad_path"
    assert sorted(outside.rglob("*")) == before

    monkeypatch.delenv("MLKIT_CONFINED_TO")
    mlkit("models register", "chosen", model=model)
    assert connect(confined=True).call("create_session", adapter=inside)["model"] == str(model)
    first, again = (agent.call("download_model", model_id=inside, output="copy", request_id="r") for _ in range(2))
    assert first == again
    assert json.loads(Path("copy/adapter_config.json").read_text())["r"] == 16


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_agent_is_told_how_to_free_the_workers_memory(connect, tmp_path, model, data):
    config = json.loads((model / "config.json").read_text())
    huge = shutil.copytree(model, tmp_path / "huge")
    (huge / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**40}))
    with running_as_worker():  # The tool runs in another process, which finds the worker's lock taken.
        error = connect().error("evaluate_lora_adapter", model=str(huge), data=str(data), stream_weights="off")
    assert error["code"] == "does_not_fit"
    assert "mlkit session unload" in error["hint"]


@pytest.mark.slow
def test_a_tool_cannot_predict_to_standard_output(connect, model, data):
    error = connect().error("generate_predictions", model=str(model), data=str(data), output="-")
    assert "standard output" in error["message"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_tool_can_name_a_metric_as_its_reward_but_no_function(connect, model, data):
    agent = connect()
    Path("rewards.py").write_text("open('ran', 'w')")
    arguments = {"model": str(model), "data": str(data), "max_steps": 1, "max_tokens": 2}
    assert agent.error("start_lora_training", reward=["rewards.py:f"], **arguments)["code"] == "function_needs_flag"
    assert (
        agent.error("start_lora_training", eval_metric=["rewards.py:f"], **arguments)["code"] == "function_needs_flag"
    )
    evaluation = {"model": str(model), "data": str(data), "metrics": ["rewards.py:f"]}
    assert agent.error("evaluate_lora_adapter", **evaluation)["code"] == "function_needs_flag"
    task_id = agent.call("start_lora_training", reward=["chrf"], **arguments)["task_id"]
    assert agent.call("wait_for_task", task_id=task_id)["status"] == "completed"
    assert not Path("ran").exists()
