"""The fine-tune that every contender runs. No torch, so that a benchmark's own process stays small."""

import sys

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, LEARNING_RATE, BATCH_SIZE = 16, 32, 2e-4, 4
MLKIT_TRAIN = [
    *(sys.executable, "-m", "mlkit_cli", "optimize", "train", "--model", SMALL_MODEL, "--dtype", "float32"),
    *f"--rank {RANK} --alpha {ALPHA} --lr {LEARNING_RATE} --batch-size {BATCH_SIZE}".split(),
    *("--schedule", "linear", "--warmup", "0", "--no-track"),
]
