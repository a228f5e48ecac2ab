"""Gives each of an image's tokens an id that no token of any other image has.

A model reads an image as a run of one placeholder token, whose embeddings are replaced by the image's features. With
those ids, two rows that differ only in their image would look the same to prefix sharing, to the KV cache, to the
search for duplicates and to a run's fingerprint. So mlkit never holds them. In their place it has negative ids, each
made of the image's key and of the token's place in the image. Whatever compares ids then tells images apart, and
whatever forgets about images fails on a negative id.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

KEY_BITS = 47
OFFSET_BITS = 16
MAX_IMAGE_TOKENS = 2**OFFSET_BITS

TokenIds = NDArray[np.int32] | NDArray[np.int64]
"""Only a sequence with an image needs 64 bits."""


def image_token_ids(key: int, count: int) -> NDArray[np.int64]:
    """Return the ids of an image's tokens."""
    return -1 - (key << OFFSET_BITS) - np.arange(count, dtype=np.int64)


def keys_and_offsets(image_ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return for each of these negative ids the key of its image, and its place among that image's tokens."""
    return np.divmod(-1 - image_ids, MAX_IMAGE_TOKENS)


def image_keys(token_ids: Sequence[int] | TokenIds) -> list[int]:
    """Return the key of each image that begins among the tokens, in order. An image that is shown twice comes twice."""
    ids = np.asarray(token_ids, np.int64)
    keys, offsets = keys_and_offsets(ids[ids < 0])
    return list(keys[offsets == 0].tolist())


def image_runs(token_ids: Sequence[int] | TokenIds) -> Iterator[slice]:
    """Yield each stretch of image tokens. An image has several if the model puts markup between its rows or tiles."""
    is_image = np.asarray(token_ids, np.int64) < 0
    edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
    return (slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist())


def as_id_array(token_ids: Sequence[int]) -> TokenIds:
    """Return the ids in the narrowest array that holds them."""
    return np.array(token_ids, np.int64) if min(token_ids, default=0) < 0 else np.array(token_ids, np.int32)


def with_placeholders(token_ids: Iterable[int], placeholder_id: int) -> list[int]:
    """Return the ids as the model's own tokenizer knows them."""
    return [placeholder_id if token_id < 0 else token_id for token_id in token_ids]
