"""Times a step of `optimize train` in this checkout and in another, such as the last release. The two take turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks.recipe import SMALL_MODEL

THIS_CHECKOUT = Path(__file__).parents[1]


def seconds_per_step(checkout: Path, flags: list[str]) -> float:
    """Train with the code in this checkout, and return the mean time of a step."""
    # The package is run by its folder's name, `cli`, because `mlkit_cli` would always be the installed checkout.
    command = [sys.executable, "-m", "cli", "optimize", "train", *flags, "--no-track", "--json", "-q"]
    with tempfile.TemporaryDirectory() as folder:  # An older mlkit refuses a newer store.
        environment = os.environ | {"MLKIT_HOME": f"{folder}/home"}
        output = subprocess.check_output([*command, f"--output={folder}/out"], cwd=checkout, env=environment)
    result = json.loads(output)
    return result["train_seconds"] / result["steps"]


def main(options: argparse.Namespace, scratch: Path) -> None:
    lines = options.data.read_text(encoding="utf-8").splitlines()
    (scratch / "chats").write_text("\n".join(lines[:24]), encoding="utf-8")
    (scratch / "long").write_text(json.dumps({"text": " ".join(lines[:40])}))
    common_flags = [f"--model={options.model}", f"--dtype={options.dtype}", f"--memory={options.memory}"]
    workloads = {
        "Chats, 1 row a step": [f"--data={scratch}/chats", "--batch-size=1"],
        "Chats, 4 rows a step": [f"--data={scratch}/chats", "--batch-size=4"],
        "One row of 2,048 tokens": [f"--data={scratch}/long", "--max-length=2048", "--max-steps=3"],
    }
    table = []
    for title, flags in workloads.items():
        other_times = []
        these_times = []
        for _ in range(options.rounds):
            other_times.append(seconds_per_step(options.other, common_flags + flags))
            these_times.append(seconds_per_step(THIS_CHECKOUT, common_flags + flags))
        other = median(other_times)
        this = median(these_times)
        table.append((title, f"{other:.2f}", f"{this:.2f}", f"{other / this:.2f}x"))
    print(tabulate(table, (f"{options.dtype}, {options.memory}", "other s", "this s", "faster"), disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="Another checkout, such as from: git worktree add ../release e483bf3")
    parser.add_argument("data", type=Path, help="A JSONL file of chats with one reply each.")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--memory", default="keep")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
