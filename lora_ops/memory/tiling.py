"""Sets how much is worked on at once: enough to keep the matmuls efficient, and no more."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lora_ops.architectures.spec import MoeSpec, SublayerSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray

MIN_SHARED_TOKENS = 8
"""A shorter prefix is not shared, since that would save less than its sequences' masked attention costs."""
SCORED_QUERIES = 128
"""The reference attention takes this many queries at once where it stores the scores, as a softcap needs."""
MAX_FLASH_HEAD_DIM = 256
REFERENCE_CONVOLUTION_TOKENS = 256
"""On a CPU, a convolution takes this many tokens at once, so that its gathered copies stay small."""
DELTA_RULE_CHUNK = 64
"""The delta rule takes this many of a sequence's tokens at once, as one system of equations."""
MIN_JOINED_TOKENS = 256
"""For the delta rule on a GPU, short sequences are joined until they have this many tokens."""
PACKED_RANK_MULTIPLE = 16
"""For generation, a rank is padded to a multiple of this, which suits a CPU's vectors and a GPU's tensor cores."""
PINNED_BLOCK_BYTES = 32 * 2**20
"""Pinned host memory is taken in blocks of this size, which is large enough to copy at the full speed of PCIe."""
ALIGNMENT_BYTES = 256
"""Tensors that lie in one buffer start at multiples of this, as a GPU's matmuls prefer."""


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Holds the sizes of the pieces in which one kind of device does its work."""

    mlp_tokens: int
    """An MLP takes this many tokens at once."""
    expert_rows: int
    """A MoE's experts take this many rows at once. A token makes one row for each of its experts."""
    delta_rule_segments: int
    """Where sequences share prefixes, the delta rule takes this many parts of them at once, each with its own state."""
    head_tokens: int
    """A tile of logits covers this many tokens."""
    head_vocabulary: int
    """A tile of logits covers this many entries of the vocabulary."""
    micro_batch_tokens: int
    """A micro-batch has this many tokens if memory allows."""
    prefill_scores: int
    """When a prompt attends to the KV cache, its mask or its scores have at most this many elements at a time."""

    @property
    def efficient_tokens(self) -> int:
        """Return the size below which a smaller micro-batch costs more time than recomputing does."""
        return self.micro_batch_tokens // 4

    def delta_rule_tokens(self, batch_tokens: int) -> int:
        """Return the most tokens in one call of the delta rule. Even a short segment may repeat nearly a chunk."""
        return max(batch_tokens, self.delta_rule_segments * DELTA_RULE_CHUNK)

    def chunk_tokens(self, sublayer: SublayerSpec) -> int:
        """Return how many tokens a sublayer takes at once. A MoE takes more, so that each expert still gets enough."""
        if sublayer.mixes_tokens:
            return sys.maxsize
        moes = [nested.body for nested in sublayer.walk() if isinstance(nested.body, MoeSpec)]
        sparsity = max((moe.down.experts // moe.top_k for moe in moes), default=1)
        return self.mlp_tokens * sparsity


CPU_TILING = Tiling(
    mlp_tokens=512,
    expert_rows=512,
    delta_rule_segments=1,
    head_tokens=512,
    head_vocabulary=2048,
    micro_batch_tokens=1024,
    prefill_scores=2**21,
)
GPU_TILING = Tiling(
    mlp_tokens=4096,
    expert_rows=32768,
    delta_rule_segments=32,
    head_tokens=4096,
    head_vocabulary=16384,
    micro_batch_tokens=8192,
    prefill_scores=2**26,
)


def tiling_for(device_type: str) -> Tiling:
    return CPU_TILING if device_type == "cpu" else GPU_TILING


def ceil_div(count: int, size: int) -> int:
    """Return how many pieces of this size cover `count`. Outside a kernel, Triton's own `cdiv` is far slower."""
    return (count + size - 1) // size


def round_up(number: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `number`."""
    return ceil_div(number, multiple) * multiple


def aligned(nbytes: int) -> int:
    """Return the room that a tensor of this size takes in a buffer that it shares with others."""
    return round_up(nbytes, ALIGNMENT_BYTES)


def padded_head_dim(head_dim: int) -> int:
    """Return a head's width in the native attention kernel, whose widest build takes 32 features at a time."""
    return round_up(head_dim, 32)


def shared_length(previous: "NDArray[Any]", sequence: "NDArray[Any]") -> int:
    """Return the length of the prefix that a sequence can share with the previous one, or 0 if it is too short.

    A sequence always keeps its last token for itself.
    """
    limit = min(len(previous), len(sequence) - 1)
    (differing,) = (previous[:limit] != sequence[:limit]).nonzero()
    count = int(differing[0]) if len(differing) else limit
    return count if count >= MIN_SHARED_TOKENS else 0
