"""Measures the memory and time of one forward and backward pass on a dense sequence, for mlkit and for PEFT."""

import argparse
import copy
import json
import re
from collections.abc import Callable
from itertools import chain, cycle, islice
from statistics import median
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import gradient, random_model, sharing_parameters, with_adapter
from benchmarks.recipe import EXAMPLE_CHATS, RANK, SMALL_MODEL
from benchmarks.timing import DEVICE, machine, seconds
from lora_ops import optimize_model
from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import AttentionSpec, LayerSpec, ModelSpec, MoeSpec
from lora_ops.engine.general import checkpoint_all_but
from lora_ops.engine.meter import measuring_peak
from lora_ops.kernels.matmul import linear
from lora_ops.kernels.trials import relative_error

COUNTERPARTS = {"mlkit keep": "PEFT", "mlkit recompute": "PEFT, checkpointing", "mlkit offload": "PEFT, checkpointing"}
"""Each of mlkit's variants is compared with this variant of PEFT."""


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `build_variants` and `token_ids` read."""
    parser.add_argument("--model", default=SMALL_MODEL, help="A Hub id or a folder, or with --random-layers a preset.")
    parser.add_argument("--random-layers", type=int, help="Use this many random layers at the preset's widths.")
    parser.add_argument("--vocabulary", type=int, help="With --random-layers, replace the preset's vocabulary size.")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dropout", type=float, default=0.0)


def build_variants(options: argparse.Namespace) -> dict[str, PeftModel]:
    """Load the model that the flags name, add an adapter, and return its variants."""
    dtype = getattr(torch, options.dtype)
    if options.random_layers:
        sizes = {"vocab_size": options.vocabulary} if options.vocabulary else {}
        base = random_model(options.model, options.random_layers, dtype, DEVICE, **sizes)
    else:
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(DEVICE)
    return variants_of(with_adapter(base, options.dropout))


def variants_of(plain: PeftModel, **engine_options: Any) -> dict[str, PeftModel]:
    """Return the model under PEFT and under each of mlkit's memory policies. All the variants share its parameters."""
    checkpointing = sharing_parameters(plain)
    checkpoint_all_but(checkpointing.get_base_model(), 0)
    variants = {"PEFT": plain, "PEFT, checkpointing": checkpointing}
    for memory in ("keep", "recompute", "offload"):
        variants[f"mlkit {memory}"] = optimize_model(sharing_parameters(plain), memory, **engine_options)
    return variants


def token_ids(options: argparse.Namespace, vocabulary: int, tokens: int) -> torch.Tensor:
    """Return one sequence (1, tokens) to train on.

    A real model gets real text, because on random tokens its gradient is ill-conditioned in any implementation.
    """
    if options.random_layers:
        return torch.randint(vocabulary, (1, tokens))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [json.loads(line)["messages"] for line in EXAMPLE_CHATS.read_text(encoding="utf-8").splitlines()]
    ids = chain.from_iterable(tokenizer.apply_chat_template(chats, return_dict=False))
    return torch.tensor([list(islice(cycle(ids), tokens))])


def needed_flops(spec: ModelSpec, tokens: int, supervised: int) -> int:
    """Return the floating-point operations in the matmuls of a step on one sequence, when nothing is recomputed."""
    in_layers = tokens * sum(_multiply_adds_per_token(layer, tokens) for layer in spec.layers)
    in_head = supervised * 2 * spec.hidden_size * spec.vocab_size
    return 2 * (in_layers + in_head)


def _multiply_adds_per_token(layer: LayerSpec, tokens: int) -> int:
    top_k = max((body.top_k for body in layer.bodies if isinstance(body, MoeSpec)), default=1)
    total = 0
    for matrix in layer.linears:
        frozen = 2 * matrix.in_features * matrix.out_features  # One matmul gives y, and one gives dx.
        adapter = 3 * RANK * (matrix.in_features + matrix.out_features)  # A and B are each in three matmuls.
        active_experts = top_k if matrix.kind == "experts" else 1
        total += active_experts * (frozen + adapter)
    for body in layer.bodies:
        if isinstance(body, AttentionSpec):
            total += 3 * tokens * body.q_width  # Two matmuls go forward and four back, each over half of the keys.
    return total


def matmul_rate(dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large square matmul, by the faster of mlkit's `linear` and PyTorch's default."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    x = torch.randn(size, size, dtype=dtype, device=DEVICE)
    linear_seconds = seconds(lambda: linear(x, x), repeats=8)
    default_seconds = seconds(lambda: x @ x, repeats=8)
    return 2 * size**3 / min(linear_seconds, default_seconds)


def make_step(model: PeftModel, ids: torch.Tensor, dtype: torch.dtype, loss_scale: float = 1) -> Callable[[], None]:
    """Return a function that zeroes the gradients, and then runs one forward and backward pass on `ids`."""

    def step() -> None:
        model.zero_grad(set_to_none=False)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        (loss_scale * loss).backward()

    return step


def float64_gradient(plain: PeftModel, ids: torch.Tensor) -> torch.Tensor:
    """Return the adapter's gradient as plain PEFT computes it in float64."""
    model = copy.deepcopy(plain).double()
    # The model's own loss would drop to float32.
    logits = model(input_ids=ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    return gradient(model)


class StepMeasurement(NamedTuple):
    """Holds what was measured for one variant."""

    peak_bytes: int
    gradient_error: float | None
    round_seconds: list[float]


def print_table(measurements: dict[str, StepMeasurement], limit_seconds: float) -> None:
    """Print a row for each variant. `limit_seconds` is the time that the step's matmuls alone would take."""
    table = []
    for name, (peak_bytes, gradient_error, times) in measurements.items():
        cells = [
            name,
            f"{peak_bytes / 2**20:,.0f}",
            f"{median(times):.3f}",
            f"{min(times):.3f}-{max(times):.3f}",
            f"{limit_seconds / median(times):.0%}",
            "" if gradient_error is None else f"{gradient_error:.1e}",
        ]
        counterpart = measurements.get(COUNTERPARTS.get(name))
        if counterpart:
            cells.append(f"{counterpart.peak_bytes / peak_bytes:.2f}x")
            cells.append(f"{median(counterpart.round_seconds) / median(times):.2f}x")
        table.append(cells)
    headers = ["", "step MiB", "median s", "range", "of limit", "gradient error", "less memory", "faster"]
    print(tabulate(table, headers, disable_numparse=True))


def main(options: argparse.Namespace) -> None:
    variants = build_variants(options)
    dtype = getattr(torch, options.dtype)
    spec = describe(variants["PEFT"].config.to_dict())
    ids = token_ids(options, spec.vocab_size, options.tokens).to(DEVICE)
    steps = {name: make_step(model, ids, dtype) for name, model in variants.items() if re.search(options.only, name)}

    skips_float64 = options.only or options.dropout or options.random_layers or DEVICE.type == "cuda"
    exact_gradient = None if skips_float64 else float64_gradient(variants["PEFT"], ids)
    measurements = {}
    for name, step in steps.items():
        step()  # The first step allocates the gradients, which do not count as the step's memory.
        with measuring_peak(DEVICE) as peak:
            step()
        error = None if exact_gradient is None else relative_error(gradient(variants[name]), exact_gradient)
        measurements[name] = StepMeasurement(peak.bytes, error, round_seconds=[])

    # The variants take turns, so that other load on the machine slows them alike.
    matmul_rates = []
    for _ in range(options.rounds):
        for name, step in steps.items():
            measurements[name].round_seconds.append(seconds(step))
        matmul_rates.append(matmul_rate(dtype))
    rate = median(matmul_rates)
    limit_seconds = needed_flops(spec, options.tokens, options.tokens) / rate

    backend = variants["mlkit keep"].mlkit_report.backend
    print(f"{machine()}; {options.tokens} tokens, {options.dtype}, {backend} kernels")
    print(f"Matmul limit: {rate / 1e9:,.0f} GFLOP/s, or {limit_seconds:.3f} s a step")
    print_table(measurements, limit_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--only", default="", help="Run only the variants that match this pattern, and skip float64.")
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
