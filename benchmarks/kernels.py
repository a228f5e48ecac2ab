"""Each Triton kernel on a GPU, beside its twin, `torch.compile` and the card's bandwidth, at Llama-8B's widths."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from tabulate import tabulate

from benchmarks.timing import DEVICE, machine, seconds
from lora_ops.kernels import trials
from lora_ops.kernels.interface import TWINS, Kernels, triton_kernels
from lora_ops.kernels.trials import Case

LLAMA_8B = Case(tokens=4096, inputs=4096, outputs=14336, heads=32, kv_heads=8, head_size=128)
Trial = Callable[[Kernels, trials.Draw, Case], object]


@cache
def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def milliseconds(trial: Trial, kernels: Kernels, case: Case) -> float:
    trial(kernels, draw, case)
    return 1000 * seconds(lambda: trial(kernels, draw, case), repeats=20)


def wrapped(kernels: Kernels, wrap: Callable[[Callable], Callable]) -> Kernels:
    return replace(kernels, **{name: wrap(kernel) for name, kernel in vars(kernels).items() if callable(kernel)})


def least_traffic(trial: Trial, case: Case) -> int:
    """The bytes of every kernel's arguments and results, each moved once."""
    total = 0

    def counting(kernel: Callable) -> Callable:
        def call(*arguments: object) -> object:
            nonlocal total
            result = kernel(*arguments)
            given = (*arguments, *(result if isinstance(result, tuple) else [result]))
            total += sum(each.nbytes for each in given if isinstance(each, torch.Tensor))
            return result

        return call

    trial(wrapped(TWINS, counting), draw, case)
    return total


def bandwidth() -> float:
    source, target = (torch.empty(2**28, device=DEVICE) for _ in range(2))
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), repeats=5) for _ in range(2))


def main(case: Case) -> None:
    runs: dict[str, tuple[Trial, Case]] = {trial.__name__: (trial, case) for trial in trials.TRIALS}
    runs["lora, dropout"] = (trials.lora, replace(case, dropout=0.1))
    runs["lora, rank 64"] = (trials.lora, replace(case, rank=64))
    compiled, rate, rows = wrapped(TWINS, partial(torch.compile, dynamic=False)), bandwidth(), []
    for name, (trial, sizes) in runs.items():
        twin, triton = (milliseconds(trial, kernels, sizes) for kernels in (TWINS, triton_kernels()))
        if trial is trials.attention:  # PyTorch's own kernels on both sides, and bound by arithmetic
            rows.append((name, triton, twin))
            continue
        torch.compiler.reset()
        share = 1000 * least_traffic(trial, sizes) / rate / triton
        rows.append((name, triton, twin, milliseconds(trial, compiled, sizes), f"{share:.0%}"))
    print(f"{machine()}; {case.tokens} tokens, bfloat16; a large copy moves {rate / 1e9:,.0f} GB/s.")
    print("Each row is forward and backward together, and includes the copies that a trial makes.")
    print(
        tabulate(rows, ["", "Triton ms", "twin ms", "compiled ms", "Triton's share of the bandwidth"], floatfmt=".2f")
    )


if __name__ == "__main__":
    if DEVICE.type != "cuda":
        sys.exit("This benchmark needs a GPU: the interpreter's times mean nothing.")
    main(LLAMA_8B)
