"""Changing another library's object for a moment."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(target: object, **attributes: object) -> Iterator[None]:
    """Within the block, `target` has these attributes. One that it only inherited is removed again afterwards."""
    own = {name: vars(target)[name] for name in attributes if name in vars(target)}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(target, name, own[name])
            else:
                delattr(target, name)
