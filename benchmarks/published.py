"""Prints the planner's estimates for a GPU, at the settings of memory figures that others have published.

Nothing is measured here. `docs/performance.md` sets the estimates beside the published figures.
"""

import argparse
from collections.abc import Sequence

from lora_ops.architectures.lora import ALL_LINEAR, LoraSpec
from lora_ops.architectures.parts import Config
from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.registry import describe
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.setup import Setup
from lora_ops.memory.tiling import GPU_TILING

LLAMA_3B = PRESETS["LLAMA_3_2_3B"].config
LLAMA_8B = PRESETS["LLAMA_3_1_8B"].config
LLAMA_2_7B = LLAMA_8B | {"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000}

# A policy's first argument is the number of layers that keep their activations.
RECOMPUTE = CheckpointPolicy(0)
OFFLOAD = CheckpointPolicy(0, offload=True)


def gpu_footprint(
    kind: type[Footprint], config: Config, rank: int, targets: Sequence[str] = (ALL_LINEAR,), quantized: bool = False
) -> Footprint:
    """Return the memory model of a bfloat16 run on a GPU."""
    spec = describe(config)
    ranks = LoraSpec(rank=rank, targets=list(targets)).ranks(spec)
    setup = Setup(
        spec=spec, device="cuda", ranks=ranks, element_size=2, weight_size=2, quantized=quantized, triton=True
    )
    return kind(setup, GPU_TILING)


def peak_bytes(footprint: Footprint, tokens: int, policy: CheckpointPolicy) -> int:
    return footprint.setup.resident_bytes + footprint.step_bytes(tokens, policy)


def print_peft_without_checkpointing() -> None:
    keep_all = CheckpointPolicy(LLAMA_3B["num_hidden_layers"])
    for rank, names in ((32, "q v"), (64, "q v"), (10, "gate up down")):
        targets = [f"{name}_proj" for name in names.split()]
        peak = peak_bytes(gpu_footprint(PeftFootprint, LLAMA_3B, rank, targets), 4 * 768, keep_all)
        print(f"PEFT, Llama-3.2-3B, 4 x 768 tokens, rank {rank} on {names}: {peak / 2**30:.1f} GiB")


def print_peft_with_checkpointing() -> None:
    footprint = gpu_footprint(PeftFootprint, LLAMA_2_7B, rank=8, quantized=True)
    for tokens in (1024, 4096, 16384, 32768):
        peak = peak_bytes(footprint, tokens, RECOMPUTE)
        print(f"PEFT with checkpointing, Llama-2-7B in 4 bits, {tokens} tokens: {peak / 2**30:.1f} GiB")


def print_memory_per_token() -> None:
    """Print how fast the peak grows between 32,768 tokens and twice as many."""
    tokens = 32768
    for kind, policy in ((PeftFootprint, RECOMPUTE), (FusedFootprint, RECOMPUTE), (FusedFootprint, OFFLOAD)):
        footprint = gpu_footprint(kind, LLAMA_8B, rank=32, quantized=True)
        growth = peak_bytes(footprint, 2 * tokens, policy) - peak_bytes(footprint, tokens, policy)
        policy_name = policy.name(LLAMA_8B["num_hidden_layers"])
        print(f"{kind.__name__}, {policy_name}, Llama-3.1-8B in 4 bits: {growth / tokens / 1024:,.0f} KiB a token")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_peft_without_checkpointing()
    print_peft_with_checkpointing()
    print_memory_per_token()
