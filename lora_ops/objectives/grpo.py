"""Group relative policy optimization: a reply's advantage is how far its reward exceeds its group's mean."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lora_ops.data.examples import ADVANTAGES, REFERENCE_LOG_PROBS, Example
from lora_ops.objectives.interface import Loss, Objective, Totals
from lora_ops.objectives.on_policy import policy_gradient_loss, token_inputs

if TYPE_CHECKING:
    from torch import Tensor


class Grpo(Objective):
    data_kind = "prompts"
    default_lr = 2e-4
    default_beta = 0.0
    main_metric = "reward"
    higher_is_better = True

    def loss(self, examples: Sequence[Example], log_probs: Sequence["Tensor"], totals: Totals) -> Loss:
        import torch

        policy = torch.cat(list(log_probs))
        costs = -token_inputs(examples, ADVANTAGES, like=policy)
        if not self.beta:
            return policy_gradient_loss(examples, policy, costs, totals)

        # This estimate of the KL divergence from the reference model is never negative.
        difference = token_inputs(examples, REFERENCE_LOG_PROBS, like=policy) - policy
        kl = difference.expm1() - difference
        loss = policy_gradient_loss(examples, policy, costs + self.beta * kl, totals)
        return Loss(loss.value, loss.metrics | {"kl": kl.sum() / totals.supervised_tokens})
