import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_ops.failures import explain_hub_error


@pytest.fixture
def evaluate_copy(mlkit, model, data):
    shutil.copytree(model, "copy")
    return lambda: mlkit("optimize eval", model="copy", data=data)


def test_pickled_weights_are_not_loaded(evaluate_copy):
    torch.save(load_file("copy/model.safetensors"), "copy/pytorch_model.bin")
    Path("copy/model.safetensors").unlink()
    assert "safetensors" in evaluate_copy().error(2)["message"]


def test_missing_weights_are_not_left_random(evaluate_copy):
    weights = {name: tensor.clone() for name, tensor in load_file("copy/model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, "copy/model.safetensors")
    assert "no weights for model.norm.weight" in evaluate_copy().error(2)["message"]


def test_a_missing_tokenizer_is_named(evaluate_copy):
    for path in Path("copy").glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in evaluate_copy().error(2)["message"]


def test_a_models_code_runs_only_on_the_flag(evaluate_copy):
    Path("copy/own.py").write_text("open('ran', 'w')")
    Path("copy/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "--trust-remote-code" in evaluate_copy().error(2)["hint"]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "status", "exit_code"),
    [
        ("RepositoryNotFoundError", 401, 3),
        ("HfHubHTTPError", 403, 3),
        ("GatedRepoError", 403, 4),
        ("LocalEntryNotFoundError", None, 5),
    ],
)
def test_the_hubs_answers(kind, status, exit_code):
    error = OSError("as transformers wraps it")
    error.__cause__ = type(kind, (Exception,), {"response": SimpleNamespace(status_code=status)})()
    assert explain_hub_error(error, "owner/name", "model").exit_code == exit_code
