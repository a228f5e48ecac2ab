"""Checkpoints are kept as adapters, and a run can be cancelled at any stage, with or without saving it."""

import json
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lora_ops.launch import execute
from lora_ops.model.replica import Replica
from lora_ops.training.state import read_state
from lora_ops.training.trainer import Trainer
from mlkit_core.store.runs import StopRequest, all_runs, request_stop
from tests.images import save_image, save_vision_model
from tests.models import FAMILIES
from tests.rollouts import SMALL, write_prompts
from tests.workspace import save_model, write_jsonl

pytestmark = pytest.mark.slow

# With this schedule, the first steps of a long run are those of a short one.
STEADY = {"schedule": "constant", "warmup": 0}


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def kept(folder="out"):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


@contextmanager
def cancelled_in_step(step, request=StopRequest.STOP):
    take_step = Trainer._step

    def cancel_and_take_step(trainer):
        if trainer.state.step == step - 1:
            request_stop(trainer.state.task_id, request)
        return take_step(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_step", cancel_and_take_step)
        yield


def cancel_the_newest_run_and_wait(*arguments):
    request_stop(all_runs()[-1].id)
    time.sleep(600)


def kill_after_a_validation(train, data):
    """Leave a run whose checkpoint is from before its first step, and whose best weights are from its second."""

    class Killed(BaseException):
        pass

    def die_in_third_step(trainer, take_step=Trainer._step):
        if trainer.state.step == 2:
            raise Killed
        return take_step(trainer)

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(Trainer, "_step", die_in_third_step)
        train(max_steps=9, eval_data=data, eval_every=2, **STEADY)


def test_the_last_checkpoints_are_kept_as_the_adapters_of_their_steps(train, mlkit, data):
    result = train(max_steps=7, checkpoint_every=2, keep_checkpoints=3, eval_data=data, eval_every=2, **STEADY).result
    assert kept() == ["checkpoint-4", "checkpoint-6", "checkpoint-7"]
    assert result["checkpoints"] == [str(Path("out", name).absolute()) for name in kept()]
    assert weights("out/checkpoint-4") == weights(train(max_steps=4, output="short", **STEADY).result["adapter"])
    assert kept("short") == []

    evaluated = mlkit("optimize eval", adapter="out/checkpoint-4", data=data, dtype="float32")
    recorded = json.loads(Path("out/checkpoint-4/mlkit_run.json").read_text())
    assert evaluated.result["loss"] == pytest.approx(recorded["figures"]["eval_loss"], rel=1e-5)
    assert "not stored with the run" in evaluated.err
    assert mlkit("optimize merge", adapter="out/checkpoint-4", output="merged").code == 0
    assert train(adapter="out/checkpoint-4", overwrite=True).error(2)["code"] == "bad_path"
    train(adapter="out/checkpoint-4", output="branch", max_steps=1)
    assert json.loads(Path("branch/mlkit_run.json").read_text())["parents"][0]["checkpoint_step"] == 4


def options_for(kind, train, tmp_path):
    options = {"streamed": {"stream_weights": "on"}, "dora": {"dora": True}}.get(kind, {})
    if kind == "sharded":
        options = {"nproc": 2, "shard": True, "device": "cpu"}
    elif kind == "nf4 experts":
        sizes = FAMILIES["qwen3_moe"] | {"hidden_size": 64, "intermediate_size": 128}
        model = save_model(tmp_path / "moe", "qwen3_moe", **sizes)
        options = {"model": model, "quantize": "nf4", "targets": "all-linear,experts"}
    elif kind == "images":
        rows = [{"prompt": "What?", "completion": "A cat", "image": str(save_image("cat.png"))}]
        model = save_vision_model(tmp_path / "vision", "idefics3")
        options = {"model": model, "data": write_jsonl(Path("rows.jsonl"), rows)}
    elif kind == "continued dpo":
        pairs = write_jsonl(Path("pairs.jsonl"), [{"prompt": "Q", "chosen": "Yes", "rejected": "No"}])
        options = {"adapter": train(output="parent", max_steps=1).result["adapter"], "data": pairs}
    return options


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["nf4 experts", "images", "streamed", "dora", "continued dpo", "sharded"])
def test_a_checkpoint_has_the_files_of_a_run_that_ends_there(train, kind, tmp_path):
    options = options_for(kind, train, tmp_path)
    assert train(max_steps=3, checkpoint_every=1, keep_checkpoints=2, **STEADY, **options).code == 0
    assert train(max_steps=2, output="short", **STEADY, **options).code == 0
    assert weights("out/checkpoint-2") == weights("short")
    assert {path.name for path in Path("out/checkpoint-2").iterdir()} == {path.name for path in Path("short").iterdir()}


def test_only_mlkits_own_checkpoints_are_replaced_or_deleted(train, mlkit):
    train(max_steps=4, checkpoint_every=1, keep_checkpoints=4)
    Path("out/checkpoint-1").rename("out/checkpoint-1-good")
    Path("out/checkpoint-1").mkdir()
    Path("out/checkpoint-1/optimizer.pt").write_text("mine")
    Path("out/checkpoint-3/notes.txt").write_text("mine")

    result = train(max_steps=2, checkpoint_every=1, keep_checkpoints=2, overwrite=True).result
    assert "checkpoint-1 was not written by mlkit" in result["warnings"][0]
    assert [Path(folder).name for folder in result["checkpoints"]] == ["checkpoint-2"]
    assert kept() == ["checkpoint-1", "checkpoint-1-good", "checkpoint-2", "checkpoint-3"]

    mlkit("tasks delete", result["task_id"], files=True)
    left = {str(path) for path in Path("out").rglob("*") if path.is_file() and "good" not in str(path)}
    assert left == {"out/checkpoint-1/optimizer.pt", "out/checkpoint-3/notes.txt"}
    assert weights("out/checkpoint-1-good")


def test_cancelling_with_save_keeps_the_latest_adapter_if_nothing_was_validated(train, data):
    with cancelled_in_step(2, StopRequest.SAVE):
        result = train(max_steps=9, eval_data=data, eval_every=5, **STEADY).result
    assert result["stopped_early"] is True
    assert result["eval_loss"] is None
    assert result["best_step"] is None
    assert "cancelled after step 2 of 9" in result["warnings"][-1]
    assert weights("out") == weights(train(max_steps=2, output="short", **STEADY).result["adapter"])
    assert kept() == []


def test_a_stopped_run_stands_for_its_latest_checkpoint_and_a_failed_one_only_names_it(train, mlkit, data, monkeypatch):
    with cancelled_in_step(2):
        train(max_steps=9, name="first try", **STEADY).error(130)
    expected = mlkit("optimize eval", adapter=train(max_steps=2, output="short", **STEADY).result["adapter"], data=data)
    for reference in ("out", all_runs()[0].id, "first try"):
        assert mlkit("session create", adapter=reference).result["adapter"].endswith("out/checkpoint-2")
    evaluated = mlkit("optimize eval", adapter="out", data=data)
    assert evaluated.result["loss"] == expected.result["loss"]
    assert "checkpoint of step 2" in evaluated.result["warnings"][0]

    monkeypatch.setattr(Trainer, "_step", lambda trainer: 1 / 0)
    mlkit("optimize train", output="out", resume=True).error(1)
    error = mlkit("optimize eval", adapter="first try", data=data).error(2)
    assert error["code"] == "run_unfinished"
    assert "out/checkpoint-2" in error["hint"]


def test_a_stopped_run_is_saved_with_its_best_adapter(train, mlkit, data):
    with cancelled_in_step(3):
        train(max_steps=9, eval_data=data, eval_every=2, **STEADY).error(130)
    task_id = all_runs()[0].id
    assert mlkit("optimize cancel", task_id).result["adapter"] is None
    result = mlkit("optimize cancel", task_id, save=True).result
    assert result["status"] == "completed"
    assert result["step"] == 3
    assert weights(result["adapter"]) == weights(train(max_steps=2, output="short", **STEADY).result["adapter"])
    assert mlkit("optimize cancel", task_id, save=True).result == result


@pytest.mark.exhaustive
def test_a_killed_run_with_damaged_best_weights_is_not_saved_untrained(train, mlkit, data):
    kill_after_a_validation(train, data)
    content = bytearray(Path("out/mlkit_best.safetensors").read_bytes())
    content[-3] ^= 1
    Path("out/mlkit_best.safetensors").write_bytes(content)
    assert "best weights cannot be used" in mlkit("optimize cancel", "./out", save=True).error(1)["message"]
    assert not Path("out/adapter_model.safetensors").exists()
    assert "checksum" in " ".join(mlkit("optimize train", output="out", resume=True).result["warnings"])


@pytest.mark.exhaustive
def test_a_killed_run_is_saved_with_best_weights_that_are_newer_than_its_checkpoint(train, mlkit, data):
    kill_after_a_validation(train, data)
    assert read_state(Path("out")).step == 0
    result = mlkit("optimize cancel", all_runs()[0].id, save=True).result
    assert result["step"] == 2
    assert "those of its checkpoint at step 0" in result["warnings"][-1]
    metrics = mlkit("tasks metrics", result["task_id"]).result["metrics"]
    assert [each["last_step"] for each in metrics if each["metric"] == "loss"] == [2, 2]
    assert weights(result["adapter"]) == weights(train(max_steps=2, output="short", **STEADY).result["adapter"])


def test_a_checkpoint_that_is_in_use_is_not_overwritten(train, mlkit):
    train(max_steps=2, checkpoint_every=1, keep_checkpoints=2)
    mlkit("models register", "prod", adapter="out/checkpoint-1")
    registered = weights("out/checkpoint-1")
    result = train(max_steps=2, checkpoint_every=1, keep_checkpoints=2, overwrite=True, seed=5).result
    (warning,) = result["warnings"]
    assert "checkpoint-1 stays as it is, because the registered name prod" in warning
    assert weights("out/checkpoint-1") == registered
    assert [Path(folder).name for folder in result["checkpoints"]] == ["checkpoint-2"]


@pytest.mark.exhaustive
def test_a_detached_run_says_at_once_that_it_continues_a_checkpoint(train, mlkit):
    with cancelled_in_step(1):
        train(max_steps=2).error(130)
    started = train(adapter="out", output="next", max_steps=1, detach=True)
    assert "checkpoint of step 1" in started.result["warnings"][0]
    assert "checkpoint of step 1" in started.err
    assert mlkit("tasks wait", started.result["task_id"]).code == 0


@pytest.mark.parametrize(
    "teacher", [None, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("out", "its name"))]
)
def test_a_checkpoint_that_is_in_use_outlives_its_run(train, mlkit, teacher):
    with cancelled_in_step(2):
        train(max_steps=3, name="its name", **STEADY).error(130)
    if teacher is None:
        mlkit("session create", adapter="out")
    else:
        with cancelled_in_step(2):
            train(teacher=teacher, output="student", max_steps=3, max_tokens=2, group_size=1).error(130)
    (warning,) = mlkit("optimize train", output="out", resume=True).result["warnings"]
    assert "checkpoint-2 is not deleted" in warning
    assert kept() == ["checkpoint-2"]
    if teacher:
        assert mlkit("optimize cancel", "student", save=True).result["status"] == "completed"


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["reward", "metric", "continued dpo", "nf4 experts", "images", "sharded"])
def test_saving_a_stopped_run_of_any_kind_runs_no_function(train, mlkit, data, kind, tmp_path):
    Path("scores.py").write_text("def size(completions, **rest):\n    return [len(str(each)) for each in completions]")
    if kind == "reward":
        write_prompts()
        options = {"data": "prompts.jsonl", "reward": "scores.py:size", "beta": 0.1, **SMALL}
    elif kind == "metric":
        options = {"eval_data": data, "eval_every": 1, "eval_metric": "scores.py:size"}
    else:
        options = options_for(kind, train, tmp_path)
    with cancelled_in_step(2):
        train(max_steps=9, name="stopped", **STEADY, **options).error(130)
    expected = weights(f"out/{kept()[0]}")
    best = load_file("out/mlkit_best.safetensors") if kind == "metric" else None
    Path("scores.py").unlink()
    assert mlkit("optimize cancel", "stopped", save=True).result["status"] == "completed"
    if best:
        saved = load_file("out/adapter_model.safetensors")
        assert sorted(each.sum() for each in saved.values()) == sorted(each.sum() for each in best.values())
    else:
        assert weights("out") == expected


def test_a_run_that_overwrites_another_is_not_taken_for_it(train, mlkit, data, monkeypatch):
    train(max_steps=2, keep_checkpoints=1)
    finished = weights("out")

    with monkeypatch.context() as patch:
        patch.setattr(execute, "load_for_training", cancel_the_newest_run_and_wait)
        assert train(max_steps=2, overwrite=True).error(130)["hint"] == "Start it again."
    assert mlkit("optimize train", output="out", resume=True).error(2)["code"] == "run_finished"
    assert weights("out") == finished

    with cancelled_in_step(1):
        train(max_steps=9, overwrite=True).error(130)
    assert kept() == ["checkpoint-1"]
    session = mlkit("session create", adapter="out").result
    assert weights(session["adapter"]) == finished
    assert "has not finished there" in session["warnings"][0]


def test_a_stopped_run_says_that_another_has_taken_its_folder(train, mlkit):
    with cancelled_in_step(1):
        train(max_steps=9, name="first").error(130)
        assert mlkit("tasks show", "first").result["warnings"] == []
        train(max_steps=9, name="second", overwrite=True).error(130)
    taker = f"run {all_runs()[1].id}"
    assert f"{taker} has since taken over" in mlkit("tasks show", "first").result["warnings"][0]
    assert f"{taker} has taken its folder" in mlkit("session create", adapter="first").error(2)["message"]
    assert mlkit("tasks show", "second").result["warnings"] == []


def test_a_name_means_the_run_that_was_resumed_and_not_a_later_one_that_never_trained(train, mlkit, monkeypatch):
    with cancelled_in_step(1):
        train(max_steps=2, name="try").error(130)
    with monkeypatch.context() as patch:
        patch.setattr(execute, "load_for_training", cancel_the_newest_run_and_wait)
        train(max_steps=2, name="try", overwrite=True).error(130)
    resumed = mlkit("optimize train", output="out", resume=True).result
    assert mlkit("tasks show", "try").result["id"] == resumed["task_id"]


def test_cancelling_is_heard_while_the_model_loads_and_the_run_can_still_be_resumed(train, mlkit, monkeypatch):
    pairs = write_jsonl(Path("pairs.jsonl"), [{"prompt": "Q", "chosen": "Yes", "rejected": "No"}])

    def load_for_ever(*arguments):
        request_stop(all_runs()[0].id, StopRequest.SAVE)
        time.sleep(600)

    with monkeypatch.context() as patch:
        patch.setattr(execute, "load_for_training", load_for_ever)
        error = train(data=pairs, lr=None, rank=4).error(130)
    assert error["message"] == "Stopped before the first step."
    (run,) = all_runs()
    assert mlkit("optimize cancel", run.id, save=True).error(1)["code"] == "nothing_to_save"

    assert mlkit(error["hint"].removeprefix("Continue with: mlkit ")).result["task_id"] == run.id
    assert train(data=pairs, lr=None, rank=4, output="whole").code == 0
    assert weights("out") == weights("whole")


def test_cancelling_is_heard_within_a_validation(train, monkeypatch):
    texts = write_jsonl(Path("texts.jsonl"), [{"text": f"{n} is a number. " * 6} for n in range(100)])
    forward = Replica._forward
    waves = []

    def cancel_and_forward(replica, wave, temperature):
        waves.append(wave)
        request_stop(all_runs()[0].id)
        return forward(replica, wave, temperature)

    monkeypatch.setattr(Replica, "_forward", cancel_and_forward)
    assert "after step 0" in train(eval_data=texts).error(130)["message"]
    assert len(waves) == 1
