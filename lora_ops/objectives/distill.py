"""On-policy distillation: a token's advantage is the teacher's log-probability of it, less the student's.

The loss is then an estimate of the KL divergence from the student to the teacher, for each sampled token.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lora_ops.data.examples import TEACHER_LOG_PROBS, Example
from lora_ops.objectives.interface import Loss, Objective, Totals
from lora_ops.objectives.on_policy import policy_gradient_loss, token_inputs

if TYPE_CHECKING:
    from torch import Tensor


class Distill(Objective):
    data_kind = "prompts"
    default_lr = 2e-4
    main_metric = "kl"

    def loss(self, examples: Sequence[Example], log_probs: Sequence["Tensor"], totals: Totals) -> Loss:
        import torch

        policy = torch.cat(list(log_probs))
        costs = policy.detach() - token_inputs(examples, TEACHER_LOG_PROBS, like=policy)
        return policy_gradient_loss(examples, policy, costs, totals)
