"""Fixtures that run `session serve` in a thread of this process, and give the real `openai` client for it."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Thread
from unittest.mock import patch

import pytest
import torch
from openai import OpenAI
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from mlkit_core.progress import LineProgress
from session_ops.commands.requests import ServeModelsRequest
from session_ops.commands.serve import serve as serve_models
from session_ops.endpoint.batch import Batch
from tests.workspace import save_model, wait_until


@dataclass
class Server:
    url: str
    client: OpenAI
    batch: Batch
    log: list[str]

    @property
    def generator(self):
        return self.batch._generator


def interrupt():
    raise KeyboardInterrupt


@contextmanager
def serving(**options):
    log = []
    batches = []
    run = Batch.run
    request = ServeModelsRequest.parse({"port": 0} | options)
    thread = Thread(target=serve_models, args=(request, LineProgress(log.append)))
    with patch.object(Batch, "run", lambda batch: batches.append(batch) or run(batch)):
        thread.start()
        wait_until(lambda: batches or not thread.is_alive())
    (batch,) = batches
    url = re.search(r"http://\S+", log[-1])[0]
    try:
        with OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            yield Server(url, client, batch, log)
    finally:
        batch._commands.put(interrupt)
        thread.join()


@pytest.fixture
def serve():
    """Return a function that starts a server for the length of the test."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(**options))


def save_adapter(folder, model, seed, **config):
    """Save a PEFT adapter with random weights, which are large enough to change the replies."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return folder


def reference_model(model, adapter=None):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Return the folder of each model that `server` offers: "base", and the adapters "a" and "b"."""
    root = tmp_path_factory.mktemp("served")
    base = save_model(root / "base", max_position_embeddings=2048)
    return {"base": base, "a": save_adapter(root / "a", base, 1), "b": save_adapter(root / "b", base, 2, r=20)}


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        monkeypatch.setenv("MLKIT_HOME", str(tmp_path_factory.mktemp("home")))
        monkeypatch.chdir(folders["base"].parent)
        running = stack.enter_context(serving(model="base", adapter=["a", f"b={folders['b']}"], max_pending=16))
        monkeypatch.undo()
        yield running
