"""Checks that tensors are taken out of nested values and put back."""

from typing import NamedTuple

import torch

from lora_ops.engine.nested import put_tensors, take_tensors


class Pair(NamedTuple):
    first: object
    second: object


def test_tensors_are_taken_out_in_order_and_others_are_put_in_their_places():
    one, two, three, four = torch.arange(1, 5)
    tensors, emptied = take_tensors([Pair(one, {"key": (two, None)}), ()])
    assert tensors == [one, two]
    assert take_tensors(emptied)[0] == []

    filled = put_tensors([three, four], emptied)
    assert filled == [Pair(three, {"key": (four, None)}), ()]
    assert isinstance(filled[0], Pair)
