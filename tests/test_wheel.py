"""The built wheel, in an environment that cannot see the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from lora_ops.kernels.cpu.builds import is_built

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_trains_lists_chats_and_serves(tmp_path, monkeypatch, model, data):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "adapters", "build", "*.egg-info", "*.so")
    )
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    python, mlkit = environment / "bin/python", environment / "bin/mlkit"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    (packages,) = environment.glob("lib/*/site-packages")
    # The libraries are borrowed. Their folder's own .pth files are not read, so the editable install stays out.
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    for package, folder in {
        "mlkit_cli": "cli",
        **{name: name for name in ("session_ops", "lora_ops", "clearml_ops", "mlkit_core")},
    }.items():
        shipped, written = (
            {path.relative_to(top) for path in top.rglob("*.py")} for top in (packages / package, ROOT / folder)
        )
        assert shipped == written
    assert sorted(os.listdir(environment / "share/man/man1")) == sorted(os.listdir(ROOT / "man"))  # noqa: PTH208

    train = (
        mlkit,
        "optimize",
        "train",
        "--model",
        model,
        "--data",
        data,
        "--dtype",
        "float32",
        "--device",
        "cpu",
        "--json",
    )
    result = json.loads(run(*train))
    assert result["backend"] == ("native" if is_built() else "torch")
    task = result["task_id"]
    assert task in run(mlkit, "tasks", "list")
    assert (
        json.loads(run(mlkit, "session", "chat", "--adapter", task, "--max-tokens", 3, "--json", input="Hi\n"))["turn"]
        == 1
    )
    shutil.rmtree(run(python, "-c", "from session_ops.worker.protocol import address; print(address().parent)").strip())
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    with subprocess.Popen([mlkit, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        server.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}) + "\n")
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "mlkit"


def test_it_builds_without_a_compiler(tmp_path):
    command = sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path
    run(*command, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"})
    assert not list(tmp_path.rglob("*.so"))
