"""Compares the GPU kernels with the reference kernels, the first time that they run on a kind of GPU."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from lora_ops.architectures.spec import Activation
from lora_ops.kernels import trials
from lora_ops.kernels.interface import REFERENCE, Kernels, triton_kernels
from lora_ops.kernels.trials import Case, Draw, relative_error, seeded_draw
from mlkit_core.errors import MlkitError, first_line
from mlkit_core.home import home_folder

CASES = (
    Case(),
    Case(
        rank=32,
        dropout=0.25,
        cap=3.0,
        window=48,
        shared=60,
        sinks=True,
        activation=Activation("silu", alpha=1.7, limit=1.0, up_offset=1.0),
    ),
    Case(rank=72, dropout=0.25, head_dim=128, shared=70, rotary_fraction=0.25, logit_scale=0.25),
    Case(head_dim=256, window=48, norm_offset=1.0, activation=Activation("gelu_pytorch_tanh")),
    # The trial stacks two adapters. This makes 48 ranks in a tile of 64, as Q, K and V do at the default rank of 16.
    Case(rank=24, head_dim=512),
    # A LoRA kernel is compiled anew for each rank tile, with and without dropout. These cases reach the remaining ones.
    Case(rank=64, head_dim=256, cap=3.0),
    Case(rank=64, dropout=0.25),
)
EXPERT_CASES = (Case(), Case(rank=72), Case(weight_dtype=torch.bfloat16), Case(weight_dtype=torch.float32))
NF4_CASE = Case(quantized=True)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""A kernel may have this relative error in each dtype. That is a few roundings, and a wrong kernel has far more."""


def flash_attention(kernels: Kernels, draw: Draw, case: Case) -> list[Tensor]:
    """Run PyTorch's FlashAttention apart from the back end's own attention, so that either can fail alone."""
    return trials.attention(REFERENCE.with_flash_attention(), draw, case)


FLASH_ATTENTION = flash_attention.__name__
_TRIAL_BY_GROUP = {trial.__name__: trial for trial in (*trials.TRIALS, flash_attention)}


def gpu_mismatches(
    device: torch.device, dtype: torch.dtype, groups: Collection[str], with_nf4_experts: bool = False
) -> dict[str, str]:
    """Check these groups of Triton kernels on a GPU, and return what is wrong with each group that fails.

    A group that passes is remembered on disk and not checked again. One that fails is checked the next time.
    """
    mismatches = {}
    for group in groups:
        cases = cases_for(group, with_nf4_experts)
        with suppress(MlkitError):
            if _pass_marker(device, dtype, group, cases).exists():
                continue
        # Triton launches on the current GPU. An index of -1 leaves the current GPU as it is.
        with torch.cuda.device(-1 if device.index is None else device.index):
            mismatch = find_mismatch(triton_kernels(), device, dtype, group, cases)
        if mismatch:
            mismatches[group] = f"the {group} kernel {mismatch}"
        else:
            with suppress(MlkitError, OSError):  # Without a writable home folder, the check just runs again.
                _pass_marker(device, dtype, group, cases).touch()
    return mismatches


def cases_for(group: str, with_nf4_experts: bool) -> Sequence[Case]:
    """Return the cases on which a group of kernels is checked."""
    if group == "experts":
        return [*EXPERT_CASES, NF4_CASE] if with_nf4_experts else EXPERT_CASES
    if group in ("convolution", "delta_rule"):  # They read none of the fields in which the cases differ.
        return CASES[:1]
    return CASES


@torch.inference_mode(False)  # The first pass may be an evaluation, and some trials need autograd.
def find_mismatch(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, group: str, cases: Sequence[Case]
) -> str | None:
    """Compare a group of kernels with the reference, and describe the first failure. Return None if all cases pass."""
    trial = _TRIAL_BY_GROUP[group]
    for case in cases:
        # The reference runs in float64 on the CPU, where neither a fault of the GPU nor TF32 can affect it.
        expected = trial(REFERENCE, seeded_draw(torch.device("cpu"), torch.float64, rounded_to=dtype), case)
        try:
            with torch.autocast(device.type, enabled=False):
                error = max(map(relative_error, trial(kernels, seeded_draw(device, dtype), case), expected))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # noqa: BLE001 - Compilers and drivers raise all kinds of error.
            return f"failed ({first_line(failure)})"
        if error > TOLERANCE[dtype]:
            return f"differs from the reference by {error:.1e}"
    return None


def _pass_marker(device: torch.device, dtype: torch.dtype, group: str, cases: Sequence[Case]) -> Path:
    """Return the file that records a group's passed check on these cases, for this GPU and dtype and this code."""
    check = f"{torch.cuda.get_device_name(device)} {dtype} {group} {cases} {_code_digest()}"
    return home_folder("kernel-checks") / hashlib.sha256(check.encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """Return a hash of the versions of torch, Triton and flash-linear-attention, and of the kernels' source code."""
    import triton

    library_versions = [distribution.version for distribution in metadata.distributions(name="fla-core")]
    digest = hashlib.sha256(f"{torch.__version__} {triton.__version__} {library_versions}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
