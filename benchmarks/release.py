"""`optimize train` from this checkout beside another one, such as the last release, in turns on the same machine."""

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


def seconds_per_step(checkout: Path, flags: list[str]) -> float:
    command = [sys.executable, "-m", "cli", "optimize", "train", *flags, "--overwrite", "--no-track", "--json"]
    with tempfile.TemporaryDirectory() as home:  # an older mlkit refuses a newer store
        result = json.loads(
            subprocess.check_output([*command, "-q"], cwd=checkout, env=os.environ | {"MLKIT_HOME": home})
        )
    return result["train_seconds"] / result["steps"]


def main(options: argparse.Namespace, scratch: Path) -> None:
    lines = options.data.read_text(encoding="utf-8").splitlines()
    (scratch / "chats").write_text("\n".join(lines[:24]), encoding="utf-8")
    (scratch / "long").write_text(json.dumps({"text": " ".join(lines[:40])}))
    common = [f"--{name}={getattr(options, name)}" for name in ("model", "dtype", "memory")] + [
        f"--output={scratch}/out"
    ]
    runs = {
        "Chats, 4 rows a step": [f"--data={scratch}/chats", "--batch-size=4"],
        "One row of 2,048 tokens": [f"--data={scratch}/long", "--max-length=2048", "--max-steps=3"],
    }
    rows = []
    for title, flags in runs.items():
        checkouts = options.other, Path(__file__).parents[1]
        rounds = [[seconds_per_step(each, common + flags) for each in checkouts] for _ in range(options.rounds)]
        before, after = map(median, zip(*rounds, strict=True))
        rows.append((title, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x"))
    print(tabulate(rows, (f"{options.dtype}, {options.memory}", "other s", "this s", "faster"), disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout, as from: git worktree add ../release e483bf3")
    parser.add_argument("data", type=Path, help="JSONL of chats with one reply each")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--memory", default="keep")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
