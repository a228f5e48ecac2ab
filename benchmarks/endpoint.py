"""Measures `mlkit session serve` with two rank-16 adapters, whose clients stream chat replies.

`speed` gives the tokens a second of one client and of eight, beside llama-server with the same adapters in F16. The
time is that of whole requests, prompts included. `load` has many clients ask at random, and some of them disconnect.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import requests
from tabulate import tabulate

from benchmarks.decoding import NEW_TOKENS, convert_to_gguf, prompt_for
from benchmarks.recipe import SMALL_MODEL
from benchmarks.servers import Server, llama_server, mlkit_server
from mlkit_core.units import counted

ADAPTERS = ("first", "second")
REQUESTS_PER_CLIENT = 3

NameAdapter = Callable[[int], dict[str, Any]]
"""This returns the fields by which a request to one kind of server chooses the adapter with an index."""

_story_numbers = count()


def for_mlkit(adapter: int) -> dict[str, Any]:
    return {"model": ADAPTERS[adapter]}


def for_llama_cpp(adapter: int) -> dict[str, Any]:
    return {"lora": [{"id": index, "scale": float(index == adapter)} for index in range(len(ADAPTERS))]}


def stream_reply(server: Server, fields: dict[str, Any], leave_after: int | None = None) -> int:
    """Ask for a new story, and return the reply's tokens. With `leave_after`, disconnect after so many events."""
    messages = [{"role": "user", "content": prompt_for(next(_story_numbers))}]
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}} | fields
    with requests.post(f"{server.url}/v1/chat/completions", json=body, stream=True, timeout=600) as response:
        response.raise_for_status()
        for number, line in enumerate(filter(None, response.iter_lines(chunk_size=None))):
            if number == leave_after:
                return 0
            if usage := json.loads(line.removeprefix(b"data: ")).get("usage"):
                return int(usage["completion_tokens"])
    raise RuntimeError("The stream ended without its usage.")


def tokens_per_second(server: Server, name_adapter: NameAdapter, clients: int) -> float:
    def run_client(client: int) -> int:
        fields = name_adapter(client % len(ADAPTERS)) | {"max_tokens": NEW_TOKENS, "temperature": 0}
        return sum(stream_reply(server, fields) for _ in range(REQUESTS_PER_CLIENT))

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(run_client, range(clients)))
    return tokens / (time.perf_counter() - start)


def speed(options: argparse.Namespace, scratch: Path) -> None:
    with ExitStack() as stack:
        contenders = {}
        for dtype in options.dtypes:
            server = stack.enter_context(mlkit_server(*adapter_flags(scratch), f"--dtype={dtype}"))
            contenders[f"mlkit, {dtype}"] = partial(tokens_per_second, server, for_mlkit)
        if options.llama_cpp:
            convert_to_gguf(options.llama_cpp, options.model, scratch, ADAPTERS)
            adapters = [scratch / f"{name}.gguf" for name in ADAPTERS]
            server = stack.enter_context(llama_server(options.llama_cpp, scratch / "model.gguf", adapters, slots=8))
            contenders["llama-server"] = partial(tokens_per_second, server, for_llama_cpp)
        rounds = [
            {(name, clients): measure(clients) for name, measure in contenders.items() for clients in (1, 8)}
            for _ in range(options.rounds)
        ]

    table = []
    for name in contenders:
        one, eight = ([measured[name, clients] for measured in rounds] for clients in (1, 8))
        cells = [f"{median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})" for rates in (one, eight)]
        table.append([name, *cells, f"{median(eight) / median(one):.2f}x"])
    print(tabulate(table, ["Tokens a second", "1 client", "8 clients on 2 adapters", "Ratio"]))


def load(options: argparse.Namespace, scratch: Path) -> None:
    def run_client(server: Server, deadline: float, seed: int) -> Counter[str]:
        chance = random.Random(seed)
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline:
            fields = for_mlkit(chance.randrange(len(ADAPTERS))) | {"max_tokens": chance.randint(16, NEW_TOKENS)}
            leave_after = chance.randrange(10) if chance.random() < 0.2 else None
            try:
                outcomes["answered" if stream_reply(server, fields, leave_after) else "disconnected"] += 1
            except (requests.RequestException, ValueError, RuntimeError) as error:
                outcomes[f"failed with {error!r}"] += 1
        return outcomes

    with mlkit_server(*adapter_flags(scratch)) as server, ThreadPoolExecutor(options.clients) as pool:
        deadline = time.monotonic() + options.seconds
        results = pool.map(partial(run_client, server, deadline), range(options.clients))
        resident = []
        for _ in range(10):
            time.sleep(options.seconds / 10)
            resident.append(psutil.Process(server.process.pid).memory_info().rss // 2**20)
        outcomes = sum(results, Counter())
    print(f"{counted(options.clients, 'client')} for {options.seconds} s: {dict(outcomes)}")
    print(f"The server's resident MiB after each tenth of that time: {resident}")


def adapter_flags(scratch: Path) -> list[str]:
    return [f"--adapter={scratch / name}" for name in ADAPTERS]


def main(options: argparse.Namespace, scratch: Path) -> None:
    from benchmarks.models import save_small_adapter
    from benchmarks.timing import machine

    for seed, name in enumerate(ADAPTERS):
        save_small_adapter(options.model, scratch / name, seed)
    print(f"{machine()}; {options.model}")
    options.measure(options, scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    commands = parser.add_subparsers(required=True)
    speed_parser = commands.add_parser("speed")
    speed_parser.set_defaults(measure=speed)
    speed_parser.add_argument("--llama-cpp", type=Path, help="A checkout that is built with -DGGML_NATIVE=ON.")
    speed_parser.add_argument("--dtypes", nargs="+", default=["float32"])
    speed_parser.add_argument("--rounds", type=int, default=3)
    load_parser = commands.add_parser("load")
    load_parser.set_defaults(measure=load)
    load_parser.add_argument("--clients", type=int, default=50)
    load_parser.add_argument("--seconds", type=int, default=300)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLKIT_HOME"] = f"{folder}/home"
        main(parser.parse_args(), Path(folder))
