"""Compares the Triton kernels with their twins the first time they meet a card."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from lora_ops.kernels.interface import TWINS, Kernels, triton_kernels
from lora_ops.kernels.trials import TRIALS, Case, relative_error, seeded_draw
from mlkit_core.errors import MlkitError, first_line
from mlkit_core.home import home_folder

CASES = (
    Case(),
    Case(rank=32, dropout=0.25, cap=3.0, window=48, shared=40),
    Case(rank=72, dropout=0.25, head_size=128, shared=70),
)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""A few roundings of each type; a wrong kernel is off by far more."""


@cache
def gpu_mismatch(device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with the kernels on this card, if anything. A pass is remembered on disk; a failure is retried."""
    with suppress(MlkitError):
        if _pass_marker(device, dtype).exists():
            return None
    with torch.cuda.device(-1 if device.index is None else device.index):  # Triton launches on the current GPU
        mismatch = find_mismatch(triton_kernels(), device, dtype)
    if mismatch is None:
        with suppress(MlkitError, OSError):  # without a writable home the check just runs again
            _pass_marker(device, dtype).touch()
    return mismatch


def find_mismatch(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> str | None:
    for trial in TRIALS:
        for case in CASES:
            # The twins run in float64 on the CPU, out of reach of the card's faults and of TF32.
            expected = trial(TWINS, seeded_draw(torch.device("cpu"), torch.float64, rounded_to=dtype), case)
            try:
                error = max(map(relative_error, trial(kernels, seeded_draw(device, dtype), case), expected))
            except Exception as failure:  # noqa: BLE001 - compilers and drivers raise all kinds
                return f"the {trial.__name__} kernel failed ({first_line(failure)})"
            if error > TOLERANCE[dtype]:
                return f"the {trial.__name__} kernel differs from its twin by {error:.1e}"
    return None


def _pass_marker(device: torch.device, dtype: torch.dtype) -> Path:
    import triton

    digest = hashlib.sha256(f"{_card_name(device)} {dtype} {torch.__version__} {triton.__version__}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return home_folder("kernel-checks") / digest.hexdigest()[:32]


def _card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)
