"""A run's name works wherever its id does."""

from pathlib import Path

import pytest

from mlkit_core.store.runs import update_run
from tests.clearml_ops.conftest import record_run


def test_a_name_finds_its_task_in_every_source(source, mlkit, task):
    for name in ("lora-r16", "lr=1e-3 (v2) [best]+", "微调 résumé 🚀"):
        assert mlkit("tasks params", name).result["task_id"] == task(name)
    compared = mlkit("tasks compare", "lora-r16", "lora-r64-oom").result["tasks"]
    assert [each["id"] for each in compared] == [task("lora-r16"), task("lora-r64-oom")]
    assert "lora-r16" in mlkit("tasks show", "LORA-R16").error(3)["hint"]


def test_an_ambiguous_name_lists_its_candidates_until_the_others_are_archived(mlkit, tmp_path):
    record_run(tmp_path, 1, "bot")
    record_run(tmp_path, 2, "bot", project="other")
    for command in ("tasks show", "tasks delete", "optimize cancel", "session create --adapter"):
        message = mlkit(command, "bot").error(2)["message"]
        assert "local-1bc000000001 (completed, in LLM/finetune/lora" in message
        assert "local-2bc000000002 (completed, in other" in message
    update_run("local-1bc000000001", archived=True)
    assert mlkit("optimize cancel", "bot").result["task_id"] == "local-2bc000000002"


def test_of_runs_in_one_folder_a_name_means_the_latest(mlkit, tmp_path):
    record_run(tmp_path, 1, "bot")
    record_run(tmp_path, 2, "bot")
    update_run("local-1bc000000001", output=str(tmp_path / "2"))
    assert mlkit("tasks show", "bot").result["id"] == "local-2bc000000002"
    assert mlkit("optimize cancel", tmp_path / "2").result["status"] == "completed"
    update_run("local-2bc000000002", archived=True)
    assert mlkit("tasks show", "bot").result["id"] == "local-1bc000000001"


def test_a_name_that_also_begins_another_runs_id_is_ambiguous(mlkit, tmp_path):
    record_run(tmp_path, 1, "2")
    assert mlkit("tasks show", "2").result["id"] == "local-1bc000000001"
    record_run(tmp_path, 2, "other")
    assert mlkit("tasks show", "2").error(2)["code"] == "ambiguous_id"


def test_a_folder_with_files_is_not_passed_over_for_a_run_of_its_name(mlkit, tmp_path):
    record_run(tmp_path, 1, "bot")
    Path("bot").mkdir()
    Path("bot/model.safetensors").touch()
    assert "bot/adapter_config.json" in mlkit("session create", adapter="bot").error(3)["message"]


def test_names_and_short_ids_on_this_machine_need_no_server(team, mlkit, tmp_path):
    record_run(tmp_path, 1, "bot")
    team.fault = lambda request: (503, b"")
    assert mlkit("optimize cancel", "1bc").result["task_id"] == "local-1bc000000001"
    assert mlkit("session create", adapter="missing").error(3)["code"] == "adapter_not_found"


@pytest.mark.slow
def test_a_tracked_run_counts_once_and_a_colleagues_run_of_that_name_counts_too(team, train, mlkit, data):
    run = train(name="v1", max_steps=1).result
    assert mlkit("optimize eval", adapter="v1", data=data, compare_with="v1").result["adapter"] == run["adapter"]
    assert mlkit("tasks show", "v1", source="clearml").result["id"] == run["clearml_task_id"]
    assert mlkit("models show", "v1").result["model"]["task_id"] == run["clearml_task_id"]
    assert mlkit("tasks clone", "v1").result["parent"] == run["clearml_task_id"]
    distilled = train(teacher="v1", output="student", max_steps=1, max_tokens=2, group_size=1, no_track=True).result
    assert mlkit("tasks params", "student").result["parameters"]["Args"]["teacher"] == run["task_id"]
    assert distilled["objective"] == "distill"
    assert any(run["task_id"] in warning for warning in distilled["warnings"])

    colleagues = team.call("tasks.create", name="v1")["id"]
    assert colleagues in mlkit("session create", adapter="v1").error(2)["message"]
    team.fault = lambda request: (503, b"")
    outcome = mlkit("session create", adapter="v1")
    assert outcome.result["adapter"] == run["adapter"]
    assert "only this machine's runs" in outcome.err
