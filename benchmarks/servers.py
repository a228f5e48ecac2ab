"""Starts `mlkit session serve` and llama.cpp's server for a benchmark, on free loopback ports."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import requests

from benchmarks.recipe import MLKIT


class Server(NamedTuple):
    url: str
    """This is the server's root, without /v1."""
    process: subprocess.Popen


@contextmanager
def mlkit_server(*flags: str) -> Iterator[Server]:
    """Yield a server that is ready. What it says from then on is printed when it ends."""
    command = [*MLKIT, "session", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if found := re.search(r"(http://\S+)/v1", line):
                    yield Server(found[1], process)
                    return
                print(line, end="")
            raise SystemExit("mlkit's server ended before it was ready.")
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


@contextmanager
def llama_server(llama_cpp: Path, model: Path, adapters: Sequence[Path], slots: int) -> Iterator[Server]:
    """Yield a server that is ready, and that has a context of 256 tokens for each slot."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    files = ["--model", model, "--lora", ",".join(map(str, adapters))]
    sizes = ["--parallel", slots, "--ctx-size", 256 * slots, "--threads", os.cpu_count()]
    command = [llama_cpp / "build/bin/llama-server", *files, *sizes, "--host", "127.0.0.1", "--port", port, "--offline"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", process)
            _wait_until_healthy(server)
            yield server
        finally:
            process.terminate()


def _wait_until_healthy(server: Server) -> None:
    while server.process.poll() is None:
        try:
            if requests.get(f"{server.url}/health", timeout=5).ok:
                return
        except requests.ConnectionError:
            pass
        time.sleep(0.2)
    raise SystemExit("llama-server ended before it was ready.")
