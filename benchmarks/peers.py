"""The same fine-tune by TRL, and by a plain PEFT loop. As a program, it prints the seconds spent in steps."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.recipe import ALPHA, BATCH_SIZE, DTYPE, LEARNING_RATE, MODEL, RANK, TRL_PRECISION


def load_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE)


def adapter_config() -> Any:
    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")


def labelled(tokenizer: Any, line: str) -> dict[str, torch.Tensor]:
    """A chat with the loss on its last reply and that reply's stop token, found without any of mlkit's code."""
    messages = json.loads(line)["messages"]
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)[:-1]])  # less a last newline
    labels = ids.clone()
    labels[0, : len(prompt)] = -100
    return {"input_ids": ids, "labels": labels}


def train_trl(lines: list[str], folder: Path, checkpointing: bool, unpadded: bool = False) -> float:
    """`unpadded` takes a row at a time with gradient accumulation, which gives the same gradient."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        str(folder),
        per_device_train_batch_size=1 if unpadded else BATCH_SIZE,
        gradient_accumulation_steps=BATCH_SIZE if unpadded else 1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="linear",
        num_train_epochs=1,
        **TRL_PRECISION,
        gradient_checkpointing=checkpointing,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    chats = [json.loads(line)["messages"] for line in lines]
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    trainer = SFTTrainer(load_base(), settings, train_dataset=rows, peft_config=adapter_config())
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    return seconds


def train_peft(lines: list[str], folder: Path, checkpointing: bool) -> float:
    """A row at a time, so that nothing is padded."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), get_peft_model(load_base(), adapter_config()).train()
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    rows = [labelled(tokenizer, line) for line in lines]
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], LEARNING_RATE, fused=True
    )
    started = time.perf_counter()
    for first in range(0, len(rows), BATCH_SIZE):
        batch = rows[first : first + BATCH_SIZE]
        supervised = sum((row["labels"] >= 0).sum() for row in batch)
        for row in batch:
            model(**row, use_cache=False, num_items_in_batch=supervised).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    model.save_pretrained(folder)
    return seconds


if __name__ == "__main__":
    peer, policy, data, output = sys.argv[1:]
    train = {"trl": train_trl, "trl unpadded": partial(train_trl, unpadded=True), "peft": train_peft}[peer]
    seconds = train(Path(data).read_text(encoding="utf-8").splitlines(), Path(output), policy == "recompute")
    print("\n" + json.dumps({"train_seconds": seconds}))
