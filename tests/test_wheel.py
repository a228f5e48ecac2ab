"""The built wheel is complete, and works in an environment that cannot see the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from lora_ops.kernels.cpu.builds import is_built

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Build the wheel from a copy of the checkout, and return a virtual environment that has it installed."""
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "adapters", "build", "*.egg-info", "*.so")
    shutil.copytree(ROOT, source, ignore=ignored)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    shutil.rmtree(source)

    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *folder.glob("*.whl"))
    # The libraries are borrowed. Their folder's own .pth files are not read, so the editable install stays out.
    (site_packages(environment) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return environment


def site_packages(environment):
    (folder,) = environment.glob("lib/*/site-packages")
    return folder


def modules_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.mark.exhaustive
def test_the_wheel_holds_every_module_and_man_page(environment):
    packages = site_packages(environment)
    assert modules_in(packages / "mlkit_cli") == modules_in(ROOT / "cli")
    for package in ("session_ops", "lora_ops", "clearml_ops", "mlkit_core"):
        assert modules_in(packages / package) == modules_in(ROOT / package)
    installed_pages = {path.name for path in (environment / "share/man/man1").iterdir()}
    assert installed_pages == {path.name for path in (ROOT / "man").iterdir()}


@pytest.mark.exhaustive
def test_the_wheel_trains_lists_chats_and_serves(environment, tmp_path, monkeypatch, model, data):
    mlkit = environment / "bin/mlkit"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    flags = ["--model", model, "--data", data, "--dtype", "float32", "--device", "cpu", "--json"]
    result = json.loads(run(mlkit, "optimize", "train", *flags))
    assert result["backend"] == ("native" if is_built() else "torch")
    task = result["task_id"]
    assert task in run(mlkit, "tasks", "list")

    reply = run(mlkit, "session", "chat", "--adapter", task, "--max-tokens", 3, "--json", input="Hi\n")
    assert json.loads(reply)["turn"] == 1
    # The worker ends once its socket is gone.
    print_socket_folder = "from session_ops.worker.protocol import address; print(address().parent)"
    shutil.rmtree(run(environment / "bin/python", "-c", print_socket_folder).strip())

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    with subprocess.Popen([mlkit, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        server.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}) + "\n")
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "mlkit"


def test_it_builds_without_a_compiler(tmp_path):
    command = sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path
    run(*command, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"})
    assert not list(tmp_path.rglob("*.so"))
