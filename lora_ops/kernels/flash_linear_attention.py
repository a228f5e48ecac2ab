"""Runs the gated delta rule on a GPU with the Triton kernels of flash-linear-attention, all sequences in one call.

Shapes and meanings are as in `reference/delta_rule.py`. The library offers its backward pass only through autograd, so
`delta_rule_backward` runs the forward pass again.

The library pads each sequence to whole chunks and stores a state for every chunk, so very short sequences would cost
many times their share. Where no states go in or out, such sequences are therefore joined, and the first token of each
is given a decay that erases what came before it.
"""

import importlib.util
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from lora_ops.kernels.reference.delta_rule import DeltaRuleInputs
from lora_ops.kernels.rows import Rows, upload
from lora_ops.memory.tiling import DELTA_RULE_CHUNK, MIN_JOINED_TOKENS, ceil_div

ERASING_LOG_DECAY = -30.0
"""This leaves 1e-13 of the state, which is far below a rounding of it. A lower value would cost the sums precision."""


class _Layout(NamedTuple):
    """Describes the joined sequences to the library. It would otherwise work this out while the host waits."""

    cu_seqlens: Tensor
    cu_seqlens_on_host: Tensor
    chunk_indices: Tensor
    """Each row has a chunk's sequence, and its number within that sequence."""
    erasing_tokens: Tensor
    """These are the first tokens of the sequences that were joined to the one before them."""


def delta_rule_forward(
    inputs: DeltaRuleInputs, sequences: Rows, first_states: Tensor | None, returns_states: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the output, (tokens, heads, value_dim), and if it is asked for, each sequence's last state."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # The import takes seconds.

    layout = _layout_of(sequences, may_join=first_states is None and not returns_states)
    log_decay = inputs.log_decay.index_fill(0, layout.erasing_tokens, ERASING_LOG_DECAY)
    out, last_states = chunk_gated_delta_rule(
        inputs.q[None],
        inputs.k[None],
        inputs.v[None],
        g=log_decay[None],
        beta=inputs.beta[None],
        initial_state=first_states,
        output_final_state=returns_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=layout.cu_seqlens,
        cu_seqlens_cpu=layout.cu_seqlens_on_host,
        chunk_indices=layout.chunk_indices,
        chunk_size=DELTA_RULE_CHUNK,
        disable_recompute=torch.is_grad_enabled(),  # The backward pass follows at once, so nothing is held for long.
    )
    return out.squeeze(0), last_states


def delta_rule_backward(
    dout: Tensor, dlast_states: Tensor | None, inputs: DeltaRuleInputs, sequences: Rows, first_states: Tensor | None
) -> tuple[DeltaRuleInputs, Tensor | None]:
    """Return the gradients of the inputs, and of the first states if there are any."""
    with torch.enable_grad():
        inputs = DeltaRuleInputs(*(tensor.detach().requires_grad_() for tensor in inputs))
        first_states = None if first_states is None else first_states.detach().requires_grad_()
        out, last_states = delta_rule_forward(inputs, sequences, first_states, dlast_states is not None)
    results = [out] if last_states is None else [out, last_states]
    dresults = [dout] if dlast_states is None else [dout, dlast_states]
    if first_states is None:
        return DeltaRuleInputs(*torch.autograd.grad(results, inputs, dresults)), None
    dfirst_states, *gradients = torch.autograd.grad(results, [first_states, *inputs], dresults)
    return DeltaRuleInputs(*gradients), dfirst_states


def runs_here() -> bool:
    """Return whether there is a GPU on which the library can train. On Hopper, it refuses a Triton before 3.7.1."""
    if not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return False
    import triton

    is_hopper = not torch.version.hip and torch.cuda.get_device_capability()[0] == 9
    return not (is_hopper and Version(triton.__version__) < Version("3.7.1"))


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # A later training step may be given the cached tensors, and must be able to save them.
def _layout_of(sequences: Rows, may_join: bool) -> _Layout:
    """Work out a call's layout on the host. The cache lets all layers use one upload of it."""
    *starts, tokens = sequences.cu_seqlens
    bounds = [0]
    erasing_tokens = []
    for start in starts[1:]:
        if may_join and start - bounds[-1] < MIN_JOINED_TOKENS:
            erasing_tokens.append(start)
        else:
            bounds.append(start)
    bounds.append(tokens)

    chunk_counts = [ceil_div(stop - start, DELTA_RULE_CHUNK) for start, stop in pairwise(bounds)]
    chunk_indices = [(sequence, chunk) for sequence, count in enumerate(chunk_counts) for chunk in range(count)]
    on_host = torch.tensor(bounds, dtype=torch.int64, device="cpu")
    return _Layout(
        cu_seqlens=upload(on_host, sequences.device),
        cu_seqlens_on_host=on_host,
        chunk_indices=upload(np.array(chunk_indices, np.int64), sequences.device),
        erasing_tokens=upload(np.array(erasing_tokens, np.int64), sequences.device),
    )
