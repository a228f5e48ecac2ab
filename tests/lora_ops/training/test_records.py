"""A run's record and its folder stay true, whatever happens to it."""

import gc
import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml

from lora_ops.launch.foreground import train_here
from lora_ops.training.validation import Validation
from mlkit_core.files import sole_writer
from mlkit_core.progress import Progress
from mlkit_core.store import database
from mlkit_core.store.database import transaction
from mlkit_core.store.recorder import RunRecorder
from mlkit_core.store.runs import all_runs, find_run
from tests.workspace import chat, save_model, write_jsonl

pytestmark = pytest.mark.slow

WRITE_EVENTS = ("os.rename", "os.link", "os.symlink", "os.remove", "os.mkdir")
"""These are the audit events with which Python announces a change to a folder."""


class AdapterFiles(NamedTuple):
    """One fact from each of an adapter's files, which is enough to tell the files of two runs apart."""

    rank: int
    weights: bytes
    rank_in_settings: int
    metrics: dict


def adapter_in(folder):
    return AdapterFiles(
        rank=json.loads(Path(folder, "adapter_config.json").read_text())["r"],
        weights=Path(folder, "adapter_model.safetensors").read_bytes(),
        rank_in_settings=yaml.safe_load(Path(folder, "mlkit_settings.yaml").read_text())["rank"],
        metrics=json.loads(Path(folder, "mlkit_run.json").read_text())["figures"],
    )


def checkpoint_files(folder):
    return sorted(path.name for path in Path(folder).glob("mlkit_*.safetensors"))


def dump_store():
    with transaction() as db:
        return list(db.iterdump())


@contextmanager
def stopping(monkeypatch, after):
    """Make a run within the block find that it has been cancelled, once it has asked `after` times before."""
    with monkeypatch.context() as patch:
        polls = count()
        patch.setattr(RunRecorder, "stop_wanted", lambda recorder: next(polls) == after)
        yield


def dies_at_write(number, work):
    """Do `work` in a fork that is killed just before its write of that number. Return False if it has fewer writes."""
    child = os.fork()
    if child:
        _, status = os.waitpid(child, 0)
        assert status in (0, signal.SIGKILL)
        return status == signal.SIGKILL

    gc.freeze()  # Garbage of earlier tests may own threads, which the fork lacks, so it must not be destroyed here.
    signal.alarm(120)  # A fork that hangs fails the test.
    kill_self_at_write(number)
    try:
        work()
    finally:
        os._exit(0)


def kill_self_at_write(number):
    """Count this process's commits to the store and its changes to the folder `out`, and die before one of them."""
    writes = count(1)
    connect = sqlite3.connect
    folder = str(Path("out").resolve())

    def before_write():
        if next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    class Connection(sqlite3.Connection):
        def __exit__(self, *arguments):
            if self.in_transaction:
                before_write()
            return super().__exit__(*arguments)

    def on_audit_event(event, arguments):
        if event in WRITE_EVENTS and folder in str(arguments):
            before_write()

    database.sqlite3.connect = lambda *arguments, **options: connect(*arguments, factory=Connection, **options)
    sys.addaudithook(on_audit_event)


@pytest.fixture
def one_thread():
    """Compute on one thread, because OpenMP's threads do not survive a fork."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.exhaustive
def test_a_run_that_is_killed_at_any_write_leaves_one_whole_adapter(train, mlkit, tmp_path, home):
    options = {"model": save_model(tmp_path / "model", num_hidden_layers=1), "targets": "q_proj", "device": "cpu"}
    options |= {"max_steps": 1, "eval_fraction": 0.1, "name": "run", "batch_size": 1}
    first_task = train(rank=4, **options).result["task_id"]
    train(rank=2, output="whole", **options)
    old = adapter_in("out")
    new = adapter_in("whole")
    backups = {"out": "out-before", home: "home-before"}
    for folder, backup in backups.items():
        shutil.copytree(folder, backup)

    recovered_states = set()
    for number in count(1):
        if not dies_at_write(number, lambda: train(rank=2, overwrite=True, **options)):
            break
        held = adapter_in("out")
        runs = all_runs()
        run = runs[-1]
        status = run.status if len(runs) == 3 else None  # The run may have died before it was recorded.
        assert (held, status) in ((old, None), (old, "failed"), (new, "completed")), number
        assert (find_run(first_task).overwritten_by() is None) == (held == old)

        checkpoints = checkpoint_files("out")
        state = (status, run.step, *checkpoints)
        if status == "completed":
            assert run.result["steps"] == 1
            assert mlkit("tasks check", run.id, "eval_loss>0").code == 0
        elif state not in recovered_states:  # Many of the writes leave the same state, which is recovered from once.
            recovered_states.add(state)
            recovery = {"resume": True} if checkpoints else {"overwrite": True}
            assert train(rank=2, **options, **recovery).code == 0
            assert adapter_in("out") == new
            assert list(Path("out").glob(".*")) == []

        for folder, backup in backups.items():
            shutil.rmtree(folder)
            shutil.copytree(backup, folder)
    assert number > 50
    assert len(recovered_states) >= 4


def test_without_links_the_files_are_still_replaced(train, monkeypatch):
    def refuse_link(*arguments):
        raise PermissionError

    train(max_steps=1)
    monkeypatch.setattr(Path, "symlink_to", refuse_link)
    assert "one at a time" in train(max_steps=1, rank=2, overwrite=True).err
    assert adapter_in("out").rank == 2
    assert checkpoint_files("out") == []


def test_a_copy_of_a_finished_run_never_changes_it(train, mlkit, monkeypatch):
    with stopping(monkeypatch, after=2):
        train(eval_fraction=0.1, eval_every=1).error(130)
    shutil.copytree("out", "copy")
    other_data = write_jsonl(Path("other.jsonl"), [chat(f"Q{n}", "A") for n in range(10)])

    store_before = dump_store()
    assert train(resume=True, data=other_data).error(2)["code"] == "data_changed"
    assert dump_store() == store_before

    original = train(resume=True).result
    store_before = dump_store()
    assert train(resume=True, output="copy", data=other_data).error(2)["code"] == "data_changed"
    assert dump_store() == store_before

    copy = train(resume=True, output="copy").result
    assert copy["task_id"] != original["task_id"]
    assert adapter_in("copy") == adapter_in("out")
    assert len(copy["warnings"]) == 1
    original_curves = mlkit("tasks metrics", original["task_id"], all=True).result["metrics"]
    assert mlkit("tasks metrics", copy["task_id"], all=True).result["metrics"] == original_curves
    assert find_run(original["task_id"]).output == original["adapter"]


@pytest.mark.parametrize(
    "options", [{"data": "bad.csv"}, {"data": "bad.csv", "detach": True}, {"targets": "none"}, {"memory_limit": 9}]
)
def test_a_refused_request_leaves_no_task_and_no_folder(train, options):
    Path("bad.csv").write_text("a,b\n1,2\n")
    assert train(**options).code in (1, 2)
    assert all_runs() == []
    assert not Path("out").exists()


def test_a_last_validation_that_failed_is_made_on_resuming(train, monkeypatch):
    options = {"eval_data": "chats.jsonl", "eval_every": 2}
    measure = Validation.measure

    def fail_at_last_step(*arguments):
        step = arguments[2]
        if step >= 3:
            raise ZeroDivisionError
        return measure(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Validation, "measure", fail_at_last_step)
        train(**options).error(1)
    resumed = train(resume=True).result
    whole = train(output="whole", **options).result
    assert resumed["best_step"] == 3
    assert resumed["eval_loss"] == whole["eval_loss"]


def test_damage_inside_a_checkpoint_is_named(train, monkeypatch):
    with stopping(monkeypatch, after=2):
        train().error(130)
    with Path("out/mlkit_checkpoint.safetensors").open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(bytes(4096))
    assert "mlkit_checkpoint.safetensors is damaged" in train(resume=True).error(2)["message"]
    assert [run.status for run in all_runs()] == ["stopped"]


def test_without_its_best_weights_a_run_saves_its_last_and_says_so(train, mlkit, monkeypatch):
    def lose_best_weights(*arguments):
        Path("out/mlkit_best.safetensors").unlink(missing_ok=True)
        return False

    monkeypatch.setattr(Validation, "is_better", lose_best_weights)
    result = train(eval_data="chats.jsonl", eval_every=1).result
    assert result["best_step"] == 3
    assert "mlkit_best.safetensors" in result["warnings"][-1]
    loss = mlkit("optimize eval", adapter="out", data="chats.jsonl", dtype="float32").result["loss"]
    assert loss == pytest.approx(result["eval_loss"], rel=1e-5)


def test_a_folder_is_locked_and_known_across_homes(train, mlkit, home, tmp_path, monkeypatch):
    first = train(max_steps=1).result["task_id"]
    with sole_writer(tmp_path / "out"):
        monkeypatch.setenv("MLKIT_HOME", str(tmp_path / "other"))
        assert train(overwrite=True).error(2)["code"] == "output_in_use"
    second = train(overwrite=True, max_steps=1).result["task_id"]
    monkeypatch.setenv("MLKIT_HOME", str(home))
    assert second in mlkit("optimize eval", adapter=first, data="chats.jsonl").error(3)["message"]


def test_a_request_id_that_has_been_forgotten_never_names_another_run(train, monkeypatch):
    monkeypatch.setattr("lora_ops.commands.train.start_detached", lambda request: train_here(request, Progress()))
    first = train(detach=True, request_id="a", max_steps=1).result
    with transaction() as db:
        db.execute("DELETE FROM answers")
    assert train(detach=True, request_id="a", max_steps=2).error(2)["code"] == "request_id_reused"
    assert train(detach=True, request_id="a", max_steps=1).result["task_id"] == first["task_id"]


def test_delete_takes_only_the_runs_own_files_and_only_when_asked(train, mlkit, monkeypatch):
    first = train(max_steps=1).result["task_id"]
    second = train(max_steps=1, overwrite=True).result["task_id"]
    kept = train(max_steps=1, output="kept").result["task_id"]
    with stopping(monkeypatch, after=1):
        train(output="stopped").error(130)
    Path("out/notes.txt").touch()
    assert mlkit("tasks delete", first, files=True).result["deleted_files"] == []
    assert mlkit("tasks delete", kept).code == 0
    assert Path("kept/adapter_config.json").exists()
    for run in all_runs():
        mlkit("tasks delete", run.id, files=True)
    assert list(Path("out").iterdir()) == [Path("out/notes.txt")]
    assert not Path("stopped").exists()
    assert mlkit("tasks show", second).code == 3
    assert [line for line in dump_store() if "local-" in line] == []


def test_plan_gives_the_steps_and_tokens_that_train_takes(mlkit, model, data):
    options = {"model": model, "data": data, "epochs": 2.5, "batch_size": 4, "eval_fraction": 0.1, "dtype": "float32"}
    plan = mlkit("optimize plan", measure=True, **options).result
    run = mlkit("optimize train", plan=plan["optimization_run_id"], output="out").result
    assert plan["steps"] == run["steps"] == 8
    assert plan["tokens"] == run["tokens"]
    assert plan["estimated_seconds"] >= 0
    assert plan["median_length"] < plan["max_length"] < 60
    assert "needs --data" in mlkit("optimize plan", model=model, epochs=2).error(2)["message"]
