"""Checks and measures mlkit on a GPU, from a bare checkout, offline, in eight minutes.

Each stage is a process of its own with a timeout, and no stage's failure stops another. OUTPUT gets a log for each, and
report.json, which is rewritten whenever a stage ends.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 470
SIDE_BY_SIDE_SECONDS = 270
"""The stages that run side by side must all end within this time from the start of the check."""
ALONE_SECONDS = 75
"""Each stage that has the GPU to itself gets at most this time."""
REHEARSAL_SECONDS = 600
"""In a rehearsal, every stage gets this time, and there is no limit on the total."""
MIN_STAGE_SECONDS = 5
"""A stage is skipped unless it would have more time than this."""
OUT_OF_TIME = "no time was left"
STAGE_BYTES = 9 * 2**30
"""This much GPU memory is allowed for each stage that runs beside others."""

# A stage is named MODULE.FUNCTION. In both lists the most telling stages come first, in case time runs out.
SIDE_BY_SIDE = (
    "correctness.kernel_tests",
    "correctness.engine_tests",
    "correctness.gradients",
    "training.streamed",
    "training.plain",
    "training.offload",
    "training.nf4",
    "correctness.decoding",
    "correctness.generator_tests",
    "correctness.streaming_tests",
    "correctness.moe",
    "correctness.hybrid",
    "correctness.gemma",
    "correctness.softcap",
    "training.out_of_memory",
    "training.preferences",
    "training.generate",
    "training.long_prefix",
    "training.float16",
    "training.resume",
)
ALONE = (
    "speed.steps",
    "training.throughput",
    "speed.families",
    "speed.decoding",
    "speed.profile",
    "speed.kernels",
    "speed.liger",
    "speed.unsloth",
    "speed.unsloth_families",
    "correctness.huge_tensors",
)


class StageRunner:
    """Runs stages, from any thread, and keeps report.json up to date with their outcomes."""

    def __init__(self, output: Path, scratch: Path, rehearse: bool) -> None:
        self.stages: list[dict[str, Any]] = []
        self._output = output
        self._scratch = scratch
        self._rehearse = rehearse
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def run(self, name: str, timeout: float, deadline: float = TOTAL_SECONDS) -> dict[str, Any]:
        """Run a stage, and return its entry in the report. `deadline` is in seconds from the start of the check."""
        started = time.monotonic()
        time_left = self._started + deadline - started
        timeout = REHEARSAL_SECONDS if self._rehearse else min(timeout, time_left)
        if timeout > MIN_STAGE_SECONDS:
            outcome = self._run_in_subprocess(name, timeout)
        else:
            outcome = {"status": "skipped", "reason": OUT_OF_TIME}
        return self.record({"name": name, **outcome, "seconds": round(time.monotonic() - started, 1)})

    def record(self, stage: dict[str, Any]) -> dict[str, Any]:
        """Add a stage's entry to the report, print its status, and return the entry."""
        with self._lock:
            self.stages.append(stage)
            draft = self._output / "report.json.partial"
            draft.write_text(json.dumps({"rehearsal": self._rehearse, "stages": self.stages}, indent=2) + "\n")
            draft.replace(self._output / "report.json")
            print(f"{stage['status']:8}{stage['name']:28}{stage.get('reason', '')}".rstrip(), flush=True)
        return stage

    def _run_in_subprocess(self, name: str, timeout: float) -> dict[str, Any]:
        """Run a stage's process, and return its outcome. A stage that wrote no status has failed."""
        folder = self._scratch / name
        folder.mkdir()
        log = self._output / f"{name}.log"
        command = [sys.executable, "-u", "-m", f"{__package__}.stage", name, str(folder), str(self._rehearse)]
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment(), stdout=file, stderr=file, start_new_session=True
            )
        try:
            exit_code = process.wait(timeout)
            how_it_ended = f"it ended with code {exit_code}"
        except subprocess.TimeoutExpired:
            how_it_ended = f"it was stopped after {timeout:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # This also ends whatever the stage started.
            process.wait()

        # A stage writes its metrics as it goes, so one that is cut short still leaves them.
        outcome_file = folder / "outcome.json"
        outcome = json.loads(outcome_file.read_text()) if outcome_file.exists() else {}
        if "status" not in outcome:
            outcome = {"status": "failed", "reason": how_it_ended, **outcome}
        return {**outcome, "log": log.name}

    def _environment(self) -> dict[str, str]:
        # All the stages have one home folder, so that the kernels' self-check is remembered.
        environment = os.environ | {"MLKIT_HOME": str(self._scratch / "home"), "HF_HUB_OFFLINE": "1"}
        if self._rehearse:
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        return environment


def main(output: Path, rehearse: bool) -> int:
    """Run every stage, and return the exit code. It is 1 if a stage failed, or a correctness stage did not run."""
    if rehearse:  # A rehearsal's times mean nothing, so no stage needs the machine to itself.
        side_by_side = (*SIDE_BY_SIDE, *ALONE)
        alone = ()
    else:
        side_by_side = SIDE_BY_SIDE
        alone = ALONE

    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mlkit-gpu-check-") as scratch:
        runner = StageRunner(output.resolve(), Path(scratch), rehearse)
        machine = runner.run("correctness.machine", ALONE_SECONDS)
        if machine["status"] == "skipped":
            for name in (*SIDE_BY_SIDE, *ALONE):
                runner.record({"name": name, "status": "skipped", "reason": "there is no GPU"})
            return 1
        run_beside_others = partial(runner.run, timeout=SIDE_BY_SIDE_SECONDS, deadline=SIDE_BY_SIDE_SECONDS)
        with ThreadPoolExecutor(_stages_at_once(machine)) as pool:
            list(pool.map(run_beside_others, side_by_side))  # Reading the results raises any error of a thread.
        for name in alone:
            runner.run(name, ALONE_SECONDS)

    print(f"The report is in {output / 'report.json'}")
    out_of_time = [stage["name"] for stage in runner.stages if stage.get("reason") == OUT_OF_TIME]
    unchecked = [name for name in out_of_time if name in side_by_side]
    if unchecked:
        print(f"The check is incomplete, because there was no time for {', '.join(unchecked)}")
    has_failure = any(stage["status"] == "failed" for stage in runner.stages)
    return 1 if unchecked or has_failure else 0


def _stages_at_once(machine: dict[str, Any]) -> int:
    """Return how many stages the cores and the GPU's memory allow, given the report of `correctness.machine`."""
    cores = os.cpu_count() or 1
    gpu_bytes = machine.get("figures", {}).get("gpu_bytes")
    if gpu_bytes is None:
        return cores
    return max(1, min(cores, gpu_bytes // STAGE_BYTES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="The folder for the report and the logs.")
    parser.add_argument(
        "--rehearse", action="store_true", help="Run on a CPU, at a tiny size, in Triton's interpreter."
    )
    sys.exit(main(**vars(parser.parse_args())))
