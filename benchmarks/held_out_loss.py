"""Trains with mlkit and with TRL on the same chats and settings, and scores both adapters with plain PEFT."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.timing import SMALL_MODEL, machine

TRAIN_ROWS, HELD_OUT_ROWS = 96, 48
RANK, ALPHA, LEARNING_RATE, BATCH_SIZE = 16, 32, 2e-4, 4


def load_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)


def train_mlkit(lines: list[str], folder: Path) -> None:
    flags = f"--rank {RANK} --alpha {ALPHA} --lr {LEARNING_RATE} --batch-size {BATCH_SIZE} --schedule linear --warmup 0"
    command = f"-m mlkit_cli optimize train --model {SMALL_MODEL} --data - --dtype float32 {flags} --output".split()
    environment = os.environ | {"MLKIT_HOME": str(folder.with_name("home"))}
    subprocess.run([sys.executable, *command, folder], input="\n".join(lines).encode(), env=environment, check=True)


def train_trl(lines: list[str], folder: Path) -> None:
    settings = SFTConfig(
        str(folder),
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="linear",
        num_train_epochs=1,
        assistant_only_loss=True,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list([json.loads(line) for line in lines])
    trainer = SFTTrainer(load_base(), settings, train_dataset=rows, peft_config=lora)
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def reply_loss(model: Any, lines: list[str]) -> float:
    """The loss on each chat's last reply and its stop token, found without any of mlkit's code."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    total, count = 0.0, 0
    for line in lines:
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)[:-1]])  # less a last newline
        labels = ids.clone()
        labels[0, : len(prompt)] = -100
        total += float(model(input_ids=ids, labels=labels, num_items_in_batch=1).loss)
        count += ids.shape[1] - len(prompt)
    return total / count


def main(data: Path) -> None:
    lines = data.read_text(encoding="utf-8").splitlines()
    training, held_out = lines[:TRAIN_ROWS], lines[TRAIN_ROWS : TRAIN_ROWS + HELD_OUT_ROWS]
    losses = {"base model": reply_loss(load_base(), held_out)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, train in (("mlkit", train_mlkit), ("TRL", train_trl)):
            train(training, Path(scratch, name))
            losses[name] = reply_loss(PeftModel.from_pretrained(load_base(), Path(scratch, name)), held_out)
    print(machine())
    for name, loss in losses.items():
        print(f"{name}: held-out loss {loss:.4f}")
    print(f"Difference: {abs(losses['mlkit'] / losses['TRL'] - 1):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"JSONL with at least {TRAIN_ROWS + HELD_OUT_ROWS} one-reply chats")
    main(parser.parse_args().data)
