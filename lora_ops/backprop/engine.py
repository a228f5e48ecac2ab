"""Chooses a path and a memory policy for each batch, and runs it."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from lora_ops.backprop.budget import step_budget
from lora_ops.backprop.description import Compute, Decoder, Unsupported
from lora_ops.backprop.fused import fused_hidden_states
from lora_ops.backprop.general import (
    checkpointable_layers,
    general_hidden_states,
    read_head,
    require_separable_head,
)
from lora_ops.backprop.head import Scores
from lora_ops.backprop.packing import PackedBatch
from lora_ops.backprop.reading import read_decoder
from lora_ops.choices import Backend, MemoryPolicy
from lora_ops.kernels.selection import Selection, select_kernels
from lora_ops.planning.footprint import Footprint, GeneralFootprint
from lora_ops.planning.shape import Shape
from lora_ops.planning.tiling import tiling_for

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


class Engine:
    """Runs a transformers causal language model that has adapters in it."""

    def __init__(self, model: Any, memory: MemoryPolicy, backend: Backend, memory_limit: int | None) -> None:
        self.model = model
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
            kept_layers=0 if memory == "recompute" else self.shape.layers,
        )
        self._head_is_separable = False

    def score(self, batch: PackedBatch, entropy: bool) -> Scores:
        decoder = self.choose_path()
        kernels, reason = self._select_kernels()
        compute = Compute(kernels, self._compute_type(), tiling_for(self.model.device.type))
        kept_layers = self._layers_to_keep(decoder, len(batch.token_ids))
        self.report = replace(self.report, backend=kernels.name, backend_reason=reason, kept_layers=kept_layers)
        # Triton launches on the current GPU.
        with torch.cuda.device(self.model.device if self.model.device.type == "cuda" else -1):
            if decoder:
                hidden = fused_hidden_states(self.model, decoder, batch, compute, kept_layers)
            else:
                hidden = general_hidden_states(self.model, batch, kept_layers)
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
        ranks = [sum(len(adapter.a) for adapter in layer.adapters) for layer in decoder.layers] if decoder else [0]
        return (Footprint if decoder else GeneralFootprint)(
            shape=self.shape,
            tiling=tiling_for(self.model.device.type),
            element_size=self.model.dtype.itemsize,
            rank_sum=max(ranks),
        )

    def _layers_to_keep(self, decoder: Decoder | None, tokens: int) -> int:
        if not torch.is_grad_enabled():
            return self.report.kept_layers
        if self.memory == "keep" or not (decoder or checkpointable_layers(self.model)):
            return self.shape.layers
        if self.memory == "recompute":
            return 0
        return self.footprint(decoder).layers_to_keep(tokens, step_budget(self.model, self.memory_limit))

    def _select_kernels(self) -> Selection:
        return select_kernels(self.backend, self.model.device, self._compute_type())

    def _compute_type(self) -> torch.dtype:
        device_type = self.model.device.type
        own_type: torch.dtype = self.model.dtype
        autocasts = torch.is_autocast_enabled(device_type) and own_type != torch.float64
        return torch.get_autocast_dtype(device_type) if autocasts else own_type
