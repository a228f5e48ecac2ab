"""Defines the stages that measure speed, each with the GPU to itself. In a rehearsal their times mean nothing.

The imports are inside the functions, because Unsloth must be imported before transformers, which it patches.
"""

import importlib
import importlib.util
from collections.abc import Callable
from statistics import median
from types import ModuleType
from typing import TYPE_CHECKING, Any

from benchmarks.gpu_check.stage import Stage, with_default_adapter
from benchmarks.recipe import RANK

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LINEAR_ATTENTION_TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
FAMILIES = {
    "QWEN_3_30B_A3B": ([0, 1], "qwen3_moe"),
    "QWEN_3_5_9B": ([0, 1, 2, 3], "qwen3_5_text"),
    "GEMMA_2_9B": ([0, 1], "gemma2"),
    "GEMMA_4_26B_A4B": ([0, 5], "gemma4_text"),
}
"""For each preset that takes other kernels than Llama, this has the layers to time and the family to rehearse with."""


def steps(stage: Stage) -> None:
    """Time a step of PEFT, with and without checkpointing, and of mlkit under each memory policy."""
    from benchmarks.models import with_adapter
    from benchmarks.step import variants_of

    for name, model in variants_of(with_adapter(_base_model(stage)), backend="triton").items():
        _time_steps(stage, name, model)


def families(stage: Stage) -> None:
    """Time a step of mlkit and of PEFT on a MoE, on linear attention, and on attention that FlashAttention lacks."""
    from benchmarks.models import sharing_parameters
    from lora_ops import optimize_model

    for preset, (layers, tiny_family) in FAMILIES.items():
        plain = with_default_adapter(stage.layers_of(preset, layers, tiny_family))
        _time_steps(stage, f"{preset}, mlkit", optimize_model(sharing_parameters(plain), "keep", backend="triton"))
        _time_steps(stage, f"{preset}, PEFT", plain)


def decoding(stage: Stage) -> None:
    """Time a decoding step with an adapter, for a few sizes of the batch. CUDA graphs are in use by then."""
    from benchmarks.models import with_adapter
    from benchmarks.timing import seconds
    from lora_ops.inference.sampling import Sampling
    from tests.lora_ops.inference.helpers import generator_for, random_prompts, run_to_end

    generator = generator_for(with_adapter(_base_model(stage)), "triton")
    steps = 2 if stage.rehearsal else 48
    for rows in (2,) if stage.rehearsal else (1, 8, 32, 128):
        for prompt in random_prompts([steps] * rows, seed=rows):
            generator.add(prompt, Sampling(max_tokens=steps))
        times = [seconds(generator.step) for _ in range(steps)]
        run_to_end(generator)
        stage.report(**{f"{rows} rows": {"step_seconds": round(median(times), 6)}})


def liger(stage: Stage) -> None:
    """Time a step of PEFT with Liger's kernels, if they are installed."""
    liger_transformers = _import_or_skip(stage, "liger_kernel.transformers")
    from benchmarks.models import with_adapter

    liger_transformers.apply_liger_kernel_to_llama()
    _time_steps(stage, "Liger", with_adapter(_base_model(stage)))


def unsloth(stage: Stage) -> None:
    """Time a step of Unsloth, if it is installed."""
    loader = _import_or_skip(stage, "unsloth").FastLanguageModel
    _time_steps(stage, "Unsloth", _with_unsloth(stage, loader, _base_model(stage), TARGETS))


def unsloth_families(stage: Stage) -> None:
    """Time a step of Unsloth on the layers that `families` times, if it is installed."""
    loader = _import_or_skip(stage, "unsloth").FastModel
    for preset, (layers, tiny_family) in FAMILIES.items():
        base = stage.layers_of(preset, layers, tiny_family)
        targets = TARGETS + LINEAR_ATTENTION_TARGETS if tiny_family == "qwen3_5_text" else TARGETS
        _time_steps(stage, f"{preset}, Unsloth", _with_unsloth(stage, loader, base, targets))


def _with_unsloth(stage: Stage, loader: Any, base: "PreTrainedModel", targets: list[str]) -> "PeftModel":
    """Save a model, and load it again through Unsloth with an adapter, in training mode."""
    from tests.tokenizer import byte_tokenizer

    folder = stage.folder / base.config.model_type
    base.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    base, _ = loader.from_pretrained(
        str(folder), max_seq_length=max(_lengths(stage)), dtype=base.dtype, load_in_4bit=False
    )
    return loader.get_peft_model(base, r=RANK, target_modules=targets, use_gradient_checkpointing=False).train()


def profile(stage: Stage) -> None:
    """Profile one step of mlkit, and report the operators and kernels that take the most time."""
    import torch

    from benchmarks.models import with_adapter
    from lora_ops import optimize_model

    model = optimize_model(with_adapter(_base_model(stage)), "keep", backend="triton")
    step = _random_step(stage, model, max(_lengths(stage)))
    step()  # The first step compiles the kernels.
    with torch.profiler.profile() as profiler:
        step()

    time_field = "self_cpu_time_total" if stage.rehearsal else "self_device_time_total"
    print(profiler.key_averages().table(sort_by=time_field, row_limit=40, max_name_column_width=70))
    events = sorted(profiler.key_averages(), key=lambda event: getattr(event, time_field), reverse=True)
    slowest = [
        {"name": event.key[:100], "calls": event.count, "ms": getattr(event, time_field) / 1000}
        for event in events[:25]
    ]
    stage.report(slowest=slowest)


def kernels(stage: Stage) -> None:
    """Time each kernel beside its reference, and report each time as soon as it is known."""
    from benchmarks.kernels import LLAMA_8B, TINY, measure

    timings = []
    for timing in measure(TINY if stage.rehearsal else LLAMA_8B, stage.half_dtype):
        timings.append(timing._asdict())
        stage.report(kernels=timings)


def _import_or_skip(stage: Stage, module: str) -> ModuleType:
    """Import a module of another library that needs a GPU, or skip the stage if that library cannot run."""
    package = module.split(".")[0]
    if stage.rehearsal:
        stage.skip(f"{package} needs a GPU")
    if importlib.util.find_spec(package) is None:
        stage.skip(f"{package} is not installed")
    return importlib.import_module(module)


def _base_model(stage: Stage) -> "PreTrainedModel":
    """Build as many random layers at Llama-8B's widths as the GPU has room for, and report how many that is."""
    import torch

    from benchmarks.models import llama_8b
    from benchmarks.timing import DEVICE

    if stage.rehearsal:
        layers = 1
    else:
        # PEFT without checkpointing needs about 1.6 GiB for each layer, and 9 GiB for the rest.
        free_bytes, _ = torch.cuda.mem_get_info()
        layers = 8 if free_bytes > 30 * 2**30 else 2
    stage.report(layers=layers, dtype=stage.half_dtype_name)
    return llama_8b(layers, stage.half_dtype, DEVICE, **stage.sizes)


def _lengths(stage: Stage) -> tuple[int, ...]:
    return (8, 16) if stage.rehearsal else (1024, 4096)


def _random_step(stage: Stage, model: "PeftModel", tokens: int) -> Callable[[], None]:
    """Return a function that runs a forward and backward pass on one random sequence of this length."""
    import torch

    from benchmarks.step import make_step
    from benchmarks.timing import DEVICE

    ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)
    return make_step(model, ids, stage.half_dtype)


def _time_steps(stage: Stage, name: str, model: "PeftModel") -> None:
    """Report the median time and the peak memory of a step at each length."""
    from benchmarks.timing import DEVICE, seconds
    from lora_ops.engine.meter import measuring_peak

    rounds = 1 if stage.rehearsal else 7
    for tokens in _lengths(stage):
        step = _random_step(stage, model, tokens)
        step()  # The first step compiles the kernels and allocates the gradients.
        with measuring_peak(DEVICE) as peak:
            step()
        taken = median(seconds(step) for _ in range(rounds))
        stage.report(**{f"{name}, {tokens} tokens": {"seconds": round(taken, 5), "step_bytes": peak.bytes}})
