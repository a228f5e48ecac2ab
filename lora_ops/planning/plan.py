"""`optimize plan`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from lora_ops.cards import CARDS
from lora_ops.choices import FUSED_ARCHITECTURES, Baseline
from lora_ops.memory.autograd import GeneralFootprint, PeftFootprint
from lora_ops.memory.footprint import Footprint, Saving
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.policy import Budget, Choice, Planner
from lora_ops.memory.precision import SIZES, Precision, choose_precision, is_stored_in_4_bits, stored_type
from lora_ops.memory.setup import Setup, names_match, ranks_of
from lora_ops.memory.shape import KNOWN_ARCHITECTURES, Shape
from lora_ops.memory.tiling import tiling_for
from lora_ops.planning.configs import find_config
from lora_ops.planning.target import MIB, RUNTIME_BYTES, Target, find_target
from lora_ops.requests import ALL_LINEAR, DEFAULT_MAX_LENGTH, PlanRequest
from lora_ops.results import MemoryParts, PlanResult
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.store.plans import save_plan
from mlkit_core.units import format_bytes


def plan(request: PlanRequest, progress: Progress) -> PlanResult:
    model, config = find_config(str(request.model or request.base_model_architecture))
    shape = _checked_shape(model, config, request)
    length = request.max_length or min(DEFAULT_MAX_LENGTH, shape.positions or DEFAULT_MAX_LENGTH)
    target = find_target(request)
    planner, precision = _planner(request, config, length, target)
    footprint, setup = planner.footprint, planner.footprint.setup
    fused = isinstance(footprint, FusedFootprint)
    rows = -(-request.batch_size // request.nproc) if fused else 1
    choice = planner.choose(min(rows * length, footprint.tiling.micro_batch_tokens), granule=length)

    step_bytes, policy = footprint.step_bytes(choice.tokens, choice.saving), choice.saving.name(shape.layers)
    peft = PeftFootprint(setup, footprint.tiling, length)
    parts: dict[Literal["mlkit"] | Baseline, MemoryParts] = {
        "mlkit": _parts(footprint, choice.tokens, choice.saving),
        "peft": _parts(peft, choice.tokens, Saving(shape.layers)),
        "peft_checkpointing": _parts(peft, choice.tokens, Saving(0)),
    }
    like_plain = policy == "keep" or (policy == "mixed" and parts["mlkit"].total > parts["peft_checkpointing"].total)
    baseline: Baseline = "peft" if like_plain else "peft_checkpointing"
    result = PlanResult(
        optimization_run_id=save_plan(_settings(request, model, planner, precision, choice)),
        model=model,
        lora_rank=request.lora_rank,
        parameters=shape.parameters,
        trainable_parameters=setup.trainable_parameters,
        device=target.name,
        nproc=request.nproc,
        shard=setup.shards > 1,
        dtype=precision.products,
        weight_dtype=precision.weights,
        quantize="nf4" if setup.quantized else "none",
        max_length=length,
        rows_per_pass=choice.tokens // length,
        path="fused" if fused else "general",
        memory=policy,
        kept_layers=choice.saving.kept_layers,
        basis="estimated",
        peak_bytes=parts["mlkit"].total,
        overhead_bytes=planner.budget.overhead(step_bytes),
        budget_bytes=target.memory,
        offloaded_bytes=choice.saving.offload * footprint.offloaded_bytes(choice.tokens),
        fits=choice.fits,
        max_sequence_length=planner.longest_sequence(),
        baseline=baseline,
        baseline_peak_bytes=parts[baseline].total,
        parts=parts,
        would_fit_with=[] if choice.fits else [*planner.remedies(), *_smallest_card(request, config, length)],
        warnings=progress.warn_all(list(_caveats(model, setup, length))),
    )
    if not request.measure:
        return result
    from lora_ops.planning.measure import with_measurement

    return with_measurement(result, request, config, planner, choice, progress)


def _checked_shape(model: str, config: Mapping[str, Any], request: PlanRequest) -> Shape:
    shape = Shape.from_config(config)
    if shape.hidden == 1 or shape.vocabulary == 1 or config.get("is_encoder_decoder"):
        raise BadInput(
            "bad_model", f"The config of {model} does not describe a decoder.", "Give a causal language model."
        )
    for target in request.targets if request.targets != [ALL_LINEAR] else ():
        if not any(names_match(target, name) for name in shape.projections):
            hint = f"Choose from {', '.join(shape.projections)}, or use {ALL_LINEAR} alone."
            raise BadInput("unknown_target", f"The model's layers have no linear module named {target}.", hint)
    return shape


def _planner(request: PlanRequest, config: Mapping[str, Any], length: int, target: Target) -> tuple[Planner, Precision]:
    shape = Shape.from_config(config)
    fused = shape.architecture in FUSED_ARCHITECTURES
    precision = choose_precision(request.dtype, request.weight_dtype, target.native_type, stored_type(config))
    precision = precision if fused else precision._replace(weights=precision.products)
    setup = Setup(
        shape=shape,
        device=target.device,
        ranks=ranks_of(shape, None if request.targets == [ALL_LINEAR] else request.targets, request.lora_rank),
        dropout=request.dropout > 0,
        element_size=SIZES[precision.products],
        weight_size=SIZES[precision.weights],
        quantized=request.quantize == "nf4" or is_stored_in_4_bits(config),
        shards=request.nproc if request.shard else 1,
        threads=target.threads,
    )
    footprint = (FusedFootprint if fused else GeneralFootprint)(setup, tiling_for(target.device))
    return Planner(footprint, Budget(target.memory, RUNTIME_BYTES[target.device]), request.memory, length), precision


def _parts(footprint: Footprint, tokens: int, saving: Saving) -> MemoryParts:
    setup, step, loss = footprint.setup, footprint.step_bytes(tokens, saving), footprint.loss_bytes(tokens)
    return MemoryParts(
        weights=setup.weight_bytes,
        adapter=setup.adapter_bytes,
        optimizer=setup.optimizer_bytes,
        activations=step - loss,
        loss=loss,
        total=setup.resident_bytes + step,
    )


def _settings(
    request: PlanRequest, model: str, planner: Planner, precision: Precision, choice: Choice
) -> dict[str, Any]:
    """What `train --plan` takes. Train's limit is for tensors alone, so it is the budget without the overhead."""
    setup = planner.footprint.setup
    policy = choice.saving.name(setup.shape.layers)
    settings = request.model_dump(include={"targets", "dropout", "batch_size", "nproc", "shard"}) | {
        "model": model,
        "rank": request.lora_rank,
        "max_length": planner.longest_row,
        "dtype": precision.products,
        "weight_dtype": precision.weights,
        "quantize": "nf4" if setup.quantized else "none",
        "memory": "auto" if policy == "mixed" else policy,
        "device": request.device if request.device != "auto" else setup.device,
    }
    if request.gpu or request.memory_limit:
        settings["memory_limit"] = max(1, setup.resident_bytes + planner.budget.for_step(setup))
    return settings


def _smallest_card(request: PlanRequest, config: Mapping[str, Any], length: int) -> Iterator[str]:
    for name, card in sorted(CARDS.items(), key=lambda item: item[1].mebibytes):
        target = Target(name, "cuda", card.mebibytes * MIB, "bfloat16")
        if card.has_bfloat16 and _planner(request, config, length, target)[0].fits():
            yield f"--gpu {name}" + " in place of --memory-limit" * bool(request.memory_limit)
            return


def _caveats(model: str, setup: Setup, length: int) -> Iterator[str]:
    shape = setup.shape
    if setup.quantized and shape.experts > 1:
        yield "The experts of a mixture are not quantised, so --quantize saves little."
    if setup.quantized and setup.shards > 1:
        whole = format_bytes(replace(setup, shards=1).weight_bytes)
        yield f"Each rank first holds the 4-bit model on its host ({whole})."
        yield "With --shard, weights are quantised on the CPU, which is slow. A 4-bit checkpoint avoids that."
    if shape.architecture not in KNOWN_ARCHITECTURES:
        yield f"The planner does not know the {shape.architecture} architecture, and takes it to be built like Llama."
    if shape.architecture not in FUSED_ARCHITECTURES:
        yield f"{model} trains on the general path, where the estimate can be 25% off. --measure checks it."
    if shape.positions and length > shape.positions:
        yield f"{model} takes at most {shape.positions:,} tokens, so train will refuse --max-length {length}."
