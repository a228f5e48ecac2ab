"""Lets the tokens of one image attend to each other in both directions, as Gemma 3 and Gemma 4 do.

Every back end's attention is causal. It runs on the whole batch as usual, and the results for the images' queries are
then replaced, a block at a time. Shapes are as in `attention.py`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lora_ops.kernels.reference.attention import (
    MASKED_QUERIES,
    Block,
    choose_implementation,
    heads_first,
    tokens_first,
    working_dtype,
)
from lora_ops.kernels.rows import AttentionBackward, AttentionOptions, Rows


def attend_within_images(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Rows, images: Sequence[slice], options: AttentionOptions
) -> None:
    """Correct causal attention's output in place. `images` are the stretches of the batch that hold an image."""
    forward = choose_implementation(q, options).forward
    for queries, keys, mask in _blocks(sequences, images, options.window, working_dtype(q)):
        block_out, _ = forward(*heads_first(q[queries], k[keys], v[keys]), mask, options)
        out[queries] = tokens_first(block_out)


def backward_with_images(
    causal_backward: AttentionBackward,
    images: Sequence[slice],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    sequences: Rows,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. `lse` is that of the causal pass, and `dout` is overwritten."""
    implementation = choose_implementation(q, options)
    blocks = list(_blocks(sequences, images, options.window, working_dtype(q)))
    image_douts = [dout[block.queries].clone() for block in blocks]
    # A query whose output has no gradient adds nothing to the causal pass's gradients.
    for image in images:
        dout[image] = 0
    dq, dk, dv = causal_backward(dout, q, k, v, out, lse, sequences, options)

    for (queries, keys, mask), image_dout in zip(blocks, image_douts, strict=True):
        block_dout, *inputs = heads_first(image_dout, q[queries], k[keys], v[keys])
        results = implementation.forward(*inputs, mask, options)
        block_dq, block_dk, block_dv = implementation.backward(block_dout, *inputs, *results, mask, options)
        dq[queries] = tokens_first(block_dq)
        dk[keys] += tokens_first(block_dk)
        dv[keys] += tokens_first(block_dv)
    return dq, dk, dv


def _blocks(sequences: Rows, images: Sequence[slice], window: int | None, dtype: torch.dtype) -> Iterator[Block]:
    """Yield blocks of the images' queries. Each sees its image to the end, and back as far as the window allows."""
    for image in images:
        index = bisect_right(sequences.cu_seqlens, image.start) - 1
        # The batch index of one of the sequence's own tokens is `offset` plus that token's position.
        offset = sequences.cu_seqlens[index] - sequences.shared_by(index)
        end = image.stop - offset
        reach = window or end
        for first_query in range(image.start - offset, end, MASKED_QUERIES):
            query_count = min(MASKED_QUERIES, end - first_query)
            first_key = max(0, first_query - reach + 1)
            is_visible = torch.ones(query_count, end - first_key, dtype=torch.bool, device=sequences.device)
            is_visible.triu_(first_query - first_key - reach + 1)
            mask = torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, -torch.inf)
            queries = slice(offset + first_query, offset + first_query + query_count)
            yield Block(queries, sequences.indices[index][first_key:end], mask)
