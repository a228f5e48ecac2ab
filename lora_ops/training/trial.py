"""Measures real steps of mlkit and of PEFT, on random weights of a model's shape, so that a plan need not estimate.

A model that is too large or too slow for this machine is run two layers at a time, and the rest is extrapolated.
"""

import copy
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.registry import describe
from lora_ops.architectures.shallow import shallow_config
from lora_ops.data.examples import Example
from lora_ops.engine.budget import free_bytes, held_bytes
from lora_ops.engine.engine import engine_for
from lora_ops.engine.general import checkpoint_all_but
from lora_ops.engine.meter import measuring_peak
from lora_ops.engine.patch import engine_of, install_engine
from lora_ops.kernels.trials import relative_error
from lora_ops.loading.adapters import add_new_adapter, lora_config
from lora_ops.loading.assembly import LoadedModel
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.quantization import dequantize_in_place, quantize_in_place
from lora_ops.loading.weights import attention_implementation, hiding_unusable_gpu_kernels
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import CheckpointPolicy, Footprint
from lora_ops.memory.planner import USABLE_SHARE
from lora_ops.model.batching import BatchLimits
from lora_ops.model.local import LocalModel
from lora_ops.model.replica import Replica
from lora_ops.objectives.sft import Sft
from lora_ops.training.allocator import keep_freed_memory
from lora_ops.training.optimizer import Optimizer, OptimizerConfig
from mlkit_core.errors import BadInput, Failed
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.units import counted, format_bytes

MAX_FLOPS = {"cpu": 4e12, "cuda": 4e15}
"""A whole step that needs more than this would take minutes."""
FLOPS_PER_PARAMETER_AND_TOKEN = 6
CHECKED_TOKENS = 64
CHECKED_VOCABULARY = 4096
FLOAT64_MEMORY_FACTOR = 8
"""The gradient is checked on two layers only if there is room for this many times their usual memory."""


class _Costs(NamedTuple):
    """What a model of some layers took. Each value grows linearly with the layers, so it can be extrapolated."""

    peak_bytes: float
    step_seconds: float
    data_seconds: float
    baseline_peak_bytes: float
    baseline_step_seconds: float


class Measured(NamedTuple):
    layers_run: int
    peak_bytes: int
    step_seconds: float
    baseline_peak_bytes: int
    baseline_step_seconds: float
    gradient_error: float
    data_seconds: float
    """mlkit took this long for the first steps on the real data."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    config: Mapping[str, Any]
    lora: LoraSpec
    hardware: Hardware
    footprint: Footprint
    policy: CheckpointPolicy
    sequences: int
    """A measured step has this many random sequences, each of `length` tokens."""
    length: int
    baseline_checkpoints: bool
    """Whether PEFT runs with gradient checkpointing."""
    steps: Sequence[Sequence[Example]]
    """These first steps of a run on real data are timed as well."""
    progress: Progress

    def measure(self) -> Measured:
        spec = self.footprint.setup.spec
        layers = list(range(len(spec.layers)))
        room = USABLE_SHARE * free_bytes(self.hardware.device)
        two_layers_bytes = self._needed_bytes(layers[-2:])
        if two_layers_bytes > room:
            message = f"Measuring even two layers beside PEFT needs an estimated {format_bytes(two_layers_bytes)}."
            hint = f"Measure with a lower {flag('--max-length')}, or leave {flag('--measure')} out."
            raise Failed("does_not_fit", message, hint)

        flops = FLOPS_PER_PARAMETER_AND_TOKEN * spec.parameters * self.sequences * self.length
        is_quick = flops <= MAX_FLOPS[self.hardware.device.type]
        runs_whole = len(layers) <= 2 or (is_quick and self._needed_bytes(layers) <= room)
        costs = self._run(layers, self.policy.kept_layers) if runs_whole else self._extrapolate()

        can_check_two = FLOAT64_MEMORY_FACTOR * two_layers_bytes <= room
        checked_layers = sorted({layers[0], layers[-1]}) if can_check_two else [layers[-1]]
        return Measured(
            layers_run=len(layers) if runs_whole else 2,
            peak_bytes=round(costs.peak_bytes),
            step_seconds=round(costs.step_seconds, 4),
            baseline_peak_bytes=round(costs.baseline_peak_bytes),
            baseline_step_seconds=round(costs.baseline_step_seconds, 4),
            gradient_error=self._gradient_error(checked_layers),
            data_seconds=costs.data_seconds,
        )

    def _needed_bytes(self, layers: list[int]) -> int:
        """Estimate the memory that PEFT, which needs more than mlkit, takes for a model of these layers."""
        spec = describe(shallow_config(self.config, layers))
        dense = replace(
            self.footprint.setup,
            spec=spec,
            ranks=self.lora.ranks(spec),
            shards=1,
            weight_size=self.hardware.dtype.itemsize,
            quantized=False,
        )
        policy = CheckpointPolicy(0 if self.baseline_checkpoints else len(layers))
        peft = PeftFootprint(dense, self.footprint.tiling, self.length)
        return dense.resident_bytes + peft.step_bytes(self.sequences * self.length, policy)

    def _extrapolate(self) -> _Costs:
        """Measure the last layer alone, and add what one more layer of each kind costs, times the number of those."""
        layers = self.footprint.setup.spec.layers
        last = len(layers) - 1
        first_kept = len(layers) - self.policy.kept_layers
        kept_of_last = min(self.policy.kept_layers, 1)
        # A kind of layer is known by the index of its first, and counted separately where it is kept and recomputed.
        kinds = Counter((layers.index(layers[index]), index >= first_kept) for index in range(last))

        last_alone = np.array(self._run([last], kept_of_last))
        total = last_alone
        for (index, is_kept), count in kinds.items():
            with_one_more = np.array(self._run([index, last], 2 if is_kept else kept_of_last))
            total = total + count * np.maximum(with_one_more - last_alone, 0)
        return _Costs(*total.tolist())

    def _run(self, layers: list[int], kept_layers: int) -> _Costs:
        """Measure mlkit and then PEFT on a model of these layers."""
        self.progress.note(f"Running {counted(len(layers), 'layer')} on {self.hardware.device}")
        model = self._build(layers, self.lora)
        token_ids = torch.randint(model.config.vocab_size, (self.sequences, self.length), device=model.device)
        optimized = self._optimized(model, token_ids.numel(), kept_layers)
        peak_bytes, seconds = self._measure_step(optimized, token_ids, autocast=False)
        data_seconds = self._time_real_steps(optimized, token_ids.numel())

        # PEFT cannot hold its weights in a narrower dtype than it computes in.
        _cast_frozen_weights(model, self.hardware.dtype)
        checkpoint_all_but(model.get_base_model(), 0 if self.baseline_checkpoints else len(layers))
        autocast = self.hardware.dtype != torch.float32
        baseline_peak_bytes, baseline_seconds = self._measure_step(model, token_ids, autocast)
        return _Costs(peak_bytes, seconds, data_seconds, baseline_peak_bytes, baseline_seconds)

    def _time_real_steps(self, module: PeftModel, micro_batch_tokens: int) -> float:
        if not self.steps:
            return 0.0
        if self.hardware.device.type == "cpu":
            keep_freed_memory(is_memory_scarce=False)
        loaded = LoadedModel(module, engine_of(module), self.hardware)
        model = LocalModel(Replica(loaded, BatchLimits(micro_batch_tokens)), self.progress.warn)
        optimizer = Optimizer(module, OptimizerConfig(weight_decay=0.0, max_grad_norm=1.0), self.hardware)
        started = time.perf_counter()
        for examples in self.steps:
            as_text = [_without_images(example, self.footprint.setup.spec.vocab_size) for example in examples]
            # Every objective costs the same as SFT on all the sequences, which needs no reference model.
            model.forward_backward(as_text, Sft(), loss_scale=optimizer.loss_scale())
            optimizer.step(learning_rate=0.0)
        return time.perf_counter() - started

    def _gradient_error(self, layers: list[int]) -> float:
        """Compare mlkit's gradient with plain PEFT's in float64. That takes much memory, so the model is cut short."""
        self.progress.note("Checking the gradient")
        vocabulary = min(CHECKED_VOCABULARY, self.footprint.setup.spec.vocab_size)
        model = self._build(layers, replace(self.lora, dropout=0.0), vocabulary)
        token_ids = torch.randint(vocabulary, (1, min(CHECKED_TOKENS, self.length)), device=model.device)
        kept_layers = len(layers) if self.policy.kept_layers else 0
        optimized = self._optimized(model, token_ids.numel(), kept_layers)
        optimized(input_ids=token_ids, labels=token_ids).loss.backward()
        gradient = _gradient(model)

        model.zero_grad()
        dequantize_in_place(model, torch.float64)
        # transformers' other implementations of the experts have no float64.
        model.double().get_base_model().set_experts_implementation("eager")
        logits = model(input_ids=token_ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0, :-1], token_ids[0, 1:]).backward()
        return relative_error(gradient, _gradient(model))

    def _build(self, layers: list[int], lora: LoraSpec, vocabulary: int | None = None) -> PeftModel:
        """Return a model that has only these layers, with random weights and a random adapter."""
        sizes = shallow_config(self.config, layers, vocabulary)
        try:
            config = AutoConfig.for_model(**sizes)
        except ValueError:
            message = f"transformers cannot build the {self.footprint.setup.spec.family} architecture."
            raise BadInput("bad_model", message, f"Leave {flag('--measure')} out.") from None
        spec = describe(config.to_dict())
        with self.hardware.device, hiding_unusable_gpu_kernels():
            base = AutoModelForCausalLM.from_config(
                config, dtype=self.hardware.weight_dtype, attn_implementation=attention_implementation(spec)
            )
        quantize_in_place(base, self.hardware)
        model = add_new_adapter(base, lora_config(base, spec, lora), seed=0).train()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # With B at zero, A would have no gradient.
                torch.nn.init.normal_(parameter, std=0.01)
        return model

    def _optimized(self, model: PeftModel, tokens: int, kept_layers: int) -> PeftModel:
        """Return a model with the same parameters and mlkit's engine, whose memory limit keeps just so many layers."""
        same_parameters = {id(parameter): parameter for parameter in model.parameters()}
        optimized = copy.deepcopy(model, same_parameters)
        engine = engine_for(optimized, "offload" if self.policy.offload else "auto", "auto", None, self.hardware.dtype)
        install_engine(optimized, engine)
        step_bytes = engine.footprint(engine.choose_path()).step_bytes(tokens, CheckpointPolicy(kept_layers))
        engine.policy.memory_limit = step_bytes + held_bytes(optimized)
        return optimized

    def _measure_step(self, model: PeftModel, token_ids: Tensor, autocast: bool) -> tuple[int, float]:
        """Return the peak bytes and the seconds of a forward and backward pass."""

        def step(token_ids: Tensor) -> float:
            started = time.perf_counter()
            with torch.autocast(token_ids.device.type, self.hardware.dtype if autocast else None, enabled=autocast):
                loss = model(input_ids=token_ids, labels=token_ids, use_cache=False).loss
            loss.backward()
            loss.item()  # This waits for a GPU.
            return time.perf_counter() - started

        # A first step allocates the gradients, and on a GPU compiles the kernels for these shapes.
        step(token_ids if token_ids.is_cuda else token_ids[:1, :2])
        with measuring_peak(token_ids.device) as peak:
            seconds = step(token_ids)
        return held_bytes(model) + peak.bytes, seconds


def _without_images(example: Example, vocabulary: int) -> Example:
    """Turn the negative ids of images into ordinary ones, which cost the language model as much."""
    sequences = (replace(sequence, token_ids=sequence.token_ids % vocabulary) for sequence in example.sequences)
    return replace(example, sequences=tuple(sequences))


def _gradient(model: PeftModel) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def _cast_frozen_weights(model: PeftModel, dtype: torch.dtype) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
