"""An adapter's evaluation is stored with its run, where `tasks` ranks by it, and reaches the run's ClearML task."""

import shutil
from pathlib import Path

import pytest

from mlkit_core.store.runs import delete_run
from tests.workspace import chat, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def evaluate(mlkit):
    write_jsonl(Path("test.jsonl"), [chat("Say 1", "ha"), chat("Say 2", "ha ha")])
    return lambda adapter, **options: mlkit("optimize eval", adapter=adapter, **{"data": "test.jsonl"} | options)


def ranking(mlkit, figure):
    tasks = mlkit("tasks list", sort=figure, source="local").result["items"]
    return [(task["id"], task["metrics"][figure]) for task in tasks]


def test_runs_are_ranked_by_their_evaluations(train, evaluate, mlkit):
    worse, better = (train(max_steps=steps, output=f"out{steps}").result["task_id"] for steps in (1, 6))
    results = [evaluate(run, metric="chrf", max_tokens=4).result for run in (better, worse)]
    assert [result["stored_as"] for result in results] == ["test.jsonl"] * 2
    assert [result["warnings"] for result in results] == [results[0]["warnings"]] * 2
    assert ranking(mlkit, "test.jsonl/loss") == [(result["task_id"], result["loss"]) for result in results]
    assert dict(ranking(mlkit, "test.jsonl/chrf"))[better] == results[0]["metrics"]["chrf"]
    assert "test.jsonl/chrf" in mlkit("tasks compare", better, worse, json=False).out
    assert "Evaluated on" in mlkit("tasks logs", better).out

    assert evaluate(worse).result["warnings"] == []
    assert evaluate(worse, max_rows=1).result["stored_as"] == "test.jsonl@1"
    assert mlkit("tasks list", sort="test.jsonl/loss").result["warnings"] == []
    assert "has been replaced" in evaluate(worse, metric="chrf", max_tokens=5).result["warnings"][-1]
    assert "cannot be compared" in mlkit("tasks compare", better, worse).result["warnings"][0]
    assert mlkit("tasks list", sort="test.jsonl/loss").result["warnings"] == []

    write_jsonl(Path("test.jsonl"), [chat("Other", "rows")])
    changed = evaluate(worse).result
    assert dict(ranking(mlkit, "test.jsonl/loss"))[worse] == changed["loss"]
    assert "cannot be compared" in mlkit("tasks list", sort="test.jsonl/loss").result["warnings"][0]
    assert "cannot be compared" in mlkit("tasks check", worse, "test.jsonl/loss<baseline+99", baseline=better).err


def test_only_the_runs_own_result_is_stored(train, evaluate, mlkit, model):
    train(max_steps=1)
    shutil.copytree("out", "copy")
    shutil.copytree(model, "other-base")
    for adapter, options in [
        ("out", {"no_store": True}),
        ("out", {"quantize": "nf4"}),
        ("out", {"model": "other-base"}),
        ("out", {"chat_template": "out/chat_template.jinja"}),
        ("copy", {}),
    ]:
        assert evaluate(adapter, **options).result["stored_as"] is None
    assert ranking(mlkit, "test.jsonl/loss") == []


def test_losses_of_different_objectives_are_not_ranked_in_silence(train, evaluate, mlkit):
    write_jsonl(Path("pairs.jsonl"), [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"} for n in range(2)])
    for objective in ("dpo", "simpo"):
        train(data="pairs.jsonl", objective=objective, output=objective, max_steps=1)
        evaluate(objective, data="pairs.jsonl")
    assert "with other settings" in mlkit("tasks list", sort="pairs.jsonl/loss").result["warnings"][0]


@pytest.fixture
def pushed(train, mlkit, team):
    """Return the ids of a run that has been sent to ClearML, and of its task."""
    run_id = train(max_steps=2, no_track=True).result["task_id"]
    return run_id, mlkit("tasks push", run_id).result["clearml_task_id"]


def test_an_evaluation_reaches_clearml_even_after_an_outage(pushed, evaluate, mlkit, team):
    run_id, task_id = pushed
    loss = evaluate("out").result["loss"]
    assert (2, loss) in team.points(task_id, "test.jsonl")
    assert team.tasks[task_id]["status"] == "completed"

    team.fault = lambda request: (503, b"")
    result = evaluate("out", max_rows=1).result
    assert f"mlkit tasks push {run_id}" in result["warnings"][0]
    team.fault = lambda request: None
    mlkit("tasks push", run_id)
    assert (2, result["loss"]) in team.points(task_id, "test.jsonl@1")

    team.tasks[task_id]["status"] = "published"
    assert "is published" in evaluate("out").result["warnings"][0]


def test_a_run_that_only_clearml_knows_gets_its_evaluation(pushed, evaluate, team):
    run_id, task_id = pushed
    delete_run(run_id)
    result = evaluate(task_id).result
    assert result["task_id"] == task_id
    assert result["loss"] in [value for _, value in team.points(task_id, "test.jsonl")]
