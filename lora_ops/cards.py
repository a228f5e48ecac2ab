"""GPUs that are known by name."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    mebibytes: int
    """As the driver reports it, which is often less than the name says."""
    has_bfloat16: bool = True


CARDS = {
    "T4": Card(15360, has_bfloat16=False),
    "V100-16GB": Card(16384, has_bfloat16=False),
    "V100-32GB": Card(32768, has_bfloat16=False),
    "RTX3060": Card(12288),
    "RTX4080": Card(16376),
    "A10G": Card(23028),
    "L4": Card(23034),
    "RTX3090": Card(24576),
    "RTX4090": Card(24564),
    "RTX5090": Card(32607),
    "A100-40GB": Card(40960),
    "L40S": Card(46068),
    "A6000": Card(49140),
    "A100-80GB": Card(81920),
    "H100": Card(81559),
    "H200": Card(143771),
    "B200": Card(183359),
    "MI300X": Card(196592),
}
_ALIASES = {"A100": "A100-40GB", "V100": "V100-16GB", "H10080": "H100", "A10": "A10G", "RTXA6000": "A6000"}


def card_name(written: str) -> str:
    """The name in `CARDS`, however it is spaced or cased. Where a card has two sizes, the smaller is meant."""
    key = _key(written)
    names = {_key(name): name for name in CARDS} | _ALIASES
    if name := names.get(key) or names.get(f"RTX{key}"):
        return name
    raise ValueError(f"Choose from {', '.join(CARDS)}, or give the card's size as the memory limit")


def _key(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|GB$|[^A-Z0-9]", "", name.upper())
