"""However a run is cut short, it continues to the adapter that it would have made."""

import json
import resource
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from lora_ops.training import checkpoints
from lora_ops.training.state import CHECKPOINT_FORMAT, read_metadata, read_state
from lora_ops.training.trainer import Trainer
from mlkit_core.errors import Unavailable
from mlkit_core.store.database import transaction
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import find_run, request_stop
from tests.tokenizer import CHATML
from tests.workspace import chat, save_model, spawn, wait_until, write_jsonl

pytestmark = pytest.mark.slow

SETTINGS = {"dropout": 0.2, "epochs": 3, "eval_fraction": 0.1, "eval_every": 2, "device": "cpu"}


def outcome_of(result):
    with transaction() as db:
        query = "SELECT metric, variant, step, value FROM metrics WHERE run_id = ?"
        points = sorted(map(tuple, db.execute(query, (result["task_id"],))))
    figures = [result[key] for key in ("steps", "tokens", "first_loss", "final_loss", "eval_loss", "best_step")]
    return figures, points, Path(result["adapter"], "adapter_model.safetensors").read_bytes()


def latest_run():
    with transaction() as db:
        row = db.execute("SELECT id FROM runs ORDER BY created DESC").fetchone()
    return row and find_run(row[0])


@pytest.fixture
def stopped(train, monkeypatch):
    """A run in `out`, stopped in the middle of its second epoch."""
    step = Trainer._step

    def stopping_step(trainer):
        if trainer.state.step == 4:
            request_stop(trainer.state.task_id)
        return step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", stopping_step)
        error = train(**SETTINGS).error(130)
    assert "after step 5 of 9" in error["message"]
    assert latest_run().status == "stopped"
    return latest_run()


@pytest.mark.parametrize("flags", [{}, {"memory": "recompute"}, SETTINGS], ids=["bare", "other policy", "repeated"])
def test_a_stopped_run_resumes_to_the_bit(stopped, train, mlkit, flags):
    resumed = mlkit("optimize train", output="out", resume=True, **flags).result
    assert resumed["task_id"] == stopped.id
    assert outcome_of(resumed) == outcome_of(train(output="whole", **SETTINGS).result)


def test_what_would_spoil_a_resumed_run_is_refused(stopped, train, mlkit, data):
    assert "--resume" in train().error(2)["hint"]
    assert "began with --lr 0.01" in train(resume=True, lr=0.5).error(2)["message"]
    original = data.read_bytes()
    write_jsonl(data, [chat("Other", "rows")] * 10)
    assert train(resume=True).error(2)["code"] == "data_changed"
    Path("moved.jsonl").write_bytes(original)
    assert train(resume=True, data="moved.jsonl").result["steps"] == 9
    assert train(resume=True).error(2)["code"] == "run_finished"


def test_resume_without_a_checkpoint(train, mlkit):
    assert mlkit("optimize train", output="out", resume=True).error(3)["code"] == "checkpoint_not_found"
    assert "starts from the beginning" in train(resume=True, max_steps=1).err


def test_a_damaged_or_newer_checkpoint_is_refused_untouched(stopped, train):
    path = Path("out/mlkit_checkpoint.safetensors")
    save_file(load_file(path), "newer", read_metadata(path) | {"mlkit_format": str(CHECKPOINT_FORMAT + 1)})
    for content, exit_code in ((Path("newer").read_bytes(), 4), (path.read_bytes()[:-100], 2)):
        path.write_bytes(content)
        assert str(path) in train(resume=True).error(exit_code)["message"]
        assert path.read_bytes() == content


def test_a_full_disk_leaves_the_last_checkpoint(train, monkeypatch):
    def save_on_a_filling_disk(tensors, path, metadata):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if '"step":8' in metadata.get("state", ""):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save_file(tensors, path, metadata)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", save_on_a_filling_disk)
        assert train(checkpoint_every=4, **SETTINGS).error(1)["code"] == "disk_full"
    assert read_state(Path("out")).step == 4
    assert latest_run().status == "failed"
    assert outcome_of(train(resume=True).result) == outcome_of(train(output="whole", **SETTINGS).result)


@pytest.mark.exhaustive
def test_signals_and_cancel_on_real_processes(train, mlkit, monkeypatch):
    """One run is interrupted, terminated, killed, and cancelled when detached, and still ends as if left alone."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    whole = train(output="whole", checkpoint_every=7, **SETTINGS | {"epochs": 80}).result
    command = ["optimize", "train", "--config", "whole/mlkit_settings.yaml", "--output", "out", "--resume", "--json"]

    def wait_for_steps():
        wait_until(lambda: latest_run().id != whole["task_id"] and latest_run().status == "in_progress")
        start = latest_run().step
        wait_until(lambda: latest_run().step >= start + 9)

    for number, exit_code, status in [
        (signal.SIGINT, 130, "stopped"),
        (signal.SIGTERM, 130, "stopped"),
        (9, -9, "failed"),
    ]:
        process = spawn(*command)
        wait_for_steps()
        process.send_signal(number)
        _, err = process.communicate()
        assert process.returncode == exit_code, err
        assert latest_run().status == status, err
        assert status == "failed" or read_state(Path("out")).step == latest_run().step

    started = json.loads(spawn(*command, "--detach").communicate()[0])
    assert started["task_id"] == latest_run().id
    assert started["status"] == "in_progress"
    assert started["steps"] is None
    assert train(resume=True).error(2)["code"] == "output_in_use"
    wait_for_steps()
    cancelled = mlkit("optimize cancel", started["task_id"]).result
    assert cancelled["status"] == "stopped"
    assert cancelled["step"] == read_state(Path("out")).step
    assert mlkit("optimize cancel", started["task_id"]).result == cancelled
    assert "Resuming after step" in Path(started["log"]).read_text()

    assert outcome_of(train(resume=True).result) == outcome_of(whole)


@pytest.mark.exhaustive
def test_a_detached_run_reads_standard_input_and_finishes(mlkit, model, data):
    with data.open() as rows:
        process = spawn("optimize", "train", "--model", model, "--data", "-", "--detach", "--json", stdin=rows)
    started = json.loads(process.communicate()[0])
    wait_until(lambda: find_run(started["task_id"]).status != "in_progress")
    assert mlkit("optimize cancel", started["task_id"]).result["status"] == "completed"
    assert Path("adapters", started["task_id"], "adapter_config.json").exists()


def test_a_detached_run_reports_a_refusal_at_once(train):
    assert train(detach=True, data="none.jsonl").error(3)["code"] == "data_not_found"


@pytest.mark.exhaustive
def test_a_detached_resume_that_is_refused_leaves_the_run_stopped_and_says_why(stopped, train, mlkit, data):
    other = write_jsonl(Path("other.jsonl"), [chat("Other", "rows")] * 10)
    assert train(resume=True, detach=True, data=other).result["task_id"] == stopped.id
    error = mlkit("tasks wait", stopped.id, interval=0.1).error(1)
    assert error["code"] == "task_stopped"
    assert "Not resumed: The data" in error["message"]
    assert latest_run().attempt == stopped.attempt
    assert latest_run().finished == stopped.finished


def test_a_changed_base_model_is_refused(train, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(RunRecorder, "stop_wanted", lambda recorder: True)
        train(model=model).error(130)
    weights = {name: 2 * tensor for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors")
    assert train(model=model, resume=True).error(2)["code"] == "model_changed"


def test_a_template_that_prints_the_time_resumes_with_the_same_command(train, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", template="{{ strftime_now('%S.%f') }}" + CHATML)
    train(model=model, output="first", targets="v_proj,q_proj", max_steps=1)
    options = {"model": model, "adapter": "first", "targets": "v_proj,q_proj", "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(RunRecorder, "stop_wanted", lambda recorder: True)
        train(**options).error(130)
    assert train(**options).result["steps"] == 3


def test_an_error_between_checkpoints_loses_no_step(train, monkeypatch):
    def busy_after_two_steps(recorder, steps=iter(range(9))):  # noqa: B008
        if next(steps) == 2:
            raise Unavailable("store_busy", "Busy.", "Try again.")

    monkeypatch.setattr(RunRecorder, "stop_wanted", busy_after_two_steps)
    outcome = train()
    assert outcome.code == 5
    assert "--resume" in outcome.err
    assert read_state(Path("out")).step == 2
