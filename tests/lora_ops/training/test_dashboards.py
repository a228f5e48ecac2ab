"""TensorBoard and W&B get the curves that the store has, and their trouble never fails a run."""

import json
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mlkit_core.store.runs import all_runs
from tests.lora_ops.training.test_checkpoint_adapters import cancelled_in_step

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
    settings |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def stored_curves(mlkit, task_id):
    metrics = mlkit("tasks metrics", task_id, all=True).result["metrics"]
    return {f"{each['metric']}/{each['variant']}": dict(each["curve"]) for each in metrics if each["curve"]}


def wandb_records(file):
    """Yield the records of a small offline run, which lie in the first block of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()
    start = 7
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end


def test_tensorboard_gets_each_point_once_across_a_resume(train, mlkit, data):
    with cancelled_in_step(2):
        train(max_steps=4, eval_data=data, eval_every=2, report_to="tensorboard").error(130)
    result = mlkit("optimize train", output="out", resume=True).result
    events = EventAccumulator(f"out/tensorboard/{result['task_id']}").Reload()
    curves = stored_curves(mlkit, result["task_id"])
    assert list(curves["loss/val"]) == [0, 2, 4]
    for name, curve in curves.items():
        assert [point.step for point in events.Scalars(name)] == list(curve)
        assert [point.value for point in events.Scalars(name)] == pytest.approx(list(curve.values()))
    assert events.Scalars("Summary/eval_loss")[0].value == pytest.approx(result["eval_loss"])
    mlkit("tasks delete", result["task_id"], files=True)
    assert not Path("out").exists()


@pytest.mark.exhaustive
def test_wandb_gets_the_same_curves_offline(train, mlkit, data):
    result = train(max_steps=3, eval_data=data, project="LLM/bots", report_to="wandb").result
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    curves = {}
    for record in wandb_records(file):
        row = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for name in (name for name in row if "/" in name):
            curves.setdefault(name, {})[row["step"]] = row[name]
    assert curves == stored_curves(mlkit, result["task_id"])
    assert result["task_id"] in file.name
    assert not any("wandb" in warning for warning in result["warnings"])


def test_a_dashboard_that_is_missing_or_fails_gives_a_warning(train, monkeypatch):
    Path("out").mkdir()
    Path("out/tensorboard").write_text("A file is in the way.")
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = train(max_steps=1, overwrite=True, report_to="tensorboard,wandb").result
    assert "pip install wandb" in result["warnings"][0]
    assert "Not all of the run was sent to tensorboard" in result["warnings"][1]
    assert all_runs()[0].status == "completed"
