"""Tools use the operator's functions by name, and can neither name nor change any code."""

import shutil
from pathlib import Path

import pytest

from tests.rollouts import SMALL, write_prompts

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_a_served_function_is_a_reward_and_a_metric(connect, model, data, tmp_path_factory):
    outside = tmp_path_factory.mktemp("code") / "scores.py"
    outside.write_text("def quarter(completions, **columns):\n    return [0.25] * len(completions)\n")
    shutil.copytree(model, "model")
    agent = connect(["serve", f"--function={outside}:quarter"])
    assert "quarter" in agent.tools()["start_lora_training"].input_schema["properties"]["reward"]["items"]["enum"]

    write_prompts()
    options = {"model": "model", "data": "prompts.jsonl", "max_steps": 1, **SMALL}
    task_id = agent.call("start_lora_training", reward=["quarter"], **options)["task_id"]
    assert agent.call("wait_for_task", task_id=task_id, timeout=200)["metrics"]["reward"] == 0.25
    error = agent.error("generate_predictions", model="model", data=data.name, output="json.py")
    assert "could be run as code" in error["message"]
    assert agent.error("inspect_training_data", model="model", data=str(outside))["code"] == "outside_root"


@pytest.mark.parametrize(
    ("tool", "argument"),
    [
        ("start_lora_training", "reward"),
        ("start_lora_training", "eval_metric"),
        ("optimize_lora_backpropagation", "reward"),
        ("evaluate_lora_adapter", "metrics"),
        ("evaluate_lora_adapter", "metric"),
    ],
)
def test_no_argument_names_other_code(connect, model, data, tool, argument):
    Path("scores.py").write_text("open('ran', 'w')")
    agent = connect(function=["scores.py:served"])
    for scores in (["scores.py:other"], "served,scores.py:other", [f"{Path.cwd()}/scores.py:other"]):
        assert (
            agent.error(tool, model=str(model), data=str(data), **{argument: scores})["code"] == "function_needs_flag"
        )
    assert not Path("ran").exists()


@pytest.mark.parametrize("function", ["chrf", "scores.py", "scores.py:chrf"])
def test_a_bad_function_is_refused_at_the_start(mlkit, function):
    Path("scores.py").touch()
    assert mlkit("serve", function=function).error(2)["code"] == "invalid_argument"
