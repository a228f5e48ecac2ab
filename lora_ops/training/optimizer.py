"""AdamW over the adapter, with clipping and, for float16, loss scaling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_ops.loading.hardware import Hardware
from mlkit_core.errors import BadInput


@dataclass(frozen=True)
class OptimizerConfig:
    weight_decay: float
    max_grad_norm: float


class Optimizer:
    def __init__(self, model: Any, config: OptimizerConfig, hardware: Hardware) -> None:
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self._max_norm = config.max_grad_norm or math.inf
        self._adamw = torch.optim.AdamW(self.parameters.values(), weight_decay=config.weight_decay, fused=True)
        # Allocated once, so that every step needs the same memory.
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    @property
    def trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients; return their norm. In float16 a step that overflowed is skipped."""
        self.scaler.unscale_(self._adamw)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_norm)
        self._adamw.param_groups[0]["lr"] = learning_rate
        self.scaler.step(self._adamw)
        self.scaler.update()
        self._adamw.zero_grad(set_to_none=False)
        return float(norm)

    def is_finite(self) -> bool:
        return bool(torch.stack([parameter.isfinite().all() for parameter in self.parameters.values()]).all())

    def weights(self) -> dict[str, Tensor]:
        return {f"weight/{name}": parameter.detach() for name, parameter in self.parameters.items()}

    def moments(self) -> dict[str, Tensor]:
        states = ((name, self._adamw.state.get(parameter, {})) for name, parameter in self.parameters.items())
        return {f"{part}/{name}": tensor for name, state in states for part, tensor in state.items()}

    def own_bytes(self) -> int:
        """Of the gradients and the moments."""
        return sum(tensor.nbytes for tensor in (*self.parameters.values(), *self.moments().values()))

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Take back what `weights` and `moments` gave."""
        if missing := self.weights().keys() - tensors.keys():
            message = f"The checkpoint has no {min(missing).partition('/')[2]}."
            raise BadInput("bad_checkpoint", message, "Restore it, or begin again with --overwrite.")
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            if (parameter := self.parameters.get(name)) is None:
                continue  # an adapter on a vision tower, which text never trained
            if part == "weight":
                parameter.detach().copy_(tensor)
            else:
                self._adamw.state[parameter][part] = tensor.to(parameter.device, copy=True)
