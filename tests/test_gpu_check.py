"""The GPU check's rehearsal, so that the check still works on the day that it meets a GPU."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check

pytest.importorskip("triton")


def run_check(folder, *flags):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", folder, *flags]
    done = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True, check=False)
    return done, {stage["name"]: stage for stage in json.loads((folder / "report.json").read_text())["stages"]}


def test_every_stage_passes_in_a_rehearsal(tmp_path):
    done, stages = run_check(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout
    assert stages.keys() == {"correctness.machine", *gpu_check.SIDE_BY_SIDE, *gpu_check.ALONE}
    assert {name for name, stage in stages.items() if stage["status"] != "passed"} == {"speed.liger", "speed.unsloth"}
    assert "interpreter" in stages["training.plain"]["figures"]["backend_reason"]
    assert not any(row["error"] for row in stages["speed.kernels"]["figures"]["kernels"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
def test_without_a_gpu_nothing_is_said_to_pass(tmp_path):
    done, stages = run_check(tmp_path)
    assert (done.returncode, {stage["status"] for stage in stages.values()}) == (1, {"skipped"})


def test_a_stage_that_fails_or_hangs_is_reported_and_stops_no_other(tmp_path, monkeypatch):
    check = gpu_check.Check(tmp_path, tmp_path, rehearse=True)
    assert "no_such_stage" in check.run("correctness.no_such_stage", 60)["reason"]
    monkeypatch.setattr(gpu_check, "REHEARSAL_SECONDS", 5.1)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "hang"))
    (tmp_path / "hang").write_text("#!/bin/sh\nsleep 600\n")
    (tmp_path / "hang").chmod(0o755)
    assert "stopped after 5 s" in check.run("correctness.machine", 60)["reason"]
    assert [stage["status"] for stage in json.loads((tmp_path / "report.json").read_text())["stages"]] == ["failed"] * 2
