"""Runs are trained on a ClearML queue. The test plays the agent, and a folder stands in for the SDK's Datasets."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from clearml_ops.domain.entities import SAVE_TAG
from clearml_ops.sources import datasets
from lora_ops.training.trainer import Trainer
from mlkit_core.progress import LineProgress
from mlkit_core.store.runs import all_runs, find_run
from tests.images import save_image, save_vision_model
from tests.rollouts import REWARDS, SMALL, write_prompts, write_rewards
from tests.workspace import wait_until, write_jsonl

pytestmark = pytest.mark.slow

STAND_IN_SDK = {
    "__init__.py": "from urllib.request import urlretrieve\n"
    "class StorageManager: get_local_copy = lambda url, **_: urlretrieve(url)[0]",
    "backend_api.py": "import os\nclass Session: get_files_server_host = lambda: os.environ['CLEARML_FILES_HOST']",
    "config.py": "config_obj = {}",
}


@pytest.fixture(autouse=True)
def sdk(team, monkeypatch, tmp_path_factory):
    """Replace the SDK's upload and download of datasets by copies to and from a folder."""
    kept = tmp_path_factory.mktemp("datasets")

    def through_sdk(action, failure, progress, **given):
        if action == "download_dataset":
            return shutil.copytree(kept / given["dataset_id"], given["target"])
        project = team.call("projects.create", name=f"{given['project']}/.datasets/{given['name']}")["id"]
        fields = {"name": given["name"], "tags": [given["tag"]], "system_tags": ["dataset"], "status": "completed"}
        dataset_id = team.call("tasks.create", project=project, **fields)["id"]
        for file in given["files"]:
            copy = kept / dataset_id / Path(file).relative_to(given["folder"])
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        return dataset_id

    monkeypatch.setattr(datasets, "through_sdk", through_sdk)


@pytest.fixture
def enqueue(train, model):
    """Return a function that enqueues a run whose model is in a shared folder, and gives its task's id."""

    def enqueue_run(**options):
        shared_folder = options.get("model", model)
        return train(clearml_queue="gpu", output=None, shared_folder=shared_folder, **options).result["task_id"]

    return enqueue_run


@pytest.fixture
def worker(team, monkeypatch, tmp_path_factory):
    """Return a context manager within which commands run as an agent's job, on a machine with an empty store."""

    @contextmanager
    def taking(task_id):
        team.tasks[task_id].update(status="in_progress", last_worker="agent")
        with monkeypatch.context() as patch:
            patch.setenv("MLKIT_HOME", str(tmp_path_factory.mktemp("worker")))
            patch.setenv("CLEARML_TASK_ID", task_id)
            yield patch

    return taking


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def test_a_job_is_aborted_enqueued_again_and_used_from_another_machine(team, enqueue, worker, mlkit, train):
    task_id = enqueue(epochs=2, dropout=0.1)
    step = Trainer._step

    def aborted_in_step_2(trainer):
        if trainer.state.step == 1:
            team.call("tasks.stop", task=task_id)
            assert mlkit("tasks update", task_id, clearml_queue="gpu").error(5)["code"] == "still_stopping"
            wait_until(trainer.recorder.stop_wanted)
        return step(trainer)

    with worker(task_id) as patch:
        patch.setattr(Trainer, "_step", aborted_in_step_2)
        assert "aborted" in mlkit("optimize train").err
    assert f"tasks update {task_id} --clearml-queue" in mlkit("optimize cancel", task_id).result["reason"]
    assert mlkit("session create", adapter=task_id).result["adapter"].endswith("checkpoint-2")
    assert mlkit("tasks update", task_id, clearml_queue="gpu").result["status"] == "queued"
    with worker(task_id):
        outcome = mlkit("optimize train")
    assert "Resuming after step 2" in outcome.err
    assert outcome.result["clearml_task_id"] == task_id
    assert [step for step, _ in team.points(task_id)] == [1, 2, 3, 4, 5, 6]
    assert len(team.tasks) == 2
    assert team.tasks[task_id]["execution"]["artifacts"] == []
    assert [name for name in team.files if "checkpoint" in name] == []
    for reference in (task_id, outcome.result["task_id"]):
        assert mlkit("tasks wait", reference).result["local_id"] == outcome.result["task_id"]
        fetched = mlkit("session create", adapter=reference).result["adapter"]
    assert weights(fetched) == weights(train(epochs=2, dropout=0.1, no_track=True).result["adapter"])


def test_an_edited_clone_trains_with_the_edits(team, enqueue, worker, mlkit):
    original = enqueue(max_steps=1)
    clone = mlkit("tasks clone", original, "--set=rank=4", "--set=epochs=0.5", clearml_queue="gpu").result["id"]
    with worker(clone):
        result = mlkit("optimize train").result
    config = json.loads(Path(result["adapter"], "adapter_config.json").read_text())
    assert config["r"] == 4
    assert result["steps"] == 2
    assert team.tasks[clone]["status"] == "completed"
    assert config["lora_alpha"] == float(team.tasks[original]["hyperparams"]["Args"]["alpha"]["value"])
    assert [warning.split()[0] for warning in result["warnings"]] == ["Args/max_steps", "Args/alpha"]
    typo = {"section": "Args", "name": "rnak", "value": "4"}
    team.call("tasks.edit_hyper_params", task=original, hyperparams=[typo], force=True)
    with worker(original):
        assert mlkit("optimize train").code == 2
    assert team.tasks[original]["status"] == "failed"
    team.call("tasks.failed", task=original, status_reason="worker execution exit code 1")
    assert "Args/rnak" in mlkit("tasks wait", original).error(1)["message"]
    team.tasks[original]["status_changed"] = "2999-01-01T00:00:00+00:00"
    assert mlkit("tasks show", original).result["status_reason"] == "worker execution exit code 1"


def test_a_scripts_job_keeps_its_own_parameters_and_status(team, worker, train):
    own = {"Args": {"lr": {"section": "Args", "name": "lr", "value": "0.5"}}}
    script = {"entry_point": "pipeline.py"}
    task_id = team.call("tasks.create", hyperparams=own, script=script, tags=["local-gpu"])["id"]
    with worker(task_id):
        first, second = (train(lr=lr, max_steps=1, output=f"out{lr}").result for lr in (0.01, 0.02))
    task = team.tasks[task_id]
    child = team.tasks[second["clearml_task_id"]]
    assert first["clearml_task_id"] == task_id
    assert child["parent"] == task_id
    assert child["status"] == "completed"
    assert task["hyperparams"]["Args"] == own["Args"]
    assert task["hyperparams"]["mlkit"]["lr"]["value"] == "0.01"
    assert task["status"] == "in_progress"
    assert "mlkit_status" not in task["runtime"]
    assert "local-gpu" in task["tags"]


def test_a_job_whose_adapter_cannot_be_sent_fails(team, enqueue, worker, mlkit):
    task_id = enqueue(max_steps=1)
    team.fault = lambda request: request.path == "/" and b"adapter.zip" in request.body[:300] and (413, b"")
    with worker(task_id):
        assert mlkit("optimize train").error(1)["code"] == "upload_failed"
        team.fault = lambda request: None
        model_id = mlkit("tasks push", task_id).result["clearml_model_id"]
    assert team.tasks[task_id]["status"] == "failed"
    assert team.tasks[task_id]["models"]["output"] == [{"name": "adapter", "model": model_id}]
    assert team.tasks[task_id]["execution"]["artifacts"] == []


def test_a_job_records_its_parents_id_and_not_its_workers_folder(team, train, enqueue, mlkit, monkeypatch):
    parent = train(max_steps=1).result["clearml_task_id"]
    task_id = enqueue(adapter=parent, max_steps=1)
    team.tasks[task_id].update(status="in_progress", last_worker="agent")
    monkeypatch.setenv("CLEARML_TASK_ID", task_id)
    assert mlkit("optimize train").code == 0
    assert team.tasks[task_id]["hyperparams"]["Args"]["adapter"]["value"] == parent


def test_a_job_that_cannot_upload_does_not_train(team, enqueue, worker, mlkit):
    task_id = enqueue()
    team.fault = lambda request: request.path == "/" and (403, b"")
    with worker(task_id):
        assert mlkit("optimize train").error(1)["message"].startswith("The job did not train")
        assert all_runs() == []
    assert "HTTP 403" in team.tasks[task_id]["status_reason"]


def test_a_checkpoint_that_is_not_uploaded_is_reported_at_once_and_in_the_status(team, enqueue, worker, mlkit):
    task_id = enqueue()
    team.fault = lambda request: request.path == "/" and b"checkpoint-" in request.body[:300] and (413, b"")
    shown = []

    def show(progress, message, level):
        if "keeps trying" in message:
            shown.append(message)

    def stopped_after_the_warning(trainer):
        wait_until(lambda: shown)
        trainer._stop()

    with worker(task_id) as patch:
        patch.setattr(LineProgress, "show", show)
        patch.setattr(Trainer, "_step", stopped_after_the_warning)
        mlkit("optimize train").error(130)
    assert shown[0].startswith("The job's latest checkpoint was not uploaded")
    assert "with a checkpoint" not in team.tasks[task_id]["status_reason"]
    assert "was not uploaded" in team.tasks[task_id]["status_reason"]


def test_a_job_is_cancelled_and_saved_with_its_kept_checkpoints(team, enqueue, worker, mlkit):
    task_id = enqueue(epochs=9, keep_checkpoints=2, checkpoint_every=1)
    step = Trainer._step

    def tagged_in_step_3(trainer):
        if trainer.state.step == 2:
            team.tasks[task_id]["tags"].append("mlkit-cancel-and-save")
            wait_until(trainer.recorder.stop_wanted)
        return step(trainer)

    with worker(task_id) as patch:
        patch.setattr(Trainer, "_step", tagged_in_step_3)
        result = mlkit("optimize train").result
    assert result["steps"] == 3
    assert mlkit("optimize cancel", task_id, save=True).result["adapter"] == task_id
    assert team.tasks[task_id]["tags"] == [result["task_id"]]
    assert mlkit("tasks download", task_id, "checkpoint-2", extract=True, output="second").code == 0
    assert weights("second") == weights(result["checkpoints"][0])


def test_a_clones_edits_are_checked_and_its_local_data_is_uploaded(team, enqueue, mlkit):
    original = enqueue(docker="python:3.11")
    Path("bad.csv").write_text("a,b\n1,2\n")
    for edit in (
        "lr=-1",
        "schedule=cosin",
        "data=bad.csv",
        "targets=q_porj",
        "objective=dpo",
        "objective=grpo",
        "data=-",
    ):
        mlkit("tasks clone", original, set=edit, clearml_queue="gpu").error(2)
    mlkit("tasks clone", original, set="data=missing.jsonl").error(3)
    assert len(team.tasks) == 2  # These are the original and its dataset.

    write_jsonl(Path("more.jsonl"), [{"prompt": "Q", "completion": "A"}])
    clone = team.tasks[mlkit("tasks clone", original, set="data=more.jsonl").result["id"]]
    (dataset,) = mlkit("tasks datasets", name="more").result["items"]
    assert clone["hyperparams"]["Args"]["data"]["value"] == f"clearml://{dataset['id']}"
    assert clone["container"] == {"image": "python:3.11"}
    elsewhere = mlkit("tasks clone", original, set="data=/only/on/the/workers.jsonl").result
    assert "were not checked" in elsewhere["warnings"][0]


def test_a_clone_keeps_the_dockers_arguments_and_drops_a_request_to_save(team, enqueue, mlkit):
    original = enqueue(docker="python:3.11")
    team.tasks[original]["container"]["arguments"] = "--ipc=host"
    team.tasks[original] |= {"tags": [SAVE_TAG], "status": "stopped"}
    clone = team.tasks[mlkit("tasks clone", original, docker="python:3.12").result["id"]]
    assert clone["container"] == {"image": "python:3.12", "arguments": "--ipc=host"}
    assert clone["tags"] == []
    assert mlkit("tasks update", original, clearml_queue="gpu").result["tags"] == []


def test_a_link_into_a_shared_folder_is_followed_for_the_worker(team, mlkit, model, data):
    shared = Path("shared").absolute()
    shared.mkdir()
    Path("link.jsonl").symlink_to(shutil.copy(data, shared))
    options = {"model": model, "data": "link.jsonl", "clearml_queue": "gpu", "shared_folder": model}
    task_id = mlkit("optimize train", f"--shared-folder={shared}", **options).result["task_id"]
    assert team.tasks[task_id]["hyperparams"]["Args"]["data"]["value"] == str(shared / data.name)


def test_a_foreign_adapter_in_a_runs_old_folder_is_not_taken_for_that_runs(team, train, model):
    train(max_steps=1)
    Path("out/mlkit_run.json").unlink()
    error = train(adapter="out", output="next", clearml_queue="gpu", shared_folder=model).error(2)
    assert error["code"] == "model_not_reachable"


def test_a_continued_adapter_is_linked_to_its_parent(team, train, enqueue, worker, mlkit):
    parent = train(max_steps=1).result
    (parent_model,) = team.models
    with worker(task_id := enqueue(adapter="out", max_steps=1)):
        assert mlkit("optimize train").code == 0
    assert mlkit("tasks show", task_id).result["parent"] == parent["clearml_task_id"]
    models = mlkit("models show", task_id).result
    assert [each["id"] for each in models["input"]] == [parent_model]
    assert models["output"][0]["published"] is False
    assert team.models[models["output"][0]["id"]]["parent"] == parent_model

    assert mlkit("tasks clone", task_id, set="rank=3").error(2)["code"] == "settings_changed"
    cloned = mlkit("tasks clone", task_id, clearml_queue="gpu").result
    assert any("stays float32" in warning for warning in cloned["warnings"])
    team.queues["q2"] = {"id": "q2", "name": "other", "entries": []}
    team.tasks[cloned["id"]]["status_reason"] = "k8s pending scheduler"
    enqueued = team.calls["tasks.enqueue"]
    assert mlkit("tasks update", cloned["id"], clearml_queue="other").result["status"] == "queued"
    assert team.calls["tasks.enqueue"] == enqueued


def test_a_task_that_was_reset_and_run_again_gives_the_new_adapter(team, train, worker, mlkit):
    first = train(max_steps=1).result
    task_id = first["clearml_task_id"]
    team.call("tasks.reset", task=task_id)
    team.call("tasks.edit_hyper_params", task=task_id, hyperparams=[{"section": "Args", "name": "lr", "value": "0.1"}])
    assert mlkit("tasks update", first["task_id"], clearml_queue="gpu").result["status"] == "queued"
    with worker(task_id):
        second = mlkit("optimize train").result
    assert mlkit("tasks show", task_id).result["local_id"] == second["task_id"]
    for reference, run in ((task_id, second), (first["task_id"], first)):
        assert weights(mlkit("session create", adapter=reference).result["adapter"]) == weights(run["adapter"])
    assert len([name for name in team.files if name.endswith("adapter.zip")]) == 2


def test_the_same_data_is_uploaded_once_and_linked(team, enqueue, mlkit, data, model):
    shutil.copy(data, "renamed.jsonl")
    first, second = (team.tasks[enqueue(data=name)]["hyperparams"] for name in (data, "renamed.jsonl"))
    (dataset,) = mlkit("tasks datasets").result["items"]
    assert first["Datasets"]["data"]["value"] == dataset["id"]
    assert second["Args"]["data"]["value"] == f"clearml://{dataset['id']}"
    for reference in (dataset["id"][:8], "mlkit/chats.jsonl"):
        assert mlkit("optimize inspect", model=model, data=f"clearml://{reference}").result["rows"] == 10
    team.call("projects.create", name="elsewhere", default_output_destination="file:///storage")
    assert team.tasks[enqueue(project="elsewhere")]["hyperparams"]["Datasets"]["data"]["value"] != dataset["id"]
    in_another_project = mlkit("optimize inspect", model=model, data="clearml://other/chats.jsonl")
    assert in_another_project.error(3)["code"] == "data_not_found"
    downloaded = mlkit("tasks download", dataset["id"], output="d").result["files"]
    assert [Path(file["path"]).name for file in downloaded] == [data.name]


def test_images_travel_with_their_rows(enqueue, worker, mlkit, train):
    model = save_vision_model(Path("vision").absolute(), "idefics3")
    Path("local").mkdir()
    for number in range(2):
        save_image(f"local/photos/{number}.png", seed=number)
    rows = [{"prompt": "What?", "completion": "A cat", "image": f"photos/{number}.png"} for number in range(2)]
    options = {"model": model, "data": write_jsonl(Path("local/rows.jsonl"), rows), "max_steps": 1}
    expected = weights(train(no_track=True, **options).result["adapter"])
    task_id = enqueue(**options)

    write_jsonl(options["data"], [rows[0] | {"image": save_image(Path("outside.png").absolute())}])
    assert "relative to the data's file" in train(clearml_queue="gpu", shared_folder=model, **options).error(2)["hint"]
    shutil.rmtree("local")
    with worker(task_id):
        assert weights(mlkit("optimize train").result["adapter"]) == expected


def test_what_a_worker_cannot_run_is_refused_here(team, train, model):
    assert "hf upload" in train(clearml_queue="gpu").error(2)["hint"]
    assert "Choose from gpu" in train(clearml_queue="cpu").error(3)["hint"]
    assert "needs --clearml-queue" in train(docker="python:3.11").error(2)["message"]
    Path("bad.csv").write_text("a,b\n1,2\n")
    assert train(clearml_queue="gpu", shared_folder=model, data="bad.csv").error(2)["code"] == "unknown_format"
    assert team.tasks == {}
    assert team.files == {}


@pytest.mark.parametrize("has_other_address", [False, True])
def test_the_script_brings_its_own_mlkit(team, enqueue, tmp_path, has_other_address):
    text = team.tasks[enqueue()]["script"]["diff"]
    show = 'print(sys.modules["mlkit_cli"].__file__, os.environ.get("MLKIT_FILES_ALIAS")) or run(["--version"])'
    Path("job.py").write_text(text.replace('run(["optimize", "train", *flags])', show))
    authors_address = os.environ["CLEARML_FILES_HOST"]
    address = authors_address.replace("127.0.0.1", "localhost") if has_other_address else authors_address
    environment = {"TMPDIR": str(tmp_path), "CLEARML_CACHE_DIR": str(tmp_path), "CLEARML_FILES_HOST": address}
    Path("clearml").mkdir()
    for module, source in STAND_IN_SDK.items():
        Path("clearml", module).write_text(source)
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, env=os.environ | environment)
    file, alias, _, version = done.stdout.split()
    assert file.startswith(str(tmp_path))
    assert alias == (authors_address if has_other_address else "None")
    assert version == metadata.version("mlkit-cli")

    team.files.clear()
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, env=os.environ | environment)
    assert "set api.files_server" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_requirements_suit_a_worker_of_another_kind(team, enqueue):
    team.call("projects.create", name="cloud", default_output_destination="gs://bucket")
    uploaded = team.tasks[enqueue()]["hyperparams"]["Args"]["data"]["value"]
    task_id = enqueue(project="cloud", data=uploaded, report_to="wandb")
    lines = team.tasks[task_id]["script"]["requirements"]["pip"].split()
    requirements = {each.name: each.specifier for each in map(Requirement, lines)}
    assert requirements.keys() >= {"boto3", "google-cloud-storage", "wandb"}
    assert requirements.keys().isdisjoint({"triton", "tensorboard", "pytest"})
    assert "2.11.0" in requirements["torch"]
    assert "2.99.0" not in requirements["torch"]


def test_a_reward_file_travels_in_the_script_and_a_clone_keeps_it(team, enqueue, worker, mlkit, monkeypatch):
    source = f"# Café\r\n{REWARDS}".encode()
    Path("rewards.py").write_bytes(source)
    write_prompts()
    original = enqueue(data="prompts.jsonl", reward="rewards.py:by_ids", reward_weights="2", max_steps=1, **SMALL)
    Path("rewards.py").unlink()
    clone = mlkit("tasks clone", original, "--set=seed=1", clearml_queue="gpu").result["id"]

    def run_script(task_id):
        """Run the task's script as an agent would, but on this mlkit and not on a downloaded one."""
        lines = team.tasks[task_id]["script"]["diff"].splitlines()
        first, last = (next(n for n, line in enumerate(lines) if word in line) for word in ("archive =", "sys.path"))
        with worker(task_id), pytest.raises(SystemExit) as ending:
            exec("\n".join(lines[:first] + lines[last + 1 :]), {})
        return ending.value.code

    assert run_script(clone) == 0
    task = team.tasks[clone]
    assert task["runtime"]["function_files"] == f"rewards.py sha256:{hashlib.sha256(source).hexdigest()}"
    assert {"reward", "rewards.by_ids", "entropy"} <= {event.get("metric") for event in team.events[clone]}
    assert "reward" in team.events[clone][-1]["plot_str"]

    Path("other.py").write_text("open('ran', 'w')")
    edit = f"--set=reward={json.dumps([f'{Path.cwd()}/other.py:f'])}"
    edited = mlkit("tasks clone", clone, edit, clearml_queue="gpu").result["id"]
    assert run_script(edited) == 1
    assert "Args/reward names other.py:f" in team.tasks[edited]["status_reason"]
    assert not Path("ran").exists()
    assert run_script(mlkit("tasks clone", clone, clearml_queue="gpu").result["id"]) == 0


def test_a_job_whose_function_fails_can_be_resumed_from_its_checkpoint(team, enqueue, worker, mlkit):
    write_prompts()
    write_rewards("def f(level, trainer_state):\n    return [n / (trainer_state.global_step < 1) for n in level]")
    task_id = enqueue(data="prompts.jsonl", reward="rewards.py:f", **SMALL)
    with worker(task_id):
        hint = mlkit("optimize train", reward="rewards.py:f").error(1)["hint"]
    write_rewards("def f(level):\n    return level")
    download, resume = hint.partition("mended function: mlkit ")[2].split(" && mlkit ")
    assert mlkit(download).code == 0
    resumed = mlkit(resume, no_track=True)
    assert "Resuming after step 1" in resumed.err
    assert resumed.result["steps"] == 2


def test_a_teacher_must_be_on_the_hub_or_in_a_shared_folder(train, model):
    teacher = shutil.copytree(model, "teacher")
    error = train(clearml_queue="gpu", teacher=teacher, shared_folder=model).error(2)
    assert "The teacher is only in" in error["message"]


def test_a_tracked_run_has_its_facts_and_follows_a_failure(team, train, monkeypatch, data):
    result = train(eval_fraction=0.2, eval_metric="chrf", max_steps=1).result
    task = team.tasks[result["clearml_task_id"]]
    assert task["runtime"]["data_sha256"] == subprocess.check_output(["sha256sum", data], text=True).split()[0]
    single = {each["variant"] for each in team.events[task["id"]] if each.get("metric") == "Summary"}
    assert single >= {"eval_loss", "chrf", "best_step", "tokens_per_second", "peak_memory_mib"}
    assert "hush" not in json.dumps(team.tasks)
    assert team.events[task["id"]][-1]["type"] == "plot"
    step = Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda trainer: 1 / 0)
    train(output="failing").error(1)
    monkeypatch.setattr(Trainer, "_step", lambda trainer: os.kill(os.getpid(), signal.SIGTERM) or step(trainer))
    train(output="terminated").error(130)
    assert [each["status"] for each in team.tasks.values()] == ["completed", "failed", "stopped"]


def test_offline_mode_keeps_to_the_local_store(team, train, mlkit, monkeypatch):
    monkeypatch.setenv("CLEARML_OFFLINE_MODE", "1")
    result = train(max_steps=1).result
    assert "local store alone" in result["warnings"][0]
    assert mlkit("tasks list").result["source"] == "local"
    assert "OFFLINE" in mlkit("tasks push", result["task_id"]).error(4)["message"]
    assert team.calls == {}
    assert find_run(result["task_id"]).clearml_id is None
