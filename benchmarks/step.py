"""Memory and time of one forward and backward pass on a dense sequence: mlkit beside PEFT, in one run."""

import argparse
import copy
import json
from collections.abc import Callable
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.recipe import RANK, SMALL_MODEL
from benchmarks.timing import DEVICE, machine, seconds
from lora_ops import optimize_model
from lora_ops.kernels.products import linear
from lora_ops.kernels.trials import relative_error
from lora_ops.memory.shape import Shape
from lora_ops.training.meter import measuring_peak

CHATS = Path(__file__).parents[1] / "examples" / "quill_support.jsonl"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
COUNTERPARTS = {"mlkit keep": "PEFT", "mlkit recompute": "PEFT, checkpointing", "mlkit offload": "PEFT, checkpointing"}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--llama-8b-layers", type=int, help="use this many random layers at Llama-8B's widths instead")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dropout", type=float, default=0.0)


def random_llama_8b(layers: int, dtype: torch.dtype) -> Any:
    with DEVICE:
        return AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **LLAMA_8B), dtype=dtype)


def build_variants(options: argparse.Namespace) -> dict[str, Any]:
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(0)
    if options.llama_8b_layers:
        base = random_llama_8b(options.llama_8b_layers, dtype)
    else:
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(DEVICE)
    lora = LoraConfig(r=RANK, lora_dropout=options.dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    plain = get_peft_model(base, lora).train()
    for name, parameter in plain.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)

    def sharing_parameters() -> Any:
        return copy.deepcopy(plain, {id(parameter): parameter for parameter in plain.parameters()})

    checkpointing = sharing_parameters()
    enable = getattr(checkpointing, "activation_checkpointing_enable", checkpointing.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    return {
        "PEFT": plain,
        "mlkit keep": optimize_model(sharing_parameters(), "keep"),
        "PEFT, checkpointing": checkpointing,
        "mlkit recompute": optimize_model(sharing_parameters(), "recompute"),
        "mlkit offload": optimize_model(sharing_parameters(), "offload"),
    }


def token_ids(options: argparse.Namespace, vocabulary: int, tokens: int) -> torch.Tensor:
    """Real text for a real model: on random tokens its gradient is ill-conditioned for any implementation."""
    if options.llama_8b_layers:
        return torch.randint(vocabulary, (1, tokens))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]
    ids = chain.from_iterable(tokenizer.apply_chat_template(chats, return_dict=False))
    return torch.tensor([list(islice(cycle(ids), tokens))])


def needed_operations(shape: Shape, tokens: int, supervised: int) -> int:
    """The floating-point operations in a step's products, when nothing is recomputed."""
    h, q, kv, wide = shape.hidden, shape.q_width, shape.kv_width, shape.intermediate
    sides = [(h, q), (h, kv), (h, kv), (q, h), (h, wide), (h, wide), (wide, h)]
    frozen = 2 * sum(inputs * outputs for inputs, outputs in sides)  # y and dX
    low_rank = 3 * RANK * sum(map(sum, sides))
    attention = 3 * tokens * q  # two products forward and four back, each over half of the keys
    return 2 * (tokens * shape.layers * (frozen + low_rank + attention) + supervised * 2 * h * shape.vocabulary)


def product_rate(dtype: torch.dtype) -> float:
    """Operations per second of a large square product, by the faster of PyTorch's routes."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    x = torch.randn(size, size, dtype=dtype, device=DEVICE)
    return 2 * size**3 / min(seconds(lambda: linear(x, x), 8), seconds(lambda: x @ x, 8))


def make_step(model: Any, ids: torch.Tensor, dtype: torch.dtype) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad(set_to_none=False)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()

    return step


def gradient(model: Any) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def true_gradient(plain: Any, ids: torch.Tensor) -> torch.Tensor:
    wide = copy.deepcopy(plain).double()
    # The model's own loss would drop to float32.
    torch.nn.functional.cross_entropy(wide(input_ids=ids, use_cache=False).logits[0, :-1], ids[0, 1:]).backward()
    return gradient(wide)


def main(options: argparse.Namespace) -> None:
    variants, dtype = build_variants(options), getattr(torch, options.dtype)
    shape = Shape.from_config(variants["PEFT"].config.to_dict())
    ids = token_ids(options, shape.vocabulary, options.tokens).to(DEVICE)
    steps = {name: make_step(model, ids, dtype) for name, model in variants.items()}

    truth = None if options.dropout or DEVICE.type == "cuda" else true_gradient(variants["PEFT"], ids)
    memory, errors = {}, {}
    for name, step in steps.items():
        step()
        with measuring_peak(DEVICE) as peak:
            step()
        memory[name] = peak.bytes
        errors[name] = "" if truth is None else f"{relative_error(gradient(variants[name]), truth):.1e}"

    # The variants take turns, so that a noisy neighbour slows them alike.
    rounds = [({n: seconds(step) for n, step in steps.items()}, product_rate(dtype)) for _ in range(options.rounds)]
    times = {name: [taken[name] for taken, _ in rounds] for name in steps}
    rate = median(rate for _, rate in rounds)
    limit = needed_operations(shape, options.tokens, options.tokens) / rate

    rows = []
    for name in steps:
        row = [name, f"{memory[name] / 2**20:,.0f}", f"{median(times[name]):.3f}"]
        row += [f"{min(times[name]):.3f}-{max(times[name]):.3f}", f"{limit / median(times[name]):.0%}", errors[name]]
        if other := COUNTERPARTS.get(name):
            row += [f"{memory[other] / memory[name]:.2f}x", f"{median(times[other]) / median(times[name]):.2f}x"]
        rows.append(row)
    print(
        f"{machine()}; {options.tokens} tokens, {options.dtype}, {variants['mlkit keep'].mlkit_report.backend} kernels"
    )
    print(f"Product limit: {rate / 1e9:,.0f} GFLOP/s, or {limit:.3f} s a step")
    headers = ["", "step MiB", "median s", "range", "of limit", "gradient error", "less memory", "faster"]
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
