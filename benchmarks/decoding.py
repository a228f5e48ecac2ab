"""Times decoding with a rank-16 adapter on a CPU: in this checkout, in another one, and in llama.cpp.

Each contender continues prompts of about 64 tokens by 64 more, in a process of its own, and they take turns. mlkit runs
`optimize predict` with its default settings. llama.cpp runs as llama-server, with the model and the adapter in F16.
Its converters need the sentencepiece package.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import requests
from tabulate import tabulate

from benchmarks.recipe import SMALL_MODEL
from benchmarks.servers import llama_server
from mlkit_core.units import counted

THIS_CHECKOUT = Path(__file__).parents[1]
NEW_TOKENS = 64
TIMED_STEPS = 40
"""So many steps are timed, after the last prompt has begun its reply and before the first reply ends."""

# Every version of `predict` asks once in each step whether it should stop, which gives the times of the steps.
_TIMED_PREDICT = """
import sys, time
from mlkit_core.progress import Progress
from cli.main import run
Progress.check_stop = lambda self: print(time.perf_counter())
sys.exit(run(["optimize", "predict", *sys.argv[1:], "--quiet", "--json"]))
"""


def prompt_for(row: int) -> str:
    """Return a request that gets a long reply. It differs from the others at its start, so little is shared."""
    return (
        f"Story {row + 1}: write a very long story, in many paragraphs, about a lighthouse keeper who finds a map "
        "in a bottle and sails away to look for the island."
    )


def mlkit_rate(checkout: Path, scratch: Path, rows: int) -> float:
    """Return the tokens a second, over all rows, at which the code in `checkout` decodes."""
    data = scratch / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt_for(row)}) + "\n" for row in range(rows)))
    flags = [f"--adapter={scratch}/adapter", f"--data={data}", f"--output={scratch}/replies.jsonl", "--overwrite"]
    command = [sys.executable, "-c", _TIMED_PREDICT, *flags, f"--max-tokens={NEW_TOKENS}"]
    with tempfile.TemporaryDirectory() as home:  # An older mlkit refuses a newer store.
        output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"MLKIT_HOME": home}, text=True)
    times, _, result = output.partition("{")
    assert json.loads("{" + result)["cut_replies"] == rows, "A reply ended early, so the batch was not full."
    step_seconds = [end - start for start, end in pairwise(map(float, times.split()))]
    return rows * TIMED_STEPS / sum(step_seconds[-TIMED_STEPS - 8 : -8])


def llama_cpp_rate(llama_cpp: Path, scratch: Path, prompts: list[list[int]], rows: int) -> float:
    """Return the tokens a second, over all rows, at which llama-server decodes."""
    with llama_server(llama_cpp, scratch / "model.gguf", [scratch / "adapter.gguf"], slots=rows) as server:
        body = {"prompt": prompts[:rows], "temperature": 0, "ignore_eos": True, "cache_prompt": True}
        # The first request only fills the cache, so that no prompt's work is counted as decoding.
        requests.post(f"{server.url}/completion", json=body | {"n_predict": 1}, timeout=900)
        reply = requests.post(f"{server.url}/completion", json=body | {"n_predict": NEW_TOKENS}, timeout=900)
    results = reply.json() if rows > 1 else [reply.json()]
    # The row that started last is the one that waited for no other's prompt.
    return rows * (NEW_TOKENS - 1) / min(result["timings"]["predicted_ms"] / 1000 for result in results)


def convert_to_gguf(llama_cpp: Path, model: str, scratch: Path, adapters: Sequence[str]) -> None:
    """Write the model and these adapters in `scratch` as GGUF files in F16, with llama.cpp's own converters."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = scratch / "model"
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    conversions = [["convert_hf_to_gguf.py", folder, "--outfile", scratch / "model.gguf"]]
    for name in adapters:
        output = scratch / f"{name}.gguf"
        conversions.append(["convert_lora_to_gguf.py", scratch / name, "--base", folder, "--outfile", output])
    for arguments in conversions:
        subprocess.run([sys.executable, *arguments, "--outtype", "f16"], cwd=llama_cpp, check=True)


def main(options: argparse.Namespace, scratch: Path) -> None:
    from transformers import AutoTokenizer

    from benchmarks.models import save_small_adapter
    from benchmarks.timing import machine

    save_small_adapter(options.model, scratch / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": prompt_for(row)}] for row in range(max(options.rows))]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    contenders: dict[str, Callable[[int], float]] = {"mlkit": partial(mlkit_rate, THIS_CHECKOUT, scratch)}
    if options.other:
        contenders["The other checkout"] = partial(mlkit_rate, options.other, scratch)
    if options.llama_cpp:
        convert_to_gguf(options.llama_cpp, options.model, scratch, ["adapter"])
        contenders["llama.cpp"] = partial(llama_cpp_rate, options.llama_cpp, scratch, prompts)

    table = {name: [name] for name in contenders}
    for rows in options.rows:
        rounds = [{name: measure(rows) for name, measure in contenders.items()} for _ in range(options.rounds)]
        for name, line in table.items():
            rates = [measured[name] for measured in rounds]
            line.append(f"{median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})")
    print(f"{machine()}; {options.model}; prompts of {len(prompts[0])} tokens; the median and the range")
    print(tabulate(table.values(), ["Tokens a second", *(counted(rows, "row") for rows in options.rows)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--other", type=Path, help="Another checkout of mlkit, with its native kernels built.")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout of llama.cpp that is built with -DGGML_NATIVE=ON.")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
