"""`optimize plan --measure`: real steps of mlkit and of the baseline, on random weights of the model's shape."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

from lora_ops.backprop.budget import free_bytes, step_budget
from lora_ops.backprop.frozen import dense_weight, is_4bit, resident_bytes
from lora_ops.backprop.general import checkpoint_all_but
from lora_ops.backprop.patch import engine_of, install_engine
from lora_ops.choices import FUSED_ARCHITECTURES
from lora_ops.kernels.trials import relative_error
from lora_ops.loading.hardware import Hardware, choose_hardware, explaining_exhaustion
from lora_ops.loading.quantizing import quantize_layers
from lora_ops.loading.weights import add_new_adapter, lora_config
from lora_ops.memory.autograd import PeftFootprint
from lora_ops.memory.footprint import Saving
from lora_ops.memory.policy import USABLE_SHARE, Choice, Planner
from lora_ops.memory.setup import TRAINING_COPIES, Setup
from lora_ops.requests import HardwareOptions, PlanRequest, TrainSettings
from lora_ops.results import Measurement, PlanResult
from lora_ops.training.meter import measuring_peak
from mlkit_core.errors import BadInput, Failed
from mlkit_core.progress import Progress
from mlkit_core.units import counted, format_bytes

MOST_OPERATIONS = {"cpu": 4e12, "cuda": 4e15}
"""A whole step that needs more than this would take minutes."""
CHECKED_TOKENS, CHECKED_VOCABULARY = 64, 4096

Figures = NDArray[np.float64]
"""mlkit's peak bytes and seconds, then the baseline's."""


def with_measurement(
    result: PlanResult,
    request: PlanRequest,
    config: Mapping[str, Any],
    planner: Planner,
    choice: Choice,
    progress: Progress,
) -> PlanResult:
    setup, kept = planner.footprint.setup, choice.saving.kept_layers
    layers, hardware = setup.shape.layers, _hardware_here(result, request, setup)
    trial = _Trial(config, request, hardware, result, choice.saving.offload, progress)

    def needs(depth: int) -> int:
        shallow = replace(
            setup, shape=replace(setup.shape, layers=depth), shards=1, weight_size=hardware.dtype.itemsize
        )
        peft = PeftFootprint(shallow, planner.footprint.tiling, result.max_length)
        return replace(shallow, quantized=False).resident_bytes + peft.step_bytes(
            choice.tokens, Saving(depth * (result.baseline == "peft"))
        )

    room = USABLE_SHARE * free_bytes(hardware.device)
    quick = 6 * setup.shape.parameters * choice.tokens <= MOST_OPERATIONS[hardware.device.type]
    whole = layers <= 2 or (quick and needs(layers) <= room)
    if needs(min(2, layers)) > room:
        message = f"Measuring even two layers beside PEFT needs an estimated {format_bytes(needs(min(2, layers)))}."
        raise Failed("does_not_fit", message, "Measure with a lower --max-length, or leave --measure out.")
    with explaining_exhaustion():
        figures = trial.run(layers, kept) if whole else _extrapolate(trial.run, layers, kept)
        error = trial.gradient_error(2 if 8 * needs(2) <= room else 1, kept)

    measurement = Measurement(
        device=str(hardware.device),
        dtype=hardware.dtype_name,
        layers_run=layers if whole else 2,
        layers=layers,
        peak_bytes=round(figures[0]),
        step_seconds=round(figures[1], 4),
        baseline_peak_bytes=round(figures[2]),
        baseline_step_seconds=round(figures[3], 4),
        gradient_error=error,
    )
    notes = [] if whole else [f"Only 2 of the {layers} layers ran, at true width. The rest is extrapolated."]
    update: dict[str, Any] = {"measurement": measurement}
    if hardware.device.type == setup.device and setup.shards == 1:
        update |= measurement.model_dump(include={"peak_bytes", "baseline_peak_bytes"})
        update["basis"] = "measured" if whole else "extrapolated"
        update["fits"] = measurement.peak_bytes + result.overhead_bytes <= result.budget_bytes
    else:
        notes.append(f"The steps ran on {hardware.device} alone, so the plan's own figures are still estimates.")
    return result.model_copy(update=update | {"warnings": result.warnings + progress.warn_all(notes)})


def _hardware_here(result: PlanResult, request: PlanRequest, setup: Setup) -> Hardware:
    device = "cpu" if setup.on_cpu else request.device if torch.cuda.is_available() else "auto"
    # Another device's type may be emulated here, and take many times as long.
    dtype = result.dtype if setup.on_cpu or torch.cuda.is_available() else request.dtype
    options = {"device": device, "dtype": dtype, "weight_dtype": result.weight_dtype, "quantize": result.quantize}
    hardware = choose_hardware(HardwareOptions.parse(options))
    return hardware if setup.shape.architecture in FUSED_ARCHITECTURES else hardware.widened()


def _extrapolate(run: Callable[[int, int], Figures], layers: int, kept: int) -> Figures:
    """The top layer, plus what one more kept layer and one more recomputed layer add, times their counts."""
    top = min(kept, 1)
    total = first = run(1, top)
    for count, kept_of_two in ((kept - top, 2), (layers - kept - (1 - top), top)):
        if count:
            total = total + count * np.maximum(run(2, kept_of_two) - first, 0)
    return total


@dataclass(frozen=True)
class _Trial:
    config: Mapping[str, Any]
    request: PlanRequest
    hardware: Hardware
    plan: PlanResult
    offload: bool
    progress: Progress

    def run(self, layers: int, kept: int) -> Figures:
        self.progress.note(f"Running {counted(layers, 'layer')} on {self.hardware.device}")
        model = self._build(layers)
        ids = torch.randint(
            model.config.vocab_size, (self.plan.rows_per_pass, self.plan.max_length), device=model.device
        )
        ours = self._optimized(model, ids.numel(), kept)
        figures = [*self._step(ours, ids, autocast=False)]
        del ours
        _set_type(model, self.hardware.dtype)  # PEFT cannot hold its weights narrower than its products
        checkpoint_all_but(model.get_base_model(), layers if self.plan.baseline == "peft" else 0)
        return np.array([*figures, *self._step(model, ids, autocast=self.hardware.dtype != torch.float32)])

    def gradient_error(self, layers: int, kept: int) -> float:
        """Against plain PEFT in float64, which takes so much memory that the model is cut short."""
        self.progress.note("Checking the gradient")
        model = self._build(layers, min(CHECKED_VOCABULARY, self.config["vocab_size"]), dropout=0.0)
        ids = torch.randint(
            model.config.vocab_size, (1, min(CHECKED_TOKENS, self.plan.max_length)), device=model.device
        )
        self._optimized(model, ids.numel(), layers * bool(kept))(input_ids=ids, labels=ids).loss.backward()
        ours = _gradient(model)
        model.zero_grad()
        _dequantize(model)
        _set_type(model, torch.float64, adapter_too=True)
        torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:]).backward()
        return relative_error(ours, _gradient(model))

    def _build(self, layers: int, vocabulary: int | None = None, dropout: float | None = None) -> Any:
        unwanted = ("quantization_config", "layer_types", "text_config", "pad_token_id", "bos_token_id", "eos_token_id")
        sizes = {key: value for key, value in self.config.items() if key not in unwanted}
        sizes |= dict.fromkeys(sizes.keys() & {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, layers)
        sizes |= dict.fromkeys(sizes.keys() & {"attn_pdrop", "embd_pdrop", "resid_pdrop"} if dropout == 0 else (), 0.0)
        sizes |= {
            "vocab_size": vocabulary or sizes["vocab_size"],
            "pad_token_id": 0,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        try:
            config = AutoConfig.for_model(**sizes)
        except ValueError:
            message = f"transformers cannot build the {sizes['model_type']} architecture."
            raise BadInput("bad_model", message, "Leave --measure out.") from None
        attention = "eager" if sizes.get("attn_logit_softcapping") else None
        with self.hardware.device:
            base = AutoModelForCausalLM.from_config(
                config, dtype=self.hardware.weight_dtype, attn_implementation=attention
            )
        if self.hardware.quantize == "nf4":
            quantize_layers(base, self.hardware)
        request = self.request
        settings = TrainSettings(
            rank=request.lora_rank,
            alpha=2 * request.lora_rank,
            targets=request.targets,
            dropout=request.dropout if dropout is None else dropout,
        )
        model = add_new_adapter(base, lora_config(base, settings), seed=0).train()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # at zero, A would have no gradient
                torch.nn.init.normal_(parameter, std=0.01)
        return model

    def _optimized(self, model: Any, tokens: int, kept: int) -> Any:
        ours = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        install_engine(ours, "offload" if self.offload else "auto", "auto", None, self.hardware.dtype)
        engine = engine_of(ours)
        engine.memory_limit = engine.footprint(engine.choose_path()).step_bytes(tokens, Saving(kept)) - step_budget(
            ours, 0
        )
        return ours

    def _step(self, model: Any, ids: torch.Tensor, autocast: bool) -> tuple[int, float]:
        def step(ids: torch.Tensor) -> float:
            started = time.perf_counter()
            with torch.autocast(ids.device.type, self.hardware.dtype if autocast else None, enabled=autocast):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            loss.item()  # waits for a GPU
            return time.perf_counter() - started

        step(ids if ids.is_cuda else ids[:1, :2])  # allocates the gradients, and on a GPU compiles the kernels
        with measuring_peak(ids.device) as peak:
            seconds = step(ids)
        adapter = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        return resident_bytes(model) + TRAINING_COPIES * adapter + peak.bytes, seconds


def _gradient(model: Any) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def _set_type(model: Any, dtype: torch.dtype, adapter_too: bool = False) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point() and (adapter_too or not parameter.requires_grad):
            parameter.data = parameter.data.to(dtype)


def _dequantize(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if is_4bit(module):
            dense = torch.nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            dense.weight = torch.nn.Parameter(dense_weight(module, torch.float64), requires_grad=False)
            dense.bias = module.bias
            model.set_submodule(name, dense)
