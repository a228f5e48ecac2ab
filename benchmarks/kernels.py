"""Each Triton kernel beside its twin on a GPU, forward and backward together, at Llama-8B's widths."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache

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


def main(case: Case) -> None:
    runs: dict[str, tuple[Trial, Case]] = {trial.__name__: (trial, case) for trial in trials.TRIALS}
    runs["lora, dropout"] = (trials.lora, replace(case, dropout=0.1))
    runs["lora, rank 64"] = (trials.lora, replace(case, rank=64))
    rows = []
    for name, (trial, sizes) in runs.items():
        twin, triton = (milliseconds(trial, kernels, sizes) for kernels in (TWINS, triton_kernels()))
        rows.append((name, twin, triton, twin / triton))
    print(f"{machine()}; {case.tokens} tokens, bfloat16. Both sides include the copies that a trial makes.")
    print(tabulate(rows, ["", "twin ms", "Triton ms", "faster"], floatfmt=".2f"))


if __name__ == "__main__":
    if DEVICE.type != "cuda":
        sys.exit("This benchmark needs a GPU: the interpreter's times mean nothing.")
    main(LLAMA_8B)
