"""Rehearses the GPU check on a CPU, so that it still works on the day that it meets a GPU."""

import json
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import stage

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

PEERS = ("speed.liger", "speed.unsloth", "speed.unsloth_families")
QUICK = ("correctness.decoding", "training.generate", "speed.profile")
STAGES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.exhaustive)
    for name in (*gpu_check.SIDE_BY_SIDE, *gpu_check.ALONE)
    if name not in PEERS
]


def reported_stages(folder):
    """Return the entries of the report in `folder`, by the names of their stages."""
    return {entry["name"]: entry for entry in json.loads((folder / "report.json").read_text())["stages"]}


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_passes_in_a_rehearsal(tmp_path, monkeypatch, name):
    """The stage runs in this process, since a new one would spend most of its time on imports."""
    if torch.cuda.is_available():
        pytest.skip("a rehearsal needs a process that sees no GPU")
    monkeypatch.chdir(gpu_check.ROOT)
    (tmp_path / name).mkdir()
    stage.main(name, tmp_path / name, "True")
    outcome = json.loads((tmp_path / name / "outcome.json").read_text())
    assert outcome["status"] == "passed", outcome
    if name in ("training.plain", "training.long_prefix"):
        assert "interpreter" in outcome["figures"]["backend_reason"]
    if name == "speed.kernels":
        assert not any(timing["error"] for timing in outcome["figures"]["kernels"])


def test_the_report_has_what_each_stages_process_found(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SIDE_BY_SIDE", PEERS[:1])
    monkeypatch.setattr(gpu_check, "ALONE", PEERS[1:])
    assert gpu_check.main(tmp_path, rehearse=True) == 0
    stages = reported_stages(tmp_path)
    assert stages.pop("correctness.machine")["figures"]["torch"] == metadata.version("torch")
    assert {name: entry["status"] for name, entry in stages.items()} == dict.fromkeys(PEERS, "skipped")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
def test_without_a_gpu_nothing_is_said_to_pass(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", tmp_path]
    assert subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, check=False).returncode == 1
    assert {entry["status"] for entry in reported_stages(tmp_path).values()} == {"skipped"}


def test_a_check_that_had_no_time_for_a_correctness_stage_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.StageRunner, "_run_in_subprocess", lambda *_: {"status": "passed"})
    assert gpu_check.main(tmp_path, rehearse=False) == 0
    monkeypatch.setattr(gpu_check, "SIDE_BY_SIDE_SECONDS", 0)
    assert gpu_check.main(tmp_path, rehearse=False) == 1


def test_a_stage_that_fails_or_hangs_is_reported_and_stops_no_other(tmp_path, monkeypatch):
    runner = gpu_check.StageRunner(tmp_path, tmp_path, rehearse=True)
    assert "no_such_stage" in runner.run("correctness.no_such_stage", 60)["reason"]
    monkeypatch.setattr(gpu_check, "MIN_STAGE_SECONDS", 0)
    monkeypatch.setattr(gpu_check, "REHEARSAL_SECONDS", 1)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "hang"))
    (tmp_path / "hang").write_text("#!/bin/sh\nsleep 600\n")
    (tmp_path / "hang").chmod(0o755)
    assert "stopped after 1 s" in runner.run("correctness.machine", 60)["reason"]
    assert [entry["status"] for entry in reported_stages(tmp_path).values()] == ["failed"] * 2
