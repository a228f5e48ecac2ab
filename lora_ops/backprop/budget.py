"""How much memory a step may take."""

from typing import Any

import torch

from lora_ops.planning.footprint import TRAINING_COPIES
from lora_ops.planning.host import available_host_bytes

USABLE_SHARE = 0.85
"""The rest of the free memory is left for fragmentation and the libraries' workspaces."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(USABLE_SHARE * available_host_bytes())
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))


def step_budget(model: Any, memory_limit: int | None) -> int:
    """The bytes left for activations, once the weights, the gradients and an AdamW state have theirs."""
    parameters = list(model.parameters())
    training = TRAINING_COPIES * sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    if memory_limit is None:
        return int(free_bytes(model.device) - training)
    return int(memory_limit - training - sum(parameter.nbytes for parameter in parameters))
