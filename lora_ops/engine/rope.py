"""Computes a batch's RoPE cosines and sines. They come from the model's own rotary module, so any scaling works."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ops.architectures.spec import AttentionSpec, ModelSpec, RopeSpec
from lora_ops.engine.blocks.interface import RopeTables
from lora_ops.kernels.cache import CosSin
from lora_ops.kernels.rows import upload

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Positions(NamedTuple):
    """Says where tokens lie in their sequences. Both tensors are on the host, and have the shape (tokens,)."""

    own: Tensor
    """Under M-RoPE this may instead be (3, tokens), with a position on each axis."""
    last: Tensor
    """This is the highest position in each token's sequence, by which some RoPE scalings choose their frequencies."""


def rope_tables(
    backbone: "PreTrainedModel", spec: ModelSpec, positions: Positions, like: Tensor
) -> dict[RopeSpec, RopeTables]:
    """Return the tokens' tables for each kind of RoPE in the model, with the device and dtype of `like`."""
    ropes = [body.rope for body in spec.bodies if isinstance(body, AttentionSpec) and body.rope]
    tables = {}
    for rope in ropes:
        if rope in tables:
            continue
        rotary = backbone.rotary_emb
        if spec.long_rope_from is None:
            cos, sin = _cos_sin(rotary, rope, positions.own, int(positions.last.max()), like)
        elif spec.dynamic_rope:
            cos, sin = _dynamic_rope_cos_sin(rotary, rope, positions, spec.long_rope_from, like)
        else:
            cos, sin = _long_rope_cos_sin(rotary, rope, positions, spec.long_rope_from, like)
        factor = _query_factor(rope, positions.own, like)
        for_queries = (cos, sin) if factor is None else (cos * factor, sin * factor)
        tables[rope] = RopeTables(q=for_queries, k=(cos, sin))
    return tables


def _cos_sin(rotary: nn.Module, rope: RopeSpec, positions: Tensor, last_position: int, like: Tensor) -> CosSin:
    """Call the rotary module for these positions of a sequence that ends at `last_position`.

    A scaling that depends on the length goes by the highest position that it is given. So `last_position` is appended
    for the call, and its result is dropped.
    """
    position_ids = upload(F.pad(positions, (0, 1), value=last_position), like.device)
    position_ids = position_ids.expand(3, -1)[:, None] if rope.multimodal else position_ids[None]
    if rope.layer_type:
        cos, sin = rotary(like, position_ids, rope.layer_type)
    else:
        cos, sin = rotary(like, position_ids)
    half = rope.dim // 2
    return cos[0, :-1, :half].contiguous(), sin[0, :-1, :half].contiguous()


def _long_rope_cos_sin(rotary: nn.Module, rope: RopeSpec, positions: Positions, limit: int, like: Tensor) -> CosSin:
    """Give each sequence LongRoPE's short or long frequencies by its own length, whatever it is batched with."""
    short_cos, short_sin = _cos_sin(rotary, rope, positions.own.clamp(max=limit - 1), 0, like)
    long_cos, long_sin = _cos_sin(rotary, rope, positions.own, limit, like)
    is_long = upload(positions.last >= limit, like.device)[:, None]
    return torch.where(is_long, long_cos, short_cos), torch.where(is_long, long_sin, short_sin)


def _dynamic_rope_cos_sin(rotary: nn.Module, rope: RopeSpec, positions: Positions, limit: int, like: Tensor) -> CosSin:
    """Give each sequence dynamic RoPE's frequencies for its own length, whatever it is batched with."""
    last_positions = positions.last.clamp(min=limit - 1)  # All the sequences within the limit have the same ones.
    cos = like.new_empty(len(last_positions), rope.dim // 2)
    sin = like.new_empty(len(last_positions), rope.dim // 2)
    for last_position in last_positions.unique().tolist():
        tokens = (last_positions == last_position).nonzero().squeeze(1)
        forget_earlier_lengths(rotary)
        part_cos, part_sin = _cos_sin(rotary, rope, positions.own[..., tokens], last_position, like)
        # Some rotary modules return a dtype of their own.
        cos = cos.to(part_cos.dtype)
        sin = sin.to(part_sin.dtype)
        cos.index_copy_(0, upload(tokens, like.device), part_cos)
        sin.index_copy_(0, upload(tokens, like.device), part_sin)
    return cos, sin


def forget_earlier_lengths(model: nn.Module) -> None:
    """Put dynamic RoPE back as it was when the model was built.

    transformers keeps the frequencies of the longest sequence so far, and would use them for the next long one too.
    """
    for module in _rotary_modules(model):
        # A module with a table for each type of layer begins these names with that type.
        length_names = [name for name in vars(module) if name.endswith("max_seq_len_cached")]
        for name in length_names:
            if getattr(module, name) > module.original_max_seq_len:
                prefix = name.removesuffix("max_seq_len_cached")
                setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
                setattr(module, name, module.original_max_seq_len)


def rope_depends_on_length(model: nn.Module) -> bool:
    """Return whether a model chooses its RoPE frequencies by the length of the sequence."""
    scalings = [str(getattr(module, "rope_type", "")) for module in _rotary_modules(model)]
    return any("dynamic" in scaling or "longrope" in scaling for scaling in scalings)


def _rotary_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "original_max_seq_len" in vars(module)]


def _query_factor(rope: RopeSpec, positions: Tensor, like: Tensor) -> Tensor | None:
    """Return the factor, (tokens, 1), by which some models scale their queries at later positions."""
    if rope.query_scaling is None:
        return None
    beta, period = rope.query_scaling
    whole_periods = (positions // period).to(like.dtype)
    return upload(1 + beta * whole_periods.log1p(), like.device)[:, None]
