"""Many clients reading from `mlkit serve --http` while a reply is generated, and the server's memory meanwhile."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import quantiles
from typing import Any

import anyio
import mcp
import psutil

from benchmarks.recipe import SMALL_MODEL

CHATS = Path(__file__).parents[1] / "examples" / "quill_support.jsonl"


async def call(client: mcp.Client, tool: str, **arguments: Any) -> Any:
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def load(url: str, server: psutil.Process, options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        first, *clients = [await stack.enter_async_context(mcp.Client(url)) for _ in range(options.clients + 1)]
        started = time.perf_counter()
        task = (await call(first, "start_lora_training", model=SMALL_MODEL, data="chats.jsonl", max_steps=1))["task_id"]
        print(f"start_lora_training answered in {time.perf_counter() - started:.2f} s")
        await call(first, "wait_for_task", task_id=task, timeout=600)
        session = (await call(first, "create_session", adapter=task))["session_id"]
        await call(first, "generate_response", session_id=session, prompt="Hello", max_tokens=1)
        about = {"task_id": task}
        reads = [("list_tasks", {}), ("get_task_info", about), ("get_task_metrics", about), ("list_sessions", {})]

        async def generate() -> None:
            while True:
                await call(first, "generate_response", session_id=session, prompt="Tell a long story.", max_tokens=500)

        async def read(client: mcp.Client, work: Iterator[Any], times: list[float]) -> None:
            for tool, arguments in work:
                started = time.perf_counter()
                await call(client, tool, **arguments)
                times.append(time.perf_counter() - started)

        async with anyio.create_task_group() as background:
            background.start_soon(generate)
            for _ in range(options.rounds):
                work, times, started = islice(cycle(reads), options.reads), [], time.perf_counter()
                async with anyio.create_task_group() as group:
                    for client in clients:
                        group.start_soon(read, client, work, times)
                cuts = quantiles(times, n=100)
                print(
                    f"{len(times):,} reads, no error, {time.perf_counter() - started:.0f} s; "
                    f"median {cuts[49]:.2f} s, "
                    f"99th percentile {cuts[98]:.2f} s; the server holds {server.memory_info().rss / 2**20:.0f} MiB"
                )
            background.cancel_scope.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--reads", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chats.jsonl").write_bytes(CHATS.read_bytes())
        command = [sys.executable, "-m", "mlkit_cli", "serve", "--http", "--port", "0", "--root", folder]
        environment = os.environ | {"MLKIT_HOME": f"{folder}/home", "CLEARML_CONFIG_FILE": os.devnull}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            try:
                anyio.run(
                    load,
                    re.search(r"http\S+", process.stderr.readline())[0],
                    psutil.Process(process.pid),
                    parser.parse_args(),
                )
            finally:
                process.terminate()
