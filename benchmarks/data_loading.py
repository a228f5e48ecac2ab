"""Time and resident memory of a whole `mlkit optimize inspect` process as a chat file grows."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from tabulate import tabulate

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # not from timing.py, whose torch would count as the child's memory


def measure(lines: list[str], rows: int) -> tuple[int, int, float, float]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in islice(cycle(lines), rows))
        file.flush()
        command = f"-m mlkit_cli optimize inspect --json --model {SMALL_MODEL} --data".split()
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, *command, file.name], stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            result = json.load(process.stdout)
            usage = os.wait4(process.pid, 0)[2]
    return result["rows"], result["tokens"], time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL whose rows are repeated")
    source = parser.parse_args().data.read_text(encoding="utf-8").splitlines()
    table = [measure(source, rows) for rows in (1, 10_000, 100_000)]
    print(tabulate(table, ["rows", "tokens", "seconds", "peak MiB"], floatfmt=".1f", intfmt=","))
