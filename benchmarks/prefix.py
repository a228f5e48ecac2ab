"""One step on rows that begin alike, with their common prefix computed once, and once for each row."""

import argparse
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from tabulate import tabulate

from benchmarks.recipe import ALPHA, BATCH_SIZE, RANK, SMALL_MODEL
from benchmarks.step import gradient
from benchmarks.timing import machine, seconds
from lora_ops.data.dataset import load_dataset
from lora_ops.kernels.trials import relative_error
from lora_ops.loading.assembly import assemble
from lora_ops.loading.hardware import choose_hardware
from lora_ops.memory import tiling
from lora_ops.pretrained import find_pretrained
from lora_ops.ranks import Place
from lora_ops.requests import TrainSettings
from lora_ops.training.batches import count_supervised, count_tokens, packed_tokens
from lora_ops.training.fitting import fit_run
from lora_ops.training.runner import Runner
from mlkit_core.progress import Progress


def main(options: argparse.Namespace) -> None:
    settings = TrainSettings(model=SMALL_MODEL, dtype="float32", rank=RANK, alpha=ALPHA, memory="keep")
    pretrained, hardware = find_pretrained(settings, trust_remote_code=False), choose_hardware(settings)
    examples = load_dataset(str(options.data.absolute()), settings, pretrained, Progress()).examples
    model, rows = assemble(pretrained, settings, hardware, None).model, examples[:BATCH_SIZE]
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)

    times: dict[str, list[float]] = {"for each row": [], "once": []}
    computed, gradients = {}, {}
    for _ in range(options.rounds):
        for name, shortest in zip(times, (2**31, tiling.SHORTEST_SHARED), strict=True):
            with patch.object(tiling, "SHORTEST_SHARED", shortest):
                runner = Runner(model, hardware, fit_run(pretrained, settings, hardware, examples, Place())[0])
                model.zero_grad()
                times[name].append(seconds(lambda runner=runner: runner.backpropagate(rows, lambda loss: loss)))
                computed[name] = sum(packed_tokens(group, sharing=True) for group in runner.split(rows))
            gradients[name] = gradient(model)
    print(f"{machine()}; {len(rows)} rows, {count_tokens(rows):,} tokens, {count_supervised(rows):,} supervised")
    table = [(name, computed[name], median(each), f"{min(each):.1f}-{max(each):.1f}") for name, each in times.items()]
    print(tabulate(table, ("prefix computed", "tokens", "median s", "range"), floatfmt=".1f"))
    print(f"The gradients differ by {relative_error(*gradients.values()):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
