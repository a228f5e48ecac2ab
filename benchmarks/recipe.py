"""The fine-tune that every contender runs. No torch, so that a benchmark's own process stays small."""

import os
import sys

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = os.environ.get("BENCHMARK_MODEL", SMALL_MODEL)
DTYPE = os.environ.get("BENCHMARK_DTYPE", "float32")
"""Environment variables, because the contenders are processes of their own."""
TRL_PRECISION = {"bf16": DTYPE == "bfloat16"}
RANK, ALPHA, LEARNING_RATE, BATCH_SIZE = 16, 32, 2e-4, 4
MLKIT_TRAIN = [
    *(sys.executable, "-m", "mlkit_cli", "optimize", "train", "--model", MODEL, "--dtype", DTYPE),
    *f"--rank {RANK} --alpha {ALPHA} --lr {LEARNING_RATE} --batch-size {BATCH_SIZE}".split(),
    *("--schedule", "linear", "--warmup", "0", "--no-track"),
]
