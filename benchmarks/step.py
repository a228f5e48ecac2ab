"""Memory and time of one forward and backward pass on a dense sequence: mlkit beside PEFT, in one run."""

import argparse
import copy
import json
import re
from collections.abc import Callable
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import gradient, random_model, sharing_parameters, with_adapter
from benchmarks.recipe import RANK, SMALL_MODEL
from benchmarks.timing import DEVICE, machine, seconds
from lora_ops import optimize_model
from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import AttentionSpec, ModelSpec, MoeSpec
from lora_ops.engine.general import checkpoint_all_but
from lora_ops.engine.meter import measuring_peak
from lora_ops.kernels.matmul import linear
from lora_ops.kernels.trials import relative_error

CHATS = Path(__file__).parents[1] / "examples" / "quill_support.jsonl"
COUNTERPARTS = {"mlkit keep": "PEFT", "mlkit recompute": "PEFT, checkpointing", "mlkit offload": "PEFT, checkpointing"}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMALL_MODEL, help="a Hub id, a folder, or with --random-layers a preset")
    parser.add_argument("--random-layers", type=int, help="use this many random layers at the preset's widths")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dropout", type=float, default=0.0)


def build_variants(options: argparse.Namespace) -> dict[str, Any]:
    dtype = getattr(torch, options.dtype)
    if options.random_layers:
        base = random_model(options.model, options.random_layers, dtype, DEVICE)
    else:
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(DEVICE)
    return variants_of(with_adapter(base, options.dropout))


def variants_of(plain: Any, **engine_options: Any) -> dict[str, Any]:
    checkpointing = sharing_parameters(plain)
    checkpoint_all_but(checkpointing.get_base_model(), 0)
    ours = {
        f"mlkit {memory}": optimize_model(sharing_parameters(plain), memory, **engine_options)
        for memory in ("keep", "recompute", "offload")
    }
    return {"PEFT": plain, "PEFT, checkpointing": checkpointing, **ours}


def token_ids(options: argparse.Namespace, vocabulary: int, tokens: int) -> torch.Tensor:
    """Real text for a real model: on random tokens its gradient is ill-conditioned for any implementation."""
    if options.random_layers:
        return torch.randint(vocabulary, (1, tokens))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
    ids = chain.from_iterable(tokenizer.apply_chat_template(chats, return_dict=False))
    return torch.tensor([list(islice(cycle(ids), tokens))])


def needed_flops(spec: ModelSpec, tokens: int, supervised: int) -> int:
    """The floating-point operations in a step's matmuls, when nothing is recomputed."""
    per_token = 0
    for layer in spec.layers:
        top_k = max((body.top_k for body in layer.bodies if isinstance(body, MoeSpec)), default=1)
        for each in layer.linears:  # y and dX of the frozen matrix, and three matmuls for each of A and B
            active = top_k if each.kind == "experts" else 1
            per_token += active * (
                2 * each.in_features * each.out_features + 3 * RANK * (each.in_features + each.out_features)
            )
        # Two matmuls forward and four back, each over half of the keys.
        per_token += sum(3 * tokens * body.q_width for body in layer.bodies if isinstance(body, AttentionSpec))
    return 2 * (tokens * per_token + supervised * 2 * spec.hidden_size * spec.vocab_size)


def matmul_rate(dtype: torch.dtype) -> float:
    """Operations per second of a large square matmul, by the faster of PyTorch's routes."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    x = torch.randn(size, size, dtype=dtype, device=DEVICE)
    return 2 * size**3 / min(seconds(lambda: linear(x, x), 8), seconds(lambda: x @ x, 8))


def make_step(model: Any, ids: torch.Tensor, dtype: torch.dtype, loss_scale: float = 1) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad(set_to_none=False)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        (loss_scale * loss).backward()

    return step


def true_gradient(plain: Any, ids: torch.Tensor) -> torch.Tensor:
    wide = copy.deepcopy(plain).double()
    # The model's own loss would drop to float32.
    torch.nn.functional.cross_entropy(wide(input_ids=ids, use_cache=False).logits[0, :-1], ids[0, 1:]).backward()
    return gradient(wide)


def main(options: argparse.Namespace) -> None:
    variants, dtype = build_variants(options), getattr(torch, options.dtype)
    spec = describe(variants["PEFT"].config.to_dict())
    ids = token_ids(options, spec.vocab_size, options.tokens).to(DEVICE)
    steps = {name: make_step(model, ids, dtype) for name, model in variants.items() if re.search(options.only, name)}

    truth = (
        None
        if options.only or options.dropout or options.random_layers or DEVICE.type == "cuda"
        else true_gradient(variants["PEFT"], ids)
    )
    memory, errors = {}, {}
    for name, step in steps.items():
        step()
        with measuring_peak(DEVICE) as peak:
            step()
        memory[name] = peak.bytes
        errors[name] = "" if truth is None else f"{relative_error(gradient(variants[name]), truth):.1e}"

    # The variants take turns, so that a noisy neighbour slows them alike.
    rounds = [({n: seconds(step) for n, step in steps.items()}, matmul_rate(dtype)) for _ in range(options.rounds)]
    times = {name: [taken[name] for taken, _ in rounds] for name in steps}
    rate = median(rate for _, rate in rounds)
    limit = needed_flops(spec, options.tokens, options.tokens) / rate

    rows = []
    for name in steps:
        row = [name, f"{memory[name] / 2**20:,.0f}", f"{median(times[name]):.3f}"]
        row += [f"{min(times[name]):.3f}-{max(times[name]):.3f}", f"{limit / median(times[name]):.0%}", errors[name]]
        if (other := COUNTERPARTS.get(name)) in steps:
            row += [f"{memory[other] / memory[name]:.2f}x", f"{median(times[other]) / median(times[name]):.2f}x"]
        rows.append(row)
    print(
        f"{machine()}; {options.tokens} tokens, {options.dtype}, {variants['mlkit keep'].mlkit_report.backend} kernels"
    )
    print(f"Matmul limit: {rate / 1e9:,.0f} GFLOP/s, or {limit:.3f} s a step")
    headers = ["", "step MiB", "median s", "range", "of limit", "gradient error", "less memory", "faster"]
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--only", default="", help="run only the variants that match this pattern, and no float64")
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
