"""Trains one run for each model and learning rate, and prints the validation losses.

Every argument that is not listed below goes to `mlkit optimize train`, and must give the data and its validation rows.
"""

import argparse
import os
import tempfile

from tabulate import tabulate

from benchmarks.processes import run_process
from benchmarks.recipe import MLKIT, SMALL_MODEL

MODELS = [SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
RATES = [2e-4, 5e-4, 1e-3, 2e-3, 5e-3]


def validation_loss(model: str, rate: float, train_flags: list[str]) -> float:
    """Train an adapter in a temporary folder, and return its loss on the validation rows."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLKIT_HOME"] = f"{folder}/home"
        settings = [f"--model={model}", f"--lr={rate}", f"--output={folder}/adapter", *train_flags]
        result, _, _ = run_process([*MLKIT, "optimize", "train", *settings, "--no-track", "--json"])
    return result["eval_loss"]


def main(options: argparse.Namespace, train_flags: list[str]) -> None:
    rows = [[model, *(validation_loss(model, rate, train_flags) for rate in options.rates)] for model in options.models]
    print(tabulate(rows, headers=["model", *map(str, options.rates)], floatfmt=".4f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    main(*parser.parse_known_args())
