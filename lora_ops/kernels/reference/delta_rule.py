"""Computes the gated delta rule, the linear attention of Gated DeltaNet, over sequences that lie end to end.

Each head keeps a state S, (key_dim, value_dim). Each token first decays S, then writes k·wᵀ to it with w = β·(v - Sᵀk),
and then reads Sᵀq. A sequence may start from a given state, and its last state may be returned. The states of all the
sequences are (sequences, heads, key_dim, value_dim), in at least float32.

The tokens are taken a chunk at a time. The backward pass finds the state before each chunk again, and then runs one
chunk at a time under autograd, from the last to the first. Its memory traffic therefore grows linearly with the length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.kernels.matmul import accumulation_dtype, new_like, upcast
from lora_ops.kernels.rows import Rows
from lora_ops.memory.tiling import DELTA_RULE_CHUNK

NORM_EPS = 1e-6


class DeltaRuleInputs(NamedTuple):
    """Holds the delta rule's inputs for some tokens, or the gradients of those inputs."""

    q: Tensor
    """The queries are (tokens, key_heads, key_dim), and not yet normalized. Several heads may share each of them."""
    k: Tensor
    v: Tensor
    """The values are (tokens, heads, value_dim)."""
    beta: Tensor
    """This is the strength of each write, (tokens, heads), in at least float32."""
    log_decay: Tensor
    """This is the logarithm of the factor by which each token decays the state, in the shape and dtype of beta."""

    def at(self, tokens: slice | Tensor) -> "DeltaRuleInputs":
        """Return the part of each tensor that belongs to these tokens."""
        return DeltaRuleInputs(*(tensor[tokens] for tensor in self))


def delta_rule_forward(
    inputs: DeltaRuleInputs, sequences: Rows, first_states: Tensor | None, returns_states: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the output, (tokens, heads, value_dim), and if it is asked for, each sequence's last state.

    The sequences share no prefixes. Without `first_states`, each starts from zeros.
    """
    out = new_like(inputs.v)
    last_states = []
    for sequence, span in enumerate(sequences.spans):
        state = _state_of(sequence, first_states, inputs)
        for chunk in _chunks_of(span):
            out[chunk], state = _run_one_sequence(inputs.at(chunk), state)
        if returns_states:
            last_states.append(state)
    return out, torch.stack(last_states) if returns_states else None


def delta_rule_backward(
    dout: Tensor, dlast_states: Tensor | None, inputs: DeltaRuleInputs, sequences: Rows, first_states: Tensor | None
) -> tuple[DeltaRuleInputs, Tensor | None]:
    """Return the gradients of the inputs, and of the first states if there are any."""
    gradients = DeltaRuleInputs(*map(new_like, inputs))
    dfirst_states = None if first_states is None else new_like(first_states)
    for sequence, span in enumerate(sequences.spans):
        chunks = _chunks_of(span)
        states = [_state_of(sequence, first_states, inputs)]
        for chunk in chunks[:-1]:
            states.append(_run_one_sequence(inputs.at(chunk), states[-1])[1])

        dstate = _state_of(sequence, dlast_states, inputs)
        for chunk in reversed(chunks):
            with torch.enable_grad():
                state, *leaves = (tensor.detach().requires_grad_() for tensor in (states.pop(), *inputs.at(chunk)))
                results = _run_one_sequence(DeltaRuleInputs(*leaves), state)
            dstate, *dleaves = torch.autograd.grad(results, [state, *leaves], [upcast(dout[chunk]), dstate])
            for gradient, dleaf in zip(gradients, dleaves, strict=True):
                gradient[chunk] = dleaf
        if dfirst_states is not None:
            dfirst_states[sequence] = dstate
    return gradients, dfirst_states


def run_chunk(inputs: DeltaRuleInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, (sequences, tokens, heads, value_dim), and the states after the last token.

    Here each input has a first axis for the sequences, which are all equally long. A token's w depends on those before
    it, so all of them together are the solution of one triangular system.
    """
    q, k, v, beta, log_decay = (upcast(tensor).transpose(1, 2) for tensor in inputs)
    heads = v.shape[1]
    q = _unit_vectors(q, heads) * q.shape[3] ** -0.5
    k = _unit_vectors(k, heads)

    total_decay = log_decay.cumsum(dim=2)[..., None]
    decay_since_start = total_decay.exp()
    # decay_between[i, j] is by how much token j's write has decayed when token i comes, and zero if j comes later.
    decay_between = (total_decay - total_decay.mT).tril().exp().tril()
    writes = beta[..., None] * (v - decay_since_start * (k @ states))
    if q.shape[2] > 1:
        overlaps = beta[..., None] * decay_between * (k @ k.mT)
        writes = torch.linalg.solve_triangular(overlaps, writes, upper=False, unitriangular=True)
    out = decay_since_start * (q @ states) + (decay_between * (q @ k.mT)) @ writes
    keys_at_end = k * (total_decay[:, :, -1:] - total_decay).exp()
    return out.transpose(1, 2), (keys_at_end.mT @ writes).addcmul_(decay_since_start[:, :, -1:], states)


def _run_one_sequence(inputs: DeltaRuleInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    out, states = run_chunk(DeltaRuleInputs(*(tensor[None] for tensor in inputs)), state[None])
    return out.squeeze(0), states.squeeze(0)


def _unit_vectors(x: Tensor, heads: int) -> Tensor:
    """Normalize queries or keys, (sequences, key_heads, tokens, key_dim), and repeat them for all the heads."""
    x = x * torch.rsqrt(x.square().sum(dim=3, keepdim=True) + NORM_EPS)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def _state_of(sequence: int, states: Tensor | None, inputs: DeltaRuleInputs) -> Tensor:
    """Return one sequence's part of the states or of their gradient, or zeros if there are none."""
    if states is not None:
        return states[sequence]
    _, heads, value_dim = inputs.v.shape
    return inputs.v.new_zeros(heads, inputs.k.shape[2], value_dim, dtype=accumulation_dtype(inputs.v.dtype))


def _chunks_of(span: slice) -> list[slice]:
    starts = range(span.start, span.stop, DELTA_RULE_CHUNK)
    return [slice(start, min(start + DELTA_RULE_CHUNK, span.stop)) for start in starts]
