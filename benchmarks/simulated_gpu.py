"""Runs the engine on `meta` tensors, with a GPU's tiling and the kernels that a default install takes on an H100.

Nothing is computed, so a step at Llama-8B's widths takes a second on any machine. The results are counts, not GPU
timings: the kernels of each layer, the bytes that they move, their grids, and the peak of tensor memory.
"""

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from peft import PeftModel
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization
from transformers import PreTrainedModel

from benchmarks.models import random_model
from benchmarks.recipe import RANK
from benchmarks.tracing import META, Kernel, Trace, tensors_in, tracing
from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.presets import PRESETS
from lora_ops.architectures.registry import describe
from lora_ops.architectures.spec import AttentionSpec, DeltaNetSpec, LayerSpec, ModelSpec, MoeSpec
from lora_ops.data.examples import TokenSequence
from lora_ops.engine import engine
from lora_ops.engine.frozen import QuantizedExperts
from lora_ops.engine.log_probs import token_log_probs
from lora_ops.engine.patch import install_engine
from lora_ops.engine.weights.files import Extent, StoredTensor
from lora_ops.engine.weights.interface import RESIDENT
from lora_ops.engine.weights.streamed import StreamedParameters, StreamedWeights, placeholder
from lora_ops.inference.fused.replay import Replayer
from lora_ops.inference.generator import Generator
from lora_ops.inference.sampling import Sampling
from lora_ops.kernels.nf4 import quantize
from lora_ops.loading.adapters import add_new_adapter, lora_config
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
    """The step could be replayed by the CUDA graph that is kept under this key, if there is one."""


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
            traces.append(DecodingTrace(trace.layers[step], len(waits), trace.faults, shapes[-1] if shapes else None))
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


def print_decoding(preset: str, rows: int, nf4: bool) -> None:
    model = adapted_preset(preset, len(describe(PRESETS[preset].config).layers), nf4)
    print(f"A decoding step of {preset} with an adapter, for {rows} rows. Counted, not run on a GPU.")
    for name, temperature, top_p in (("Greedy", 0, 1), ("Sampled", 1, 1), ("Sampled with top-p", 1, 0.9)):
        (step,) = trace_decoding(model, rows, Sampling(max_tokens=4, temperature=temperature, top_p=top_p))
        print(f"{name}: {len(step.kernels)} launches; the host waits {counted(step.host_waits, 'time')}")


class LayerCount(NamedTuple):
    """Holds what both passes over one kind of layer ask of a GPU."""

    kind: str
    kernels: list[Kernel]
    host_syncs: int

    def as_json(self) -> dict[str, object]:
        moved = sum(kernel.bytes for kernel in self.kernels)
        return {"kind": self.kind, "launches": len(self.kernels), "host_syncs": self.host_syncs, "bytes": moved}


def count_layers(
    preset: str, rows: Sequence[TokenSequence], memory: str = "keep", nf4: bool = False
) -> list[LayerCount]:
    """Count each kind of layer in a preset."""
    spec = describe(PRESETS[preset].config)
    kinds = [spec.layers.index(kind) for kind in spec.layer_kinds]
    # The first layer needs no dx and the last skips unsupervised tokens, so each kind goes between two others.
    trace = trace_step(adapted_preset(preset, [kinds[0], *kinds, kinds[-1]], nf4), rows, memory)
    if other_faults := [fault for fault in trace.faults if "host wait" not in fault]:
        raise RuntimeError(f"The step would not run on a GPU: {other_faults[0]}.")
    keys = list(trace.layers)[1:-1]
    names = map(_kind_of, spec.layer_kinds)
    return [LayerCount(name, trace.layers[key], trace.host_syncs[key]) for name, key in zip(names, keys, strict=True)]


def adapted_preset(preset: str, layers: int | list[int], nf4: bool = False, **sizes: int) -> PeftModel:
    """Build some layers of a preset in bfloat16, with adapters on all its linear layers and on its experts."""
    base = random_model(preset, layers, torch.bfloat16, META, **sizes)
    if nf4:
        _pretend_experts_are_nf4(base)
    spec = describe(base.config.to_dict())
    lora = LoraSpec(rank=RANK, targets=["all-linear", "experts"] if _has_experts(spec) else ["all-linear"])
    return add_new_adapter(base, lora_config(base, spec, lora), seed=0).train()


def _has_experts(spec: ModelSpec) -> bool:
    return any(isinstance(body, MoeSpec) for body in spec.bodies)


def _pretend_experts_are_nf4(base: PreTrainedModel) -> None:
    """Give a model on the `meta` device packed experts, with the scales of one real matrix for their shapes."""
    for module in list(base.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim == 3 and type(module).__name__.endswith("Experts"):
                packed, state = quantize(torch.zeros(weight.shape[1:], dtype=weight.dtype))
                state.to(META)
                stacked = torch.empty(len(weight), packed.numel(), dtype=torch.uint8, device=META)
                setattr(module, name, torch.nn.Parameter(stacked, requires_grad=False))
                register_parametrization(module, name, QuantizedExperts([state] * len(weight)), unsafe=True)


def _kind_of(layer: LayerSpec) -> str:
    """Return the name that transformers' configs give a layer's way of mixing tokens."""
    mixer = layer.sublayers[0].body
    if isinstance(mixer, AttentionSpec):
        return "sliding_attention" if mixer.window else "full_attention"
    return "linear_attention" if isinstance(mixer, DeltaNetSpec) else "conv"


def rows_with(tokens: int, count: int, prefix: int = 0) -> list[TokenSequence]:
    """Return sequences of nearly equal length, which pack into this many tokens after their common prefix."""
    lengths = [len(part) for part in np.array_split(np.arange(tokens), count)]
    # A sequence's last token is only a target, and so is not packed.
    longest = random_rows(count, lengths[0] + 1, prefix)
    ends = [prefix + length + 1 for length in lengths]
    return [TokenSequence(row.token_ids[:end], row.supervised[:end]) for row, end in zip(longest, ends, strict=True)]


def print_layer(layer: LayerCount) -> None:
    calls = Counter(kernel.name for kernel in layer.kernels)
    table = []
    for name, count in calls.most_common():
        kernels = [kernel for kernel in layer.kernels if kernel.name == name]
        smallest_grid = min(kernel.programs or 0 for kernel in kernels)
        table.append((name, count, round(sum(kernel.bytes for kernel in kernels) / 1e6), smallest_grid or ""))
    print(f"\n{tabulate(table, (layer.kind, 'launches', 'MB moved', 'smallest grid'))}")

    moved = sum(kernel.bytes for kernel in layer.kernels)
    memory_bound = sum(kernel.bytes for kernel in layer.kernels if not kernel.is_compute_bound)
    print(f"{len(layer.kernels)} launches; the host waits {counted(layer.host_syncs, 'time')}")
    print(f"{moved / 1e9:.2f} GB moved, {memory_bound / 1e9:.2f} GB of it outside the frozen matmuls and attention")
    print(f"The frozen matmuls read {sum(kernel.added_to for kernel in layer.kernels) / 1e9:.2f} GB that they add to")


def main(options: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", module="fla")  # That library warns on import that it has found no GPU.
    if options.decode_rows is not None:
        print_decoding(options.model, options.decode_rows, options.nf4)
        return
    sequences = rows_with(options.tokens, options.rows, options.prefix)
    layers = count_layers(options.model, sequences, options.memory, options.nf4)
    if options.json:
        print(json.dumps({"layers": [layer.as_json() for layer in layers]}))
        return
    rows = counted(options.rows, "row")
    print(f"{options.model}, {options.tokens} tokens in {rows}, {options.memory}. Counted, not run on a GPU.")
    for layer in layers:
        print_layer(layer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="LLAMA_3_1_8B")
    parser.add_argument("--tokens", type=int, default=4096, help="The tokens of all the rows together.")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--prefix", type=int, default=0, help="Begin all the rows with this many more, equal tokens.")
    parser.add_argument("--memory", choices=("keep", "recompute", "offload"), default="keep")
    parser.add_argument("--nf4", action="store_true", help="Hold a MoE's experts in NF4.")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="Print each kind of layer's totals as JSON.")
    output.add_argument("--decode-rows", type=int, help="Count a decoding step of this many rows instead.")
    arguments = parser.parse_args()
    if not 1 <= arguments.rows <= arguments.tokens:
        parser.error("--rows must be between 1 and --tokens.")
    if arguments.prefix < 0:
        parser.error("--prefix cannot be negative.")
    if arguments.decode_rows is not None and arguments.decode_rows < 1:
        parser.error("--decode-rows must be at least 1.")
    if arguments.nf4 and not _has_experts(describe(PRESETS[arguments.model].config)):
        parser.error(f"--nf4 needs a model with experts, and {arguments.model} has none.")
    main(arguments)
