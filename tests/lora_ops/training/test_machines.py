"""Runs on two machines, played by two torchruns on loopback with folders and stores of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.images import save_image, save_vision_model
from tests.lora_ops.training.test_checkpoint_adapters import cancelled_in_step
from tests.lora_ops.training.test_ranks import OPTIONS, assert_same_adapter
from tests.workspace import Outcome, write_jsonl

pytestmark = pytest.mark.slow
FLAGS = ["--model=./model", "--output=out", "--dtype=float32", "--batch-size=3", "--epochs=2", "--lr=1e-3"]


@pytest.fixture
def machines(mlkit, model, data):
    """Give both machines the model, and only the second the data. Return a function that runs a command on both."""
    for name in ("first", "second"):
        shutil.copytree(model, f"{name}/model")
    shutil.copy(data, "second/rows.jsonl")

    def run(*flags, processes=1):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        meeting = ["--nnodes=2", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = ["-m", "mlkit_cli", "optimize", "train", "--device=cpu", "--json", *flags]
        launched = [
            subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={number}", *command],
                cwd=name,
                env=os.environ | {"MLKIT_HOME": str(Path(name, "home").absolute()), "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for number, name in enumerate(("first", "second"))
        ]
        printed = [process.communicate(timeout=300) for process in launched]
        return [Outcome(process.returncode, *texts) for process, texts in zip(launched, printed, strict=True)]

    return run


def error_in(outcome):
    (line,) = [line for line in outcome.err.splitlines() if line.startswith('{"error"')]
    return json.loads(line)["error"]


@pytest.mark.exhaustive
def test_the_machine_with_the_checkpoint_leads_and_sends_the_others_the_parent(machines, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir("second")
        options = OPTIONS | {"model": "./model", "data": "rows.jsonl"}
        train(output="parent", **options)
        train(adapter="parent", output="../one", **options)
        with cancelled_in_step(3):
            train(adapter="parent", **options).error(130)
        shutil.rmtree("parent")
    Path("first/out").mkdir()
    Path("first/out/notes.txt").touch()
    first, second = machines("--output=out", "--resume")
    assert second.result["ranks"] == 2
    assert first.code == 0
    assert first.out == ""
    assert [path.name for path in Path("first/out").iterdir()] == ["notes.txt"]
    assert_same_adapter("one", "second/out")


@pytest.mark.exhaustive
def test_the_machine_with_the_data_leads_and_each_machine_shards_its_own_copy(machines, train):
    train(output="one", **OPTIONS)
    # The first machine would take this path for a name on the Hub.
    Path("second/sets/train").mkdir(parents=True)
    Path("second/rows.jsonl").rename("second/sets/train/rows.jsonl")
    first, second = machines(*FLAGS, "--data=sets/train", "--shard", processes=2)
    assert first.code == 0, first.err
    assert second.result["ranks"] == 4
    assert second.result["shards"] == 2
    assert_same_adapter("one", "second/out")


@pytest.mark.exhaustive
def test_one_changed_weight_is_refused_on_both_machines(machines):
    for folder in (Path("first/model"), Path("second/model")):
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        if folder.parent.name == "first":
            weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-3
        # Only the index says that this file holds the weights.
        save_file(weights, folder / "part-0.safetensors", {"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "part-0.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "model.safetensors").rename(folder / "model.safetensors.bak")
    Path("first/model/model.safetensors.bak").unlink()
    errors = [error_in(outcome) for outcome in machines(*FLAGS, "--data=rows.jsonl")]
    assert errors[0] == errors[1]
    assert "different models: part-0.safetensors" in errors[0]["message"]


@pytest.mark.exhaustive
def test_the_other_machine_ends_with_the_leaders_error(machines):
    Path("second/rows.jsonl").write_text('{"a": 1}\n')
    first, second = machines(*FLAGS, "--data=rows.jsonl", processes=2)
    assert error_in(second)["code"] == "unknown_format"
    assert error_in(first) == error_in(second)
    assert first.code != 0


@pytest.mark.exhaustive
def test_the_leader_may_work_alone_for_longer_than_a_collective_may_take(machines, monkeypatch):
    Path("first/sitecustomize.py").write_text(
        "import datetime, torch.distributed.distributed_c10d as c10d\n"
        "c10d.default_pg_timeout = datetime.timedelta(seconds=10)\n"
    )
    Path("second/slow.py").write_text("import time\ntime.sleep(15)\ndef one(completions, **columns): return [1]\n")
    write_jsonl(Path("second/eval.jsonl"), [{"prompt": "Q", "completion": "A"}])
    monkeypatch.setenv("PYTHONPATH", ".")
    first, second = machines(*FLAGS, "--data=rows.jsonl", "--eval-data=eval.jsonl", "--eval-metric=slow.py:one")
    assert first.code == 0, first.err
    assert second.result["metrics"] == {"one": 1}


@pytest.mark.exhaustive
def test_the_features_of_images_are_sent_to_a_machine_that_cannot_see_them(machines, train, monkeypatch):
    for name in ("first", "second"):
        shutil.rmtree(f"{name}/model")
    shutil.copytree(save_vision_model(Path("second/model").absolute(), "idefics3"), "first/model")
    for number in range(4):
        save_image(f"second/{number}.png", seed=number)
    rows = [{"prompt": "What?", "completion": f"Cat {number}", "image": f"{number}.png"} for number in range(4)]
    train(model="second/model", data=write_jsonl(Path("second/rows.jsonl"), rows), output="one", **OPTIONS)
    # On one real disk, the first machine has to be told that it cannot see the second's store.
    Path("first/sitecustomize.py").write_text(
        "import pathlib\nis_dir = pathlib.Path.is_dir\n"
        "pathlib.Path.is_dir = lambda path: is_dir(path) and 'second/home' not in str(path)\n"
        "import os\nmkdir = os.mkdir\n"
        "os.mkdir = lambda path, *rest: print('made', path, flush=True) or mkdir(path, *rest)\n"
    )
    monkeypatch.setenv("PYTHONPATH", ".")
    first, second = machines(*FLAGS, "--data=rows.jsonl")
    assert second.code == 0, second.err
    assert "/features" in first.out
    assert_same_adapter("one", "second/out")
