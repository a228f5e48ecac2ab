"""Distills a larger model into the small one, beside SFT on that teacher's replies to the same prompts.

Plain transformers then samples from each student on unseen prompts, and computes the exact KL divergence from the
student's next-token distribution to the teacher's, as a mean over the sampled tokens.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.processes import run_process
from benchmarks.recipe import MLKIT, MODEL

Chat = list[dict[str, str]]


def run_mlkit(command: str, **settings: object) -> tuple[dict[str, float], float]:
    """Run one of the optimize commands, and return its result and the seconds that the whole process took."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    result, seconds, _ = run_process([*MLKIT, "optimize", command, *flags, "--json"])
    return result, seconds


def write_chats(path: Path, chats: list[Chat]) -> Path:
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    return path


def sft_on_teachers_replies(prompts: list[Chat], folder: Path, options: argparse.Namespace) -> float:
    """Train the adapter `folder/sft` on the teacher's greedy replies, and return the seconds that both commands took.

    A reply that was cut is trained on as text, so that the student does not learn to stop in the middle of it.
    """
    replies = folder / "replies.jsonl"
    settings = {"model": options.teacher, "data": folder / "prompts.jsonl", "max_tokens": options.max_tokens}
    _, predict_seconds = run_mlkit("predict", output=replies, **settings)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with (folder / "sft.jsonl").open("w", encoding="utf-8") as file:
        for prompt, line in zip(prompts, replies.read_text(encoding="utf-8").splitlines(), strict=True):
            reply = json.loads(line)
            rendered = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            ending = tokenizer.eos_token if reply["finish_reason"] == "stop" else ""
            file.write(json.dumps({"prompt": rendered, "completion": reply["prediction"] + ending}) + "\n")
    settings = {"model": MODEL, "data": folder / "sft.jsonl", "batch_size": options.batch_size, "lr": options.lr}
    _, train_seconds = run_mlkit("train", output=folder / "sft", **settings)
    return predict_seconds + train_seconds


@torch.no_grad()
def mean_kl(adapter: Path | None, teacher: PreTrainedModel, prompts: list[Chat], max_tokens: int) -> float:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    student = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if adapter:
        student = PeftModel.from_pretrained(student, adapter).merge_and_unload()
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    output = student.generate(**inputs, max_new_tokens=max_tokens, do_sample=True, top_k=0, top_p=1.0)

    divergences = []
    for ids, mask in zip(output, inputs["attention_mask"], strict=True):
        prompt = ids[: len(mask)][mask.bool()]
        reply = ids[len(mask) :].tolist()
        length = reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else len(reply)
        read = torch.cat([prompt, torch.tensor(reply[: length - 1], dtype=torch.long)])[None]
        ours, theirs = (model(read).logits[0, -length:].float().log_softmax(1) for model in (student, teacher))
        divergences.append((ours.exp() * (ours - theirs)).sum(1))
    return float(torch.cat(divergences).mean())


def main(options: argparse.Namespace, folder: Path) -> None:
    chats = [json.loads(line)["messages"] for line in options.data.read_text(encoding="utf-8").splitlines()]
    all_prompts = [[message for message in chat if message["role"] == "user"][:1] for chat in chats]
    prompts = all_prompts[: options.prompts]
    unseen = all_prompts[options.prompts : options.prompts + options.unseen]

    _, distill_seconds = run_mlkit(
        "train",
        model=MODEL,
        teacher=options.teacher,
        data=write_chats(folder / "prompts.jsonl", prompts),
        batch_size=options.batch_size,
        group_size=options.group_size,
        max_tokens=options.max_tokens,
        lr=options.lr,
        output=folder / "distill",
    )
    sft_seconds = sft_on_teachers_replies(prompts, folder, options)

    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.bfloat16)
    students = {
        "before training": (None, None),
        "SFT on the teacher's replies": (folder / "sft", sft_seconds),
        "--teacher": (folder / "distill", distill_seconds),
    }
    table = [
        (name, mean_kl(adapter, teacher, unseen, options.max_tokens), seconds)
        for name, (adapter, seconds) in students.items()
    ]
    print(tabulate(table, ("", "KL for each token", "seconds"), floatfmt=("", ".3f", ".0f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A JSONL file of chats. Only their first questions are used.")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--unseen", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--lr", type=float, default=2e-4)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLKIT_HOME"] = f"{scratch}/home"
        main(parser.parse_args(), Path(scratch))
