"""The stages that time things, each with the GPU to itself. In a rehearsal their figures mean nothing."""

import importlib
import importlib.util
from statistics import median
from typing import Any

from benchmarks.gpu_check.stage import Stage
from benchmarks.recipe import RANK

TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def steps(stage: Stage) -> None:
    from benchmarks.models import with_adapter
    from benchmarks.step import variants_of

    for name, model in variants_of(with_adapter(_base(stage)), backend="triton").items():
        _time_steps(stage, name, model)


def liger(stage: Stage) -> None:
    library = _peer(stage, "liger_kernel", ".transformers")
    from benchmarks.models import with_adapter

    library.apply_liger_kernel_to_llama()
    _time_steps(stage, "Liger", with_adapter(_base(stage)))


def unsloth(stage: Stage) -> None:
    fast = _peer(stage, "unsloth").FastLanguageModel  # before transformers, which it patches
    from tests.tokenizer import byte_tokenizer

    folder, base = stage.folder / "model", _base(stage)
    base.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    base, _ = fast.from_pretrained(
        str(folder), max_seq_length=max(_lengths(stage)), dtype=base.dtype, load_in_4bit=False
    )
    model = fast.get_peft_model(base, r=RANK, target_modules=TARGETS, use_gradient_checkpointing=False)
    _time_steps(stage, "Unsloth", model.train())


def profile(stage: Stage) -> None:
    import torch

    from benchmarks.models import with_adapter
    from lora_ops import optimize_model

    step = _step(stage, optimize_model(with_adapter(_base(stage)), "keep", backend="triton"), max(_lengths(stage)))
    step()
    with torch.profiler.profile() as profiler:
        step()
    key = "self_cpu_time_total" if stage.rehearsal else "self_device_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, key))
    print(profiler.key_averages().table(sort_by=key, row_limit=40, max_name_column_width=70))
    stage.report(slowest=[{"name": e.key[:100], "calls": e.count, "ms": getattr(e, key) / 1000} for e in events[:25]])


def kernels(stage: Stage) -> None:
    import torch

    from benchmarks import kernels as timed

    rows = []
    for row in timed.measure(timed.TINY if stage.rehearsal else timed.LLAMA_8B, getattr(torch, stage.half)):
        rows.append(row._asdict())
        stage.report(kernels=rows)


def _peer(stage: Stage, package: str, module: str = "") -> Any:
    if stage.rehearsal or importlib.util.find_spec(package) is None:
        stage.skip(f"{package} needs a GPU" if stage.rehearsal else f"{package} is not installed")
    return importlib.import_module(package + module)


def _base(stage: Stage) -> Any:
    import torch

    from benchmarks.models import llama_8b
    from benchmarks.timing import DEVICE

    # PEFT without checkpointing needs about 1.6 GiB for each layer, and 9 for the rest.
    layers = 1 if stage.rehearsal else 8 if torch.cuda.mem_get_info()[0] > 30 * 2**30 else 2
    stage.report(layers=layers, dtype=stage.half)
    return llama_8b(layers, getattr(torch, stage.half), DEVICE, **stage.sizes)


def _lengths(stage: Stage) -> tuple[int, ...]:
    return (8, 16) if stage.rehearsal else (1024, 4096)


def _step(stage: Stage, model: Any, tokens: int) -> Any:
    import torch

    from benchmarks.step import make_step
    from benchmarks.timing import DEVICE

    return make_step(
        model, torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE), getattr(torch, stage.half)
    )


def _time_steps(stage: Stage, name: str, model: Any) -> None:
    from benchmarks.timing import DEVICE, seconds
    from lora_ops.engine.meter import measuring_peak

    for tokens in _lengths(stage):
        step = _step(stage, model, tokens)
        step()
        with measuring_peak(DEVICE) as peak:
            step()
        taken = median(seconds(step) for _ in range(1 if stage.rehearsal else 7))
        stage.report(**{f"{name}, {tokens} tokens": {"seconds": round(taken, 5), "step_bytes": peak.bytes}})
