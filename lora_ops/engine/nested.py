"""Takes the tensors out of nested tuples, lists and dicts, and puts them back, faster than PyTorch's pytrees do."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


class _Gap:
    """Marks the place of a tensor that was taken out."""


_GAP = _Gap()


def take_tensors(nested: object) -> tuple[list[Tensor], object]:
    """Return the tensors in a nested value, and a copy of it without them, which `put_tensors` can fill again."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _Gap:
        tensors.append(tensor)
        return _GAP

    return tensors, _replace(Tensor, take, [nested])[0]


def put_tensors(tensors: Iterable[Tensor], emptied: object) -> Any:
    """Return a copy of what `take_tensors` left, with these tensors in the places of those that it took."""
    remaining = iter(tensors)
    return _replace(_Gap, lambda _: next(remaining), [emptied])[0]


def _replace(kind: type[T], replacement: Callable[[T], object], items: Iterable[Any]) -> list[Any]:
    """Return copies of the items, in which each value of this kind is replaced, however deeply it is nested."""
    copies = []
    for item in items:
        container = type(item)
        if issubclass(container, kind):
            copies.append(replacement(item))
        elif container is dict:
            copies.append(dict(zip(item, _replace(kind, replacement, item.values()), strict=True)))
        elif container is list:
            copies.append(_replace(kind, replacement, item))
        elif issubclass(container, tuple):  # This builds a named tuple too.
            copies.append(tuple.__new__(container, _replace(kind, replacement, item)))
        else:
            copies.append(item)
    return copies
