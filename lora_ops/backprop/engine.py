"""Chooses a path and a memory policy for each batch, and runs it."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from lora_ops.backprop.budget import step_budget
from lora_ops.backprop.description import Compute, Decoder, Unsupported
from lora_ops.backprop.frozen import shard_count
from lora_ops.backprop.fused import fused_hidden_states
from lora_ops.backprop.general import (
    checkpointable_layers,
    general_hidden_states,
    read_head,
    require_separable_head,
)
from lora_ops.backprop.head import Scores
from lora_ops.backprop.packing import PackedBatch
from lora_ops.backprop.prefixes import share_prefixes
from lora_ops.backprop.reading import read_decoder
from lora_ops.choices import Backend, MemoryPolicy
from lora_ops.kernels.selection import Selection, select_kernels
from lora_ops.memory.autograd import GeneralFootprint
from lora_ops.memory.footprint import Footprint, Saving
from lora_ops.memory.fused import FusedFootprint
from lora_ops.memory.setup import Setup
from lora_ops.memory.shape import Shape
from lora_ops.memory.tiling import tiling_for

Path = Literal["fused", "general", "stock"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What the latest call with labels ran on, and why."""

    path: Path
    path_reason: str
    backend: Literal["torch", "triton"]
    backend_reason: str
    layers: int
    kept_layers: int
    offloaded: bool = False


class Engine:
    """Runs a transformers causal language model that has adapters in it."""

    def __init__(
        self, model: Any, memory: MemoryPolicy, backend: Backend, memory_limit: int | None, dtype: torch.dtype | None
    ) -> None:
        self.model = model
        self.dtype = dtype
        self.memory = memory
        self.backend = backend
        self.memory_limit = memory_limit
        self.shape = Shape.from_config(model.config.get_text_config().to_dict())
        kernels, reason = self._select_kernels()
        self.report = Report(
            path="fused",
            path_reason="",
            backend=kernels.name,
            backend_reason=reason,
            layers=self.shape.layers,
            kept_layers=self.shape.layers if memory in ("auto", "keep") else 0,
        )
        self._head_is_separable = False

    def score(self, batch: PackedBatch, entropy: bool) -> Scores:
        decoder = self.choose_path()
        kernels, reason = self._select_kernels()
        compute = Compute(kernels, self._compute_type(), tiling_for(self.model.device.type))
        if decoder and not decoder.drops_out:
            batch = share_prefixes(batch)
        saving = self._saving(decoder, len(batch.token_ids))
        self.report = replace(
            self.report,
            backend=kernels.name,
            backend_reason=reason,
            kept_layers=saving.kept_layers,
            offloaded=saving.offload,
        )
        # Triton launches on the current GPU.
        with torch.cuda.device(self.model.device if self.model.device.type == "cuda" else -1):
            if decoder:
                hidden = fused_hidden_states(
                    self.model, decoder, batch, compute, saving, self.dtype or self.model.dtype
                )
            else:
                hidden = general_hidden_states(self.model, batch, saving)
            return read_head(self.model).score(hidden, batch.targets, compute, entropy)

    def choose_path(self) -> Decoder | None:
        """The decoder for the fused path, or None for the general one. Raises `Unsupported` if neither fits."""
        if not getattr(self.model.config, "is_causal", True):
            raise Unsupported("the model's attention is not causal")
        try:
            decoder = read_decoder(self.model)
        except Unsupported as reason:
            if not self._head_is_separable:
                require_separable_head(self.model)
                self._head_is_separable = True
            self.take_path("general", str(reason))
            return None
        self.take_path("fused", f"the {self.model.config.model_type} architecture has a hand-derived backward")
        return decoder

    def take_path(self, path: Path, reason: str) -> None:
        if path != "fused" and reason != self.report.path_reason:
            what = "its general path" if path == "general" else "the model's own forward pass, with full logits"
            warnings.warn(f"mlkit is using {what}, because {reason}.", stacklevel=2)
        self.report = replace(self.report, path=path, path_reason=reason)

    def footprint(self, decoder: Decoder | None) -> Footprint:
        ranks = dict.fromkeys(self.shape.projections, 0 if decoder else 1)
        for layer in decoder.layers if decoder else ():
            for name, projection in layer.projections.items():
                key, rank = f"{name}_proj", len(projection.adapter.a) if projection.adapter else 0
                ranks[key] = max(ranks[key], rank)
        setup = Setup(
            shape=self.shape,
            device=self.model.device.type,
            ranks=ranks,
            dropout=decoder.drops_out if decoder else True,
            element_size=(self.dtype or self.model.dtype).itemsize,
            weight_size=self.model.dtype.itemsize,
            quantized=getattr(self.model, "is_loaded_in_4bit", False),
            shards=shard_count(self.model),
            threads=torch.get_num_threads(),
        )
        return (FusedFootprint if decoder else GeneralFootprint)(setup, tiling_for(setup.device))

    def _saving(self, decoder: Decoder | None, tokens: int) -> Saving:
        if not torch.is_grad_enabled():
            return Saving(self.report.kept_layers, self.report.offloaded)
        if not (decoder or checkpointable_layers(self.model)):
            return Saving(self.shape.layers)
        if self.memory != "auto":
            return Saving.of(self.memory, self.shape.layers)
        return self.footprint(decoder).fastest_saving(tokens, step_budget(self.model, self.memory_limit))

    def _select_kernels(self) -> Selection:
        return select_kernels(self.backend, self.model.device, self._compute_type())

    def _compute_type(self) -> torch.dtype:
        device_type = self.model.device.type
        own_type: torch.dtype = self.dtype or self.model.dtype
        autocasts = torch.is_autocast_enabled(device_type) and own_type != torch.float64
        return torch.get_autocast_dtype(device_type) if autocasts else own_type
