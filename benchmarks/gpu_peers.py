"""The step of `benchmarks.step` by Liger and by Unsloth, where they are installed.

Each patches transformers for its whole process, so each gets its own.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from statistics import median
from typing import Any

from benchmarks.recipe import RANK

PEERS = ("liger_kernel", "unsloth")
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def load(peer: str, folder: str, tokens: int) -> Any:
    library = importlib.import_module("liger_kernel.transformers" if peer == "liger_kernel" else peer)
    import torch
    from peft import LoraConfig, get_peft_model

    if peer == "unsloth":
        fast = library.FastLanguageModel
        base, _ = fast.from_pretrained(folder, max_seq_length=tokens, dtype=torch.bfloat16, load_in_4bit=False)
        return fast.get_peft_model(base, r=RANK, target_modules=TARGETS, use_gradient_checkpointing=False)
    base = library.AutoLigerKernelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    return get_peft_model(base, LoraConfig(r=RANK, target_modules=TARGETS, task_type="CAUSAL_LM"))


def measure(peer: str, folder: str, tokens: int) -> None:
    model = load(peer, folder, tokens).train()
    import torch

    from benchmarks.step import make_step
    from benchmarks.timing import DEVICE, seconds
    from lora_ops.training.meter import measuring_peak

    step = make_step(model, torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE), torch.bfloat16)
    step()
    with measuring_peak(DEVICE) as peak:
        step()
    print(
        f"{peer}, no checkpointing: {peak.bytes / 2**20:,.0f} step MiB, {median(seconds(step) for _ in range(5)):.3f} s"
    )


def main(layers: int, tokens: int) -> None:
    installed = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    print(f"Not installed, so not measured: {', '.join(sorted({*PEERS} - {*installed})) or 'none'}")
    if not installed:
        return
    import torch

    from benchmarks.step import random_llama_8b
    from tests.tokenizer import byte_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        random_llama_8b(layers, torch.bfloat16).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        for peer in installed:
            command = [sys.executable, "-m", "benchmarks.gpu_peers", f"--tokens={tokens}", "--run", peer, folder]
            if code := subprocess.run(command, check=False).returncode:
                print(f"{peer} failed with code {code}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-8b-layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    measure(*options.run, options.tokens) if options.run else main(options.llama_8b_layers, options.tokens)
