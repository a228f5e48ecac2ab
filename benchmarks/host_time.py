"""Measures the Python time of both passes over one Llama layer on the GPU path, with the launches stubbed.

A GPU cannot run a layer faster than the host launches it, so this time limits short batches. The layer is so narrow
that PyTorch's own operators, which do run, take little more than their dispatch. Triton's launcher is not included.

To measure another checkout, copy this file into its `benchmarks` folder and run it there.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from benchmarks.models import llama_8b, with_adapter
from benchmarks.simulated_gpu import random_rows
from lora_ops.engine import engine
from lora_ops.engine.log_probs import token_log_probs
from lora_ops.engine.patch import install_engine
from lora_ops.kernels import flash_attention
from lora_ops.kernels.interface import triton_kernels
from lora_ops.kernels.selection import Selection

NARROW = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": 1024,
}
FEW_LAYERS = 2
MANY_LAYERS = 34


def _flash_forward(q: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    return (torch.empty_like(q),) * 5


def _flash_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


@contextmanager
def stubbed_launches() -> Iterator[None]:
    """Take the GPU's kernels on a CPU within the block, and launch none of them."""
    selection = Selection(triton_kernels().with_flash_attention(), "stubbed")
    with ExitStack() as stack:
        for target, name, stub in (
            (triton.JITFunction, "run", lambda *_, **__: None),
            (torch.ops.aten, "_flash_attention_forward", _flash_forward),
            (torch.ops.aten, "_flash_attention_backward", _flash_backward),
            (flash_attention, "has_flash", lambda *_: True),
            (engine, "select_kernels", lambda *_: selection),
        ):
            stack.enter_context(patch.object(target, name, stub))
        yield


def make_step(layers: int, memory: str) -> Callable[[], float]:
    """Return a function that runs both passes as `optimize train` does, and returns the seconds that they took."""
    model = with_adapter(llama_8b(layers, torch.float16, torch.device("cpu"), **NARROW))
    model_engine = engine.engine_for(model, memory, "torch", None)
    install_engine(model, model_engine)
    wave = [random_rows(1, 3)]

    def step() -> float:
        started = time.perf_counter()
        (log_probs,) = token_log_probs(model, model_engine, wave)
        log_probs.sum().backward()
        return time.perf_counter() - started

    return step


def main(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    with stubbed_launches():
        shallow = make_step(FEW_LAYERS, options.memory)
        deep = make_step(MANY_LAYERS, options.memory)
        shallow_times, deep_times = zip(*((shallow(), deep()) for _ in range(options.rounds)), strict=True)
    # Other load on the machine can only add time, so the fastest rounds are the most telling.
    seconds = (min(deep_times) - min(shallow_times)) / (MANY_LAYERS - FEW_LAYERS)
    print(f"Python time of a layer with {options.memory}: {1000 * seconds:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="keep")
    parser.add_argument("--rounds", type=int, default=100)
    main(parser.parse_args())
