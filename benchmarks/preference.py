"""DPO by mlkit and by TRL, and TRL's GRPO with mlkit and without. Each contender is a process of its own."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.recipe import BATCH_SIZE, LEARNING_RATE, MLKIT_TRAIN, MODEL, TRL_PRECISION
from benchmarks.training import run_process

LONG_PROMPT_ROWS = 12
"""How many other rows' instructions and answers go before a long prompt, as examples."""


def pairs(data: Path, count: int, long_prompts: bool) -> list[dict[str, Any]]:
    rows = [row for row in json.loads(data.read_text(encoding="utf-8")) if row["chosen"] != row["rejected"]]

    def prompt(index: int) -> str:
        examples = rows[::-1][index * LONG_PROMPT_ROWS :][:LONG_PROMPT_ROWS] if long_prompts else []
        parts = [each[key] for each in examples for key in ("instruction", "input", "output")]
        return "\n\n".join(filter(None, [*parts, rows[index]["instruction"], rows[index]["input"]]))

    return [
        {"prompt": [{"role": "user", "content": prompt(index)}]}
        | {side: [{"role": "assistant", "content": rows[index][side]}] for side in ("chosen", "rejected")}
        for index in range(count)
    ]


def with_trl(kind: str, folder: Path) -> dict[str, float]:
    import trl
    from datasets import Dataset
    from peft import get_peft_model
    from transformers import AutoTokenizer

    from benchmarks.peers import adapter_config, load_base
    from lora_ops import optimize_model

    train, validation = (Dataset.from_list(json.loads((folder / name).read_text())) for name in ("train", "validation"))
    common = {"per_device_train_batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE, "num_train_epochs": 1}
    common |= TRL_PRECISION | {"use_cpu": True, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    given = {"train_dataset": train, "processing_class": AutoTokenizer.from_pretrained(MODEL)}
    if kind == "DPO":
        settings = trl.DPOConfig(str(folder / "trl"), per_device_eval_batch_size=BATCH_SIZE, **common)
        trainer = trl.DPOTrainer(
            load_base(), args=settings, eval_dataset=validation, peft_config=adapter_config(), **given
        )
        seconds = trainer.train().metrics["train_runtime"]
        return {"train_seconds": seconds, "reward_accuracy": trainer.evaluate()["eval_rewards/accuracies"]}

    model, updates = get_peft_model(load_base(), adapter_config()), []
    settings = trl.GRPOConfig(
        str(folder / "trl"), num_generations=BATCH_SIZE, max_completion_length=16, max_steps=2, **common
    )

    class Timed(trl.GRPOTrainer):
        def _prepare_inputs(self, batch: Any) -> Any:  # which generates
            inputs = super()._prepare_inputs(batch)
            self.started = time.perf_counter()
            return inputs

        def training_step(self, *args: Any) -> Any:
            loss = super().training_step(*args)
            updates.append(time.perf_counter() - self.started)
            return loss

    model = optimize_model(model) if "mlkit" in kind else model
    Timed(model, lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids], settings, **given).train()
    return {"train_seconds": sum(updates) / len(updates)}


def main(options: argparse.Namespace, folder: Path) -> None:
    rows = pairs(options.data, options.pairs + options.validation, options.long_prompts)
    (folder / "train").write_text(json.dumps(rows[: options.pairs]))
    (folder / "validation").write_text(json.dumps(rows[options.pairs :]))
    files = [f"--data={folder}/train", f"--eval-data={folder}/validation", f"--output={folder}/mlkit", "--json"]
    commands = {"mlkit DPO": [*MLKIT_TRAIN, *files]}
    for kind in ("DPO", "GRPO", "GRPO with mlkit") if options.long_prompts else ("DPO",):
        commands[f"TRL {kind}"] = [sys.executable, "-m", "benchmarks.preference", "--with-trl", kind, str(folder)]
    table = []
    for name, command in commands.items():
        result, seconds, resident = run_process(command)
        table.append((name, result["train_seconds"], seconds, resident / 2**20, result.get("reward_accuracy")))
    print(tabulate(table, ("", "training s", "process s", "resident MiB", "reward accuracy"), floatfmt=",.2f"))
    print("For GRPO, the training time is that of one update, without generation.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON list with instruction, input, output, chosen and rejected")
    parser.add_argument("--pairs", type=int, default=96)
    parser.add_argument("--validation", type=int, default=48)
    parser.add_argument("--long-prompts", action="store_true", help="also compares GRPO")
    parser.add_argument("--with-trl", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.with_trl:
        print("\n" + json.dumps(with_trl(arguments.with_trl, arguments.data)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MLKIT_HOME"] = f"{scratch}/home"
            main(arguments, Path(scratch))
