"""The mirror sends a run to a server that people also act on. It runs in this process, one sync at a time."""

import math
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from clearml_ops.server.client import Client
from clearml_ops.server.settings import require_settings
from clearml_ops.tracking import follow, mirror
from clearml_ops.tracking.mirror import Mirror
from mlkit_core.errors import Interrupted, MlkitError, Unavailable
from mlkit_core.process import Channel
from mlkit_core.store.recorder import recording
from mlkit_core.store.runs import complete_run, find_run
from tests.workspace import write_jsonl

pytestmark = pytest.mark.slow

RUN = "local-000000000001"


@contextmanager
def running(output="none"):
    """Yield the recorder of a run after its first step. Its `mirror` has synced once."""
    options = {"name": "mirrored", "project": "Tracked", "tags": ["t"], "output": str(Path(output).resolve())}
    with suppress(Interrupted), recording(RUN, **options, parameters={"rank": 2, "lr": 0.1}) as recorder:
        recorder.start_at(0, 9, {"rank": 2, "lr": 0.1})
        recorder.report(1, {("loss", "train"): 2.0}, pace=(2.0, 50.0))
        recorder.mirror = Mirror(RUN, Client(require_settings()))
        with suppress(MlkitError):
            recorder.mirror.sync()
        yield recorder


def stop():
    raise Interrupted("stopped", "Stopped.", "Resume.")


@pytest.fixture
def finished(team, mlkit):
    """Complete a run with an adapter, of which the server has only the start, and return its task's id."""
    Path("out").mkdir()
    Path("out/adapter_config.json").write_text("{}")
    with running("out"):
        complete_run(RUN, {"eval_loss": 0.5})
    return find_run(RUN).clearml_id


def test_each_point_is_sent_once_through_an_outage_and_nan_never(team):
    with running() as run:
        run.report(2, {("loss", "train"): 1.0})
        team.fault = lambda request: request.path == "/events.add_batch" and (503, b"")
        with pytest.raises(Unavailable):
            run.mirror.sync()
        team.fault = lambda request: None
        run.report(3, {("loss", "train"): math.nan})
        complete_run(RUN, {})
    assert [run.mirror.sync() for _ in range(2)] == ["", ""]
    ((task_id, task),) = team.tasks.items()
    assert team.points(task_id) == [(1, 2.0), (2, 1.0)]
    assert task["status"] == "completed"
    assert team.calls["tasks.completed"] == 1
    assert [each["msg"] for each in team.events[task_id] if "msg" in each] == ["loss/train is not finite at step 3"]


def test_a_quiet_run_is_kept_alive_and_shows_its_pace_and_machine(team, mlkit, monkeypatch):
    with running() as run:
        task_id = find_run(RUN).clearml_id
        monkeypatch.setattr(mirror, "HEARTBEAT_SECONDS", 0)
        team.call("tasks.stopped", task=task_id, status_reason="Forced stop (non-responsive)")
        assert run.mirror.sync() == ""
        assert team.calls["tasks.ping"] == 2
        assert not run.stop_wanted()
        for reference in (RUN, task_id):
            shown = mlkit("tasks show", reference).result
            assert shown["status"] == "in_progress"
            assert shown["local_id"] == RUN
            assert shown["clearml_id"] == task_id
            assert shown["estimated_seconds_left"] == 16
            assert shown["tokens_per_second"] == 50
            timeout = mlkit("tasks wait", reference, timeout=1e-9, interval=1e-9).error(5)
            assert "an estimated 16 s left" in timeout["message"]
    assert team.points(task_id, ":monitor:machine")


def test_a_failed_upload_leaves_no_model_and_gives_the_real_error(team, finished, mlkit):
    team.fault = lambda request: request.path == "/" and (413, b"")
    for _ in range(2):
        assert "HTTP 413" in mlkit("tasks push", RUN).error(1)["message"]
    assert team.models == {}
    assert team.tasks[finished]["status"] == "completed"
    team.fault = lambda request: request.path == "/tasks.edit" and (503, b"")
    assert mlkit("tasks push", RUN).code == 5
    team.fault = lambda request: None
    assert [mlkit("tasks push", finished).result["clearml_model_id"]] == list(team.models)
    assert [model["id"] for model in mlkit("models show", finished).result["output"]] == list(team.models)
    assert team.tasks[finished]["status"] == "completed"


def test_a_jobs_log_is_followed_to_its_agents_last_line(team, mlkit, monkeypatch):
    task_id = team.call("tasks.create", status="completed", last_worker="agent")["id"]
    late_lines = iter(["step 9/9", None, None, "adapter out", None, "Process completed successfully", None, None])

    def send_next_line(seconds):
        if text := next(late_lines):
            team.events[task_id].append({"msg": text, "timestamp": 1000 + len(team.events[task_id])})

    monkeypatch.setattr("clearml_ops.commands.tasks.time.sleep", send_next_line)
    printed = mlkit("tasks logs", task_id, follow=True, json=False).out
    assert "adapter out" in printed
    assert "Process completed successfully" in printed


def test_a_clone_is_never_taken_for_the_run(team, finished, mlkit):
    clone = team.call("tasks.clone", task=finished)["id"]
    team.call("tasks.delete", task=finished)
    assert mlkit("tasks push", RUN).result["clearml_task_id"] not in (clone, finished)
    assert team.tasks[clone]["status"] == "created"
    assert team.events[clone] == []


@pytest.mark.parametrize("stops_in_time", [True, False])
def test_abort_stops_the_run_and_stands(team, mlkit, stops_in_time):
    with running() as run:
        task_id = find_run(RUN).clearml_id
        team.call("tasks.stop", task=task_id)
        assert "aborted" in run.mirror.sync()
        assert run.stop_wanted()
        if stops_in_time:
            stop()
        else:
            complete_run(RUN, {})
    assert "aborted" in run.mirror.sync()
    assert mlkit("tasks push", RUN).code == 0
    assert team.tasks[task_id]["status"] == "stopped"


def test_resuming_takes_an_aborted_task_up_again_but_not_a_published_one(team, mlkit):
    with running():
        task_id = find_run(RUN).clearml_id
        team.call("tasks.stop", task=task_id)
        stop()
    with running():
        assert team.tasks[task_id]["status"] == "in_progress"
        stop()
    mlkit("tasks push", RUN)
    team.call("tasks.publish", task=task_id)
    assert mlkit("tasks push", RUN).code == 0
    assert mlkit("tasks wait", task_id).error(1)["code"] == "task_stopped"
    with running():
        complete_run(RUN, {})
    assert "is published" in mlkit("tasks push", RUN).error(2)["message"]
    assert team.tasks[task_id]["status"] == "published"


@pytest.mark.parametrize("action", ["reset", "delete"])
def test_in_mid_run_a_reset_or_deleted_task_is_left_so(team, action):
    with running() as run:
        team.call(f"tasks.{action}", task=find_run(RUN).clearml_id)
        with pytest.raises(MlkitError, match=f"was {action}"):
            run.mirror.sync()
        assert run.stop_wanted() == (action == "reset")
    assert [task["status"] for task in team.tasks.values()] == (["created"] if action == "reset" else [])


@pytest.mark.parametrize("lost", ["model", "reset"])
def test_push_sends_again_what_the_server_has_lost(team, finished, mlkit, lost):
    mlkit("tasks push", RUN)
    if lost == "model":
        team.models.clear()
    else:
        team.call("tasks.reset", task=finished)
    assert mlkit("tasks push", RUN).result["clearml_task_id"] == finished
    assert len(team.models) == 1
    assert team.points(finished) == [(1, 2.0)]
    assert team.tasks[finished]["status"] == "completed"


@pytest.mark.parametrize(("was_reset", "status"), [(True, "queued"), (False, "queued"), (False, "in_progress")])
def test_a_task_that_someone_has_enqueued_is_theirs(team, finished, mlkit, was_reset, status):
    mlkit("tasks push", RUN)
    if was_reset:
        team.call("tasks.reset", task=finished)
    team.tasks[finished].update(status=status, last_worker="agent" if status == "in_progress" else None)
    assert mlkit("tasks push", RUN).result["clearml_task_id"] != finished
    assert team.tasks[finished]["status"] == status


@pytest.mark.parametrize(("action", "status"), [("stop", "stopped"), ("failed", "failed"), ("reset", "created")])
def test_what_someone_does_during_the_upload_stands(team, finished, mlkit, action, status):
    team.fault = lambda request: request.path == "/" and team.call(f"tasks.{action}", task=finished)
    mlkit("tasks push", RUN)
    assert team.tasks[finished]["status"] == status
    assert team.tasks[finished]["runtime"].get("mlkit_status") == (None if action == "reset" else status)


def test_an_adapter_that_never_arrived_is_told_on_every_machine(team, finished, mlkit, monkeypatch, tmp_path):
    team.fault = lambda request: request.path == "/" and (413, b"")
    mlkit("tasks push", RUN)
    team.call("tasks.publish", task=finished)
    assert "is published" in mlkit("tasks push", RUN).error(2)["message"]
    monkeypatch.setenv("MLKIT_HOME", str(tmp_path / "colleague"))
    assert "not in ClearML" in mlkit("tasks wait", finished).result["warnings"][0]


@pytest.mark.parametrize("chosen_by", ["project", "variable"])
def test_the_weights_go_where_the_team_keeps_them(team, finished, mlkit, tmp_path, monkeypatch, chosen_by):
    monkeypatch.setenv("CLEARML_DEFAULT_OUTPUT_URI", (tmp_path / "variable").as_uri())
    if chosen_by == "project":
        next(iter(team.projects.values()))["default_output_destination"] = (tmp_path / "project").as_uri()
    mlkit("tasks push", RUN)
    assert [path.parts[0] for path in Path().rglob("adapter.zip")] == [chosen_by]
    assert mlkit("models download", finished, output="back").result["files"][0]["verified"]


def test_a_proxys_404_is_sat_out_and_told(team, finished, mlkit, monkeypatch):
    answers = iter([(404, b"<html>")] * 2)
    problems = []
    team.fault = lambda request: next(answers, None)
    monkeypatch.setattr(follow, "RETRY_SECONDS", 0)
    channel = Channel(lambda line: problems.extend(mlkit("tasks show", RUN).result["warnings"]))
    follow.follow(Mirror(RUN, Client(require_settings())), channel)
    assert len(problems) == 2
    assert "HTTP 404" in problems[0]
    assert mlkit("tasks show", RUN).result["warnings"] == []
    assert team.tasks[finished]["status"] == "completed"


@pytest.mark.parametrize("evidence", ["mark", "log", None])
def test_a_task_that_failed_and_was_then_published_is_still_a_failure(team, mlkit, evidence):
    series = {"m": {"v": {"metric": "loss", "variant": "val", "value": 1.0}}}
    runtime = {"mlkit_status": "failed"} if evidence == "mark" else {}
    task_id = team.call("tasks.create", status="published", runtime=runtime, last_metrics=series)["id"]
    if evidence == "log":
        team.events[task_id].append({"msg": "Process failed, exit code 1", "timestamp": 1})
    waited = mlkit("tasks wait", task_id)
    checked = mlkit("tasks check", task_id, "loss/val<2")
    if evidence:
        assert waited.code == 1
        assert checked.code == 6
    else:
        assert waited.code == 0
        assert "does not keep whether" in checked.result["warnings"][0]


def test_updating_changes_both_records_and_survives_a_retry(team, finished, mlkit):
    mlkit("tasks push", RUN)
    for reference in (RUN, finished):
        assert mlkit("tasks update", reference, name="winner", add_tag="best", remove_tag="t", archive=True).code == 0
        assert mlkit("models update", reference, publish=True).result["model"]["published"]
    run = find_run(RUN)
    task = team.tasks[finished]
    (model,) = team.models.values()
    assert run.name == "winner"
    assert run.tags == ["best"]
    assert run.archived is True
    assert mlkit("tasks list", source="local").result["total"] == 0
    assert task["name"] == "winner"
    assert task["tags"] == ["best", RUN]
    assert task["system_tags"] == ["archived"]
    assert model["ready"] is True
    assert team.calls["models.set_ready"] == 1
    assert mlkit("tasks update", RUN).code == 2


def test_a_clone_is_checked_changed_and_enqueued_once(team, finished, mlkit, home):
    for change, words in (("lrr=1", "Args/lr"), ("rank=big", "a value like 2"), ("lr", "NAME=VALUE")):
        assert words in mlkit("tasks clone", RUN, set=change).error(2)["hint"]
    assert "gpu" in mlkit("tasks clone", RUN, clearml_queue="gpus").error(3)["hint"]
    assert len(team.tasks) == 1
    team.fault = lambda request: request.path == "/tasks.enqueue" and (503, b"")
    assert mlkit("tasks clone", RUN, set="lr=1e-3", clearml_queue="gpu", request_id="r").code == 5
    team.fault = lambda request: None
    clone = mlkit("tasks clone", RUN, set="lr=1e-3", clearml_queue="gpu", request_id="r").result
    assert clone["status"] == "queued"
    assert clone["tags"] == ["t"]
    assert clone["parent"] == finished
    assert len(team.tasks) == 2
    assert "No worker" in clone["warnings"][0]
    assert mlkit("tasks params", clone["id"]).result["parameters"]["Args"]["lr"] == 0.001


def test_a_clone_names_the_value_of_a_parameter_that_was_set_twice(team, finished, mlkit):
    clone = mlkit("tasks clone", RUN, "--set", "lr=0.5", "--set", "Args/lr=0.25").result
    assert clone["warnings"] == [
        'Args/lr was set more than once, so "0.5" was ignored. The last value, "0.25", is used.'
    ]
    assert mlkit("tasks params", clone["id"]).result["parameters"]["Args"]["lr"] == 0.25


def test_an_adapter_travels_with_its_reference_and_without_a_users_files(team, train, mlkit):
    pairs = write_jsonl(Path("pairs.jsonl"), [{"prompt": "Well?", "chosen": "Yes", "rejected": "No"}])
    train(output="sft", max_steps=1, no_track=True)
    run_id = train(adapter="sft", data=pairs, max_steps=1, no_track=True).result["task_id"]
    Path("out/tokenizer_notes.json").write_text("{}")
    model_id = mlkit("tasks push", run_id).result["clearml_model_id"]
    assert mlkit("models download", model_id, output="copy", extract=True).code == 0
    assert Path("copy/mlkit_reference.safetensors").read_bytes() == Path("sft/adapter_model.safetensors").read_bytes()
    assert not Path("copy/tokenizer_notes.json").exists()
