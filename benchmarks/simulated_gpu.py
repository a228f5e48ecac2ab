"""Runs the engine on `meta` tensors, with a GPU's tiling, the Triton launchers and the FlashAttention branch.

Nothing is computed, so a step at Llama-8B's widths takes a second on any machine. The results are counts, not GPU
timings: the kernels of each layer, the bytes that they move, their grids, and the peak of tensor memory.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from peft import PeftModel
from tabulate import tabulate
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.models import llama_8b, with_adapter
from benchmarks.tracing import META, Kernel, Trace, tensors_in, tracing
from lora_ops.architectures.registry import describe
from lora_ops.data.examples import TokenSequence
from lora_ops.engine import engine
from lora_ops.engine.log_probs import token_log_probs
from lora_ops.engine.patch import install_engine
from lora_ops.engine.weights.files import Extent, StoredTensor
from lora_ops.engine.weights.interface import RESIDENT
from lora_ops.engine.weights.streamed import StreamedParameters, StreamedWeights, placeholder
from lora_ops.inference.fused.replay import Replayer
from lora_ops.inference.generator import Generator
from lora_ops.inference.sampling import Sampling
from lora_ops.loading.assembly import LoadedModel
from mlkit_core.units import counted


def random_rows(count: int, own: int, shared: int = 0) -> list[TokenSequence]:
    """Return random sequences, each with `shared` unsupervised tokens in common and then `own` supervised ones."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(1000, size=shared)
    supervised = np.arange(shared + own) >= max(1, shared)  # Nothing predicts a sequence's first token.
    return [
        TokenSequence(np.concatenate([prefix, [1000 + row], generator.integers(1000, size=own - 1)]), supervised)
        for row in range(count)
    ]


def trace_step(model: PeftModel, rows: Sequence[TokenSequence], memory: str, gpu_has_flash: bool = True) -> Trace:
    """Trace one micro-batch of a model on the `meta` device, as `optimize train` runs it."""
    return trace_wave(model, [rows], memory, gpu_has_flash=gpu_has_flash)


def trace_wave(
    model: PeftModel,
    wave: Sequence[Sequence[TokenSequence]],
    memory: str,
    streamed: StreamedParameters | None = None,
    pinned_bytes: int = 0,
    gpu_has_flash: bool = True,
) -> Trace:
    """Trace micro-batches that go through the layers together. The peak includes the buffers of streamed weights."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    with tracing(gpu_has_flash) as trace:
        weights = StreamedWeights(streamed, META, pinned_bytes) if streamed else RESIDENT
        model_engine = engine.engine_for(model, memory, "torch", None, weights=weights)
        install_engine(model, model_engine)
        with weights.wave():
            log_probs = token_log_probs(model, model_engine, wave)
            torch.stack([tokens.sum() for tokens in log_probs]).sum().backward()
    return trace


class DecodingTrace(NamedTuple):
    """Holds what one decoding step asks of a GPU."""

    kernels: list[Kernel]
    host_waits: int
    faults: list[str]
    graph_shape: object
    """The step could be replayed by the CUDA graph that is kept under this key."""


def trace_decoding(model: PeftModel, rows: int, sampling: Sampling, steps: int = 1) -> list[DecodingTrace]:
    """Trace the first decoding steps after the prompts, with every kernel launched on its own."""
    waits = []
    shapes = []

    def read_on_host(values: Tensor) -> list[list[float]]:
        waits.append(values)
        return [[len(waits), 0.0]] * len(values)

    def run_without_a_graph(replayer: Replayer, shape: object, forward: Any, inputs: Any) -> Tensor:
        shapes.append((shape, [tensor.shape for tensor in tensors_in(inputs)]))
        return forward(inputs)

    with (
        tracing() as trace,
        patch("lora_ops.inference.sampling._to_host", read_on_host),
        patch.object(Replayer, "run", run_without_a_graph),
    ):
        loaded = LoadedModel(model.eval(), engine.engine_for(model, "keep", "torch", None), hardware=None)
        generator = Generator({None: loaded}, trace.faults.append, memory_bytes=40 * 2**30)
        for row in range(rows):
            generator.add([1000 + row] * 8, sampling)
        generator.step()
        traces = []
        for step in range(steps):
            waits.clear()
            with trace.attributing_to(step):
                generator.step()
            traces.append(DecodingTrace(trace.layers[step], len(waits), trace.faults, shapes[-1]))
    return traces


class _BlankFile:
    """Stands in for a file of weights. It reads nothing, since a `meta` tensor has no values."""

    def read(self, requests: object) -> None:
        pass


def leave_in_files(base: PreTrainedModel) -> StreamedParameters:
    """Replace the matrices of a dense model on the `meta` device by placeholders, as loading it for streaming does."""

    def source_of(weight: Tensor) -> StoredTensor:
        shape = tuple(weight.shape)
        weight.data = placeholder(shape, weight.dtype, META)
        return StoredTensor((Extent(_BlankFile(), "", 0, shape, weight.dtype),), shape, weight.dtype)

    spec = describe(base.config.to_dict())
    layers = {}
    for index, layer in enumerate(spec.layers):
        matrices = [base.get_parameter(f"{spec.layer_name(index)}.{each.path}.weight") for each in layer.linears]
        layers[index] = {matrix: source_of(matrix) for matrix in matrices}
    embeddings = base.get_input_embeddings()
    head = base.get_output_embeddings()
    return StreamedParameters(
        layers=layers, embeddings={embeddings: source_of(embeddings.weight)}, head=source_of(head.weight)
    )


def print_decoding(rows: int) -> None:
    model = with_adapter(llama_8b(32, torch.bfloat16, META))
    print(f"A decoding step of Llama-8B with an adapter, for {rows} rows. Counted, not run on a GPU.")
    for name, temperature, top_p in (("Greedy", 0, 1), ("Sampled", 1, 1), ("Sampled with top-p", 1, 0.9)):
        (step,) = trace_decoding(model, rows, Sampling(max_tokens=4, temperature=temperature, top_p=top_p))
        print(f"{name}: {len(step.kernels)} launches; the host waits {counted(step.host_waits, 'time')}")


def main(options: argparse.Namespace) -> None:
    if options.decode_rows:
        print_decoding(options.decode_rows)
        return
    model = with_adapter(llama_8b(3, torch.bfloat16, META))
    layer = trace_step(model, random_rows(1, options.tokens + 1), options.memory).middle_layer
    others = [kernel for kernel in layer if not kernel.is_compute_bound]
    calls = Counter(kernel.name for kernel in layer)
    moved = Counter()
    for kernel in others:
        moved[kernel.name] += kernel.bytes
    grids = {name: min(kernel.programs or 0 for kernel in layer if kernel.name == name) or "" for name in calls}
    table = [(name, count, round(moved[name] / 1e6), grids[name]) for name, count in calls.most_common()]
    print(f"One layer at Llama-8B's widths, {options.tokens} tokens, {options.memory}. Counted, not run on a GPU.")
    print(tabulate(table, ("kernel", "launches", "MB moved", "smallest grid")))
    print(f"{len(layer)} launches; {moved.total() / 1e9:.2f} GB outside the frozen matmuls and attention")
    print(f"The frozen matmuls read {sum(kernel.added_to for kernel in layer) / 1e9:.2f} GB that they add to")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--memory", default="keep")
    parser.add_argument("--decode-rows", type=int, help="Count a decoding step of this many rows instead.")
    main(parser.parse_args())
