"""What GRPO and distillation have in common.

Each trains on replies that the model has just sampled, and makes a token likelier in proportion to its advantage.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lora_ops.data.examples import SAMPLER_LOG_PROBS, Example, sequences_of
from lora_ops.objectives.interface import Loss, Totals

if TYPE_CHECKING:
    from torch import Tensor


def token_inputs(examples: Sequence[Example], name: str, like: "Tensor") -> "Tensor":
    """Return a loss input for all the examples' supervised tokens, (tokens,), with the dtype and device of `like`."""
    import torch

    on_host = torch.cat([torch.from_numpy(sequence.loss_inputs[name]) for sequence in sequences_of(examples)])
    if like.is_cuda:  # A copy from pinned memory does not make the host wait for the forward pass.
        on_host = on_host.pin_memory()
    return on_host.to(like.device, non_blocking=True).to(like.dtype)


def policy_gradient_loss(examples: Sequence[Example], policy: "Tensor", costs: "Tensor", totals: Totals) -> Loss:
    """Return what these tokens add to their step's mean cost, with the gradient of that mean's expectation.

    `policy` has the tokens' log-probabilities, and `costs` what each token costs. Both are (tokens,).
    """
    # The importance ratio is 1, since the model has not changed since it sampled. Its gradient is that of `policy`.
    ratios = (policy - policy.detach()).exp()
    gaps = (policy.detach() - token_inputs(examples, SAMPLER_LOG_PROBS, like=policy)).abs()
    return Loss(
        (costs * ratios).sum() / totals.supervised_tokens,
        metrics={"log_prob_gap": gaps.sum() / totals.supervised_tokens},
    )
