"""The commands that look at a run, as whole processes: on a store with one small run, and on a very large one."""

import argparse
import os
import sys
import tempfile
from statistics import median

from tabulate import tabulate

from benchmarks.training import run_process
from mlkit_core.store.database import transaction
from mlkit_core.store.recorder import recording
from mlkit_core.store.runs import complete_run

RUN = "local-000000000000"
COMMANDS = (
    f"show {RUN}",
    f"logs {RUN}",
    f"wait {RUN}",
    f"check {RUN} eval_loss<9 min(loss/train)<9",
    "list",
    "list --sort eval_loss",
)


def fill(runs: int, points: int) -> None:
    """The first run has the points, and a line of log for every tenth."""
    for number in range(runs):
        run_id, parameters = f"local-{number:012x}", {f"setting_{each}": each for each in range(50)}
        with recording(run_id, name=run_id, project="p", tags=[], output=f"/{run_id}", parameters=parameters):
            complete_run(run_id, {"eval_loss": 1 / (1 + number)})
    with transaction() as db:
        rows = ((RUN, step, 1 / step) for step in range(1, points + 1))
        db.executemany("INSERT INTO metrics VALUES (?, 'loss', 'train', ?, ?, 0, 0)", rows)
        lines = ((RUN, f"Step {step}") for step in range(0, points, 10))
        db.executemany("INSERT INTO logs (run_id, level, text, time) VALUES (?, 'info', ?, 0)", lines)


def measure(home: str, command: str) -> tuple[float, float]:
    os.environ["MLKIT_HOME"] = home
    line = [sys.executable, "-m", "mlkit_cli", "tasks", *command.split(), "--source=local", "--json"]
    _, seconds, resident = run_process(line)
    return seconds, resident / 2**20


def main(options: argparse.Namespace, scratch: str) -> None:
    homes = {f"{scratch}/small": (1, 10), f"{scratch}/large": (options.runs, options.points)}
    for home, size in homes.items():
        if not (child := os.fork()):  # a command's peak memory starts from this process's
            os.environ["MLKIT_HOME"] = home
            fill(*size)
            os._exit(0)
        os.waitpid(child, 0)
    rows = []
    for command in COMMANDS:
        rounds = [[figure for home in homes for figure in measure(home, command)] for _ in range(options.rounds)]
        rows.append([command.replace(f" {RUN}", ""), *map(median, zip(*rounds, strict=True))])
    print(tabulate(rows, ("", "small s", "MiB", "large s", "MiB"), floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), folder)
