"""Compares GRPO in mlkit and in TRL on the sums in examples/, with the same reward function.

`speed` times whole steps, with their generation. `learning` trains with several seeds, and scores each adapter on
unseen sums with plain transformers. Every run is a process of its own.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

from tabulate import tabulate

from benchmarks.processes import run_process
from benchmarks.recipe import ALPHA, EXAMPLE_CHATS, MLKIT, MODEL, RANK

SUMS = EXAMPLE_CHATS.with_name("sums.jsonl")
UNSEEN_SUMS = EXAMPLE_CHATS.with_name("sums_validation.jsonl")
REWARD = f"{EXAMPLE_CHATS.with_name('rewards.py')}:is_correct"
PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
MAX_TOKENS = 20
SCORED_SAMPLES = 4


def mlkit_command(output: Path, *, steps: int, lr: float, seed: int, dtype: str, memory: str = "auto") -> list[str]:
    settings = {
        "model": MODEL,
        "data": SUMS,
        "reward": REWARD,
        "rank": RANK,
        "alpha": ALPHA,
        "batch-size": PROMPTS_PER_STEP,
        "group-size": GROUP_SIZE,
        "max-tokens": MAX_TOKENS,
        "schedule": "constant",
        "warmup": 0,
        "max-steps": steps,
        "lr": lr,
        "seed": seed,
        "dtype": dtype,
        "memory": memory,
        "output": output,
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [*MLKIT, "optimize", "train", *flags, "--no-track", "--json"]


def child_command(function: str, **arguments: Any) -> list[str]:
    """Return the command that calls one of this module's functions in a new process, and prints its result."""
    return [sys.executable, "-m", "benchmarks.rewards", "child", function, json.dumps(arguments, default=str)]


def train_with_trl(output: str, steps: int, lr: float, seed: int, dtype: str, micro_batch: int) -> dict[str, float]:
    """Train with `GRPOTrainer` and PEFT, without gradient checkpointing, and save the adapter."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.peers import adapter_config
    from examples.rewards import is_correct

    settings = trl.GRPOConfig(
        output,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS_PER_STEP * GROUP_SIZE // micro_batch,
        max_completion_length=MAX_TOKENS,
        max_steps=steps,
        learning_rate=lr,
        lr_scheduler_type="constant",
        seed=seed,
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
        is_correct,
        settings,
        train_dataset=Dataset.from_list(_rows(SUMS)),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=adapter_config(),
    )
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    trainer.save_model()
    return {"train_seconds": seconds}


def unseen_rewards(adapters: list[str | None]) -> dict[str, list[float]]:
    """Return each adapter's mean reward for a few replies to each unseen sum, which plain transformers samples."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.rewards import is_correct

    rows = SCORED_SAMPLES * _rows(UNSEEN_SUMS)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    rewards = []
    for adapter in adapters:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        if adapter:
            model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
        torch.manual_seed(0)
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=True, top_k=0, top_p=1.0)
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        completions = [[{"role": "assistant", "content": reply}] for reply in replies]
        rewards.append(mean(is_correct(completions, [row["answer"] for row in rows])))
    return {"rewards": rewards}


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def compare_speed(options: argparse.Namespace, folder: Path) -> None:
    """Time a run's first steps, in which the most groups have a gradient."""
    settings = {"steps": options.steps, "lr": 2e-4, "seed": 0, "dtype": options.dtype}
    measurements: dict[str, list[tuple[float, int]]] = {}
    for round_number in range(options.rounds):
        commands = {}
        for memory in ("auto", "recompute"):
            output = folder / f"{memory} {round_number}"
            commands[f"mlkit --memory {memory}"] = mlkit_command(output, memory=memory, **settings)
        for micro_batch in options.trl_micro_batches:
            command = child_command("train_with_trl", output=folder / "trl", micro_batch=micro_batch, **settings)
            commands[f"TRL, {micro_batch} replies at once"] = command
        for name, command in commands.items():
            result, _, resident_bytes = run_process(command)
            measurements.setdefault(name, []).append((result["train_seconds"] / options.steps, resident_bytes))

    table = []
    for name, rounds in measurements.items():
        seconds, resident_bytes = zip(*rounds, strict=True)
        table.append((name, median(seconds), min(seconds), max(seconds), max(resident_bytes) / 2**20))
    print(tabulate(table, (options.dtype, "s a step", "least", "most", "resident MiB"), floatfmt=",.2f"))


def compare_learning(options: argparse.Namespace, folder: Path) -> None:
    runs = [("mlkit", lr) for lr in options.lr] + [("TRL", lr) for lr in options.trl_lr]
    table = [
        ("before training", None, *run_process(child_command("unseen_rewards", adapters=[None])).result["rewards"])
    ]
    for trainer, lr in runs:
        adapters = [folder / f"{trainer} {lr} {seed}" for seed in range(options.seeds)]
        for seed, adapter in enumerate(adapters):
            settings = {"steps": options.steps, "lr": lr, "seed": seed, "dtype": options.dtype}
            if trainer == "mlkit":
                run_process(mlkit_command(adapter, **settings))
            else:
                run_process(child_command("train_with_trl", output=adapter, micro_batch=GROUP_SIZE, **settings))
        rewards = run_process(child_command("unseen_rewards", adapters=adapters)).result["rewards"]
        table.append((trainer, f"{lr:g}", mean(rewards), " ".join(f"{reward:.2f}" for reward in rewards)))
        print(*table[-1], file=sys.stderr)
    print(tabulate(table, ("", "learning rate", "reward on unseen sums", "by seed"), floatfmt=".2g"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        function = {"train_with_trl": train_with_trl, "unseen_rewards": unseen_rewards}[sys.argv[2]]
        print("\n" + json.dumps(function(**json.loads(sys.argv[3]))))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    comparisons = parser.add_subparsers(required=True)
    speed = comparisons.add_parser("speed")
    speed.add_argument("--steps", type=int, default=5)
    speed.add_argument("--rounds", type=int, default=3)
    speed.add_argument("--trl-micro-batches", type=int, nargs="+", default=[8, 32])
    speed.set_defaults(compare=compare_speed)
    learning = comparisons.add_parser("learning")
    learning.add_argument("--steps", type=int, default=20)
    learning.add_argument("--seeds", type=int, default=3)
    learning.add_argument("--lr", type=float, nargs="*", default=[5e-5, 2e-4, 6e-4])
    learning.add_argument("--trl-lr", type=float, nargs="*", default=[2e-4])
    learning.set_defaults(compare=compare_learning)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLKIT_HOME"] = f"{scratch}/home"
        arguments.compare(arguments, Path(scratch))
