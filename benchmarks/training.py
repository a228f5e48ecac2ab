"""Times whole training runs of mlkit, TRL and a plain PEFT loop on the same chats. Each is a process of its own."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.processes import run_process
from benchmarks.recipe import DTYPE, MLKIT_TRAIN, MODEL

CHART_LABELS = {
    "TRL": "TRL, no checkpointing",
    "TRL unpadded": "TRL unpadded, no checkpointing",
    "TRL, checkpointing": "TRL, checkpointing (its default)",
    "TRL unpadded, checkpointing": "TRL unpadded, checkpointing (the best tried)",
    "mlkit keep": "mlkit --memory keep (its default if there is room)",
    "mlkit recompute": "mlkit --memory recompute",
}


class TrainingMeasurement(NamedTuple):
    """Holds the cost of one run, and the speed of the machine at that time."""

    step_seconds: float
    process_seconds: float
    resident_bytes: int
    matmul_rate: float


def matmul_rate() -> float:
    """Return the FLOP/s of a large matmul. It is measured in another process, so that this one stays small."""
    code = f"import torch; from benchmarks.step import matmul_rate; print(matmul_rate(torch.{DTYPE}))"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def measure(command: list[str]) -> TrainingMeasurement:
    """Run a trainer. A shared machine's speed drifts, so the matmul rate is taken just before and just after."""
    rate_before = matmul_rate()
    result, seconds, resident_bytes = run_process(command)
    rate_after = matmul_rate()
    return TrainingMeasurement(result["train_seconds"], seconds, resident_bytes, (rate_before + rate_after) / 2)


def flops_for_data(data: Path) -> int:
    """Return the matmul FLOPs of one epoch without padding or recomputation, and with logits only where supervised."""
    from transformers import AutoConfig, AutoTokenizer

    from benchmarks.peers import labelled_example
    from benchmarks.step import needed_flops
    from lora_ops.architectures.registry import describe

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    spec = describe(AutoConfig.from_pretrained(MODEL).to_dict())
    flops = 0
    for line in data.read_text(encoding="utf-8").splitlines():
        labels = labelled_example(tokenizer, line)["labels"]
        flops += needed_flops(spec, tokens=labels.numel(), supervised=int((labels >= 0).sum()))
    return flops


def trainer_commands(data: Path, output: Path, mlkit_flags: list[str]) -> dict[str, list[str]]:
    """Return the command line of each trainer, with and without checkpointing, by its name in the table."""
    commands = {}
    for policy, suffix in (("keep", ""), ("recompute", ", checkpointing")):
        for peer in ("TRL", "TRL unpadded", "PEFT"):
            arguments = [peer.lower(), policy, str(data), str(output / "peer")]
            commands[peer + suffix] = [sys.executable, "-m", "benchmarks.peers", *arguments]
        flags = [f"--memory={policy}", f"--data={data}", f"--output={output}/mlkit", "--overwrite", "--json"]
        commands[f"mlkit {policy}"] = [*MLKIT_TRAIN, *mlkit_flags, *flags]
    return commands


def print_results(runs_by_trainer: dict[str, list[TrainingMeasurement]], data: Path, rows: int) -> None:
    """Print the table. This loads torch, so it must come after all the measurements."""
    from benchmarks.timing import machine

    flops = flops_for_data(data)
    rates = [run.matmul_rate / 1e9 for runs in runs_by_trainer.values() for run in runs]
    print(machine())
    print(f"{rows} rows, {flops / 1e9:,.0f} GFLOP; large matmuls: {min(rates):.0f}-{max(rates):.0f} GFLOP/s")
    table = []
    for name, runs in runs_by_trainer.items():
        step_seconds = [run.step_seconds for run in runs]
        fraction_of_limit = median(flops / run.matmul_rate / run.step_seconds for run in runs)
        table.append(
            {
                "": name,
                "steps s": f"{median(step_seconds):.1f}",
                "range": f"{min(step_seconds):.1f}-{max(step_seconds):.1f}",
                "of limit": f"{fraction_of_limit:.0%}",
                "process s": f"{median(run.process_seconds for run in runs):.1f}",
                "resident MiB": f"{median(run.resident_bytes for run in runs) / 2**20:,.0f}",
            }
        )
    print(tabulate(table, "keys", disable_numparse=True))


def save_chart(runs_by_trainer: dict[str, list[TrainingMeasurement]], path: Path) -> None:
    """Save a bar chart of each trainer's peak resident memory."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    mebibytes = {name: median(run.resident_bytes for run in runs) / 2**20 for name, runs in runs_by_trainer.items()}
    names = sorted(mebibytes, key=mebibytes.get)
    colours = ["tab:blue" if name.startswith("mlkit") else "darkgray" for name in names]
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([CHART_LABELS.get(name, name) for name in names], list(map(mebibytes.get, names)), color=colours)
    axes.bar_label(bars, fmt="{:,.0f} MiB", padding=4)
    axes.margins(x=0.18)
    axes.xaxis.set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Peak resident memory of a LoRA fine-tune of {Path(MODEL).name} on a CPU", fontsize=11)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main(options: argparse.Namespace, scratch: Path) -> None:
    data = scratch / "chats.jsonl"
    lines = options.data.read_bytes().splitlines(keepends=True)
    data.write_bytes(b"".join(lines[: options.rows]))
    commands = trainer_commands(data, scratch / "adapters", options.flags)

    # The trainers take turns, so that other load on the machine slows them alike.
    runs_by_trainer = {name: [] for name in commands if re.search(options.only, name)}
    for _ in range(options.rounds):
        for name, runs in runs_by_trainer.items():
            runs.append(measure(commands[name]))
    print_results(runs_by_trainer, data, options.rows)
    if options.chart:
        save_chart(runs_by_trainer, options.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A JSONL file of chats with one reply each.")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="Run only the trainers whose name matches this pattern.")
    parser.add_argument("--flags", type=str.split, default=[], help="More flags for mlkit.")
    parser.add_argument("--chart", type=Path, help="Save a chart of the memory to this file.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLKIT_HOME"] = folder
        main(parser.parse_args(), Path(folder))
