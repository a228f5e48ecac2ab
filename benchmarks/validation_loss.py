"""Trains with mlkit and with TRL on the same chats and settings, and scores both adapters with plain PEFT."""

import argparse
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from benchmarks.peers import labelled, load_base, train_trl
from benchmarks.recipe import MLKIT_TRAIN, MODEL
from benchmarks.timing import machine


def train_mlkit(lines: list[str], folder: Path) -> None:
    command = [*MLKIT_TRAIN, "--data", "-", "--output", folder]
    environment = {"MLKIT_HOME": str(folder.with_name("home"))}
    subprocess.run(command, input="\n".join(lines).encode(), env=os.environ | environment, check=True)


@torch.no_grad()
def reply_loss(model: Any, lines: list[str]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [labelled(tokenizer, line) for line in lines]
    total = sum(float(model(**row, num_items_in_batch=1).loss) for row in rows)
    return total / sum(int((row["labels"] >= 0).sum()) for row in rows)


def main(data: Path, rows: int) -> None:
    lines = data.read_text(encoding="utf-8").splitlines()
    training, validation = lines[:rows], lines[rows : rows + rows // 2]
    losses = {"base model": reply_loss(load_base(), validation)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, train in (("mlkit", train_mlkit), ("TRL", partial(train_trl, checkpointing=False, unpadded=True))):
            train(training, Path(scratch, name))
            losses[name] = reply_loss(PeftModel.from_pretrained(load_base(), Path(scratch, name)), validation)
    print(machine())
    for name, loss in losses.items():
        print(f"{name}: validation loss {loss:.4f}")
    print(f"Difference: {abs(losses['mlkit'] / losses['TRL'] - 1):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL of chats with one reply each")
    parser.add_argument("--rows", type=int, default=96, help="to train on; half as many more are scored")
    main(**vars(parser.parse_args()))
