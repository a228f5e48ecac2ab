"""Compares mlkit and TRL on SmolVLM: three epochs over drawn shapes, with the same modules and supervised tokens.

The times are those of whole processes, because mlkit runs the vision tower before its first step.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image, ImageDraw
from tabulate import tabulate

from benchmarks.processes import ProcessMeasurement, run_process
from benchmarks.recipe import ALPHA, BATCH_SIZE, DTYPE, LEARNING_RATE, MLKIT, MLKIT_TRAIN, RANK, TRL_PRECISION

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EPOCHS = 3
IMAGE_SIZE = 512
"""An image of this size is one tile, which takes 64 tokens."""
LANGUAGE_MODULES = r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"


def write_shapes(folder: Path, rows: int) -> Path:
    """Draw a coloured shape for each row, and return the file that names them in TRL's layout."""
    generator = random.Random(0)
    lines = []
    for number in range(rows):
        colour = generator.choice(["red", "green", "blue", "orange", "purple"])
        shape = generator.choice(["ellipse", "rectangle"])
        left = generator.randrange(200)
        top = generator.randrange(150)
        picture = Image.new("RGB", (640, 480), "white")
        getattr(ImageDraw.Draw(picture), shape)((left, top, left + 400, top + 300), fill=colour)
        picture.save(folder / f"{number}.png")
        question = [{"type": "image"}, {"type": "text", "text": "What does this picture show?"}]
        answer = [{"type": "text", "text": f"It shows one {colour} {shape} on a white background."}]
        row = {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
            "images": [f"{number}.png"],
        }
        lines.append(json.dumps(row) + "\n")
    data = folder / "shapes.jsonl"
    data.write_text("".join(lines), encoding="utf-8")
    return data


def train_with_trl(data: Path, micro_batch: int, checkpointing: bool) -> dict[str, int]:
    """Train with `SFTTrainer` and PEFT, save the adapter, and return the counts that must equal mlkit's."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        row["images"] = [Image.open(data.with_name(name)) for name in row["images"]]
    settings = SFTConfig(
        str(data.with_name("trl")),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH_SIZE // micro_batch,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="linear",
        num_train_epochs=EPOCHS,
        **TRL_PRECISION,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": IMAGE_SIZE})
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=DTYPE),
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LANGUAGE_MODULES),
    )
    collate = trainer.data_collator
    (newline,) = processor.tokenizer.encode("\n", add_special_tokens=False)
    supervised_counts = []

    def collate_as_mlkit_supervises(examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Leave out the newline after a reply's stop token."""
        batch = collate(examples)
        batch["labels"][batch["labels"] == newline] = -100
        supervised_counts.append(int((batch["labels"] >= 0).sum()))
        return batch

    trainer.data_collator = collate_as_mlkit_supervises
    trainer.train()
    trainer.save_model()
    return {"trainable_parameters": trainer.get_num_trainable_parameters(), "supervised_tokens": sum(supervised_counts)}


def commands_for(data: Path) -> dict[str, list[str]]:
    """Return each trainer's command line, by its name in the table."""
    flags = [f"--model={MODEL}", f"--data={data}", f"--epochs={EPOCHS}", f"--image-size={IMAGE_SIZE}"]
    flags += [f"--output={data.with_name('mlkit')}", "--overwrite", "--json"]
    mlkit = [argument for argument in MLKIT_TRAIN if not argument.startswith("--model=")]
    trl = [sys.executable, "-m", "benchmarks.images", "--trl", str(data)]
    return {
        "mlkit": [*mlkit, *flags],
        "TRL with checkpointing, its default": [*trl, "--checkpointing"],
        "TRL": trl,
        "TRL, one row at a time": [*trl, "--micro-batch=1"],
    }


def compare(options: argparse.Namespace, folder: Path) -> None:
    data = write_shapes(folder, options.rows)
    inspected = run_process([*MLKIT, "optimize", "inspect", f"--model={MODEL}", f"--data={data}", "--json"]).result
    commands = commands_for(data)
    runs_by_trainer: dict[str, list[ProcessMeasurement]] = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():
            runs_by_trainer[name].append(run_process(command))
            print(f"{name}: {runs_by_trainer[name][-1].seconds:.1f} s", file=sys.stderr)

    table = []
    for name, runs in runs_by_trainer.items():
        seconds = [run.seconds for run in runs]
        resident = max(run.resident_bytes for run in runs) / 2**20
        result = runs[0].result
        supervised_tokens = EPOCHS * inspected["supervised_tokens"] if name == "mlkit" else result["supervised_tokens"]
        counts = (result["trainable_parameters"], supervised_tokens)
        table.append((name, median(seconds), min(seconds), max(seconds), resident, *counts))
    headings = (DTYPE, "s", "least", "most", "resident MiB", "trainable parameters", "supervised tokens")
    print(tabulate(table, headings, floatfmt=",.1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    child = parser.add_argument_group("The benchmark passes these to its own child processes")
    child.add_argument("--trl", type=Path, metavar="DATA")
    child.add_argument("--micro-batch", type=int, default=BATCH_SIZE)
    child.add_argument("--checkpointing", action="store_true")
    arguments = parser.parse_args()
    if arguments.trl:
        print("\n" + json.dumps(train_with_trl(arguments.trl, arguments.micro_batch, arguments.checkpointing)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MLKIT_HOME"] = f"{scratch}/home"
            compare(arguments, Path(scratch))
