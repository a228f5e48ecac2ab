"""Computes a MoE's grouped matmuls, one expert after another. `grouped.py` describes the operands.

Each function's last argument is the matmul that it is built from. A back end without grouped kernels passes in its own.
"""

from torch import Tensor

from lora_ops.kernels import matmul
from lora_ops.kernels.grouped import ExpertMatrices, LowRank, Section
from lora_ops.kernels.matmul import AddLinear, upcast


def grouped_linear(
    x: Tensor,
    weights: ExpertMatrices,
    section: Section,
    scale: float,
    bias: Tensor | None,
    low_rank: LowRank | None,
    add_linear: AddLinear = matmul.add_linear,
) -> Tensor:
    """Return scale·x·Wᵀ + u·Bᵀ + bias, (rows, out), where each row of x, (rows, in), takes its own expert's matrices.

    `bias` is (experts, out).
    """
    y = x.new_zeros(len(x), weights.outputs)
    for expert, rows in section.on_host:
        expert_y = y[rows]
        if low_rank:
            add_linear(expert_y, low_rank.u[rows], low_rank.b[expert])
        add_linear(expert_y, x[rows], weights.dense(expert), scale)
        if bias is not None:
            expert_y.add_(bias[expert])
    return y


def grouped_outer(
    wide: Tensor, narrow: Tensor, section: Section, total: Tensor, add_linear: AddLinear = matmul.add_linear
) -> None:
    """Add wideᵀ·narrow over each expert's rows to that expert's part of `total`, which is how dA and dB are summed.

    `wide` is (rows, width) and `narrow` is (rows, rank). `total` is (experts, width, rank) in float32, and may be
    a transposed view.
    """
    for expert, rows in section.on_host:
        add_linear(total[expert].T, narrow[rows].T, wide[rows].T)


def add_by_token(rows: Tensor, section: Section, total: Tensor) -> None:
    """Add each of the rows, (rows, hidden), to its token in `total`, which is (tokens, hidden) in float32."""
    total.index_add_(0, section.tokens, upcast(rows))
