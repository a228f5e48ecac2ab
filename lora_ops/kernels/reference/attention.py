"""Computes causal attention over the sequences of a packed batch, one block of queries at a time.

q is (tokens, heads, head_dim), and k and v are (tokens, kv_heads, head_dim). The forward pass returns the output and
`lse`, the log-sum-exp of each query's scores. Only the backward pass of the same back end may read `lse`.

A block is computed in one of three ways: by PyTorch's fused CPU kernel, by SDPA on a GPU, or from explicit scores where
neither of those can apply a softcap or sinks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_ops.kernels.matmul import accumulation_dtype, upcast
from lora_ops.kernels.rows import AttentionOptions, Rows
from lora_ops.kernels.torch_operators import cpu_attention_backward, cpu_attention_forward
from lora_ops.memory.tiling import SCORED_QUERIES

MASKED_QUERIES = 256
"""A block that needs a mask has this many queries. That keeps the mask small, and skips keys that none sees."""
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""This leaves out cuDNN, which builds a plan for each new length. Nearly every sequence has a new length."""


class Block(NamedTuple):
    """Selects consecutive queries of one sequence from the batch, and the keys that they can see."""

    queries: slice
    keys: slice | Tensor
    mask: Tensor | None
    """This (queries, keys) mask is added to the scores. A block without one is square and causal."""


class _Implementation(NamedTuple):
    """Holds the two passes over one block. Their tensors are (1, heads, tokens, head_dim)."""

    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]
    stores_scores: bool = False
    """If this is true, the passes hold all of a block's scores, so every block must be small."""


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return attention's output (tokens, heads, head_dim) and the log-sum-exp of its scores (heads, tokens)."""
    implementation = choose_implementation(q, options)
    tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty(heads, tokens, dtype=accumulation_dtype(q.dtype))
    for queries, keys, mask in _blocks(sequences, options.window, working_dtype(q), implementation.stores_scores):
        block_out, block_lse = implementation.forward(*heads_first(q[queries], k[keys], v[keys]), mask, options)
        out[queries] = tokens_first(block_out)
        lse[:, queries] = block_lse[0]
    return apply_sinks(out, lse, options.sinks)


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, sequences: Rows, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, given the inputs and the results of `attention_forward`."""
    implementation = choose_implementation(q, options)
    dq = q.new_empty(q.shape)
    # Many blocks add to the gradient of one key, and a 16-bit sum would be rounded after each of them.
    dk = k.new_zeros(k.shape, dtype=accumulation_dtype(k.dtype))
    dv = v.new_zeros(v.shape, dtype=accumulation_dtype(v.dtype))
    for queries, keys, mask in _blocks(sequences, options.window, working_dtype(q), implementation.stores_scores):
        inputs = heads_first(dout[queries], q[queries], k[keys], v[keys], out[queries])
        block_dq, block_dk, block_dv = implementation.backward(*inputs, lse[None, :, queries], mask, options)
        dq[queries] = tokens_first(block_dq)
        dk[keys] += tokens_first(block_dk)
        dv[keys] += tokens_first(block_dv)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Correct the output, in place, and the log-sum-exp of an attention that was computed without its sinks.

    A sink only enlarges the softmax's denominator. Given the corrected results, the usual backward pass is exact.
    """
    if sinks is None:
        return out, lse
    lse_with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    correction = (lse - lse_with_sinks).exp_()  # (heads, tokens)
    return out.mul_(correction.T[:, :, None]), lse_with_sinks


def choose_implementation(q: Tensor, options: AttentionOptions) -> _Implementation:
    # Sinks need the log-sum-exp, which the CPU kernel returns and SDPA does not.
    has_sinks_on_gpu = options.sinks is not None and not q.is_cpu
    if options.softcap or has_sinks_on_gpu:
        return _Implementation(_explicit_forward, _explicit_backward, stores_scores=True)
    if q.is_cpu:
        return _Implementation(_cpu_forward, _cpu_backward)
    return _Implementation(_sdpa_forward, _sdpa_backward)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Sequence[Tensor]:
    return cpu_attention_forward(q, k, v, mask, options.scale)


def _cpu_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    options: AttentionOptions,
) -> Sequence[Tensor]:
    return cpu_attention_backward(dout, q, k, v, out, lse, mask, options.scale)


def _sdpa_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions) -> Sequence[Tensor]:
    """Return SDPA's output, and a placeholder for the log-sum-exp, which SDPA does not return."""
    # The KV heads are repeated because, with enable_gqa, float32 falls back to a kernel that stores all the scores.
    heads_per_kv_head = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(heads_per_kv_head, dim=1)
    v = v.repeat_interleave(heads_per_kv_head, dim=1)
    with sdpa_kernel(SDPA_BACKENDS):
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, scale=options.scale)
    return out, out.new_zeros(1)


def _sdpa_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    options: AttentionOptions,
) -> Sequence[Tensor]:
    """Run SDPA again under autograd, since the forward pass could not save its log-sum-exp."""
    with torch.enable_grad():
        q, k, v = (part.detach().requires_grad_() for part in (q, k, v))
        recomputed_out = _sdpa_forward(q, k, v, mask, options)[0]
        return torch.autograd.grad(recomputed_out, (q, k, v), dout)


def _scores(q: Tensor, k: Tensor, options: AttentionOptions) -> Tensor:
    """Return the scaled and softcapped scores (1, heads, queries, keys), without the mask."""
    scores = upcast(_stack_by_kv_head(q, k) @ k.mT).view(*q.shape[:3], -1).mul_(options.scale)
    if options.softcap:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    return scores


def _explicit_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: AttentionOptions) -> Sequence[Tensor]:
    scores = _scores(q, k, options).add_(mask)
    lse = scores.logsumexp(dim=3)
    probabilities = scores.sub_(lse[..., None]).exp_().to(v.dtype)
    return (_stack_by_kv_head(probabilities, v) @ v).view(q.shape), lse


def _explicit_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor, options: AttentionOptions
) -> Sequence[Tensor]:
    scores = _scores(q, k, options)
    probabilities = (scores + mask).sub_(lse[..., None]).exp_()
    dv = _stack_by_kv_head(probabilities.to(v.dtype), v).mT @ _stack_by_kv_head(dout, v)

    # The softmax's backward pass is dscores = probabilities · (dprobabilities - dout·out).
    dscores = upcast(_stack_by_kv_head(dout, v) @ v.mT).view(scores.shape)
    dscores.sub_(torch.linalg.vecdot(upcast(dout), upcast(out))[..., None]).mul_(probabilities).mul_(options.scale)
    if options.softcap:
        # The softcap's derivative is 1 - (score / softcap)².
        dscores.mul_(scores.div_(options.softcap).square_().neg_().add_(1))
    dscores = _stack_by_kv_head(dscores.to(q.dtype), k)
    dq = (dscores @ k).view(q.shape)
    dk = dscores.mT @ _stack_by_kv_head(q, k)
    return dq, dk, dv


def _stack_by_kv_head(x: Tensor, kv: Tensor) -> Tensor:
    """Reshape (1, heads, queries, n) to (1, kv_heads, heads per KV head · queries, n), for matmuls with `kv`."""
    return x.reshape(1, kv.shape[1], -1, x.shape[3])


def _blocks(sequences: Rows, window: int | None, dtype: torch.dtype, stores_scores: bool) -> Iterator[Block]:
    """Yield blocks that together hold each query of the batch once."""
    block_size = SCORED_QUERIES if stores_scores else MASKED_QUERIES
    for index, span in enumerate(sequences.spans):
        # A position counts from the sequence's first token, shared or not. The batch index of one of its own tokens is
        # `offset` plus that token's position.
        prefix_length = sequences.shared_by(index)
        offset = span.start - prefix_length
        length = span.stop - offset
        visible_keys = min(window or length, length)

        first_masked_query = prefix_length
        if not prefix_length and not stores_scores:
            # Until the window starts to slide, a fused kernel's own causal mask is all that is needed.
            causal_square = slice(offset, offset + visible_keys)
            yield Block(causal_square, causal_square, None)
            first_masked_query = visible_keys

        for first_query in range(first_masked_query, length, block_size):
            end = min(first_query + block_size, length)
            first_key = max(0, first_query - visible_keys + 1)
            diagonal = first_query - first_key  # On this diagonal of the block, each query meets its own key.
            is_visible = torch.ones(end - first_query, end - first_key, dtype=torch.bool, device=sequences.device)
            is_visible.tril_(diagonal).triu_(diagonal - visible_keys + 1)
            mask = torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, -torch.inf)

            queries = slice(offset + first_query, offset + end)
            if prefix_length:
                yield Block(queries, sequences.indices[index][first_key:end], mask)
            else:
                yield Block(queries, slice(offset + first_key, offset + end), mask)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """Turn each (tokens, heads, head_dim) tensor into (1, heads, tokens, head_dim), in the working dtype."""
    return [tensor.to(working_dtype(tensor)).transpose(0, 1)[None] for tensor in tensors]


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to compute in. On a CPU, float32 attention beats 16 bits, even with native bfloat16."""
    return accumulation_dtype(tensor.dtype) if tensor.is_cpu else tensor.dtype


def tokens_first(tensor: Tensor) -> Tensor:
    """View (1, heads, tokens, head_dim) as (tokens, heads, head_dim)."""
    return tensor[0].transpose(0, 1)
