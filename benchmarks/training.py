"""Whole training runs, each in a process of its own: mlkit beside TRL and a plain PEFT loop, on the same chats."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks.recipe import DTYPE, MLKIT_TRAIN, MODEL

POLICIES = {"keep": "", "recompute": ", checkpointing"}


class Figures(NamedTuple):
    step_seconds: float
    process_seconds: float
    resident_bytes: int
    matmul_rate: float


def matmul_rate() -> float:
    """In another process, to keep this one small."""
    code = f"import torch; from benchmarks.step import matmul_rate; print(matmul_rate(torch.{DTYPE}))"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def run_process(command: list[str]) -> tuple[dict[str, Any], float, int]:
    """The JSON that it prints last, its seconds and its peak resident bytes."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        out = process.stdout.read()
        # The kernel's own high-water mark for this process, which starts from the parent's at the fork.
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return json.loads(out[out.rfind("\n{") + 1 :]), time.perf_counter() - started, usage.ru_maxrss * 1024


def run(command: list[str]) -> Figures:
    """A shared machine's speed drifts, so the rate of a large matmul is taken just before and just after."""
    rate_before, (result, seconds, resident) = matmul_rate(), run_process(command)
    return Figures(result["train_seconds"], seconds, resident, (rate_before + matmul_rate()) / 2)


def operations_in(data: Path) -> int:
    """In the matmuls of the unpadded rows, with logits for the supervised tokens and nothing recomputed."""
    from transformers import AutoConfig, AutoTokenizer

    from benchmarks.peers import labelled
    from benchmarks.step import needed_flops
    from benchmarks.timing import machine
    from lora_ops.architectures.registry import describe

    print(machine())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    spec = describe(AutoConfig.from_pretrained(MODEL).to_dict())
    labels = [labelled(tokenizer, line)["labels"] for line in data.read_text(encoding="utf-8").splitlines()]
    return sum(needed_flops(spec, each.numel(), int((each >= 0).sum())) for each in labels)


def main(options: argparse.Namespace, scratch: Path) -> None:
    data, output = scratch / "chats.jsonl", str(scratch / "adapter")
    data.write_bytes(b"".join(options.data.read_bytes().splitlines(keepends=True)[: options.rows]))
    commands = {}
    for policy, suffix in POLICIES.items():
        for peer in ("TRL", "TRL unpadded", "PEFT", "mlkit"):
            name = f"mlkit {policy}" if peer == "mlkit" else peer + suffix
            commands[name] = [sys.executable, "-m", "benchmarks.peers", peer.lower(), policy, str(data), output]
        commands[name] = [*MLKIT_TRAIN, *options.flags, f"--memory={policy}", f"--data={data}", f"--output={output}"]
        commands[name] += ["--overwrite", "--json"]
    commands = {name: command for name, command in commands.items() if re.search(options.only, name)}

    # The contenders take turns, so that a noisy neighbour slows them alike.
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(options.rounds)]
    operations = operations_in(data)
    rates = [figures.matmul_rate / 1e9 for each in rounds for figures in each.values()]
    print(
        f"{options.rows} rows, {operations / 1e9:,.0f} GFLOP; large matmuls: {min(rates):.0f}-{max(rates):.0f} GFLOP/s"
    )
    rows = []
    for name in commands:
        steps, whole, resident, _ = zip(*(figures[name] for figures in rounds), strict=True)
        share = median(operations / each[name].matmul_rate / each[name].step_seconds for each in rounds)
        times = f"{median(steps):.1f}", f"{min(steps):.1f}-{max(steps):.1f}", f"{share:.0%}"
        rows.append((name, *times, f"{median(whole):.1f}", f"{median(resident) / 2**20:,.0f}"))
    print(tabulate(rows, ("", "steps s", "range", "of limit", "process s", "resident MiB"), disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL of chats with one reply each")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the contenders whose name matches this pattern")
    parser.add_argument("--flags", type=str.split, default=[], help="more flags for mlkit")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLKIT_HOME"] = folder
        main(parser.parse_args(), Path(folder))
