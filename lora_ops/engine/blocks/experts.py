"""Computes both passes of one projection of all a MoE's experts, with their adapters, on rows sorted by expert.

The formulas are those of `projection.py`, with each row taking its own expert's W, A and B. So W + s·BA is never built.
Here u includes the adapter's scale, u = s·x·Aᵀ. PEFT has no dropout for adapters on experts.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lora_ops.engine.blocks.projection import Lora
from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.interface import Kernels


@dataclass(frozen=True)
class ExpertProjection:
    """Applies the experts' stacked frozen matrices, and their adapter if they have one."""

    weights: Callable[[], ExpertMatrices]
    """This returns the frozen matrices, which are fetched for each matmul as those of a `FrozenLinear` are."""
    bias: Tensor | None
    """The biases are (experts, out)."""
    lora: Lora | None

    def forward(self, x: Tensor, section: Section, kernels: Kernels) -> tuple[Tensor, Tensor | None]:
        """Return y, (rows, out), for x, (rows, in), and u if there is an adapter."""
        if self.lora is None:
            return kernels.grouped_linear(x, self.weights(), section, 1.0, self.bias, None), None
        a, b = self.lora.matrices
        u = kernels.grouped_linear(x, ExpertMatrices(a), section, self.lora.scale, None, None)
        return kernels.grouped_linear(x, self.weights(), section, 1.0, self.bias, LowRank(u, b)), u

    def backward(self, dy: Tensor, x: Tensor, u: Tensor | None, section: Section, kernels: Kernels) -> Tensor:
        """Add to the adapter's gradients, and return dx. If u is None, it is recomputed."""
        if self.lora is None:
            return kernels.grouped_linear(dy, self.weights().transposed(), section, 1.0, None, None)
        a, b = self.lora.matrices
        da, db = self.lora.gradient_sums
        if u is None:
            u = kernels.grouped_linear(x, ExpertMatrices(a), section, self.lora.scale, None, None)
        du = kernels.grouped_linear(dy, ExpertMatrices(b, is_transposed=True), section, self.lora.scale, None, None)
        kernels.grouped_outer(dy, u, section, db)
        kernels.grouped_outer(x, du, section, da.mT)
        return kernels.grouped_linear(dy, self.weights().transposed(), section, 1.0, None, LowRank(du, a.mT))
