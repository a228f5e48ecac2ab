"""Data parallelism. Rank 0 runs the loop, the optimizer and every write; all ranks compute gradients.

For each step rank 0 broadcasts the rows and the adapter, and each rank's gradient is summed back to it. That is the
traffic of one all-reduce, and the other ranks need no data file, no optimizer state and no shared disk.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lora_ops.data.examples import Example
from lora_ops.loading.hardware import Hardware
from lora_ops.ranks import broadcast
from lora_ops.training.batches import count_supervised
from lora_ops.training.runner import Runner

_FILLER = Example("filler", np.zeros(2, dtype=np.int32), np.array([False, True]))


class Order(NamedTuple):
    rows: Sequence[Example]
    loss_scale: float | None
    """None to evaluate."""
    seed: int


class ParallelRunner(Runner):
    def __init__(self, model: Any, hardware: Hardware, micro_batch_tokens: int, sharded: bool) -> None:
        super().__init__(model, hardware, micro_batch_tokens)
        self._sharded = sharded
        self._adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._highest_peak = 0

    def backpropagate(self, rows: Sequence[Example], scale: Callable[[Tensor], Tensor]) -> float:
        loss_scale = float(scale(torch.ones((), device=self.hardware.device)))
        return self.carry_out(broadcast(Order(rows, loss_scale, torch.initial_seed())))

    def evaluate(self, rows: Sequence[Example], on_progress: Callable[[int, int], None] | None = None) -> float:
        return self.carry_out(broadcast(Order(rows, None, 0)))

    def peak_bytes(self, optimizer_bytes: int = 0) -> int:
        return max(self._highest_peak, super().peak_bytes(optimizer_bytes))

    def carry_out(self, order: Order) -> float:
        """Do this rank's share, and return the loss of all the rows."""
        rank, loss_scale, supervised = dist.get_rank(), order.loss_scale, count_supervised(order.rows)
        self._exchange([parameter.data for parameter in self._adapter], lambda flat: dist.broadcast(flat, src=0))
        self.model.train(loss_scale is not None)
        torch.manual_seed(order.seed + rank)
        dealt = sorted(order.rows, key=len, reverse=True)
        shares = [self.split(dealt[each :: dist.get_world_size()]) for each in range(dist.get_world_size())]
        # Gathering sharded weights takes every rank, so a rank with fewer passes makes up the number.
        fillers = [[_FILLER]] * (self._sharded * (max(map(len, shares)) - len(shares[rank])))
        if loss_scale is None:
            loss = self.score(shares[rank], supervised)
            self.score(fillers, supervised)
        else:
            loss = self.differentiate(shares[rank], supervised, lambda share: share * loss_scale)
            self.differentiate(fillers, supervised, lambda share: share * 0)
            self._sum_gradients()

        # Last, and over gloo, so that the result of a collective that a rank died in is never used.
        if self.hardware.device.type == "cuda":
            torch.cuda.synchronize()
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(reports, (loss, self.least_saving, super().peak_bytes()))
        losses, savings, peaks = zip(*reports, strict=True)
        self.note_savings(savings)
        self._highest_peak = max(peaks)
        return float(sum(losses))

    def _sum_gradients(self) -> None:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._adapter]
        self._exchange(gradients, lambda flat: dist.reduce(flat, dst=0))
        if dist.get_rank():
            self.model.zero_grad(set_to_none=False)

    @staticmethod
    def _exchange(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        collective(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
