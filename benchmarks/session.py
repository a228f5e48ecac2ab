"""How much the worker and its cache save, and decoding beside transformers' `generate` with PEFT."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate
from transformers import AutoTokenizer

from benchmarks.models import save_small_adapter
from benchmarks.recipe import SMALL_MODEL
from benchmarks.timing import machine, seconds

STORY = "Tell me a long story about a lighthouse keeper."
DECODED = 64


def mlkit(*arguments: object) -> Any:
    command = [sys.executable, "-m", "mlkit_cli", "session", *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(options: argparse.Namespace, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = save_small_adapter(options.model, Path(folder, "adapter"))
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": STORY}], add_generation_prompt=True, return_tensors="pt"
    )

    def create() -> str:
        return mlkit("create", "--adapter", f"{folder}/adapter", "--device", "cpu")["session_id"]

    def peft(tokens: int) -> Any:
        return model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]

    rounds = []
    for number in range(options.rounds):
        cold, warm, figures = create(), create(), {}
        mlkit("generate", warm, STORY, "--max-tokens", 12)
        figures["Cold call, 12 tokens"] = seconds(
            partial(mlkit, "generate", cold, STORY, "--max-tokens", 12, "--no-worker")
        )
        figures["Warm second turn, 12 tokens"] = seconds(
            partial(mlkit, "generate", warm, f"Go on, {number}.", "--max-tokens", 12)
        )

        long = create()
        turns = [
            mlkit("generate", long, f"Tell me about the number {number}{n:02}.", "--max-tokens", 24) for n in range(20)
        ]
        figures |= {f"First token at turn {turn}": turns[turn - 1]["first_token_seconds"] for turn in (2, 20)}

        ours = mlkit("generate", create(), STORY, "--max-tokens", DECODED)
        assert ours["text"] == tokenizer.decode(peft(DECODED), skip_special_tokens=True)
        later_tokens = ours["completion_tokens"] - 1
        figures["A token, mlkit"] = ours["seconds"] / later_tokens
        figures["A token, transformers with PEFT"] = (
            seconds(partial(peft, DECODED)) - seconds(partial(peft, 1))
        ) / later_tokens
        rounds.append(figures)
    print(f"{machine()}; turn 20 has {turns[-1]['prompt_tokens']} tokens")
    times = {name: [figures[name] for figures in rounds] for name in rounds[0]}
    rows = [(name, f"{median(each):.3f}", f"{min(each):.3f}-{max(each):.3f}") for name, each in times.items()]
    print(tabulate(rows, ("", "median s", "range"), disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:  # the worker exits when its home goes
        os.environ["MLKIT_HOME"] = folder
        main(parser.parse_args(), folder)
