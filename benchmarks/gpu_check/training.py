"""The stages that run mlkit's commands on the example chats, with a random model of Llama-8B's widths."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu_check.stage import Stage
from benchmarks.models import llama_8b
from benchmarks.step import CHATS
from benchmarks.timing import DEVICE
from cli.main import run  # by its folder's name, which needs no install
from mlkit_core.store.recorder import RunRecorder
from tests.tokenizer import CHATML


def plain(stage: Stage) -> None:
    _train_beside_the_plan(stage, memory="keep")


def long_prefix(stage: Stage) -> None:
    _train_beside_the_plan(stage, prefix_sentences=4 if stage.rehearsal else 400, memory="keep")


def offload(stage: Stage) -> None:
    _train_beside_the_plan(stage, memory="offload")


def nf4(stage: Stage) -> None:
    _train_beside_the_plan(stage, memory="recompute", quantize="nf4")


def float16(stage: Stage) -> None:
    _train_beside_the_plan(stage, memory="recompute", dtype="float16")


def resume(stage: Stage) -> None:
    options = _options(stage, _chats(stage), memory="recompute", dropout=0.1)
    whole = _mlkit("optimize train", output=stage.folder / "whole", **options)
    with patch.object(RunRecorder, "stop_wanted", side_effect=[False, True]):
        _mlkit("optimize train", expect=130, output=stage.folder / "cut", **options)
    resumed = _mlkit("optimize train", "--resume", output=stage.folder / "cut")
    stage.report(final_loss=whole["final_loss"], resumed_final_loss=resumed["final_loss"])
    _require_the_fast_path(resumed)
    # A GPU adds in a varying order.
    assert abs(resumed["final_loss"] / whole["final_loss"] - 1) < (1e-6 if stage.rehearsal else 0.03)


def generate(stage: Stage) -> None:
    _mlkit("optimize train", output=stage.folder / "adapter", **_options(stage, _chats(stage)) | {"max_steps": 1})
    session = _mlkit("session create", adapter=stage.folder / "adapter")["session_id"]
    for prompt in ("What is Quill?", "How do I make a backup?"):
        reply = _mlkit("session generate", session, prompt, "--no-worker", max_tokens=16)
        stage.report(**{key: reply[key] for key in ("device", "completion_tokens", "first_token_seconds", "seconds")})
        assert reply["completion_tokens"] > 0
        assert reply["device"].startswith(DEVICE.type)


def _train_beside_the_plan(stage: Stage, prefix_sentences: int = 0, **flags: object) -> None:
    data = _chats(stage, prefix_sentences)
    options = _options(stage, data, **flags)
    trained = _mlkit("optimize train", output=stage.folder / "adapter", **options)
    # The most that a step can pack: one prefix, and the rest of the longest row for each of the others.
    longest, bare = (_longest_row(stage, each) for each in (data, CHATS))
    step = {key: options[key] for key in options.keys() & {"model", "memory", "quantize", "dtype"}}
    planned = _mlkit("optimize plan", max_length=longest + (options["batch_size"] - 1) * bare, batch_size=1, **step)
    keys = ("backend_reason", "dtype", "memory", "tokens", "train_seconds", "first_loss", "final_loss", "peak_bytes")
    stage.report(planned_peak_bytes=planned["peak_bytes"], longest_row=longest, **{key: trained[key] for key in keys})
    _require_the_fast_path(trained)
    assert trained["memory"] == flags["memory"], trained["warnings"]
    assert trained["final_loss"] < trained["first_loss"]
    assert trained["peak_bytes"] <= 1.05 * planned["peak_bytes"]


def _require_the_fast_path(result: dict[str, Any]) -> None:
    assert (result["path"], result["backend"]) == ("fused", "triton"), result
    assert not any(words in result["backend_reason"] for words in ("failed", "differs")), result["backend_reason"]


def _options(stage: Stage, data: Path, **flags: object) -> dict[str, Any]:
    steps = (
        {"batch_size": 2, "max_steps": 3, "lr": 0.02}
        if stage.rehearsal
        else {"batch_size": 8, "max_steps": 12, "lr": 3e-4}
    )
    return {
        "model": _model(stage),
        "data": data,
        "backend": "triton",
        "dtype": "float32" if stage.rehearsal else "auto",
        **steps,
        **flags,
    }


def _longest_row(stage: Stage, data: Path) -> int:
    return _mlkit("optimize inspect", model=_model(stage), data=data, max_length=8192)["lengths"][-1]["max_tokens"]


def _chats(stage: Stage, prefix_sentences: int = 0) -> Path:
    chats = [json.loads(line) for line in CHATS.read_text(encoding="utf-8").splitlines()]
    for chat in chats:
        system = chat["messages"][0]
        system["content"] = " ".join([system["content"]] * (1 + prefix_sentences))
    path = stage.folder / "chats.jsonl"
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats[: 2 if stage.rehearsal else None]))
    return path


def _model(stage: Stage) -> Path:
    """The stages share one. Whichever needs it first writes it."""
    folder = stage.folder.with_name("model")
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "tokenizer.json").exists():
            llama_8b(1 if stage.rehearsal else 2, torch.bfloat16, DEVICE, **stage.sizes).save_pretrained(folder)
            torch.cuda.empty_cache()
            core = ByteLevelBPETokenizer()
            core.train(
                [str(CHATS)], vocab_size=1024, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False
            )
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=core._tokenizer, eos_token="<|im_end|>", chat_template=CHATML
            )
            tokenizer.save_pretrained(folder)
    return folder


def _mlkit(command: str, *arguments: str, expect: int = 0, **options: object) -> Any:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--no-track", "--max-length=8192"] if command == "optimize train" else []
    with redirect_stdout(io.StringIO()) as out:
        code = run([*command.split(), *arguments, *flags, "--json", "--debug"])
    assert code == expect, f"mlkit {command} ended with code {code}"
    return json.loads(out.getvalue()) if code == 0 else None
